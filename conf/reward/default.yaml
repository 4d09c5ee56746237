# The built-in rule that scores every row.
# With null, each row's data_source picks one. Rules apply only where no function, model or rubric is set.
rule: null

custom_reward_function:
  # A Python file with your reward function, in verl's form or TRL's, or pkg:// and a module's name.
  path: null
  # The function's name in that file.
  name: compute_score
  # Free-form: further keyword arguments for the function.
  reward_kwargs: {}

reward_manager:
  # With batch, the function gets all responses in one call. All others call it for each, or for each group if it
  # is written for TRL. rate_limited also changes the defaults of max_concurrent and timeout.
  name: naive

# The most calls of the function, or requests to a judge's server, at one time. With null, 1 under the manager
# rate_limited, and otherwise what max_concurrency or remote.max_concurrency allows.
max_concurrent: null
# The most such calls or requests a minute.
max_rpm: null
# The most tokens a minute.
max_tpm: null
# How many tokens each call or request counts for.
estimated_tokens_per_request: 2000

judge:
  # What a good response is. With a rubric, a language model judges: reward_model's, or that at remote.url.
  rubric: null
  # A text file with the rubric, in place of that.
  rubric_path: null
  # A field of extra_info with each row's own rubric, as text or a list. It is shown after any other.
  rubric_key: null
  # score judges each response alone. rank compares those of a group, except in validation.
  mode: score
  # The verdict that gives a reward of 0.
  min_score: 0
  # The verdict that gives a reward of 1.
  max_score: 10
  # With rank, in how many orders a group is shown. Every second one is the reverse of the one before.
  orders: 2
  # Show the row's ground truth, if it has one.
  show_reference: true
  # Leave out the policy's thinking.
  strip_think: false
  # How often a judge that ends without a readable verdict is asked for it again.
  reminders: 1
  # The judge's temperature.
  temperature: 0.0
  # The most tokens of its reply. A reply that is cut off is a failure.
  max_tokens: 2048
  # Free-form: further fields for each request. A field that is set to null is left out.
  extra_body: {}

reward_model:
  # Score with a model. Beside a function or a rubric, it is a language model that writes judgements.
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
    # For a model that writes: the most tokens of a prompt. A longer one is refused.
    prompt_length: 2048
    # For a model that writes: the most tokens of a reply, whatever a request asks for.
    response_length: 2048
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
    # vLLM: the longest input that it makes room for. With null, max_length, or for a model that writes
    # prompt_length plus response_length.
    max_model_len: null
    engine_kwargs:
      # Free-form: further arguments for vllm.LLM.
      vllm: {}

remote:
  # The address of a server that runs the reward model, or a judge's OpenAI-compatible one: host:port or a URL.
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

sandbox_fusion:
  # The Sandbox Fusion server that runs the policy's code: host:port or a URL. Without it, rows of code are refused.
  url: null
  # Tests that run at one time.
  max_concurrent: 64
  # The memory of one test.
  memory_limit_mb: 1024
  # Seconds for one test. A program that takes longer fails that test.
  run_timeout: 10
  # Seconds for one request, with its wait in the server's queue.
  timeout: 120
  # Retries after a transient fault. At start, nothing more is waited for.
  max_retries: 6
  # Seconds for which the server may then be away or busy, however many tries that takes.
  max_outage: 600
  # The environment variable with a bearer token. This one may be unset; any other must be set.
  token_env: COHORT_SANDBOX_TOKEN

# The most processes for each reward function, and for rules that call a library.
num_workers: 8
# The most calls of an async reward function at one time, over all of its processes.
max_concurrency: 64
# Seconds for one call in those processes, after which its process is killed. For a function that is a
# failure, and for a built-in rule a wrong answer. The default is 300 for a function under the manager
# rate_limited, or beside a reward model.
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
