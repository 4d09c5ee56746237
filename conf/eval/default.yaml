# Only trainer.main_eval reads this group.
# Each evaluation gets a new numbered folder in this one. With null, eval in trainer.default_local_dir.
output_dir: null
# Sample as a run's validation does at this step. With null, a checkpoint's step, else 0.
step: null
# A response passes if its acc is at least this, with true as 1. Where there is no acc, if its reward is.
pass_threshold: 1.0
# The model under an adapter or a LoRA checkpoint. With null, the one that the adapter names.
base_model: null
endpoint:
  # An OpenAI-compatible server to score in place of a local model: its base URL, or host:port for /v1 there.
  url: null
  # The model's name on the server. With null none is sent, which suits a vLLM server.
  model: null
  # The environment variable with the server's token. This one may be unset; any other must be set.
  token_env: COHORT_EVAL_TOKEN
  # Seconds for one response, from connecting to the last byte.
  timeout: 600
  # Retries after a timeout, a lost connection or HTTP 408, 429 or 5xx. Then the evaluation stops.
  max_retries: 5
  # Requests at a time, each for one response.
  max_concurrency: 16
  # Free-form: further fields for each request. A field that is set to null is left out.
  extra_body: {}
