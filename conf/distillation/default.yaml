# Have a frozen teacher score the policy's own responses, and train the policy towards it.
enabled: false
# Each entry is a teacher. For several, add entries under other names, with the same keys. They replace this one.
teacher_models:
  teacher_model:
    # A transformers folder or a hub name. It must have the policy's vocabulary.
    model_path: null
    # With several teachers: the value of the column teacher_key in this teacher's rows.
    key: null
    # Run code that comes with that model. With null, as for the policy.
    trust_remote_code: null
    # On the teachers' own devices: how many copies of this model there are. With 0, the devices decide.
    num_replicas: 0
    inference:
      # On the teachers' own devices: those that hold one copy between them, as FSDP shards. With null, the
      # devices decide.
      tensor_model_parallel_size: null
      # As in verl, it multiplies the devices of one copy.
      data_parallel_size: 1
      # As in verl, it multiplies the devices of one copy.
      pipeline_model_parallel_size: 1
# With several teachers: the column that chooses a row's.
teacher_key: data_source
# Nodes for the teachers alone. With 0, they share the training devices, and are sharded like the actor.
nnodes: 0
# The teachers' devices on each of those nodes.
n_gpus_per_node: 8
# The token budget of a teacher's pass. With null, as for the actor's updates.
max_token_len_per_gpu: null
fsdp_config:
  # Offload a teacher's weights to the CPU except during its passes.
  param_offload: false
  # Keep them on the CPU throughout, and bring one layer at a time to the device.
  offload_policy: false
distillation_loss:
  # A token's term. reverse_kl is the exact KL(policy, teacher) over the whole vocabulary, and forward_kl the
  # exact KL(teacher, policy). forward_kl_topk sums over the teacher's likeliest tokens. The others estimate
  # the reverse KL from the sampled token, as algorithm.kl_penalty does.
  loss_mode: k3
  # How many of the teacher's likeliest tokens forward_kl_topk reads.
  topk: 32
  # Add this loss to the usual one. With false it is the whole loss, and rows need no reward.
  use_task_rewards: true
  # Its weight beside the usual loss.
  distillation_loss_coef: 1.0
  # Hold each token's term within plus and minus this.
  loss_max_clamp: null
  # For forward_kl_topk: raise both models' log-probs to this floor.
  log_prob_min_clamp: null
  # Take minus the term as the token's advantage in a PPO loss. Otherwise the term itself is minimised.
  use_policy_gradient: false
  # That PPO loss. Its dual clip is 3.
  policy_loss_mode: vanilla
  # Its clip, on a side that is null.
  clip_ratio: 0.2
  # How far its ratio may fall below 1.
  clip_ratio_low: 0.2
  # How far its ratio may rise above 1.
  clip_ratio_high: 0.2
