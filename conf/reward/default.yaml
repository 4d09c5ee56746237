# The built-in rule that scores every row.
# With null, each row's data_source picks one. Rules apply only where neither a function nor a model is set.
rule: null

custom_reward_function:
  # A Python file with your reward function, in verl's form or TRL's, or pkg:// and a module's name.
  path: null
  # The function's name in that file.
  name: compute_score
  # Free-form: further keyword arguments for the function.
  reward_kwargs: {}

reward_manager:
  # With batch, the function gets all responses in one call. naive, dapo and gdpo all call it for each,
  # or for each group if it is written for TRL.
  name: naive

reward_model:
  # Score with a model.
  enable: false
  # classifier (a sequence classifier), or polar, which compares a response with the row's ground truth.
  type: classifier
  # Its transformers folder or hub name.
  model_path: null
  # Run code that comes with that model or its tokenizer.
  trust_remote_code: false
  # For a classifier with several labels: the name or index of the one whose logit is the score.
  label: null
  # The most tokens that the model reads; a longer input loses the start of its prompt.
  # With null, the model's limit.
  max_length: null
  # Give the model separate devices. Otherwise it shares the trainer's, and is awake only while it scores.
  enable_resource_pool: false
  # Nodes of that pool.
  nnodes: 0
  # Devices per node of that pool.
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
    # On the trainer's devices, offload the model to the CPU except while it scores.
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

remote:
  # The address of a server that runs the reward model: host:port or a URL.
  url: null
  # vllm, or for POLAR also lmdeploy or sglang.
  server_type: vllm
  # The name under which the server has the model, if it needs one.
  model: null
  # Seconds for one request.
  timeout: 120
  # Retries after a transient fault. At start, nothing more is waited for.
  max_retries: 6
  # Seconds for which the server may then be away or busy, as in a restart, however many tries that takes.
  max_outage: 600
  # Inputs in one request.
  batch_size: 16
  # Requests at one time.
  max_concurrency: 8
  # The environment variable with a bearer token.
  token_env: COHORT_REWARD_TOKEN
  # Stop at start unless POLAR, local or remote, ranks a right answer above a wrong one.
  sanity_check: true

polar:
  # The most tokens in all. The prompt loses its start to fit.
  max_length: 16384
  # The most tokens of the reference, and of the response.
  max_response_length: 4096
  # right keeps the head of a longer one, and left its tail.
  response_cut_side: right
  # sft, or pretrain for no newline after the prompt.
  wrapper: sft
  # Score only what follows the first </think>, and nothing of a thought that never ends.
  strip_think: false
  # none, clamp ((score + 1) / 2, held between 0 and 1) or sigmoid.
  score_transform: none

# A weighted sum in place of one source. Under each name go any of the keys above, with weight (1.0) and
# data_sources (null: all rows).
sources: {}

# The most processes for each reward function, and for rules that call a library.
num_workers: 8
# The most calls of an async reward function at one time, over all of its processes.
max_concurrency: 64
# Seconds for one call in those processes, after which its process is killed. For a function that is a
# failure, and for a built-in rule a wrong answer.
timeout: 60
# When a response gets no score: stop the run, or skip the response.
on_failure: stop
# With skip, the run stops if more than this fraction of a step's or a validation's responses fail.
max_failure_ratio: 0.1

# Taken from the score of a response that was truncated at the length limit.
missing_eos_penalty: 0.0
reward_kwargs:
  # The length at which the overlong penalty reaches its factor. With null, data.max_response_length.
  max_resp_len: null
  overlong_buffer_cfg:
    # DAPO's penalty, which grows over the last tokens before that length.
    enable: false
    # Over how many tokens it grows.
    len: 0
    # What it reaches.
    penalty_factor: 1.0
    # Record it with each score.
    log: false
