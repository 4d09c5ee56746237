# Teaches a 135M model to answer in JSON, in a few minutes on a laptop's CPU.
defaults:
  - ppo_trainer
  - _self_

data:
  train_files: builtin:json_output/train
  val_files: builtin:json_output/test
  val_max_samples: 64
  train_batch_size: 4
  max_prompt_length: 128
  max_response_length: 40

actor_rollout_ref:
  model:
    path: HuggingFaceTB/SmolLM2-135M-Instruct
    enable_gradient_checkpointing: false
  actor:
    ppo_mini_batch_size: ${data.train_batch_size}
    optim:
      lr: 1.0e-5
  rollout:
    n: 8

algorithm:
  adv_estimator: grpo

trainer:
  project_name: cohort
  experiment_name: quickstart
  total_training_steps: 15
  # Validation also runs after the last step.
  test_freq: 50
  log_val_generations: 1
