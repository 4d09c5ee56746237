# With null, there is a critic if the estimator reads values, as gae does. A value that disagrees is an error.
enable: null
model:
  # A language model, whose value head starts at zero, or a reward model with one label. It must have the
  # policy's vocabulary. With null, the policy's starting model.
  path: null
  # Run code that comes with that model. With null, as for the policy.
  trust_remote_code: null
  # Fields to set in that model's config. As in verl, the policy's do not apply to the critic.
  override_config: {}
  # As the actor's.
  enable_gradient_checkpointing: true
# Prompts per optimizer update. With null, the actor's.
ppo_mini_batch_size: null
# Epochs over each step's batch. With null, the actor's.
ppo_epochs: null
# As the actor's key of this name. With null, the token budget decides.
ppo_micro_batch_size_per_gpu: null
# Use the token budget even where a number of responses is set. With null, as the actor does.
use_dynamic_bsz: null
# The token budget of a micro-batch. With null, the actor's.
ppo_max_token_len_per_gpu: null
# How far a value may move from its old one before its loss is clipped.
cliprange_value: 0.5
# How token losses become one number. With null, as for the actor.
loss_agg_mode: null
optim:
  # AdamW's learning rate.
  lr: 1.0e-5
  # AdamW's decay rates for its two moments.
  betas: [0.9, 0.999]
  # What AdamW adds to its denominator.
  eps: 1.0e-8
  # Decoupled weight decay, on every weight.
  weight_decay: 0.01
  # The largest norm of the gradient; inf turns clipping off.
  clip_grad: 1.0
  # Steps, not updates, over which the rate rises from 0. Below 1, the ratio decides.
  lr_warmup_steps: -1
  # The warm-up as a fraction of all steps.
  lr_warmup_steps_ratio: 0.0
  # After the warm-up: constant or cosine.
  lr_scheduler_type: constant
  # Where the cosine ends, as a fraction of lr.
  min_lr_ratio: 0.0
  # Periods of the cosine.
  num_cycles: 0.5
fsdp:
  # As the actor's. With null, the actor's value.
  ulysses_sequence_parallel_size: null
  # As the actor's. With null, the actor's value if the critic has experts.
  ep_size: null
  # As the actor's. With null, the actor's value.
  use_torch_compile: null
  # Offload the critic's weights to the CPU except during its passes.
  param_offload: false
  # Offload its optimizer's state to the CPU except during its updates.
  optimizer_offload: false
  # As the actor's.
  offload_policy: false
