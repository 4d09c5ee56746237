# The built-in rule that scores every row: gsm8k or json. With null, each row's data_source picks one.
# Rules apply only where neither a function nor a model is set.
rule: null

custom_reward_function:
  # A Python file with your reward function.
  path: null
  # The function's name in that file.
  name: compute_score
  # Free-form: further keyword arguments for the function.
  reward_kwargs: {}

reward_model:
  # Score with a sequence-classification model.
  enable: false
  # Its transformers folder or hub name.
  model_path: null
  # Run code that comes with that model or its tokenizer.
  trust_remote_code: false
  # For a classifier with several labels: the name or index of the one whose logit is the score.
  label: null
  # The most tokens that the model reads; a longer input loses the start of its prompt.
  # With null, the model's own limit.
  max_length: null
  # Give the model devices of its own. Otherwise it shares the trainer's, and is awake only while it scores.
  enable_resource_pool: false
  # Nodes of that pool.
  nnodes: 0
  # Devices a node of that pool.
  n_gpus_per_node: 8
  rollout:
    # The engine that runs the model: torch or vllm.
    name: torch
    # The model's precision: float32 or bfloat16. With auto: bfloat16 on a GPU that has it, else float32.
    dtype: auto
    # The most tokens in one pass. With torch, padding counts.
    max_num_batched_tokens: 8192
    # The most inputs in one pass.
    max_num_seqs: 256
    # On the trainer's devices, keep the model in the host's memory except while it scores.
    free_cache_engine: true
    # vLLM: its share of the memory of a GPU or, on a CPU, of the machine.
    gpu_memory_utilization: 0.5
    # vLLM: workers that share one engine.
    tensor_model_parallel_size: 1
    # vLLM: run without compilation and CUDA graphs.
    enforce_eager: true
    # vLLM: split long inputs over several passes. With null, vLLM decides.
    enable_chunked_prefill: null
    # vLLM: reuse the keys and values of equal prefixes, such as a group's prompt. With null, vLLM decides.
    enable_prefix_caching: null
    # vLLM: the longest input that it makes room for. With null, max_length.
    max_model_len: null
    engine_kwargs:
      # Free-form: further arguments for vllm.LLM.
      vllm: {}
