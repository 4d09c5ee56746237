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
  rollout:
    # The model's precision: float32 or bfloat16. With auto: bfloat16 on a GPU that has it, else float32.
    dtype: auto
    # The most tokens in one pass, with padding.
    max_num_batched_tokens: 8192
    # The most inputs in one pass.
    max_num_seqs: 256
