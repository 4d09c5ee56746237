data:
  train_files:
  - train.jsonl
  val_files: []
  prompt_key: prompt
  image_key: images
  extra_keys: []
  train_batch_size: 2
  gen_batch_size: null
  max_prompt_length: 512
  max_response_length: 4
  filter_overlong_prompts: false
  truncation: error
  shuffle: true
  seed: null
  train_max_samples: -1
  val_max_samples: -1
  apply_chat_template_kwargs: {}
  mm_processor_kwargs: {}
  cache_dir: cache
actor_rollout_ref:
  hybrid_engine: true
  nccl_timeout: 600.0
  model:
    path: gemma3
    trust_remote_code: false
    custom_chat_template: null
    enable_gradient_checkpointing: true
    lora_rank: 0
    lora_alpha: 16.0
    target_modules: all-linear
    exclude_modules: null
    lora_adapter_path: null
    freeze_vision_tower: false
  actor:
    ppo_mini_batch_size: 2
    ppo_epochs: 1
    shuffle: false
    ppo_micro_batch_size_per_gpu: null
    use_dynamic_bsz: false
    ppo_max_token_len_per_gpu: null
    loss_chunk_size: 512
    use_torch_compile: false
    policy_loss:
      loss_mode: vanilla
      path: null
      kwargs: {}
    clip_ratio: 0.2
    clip_ratio_low: null
    clip_ratio_high: null
    clip_ratio_c: 3.0
    loss_agg_mode: token-mean
    loss_scale_factor: null
    entropy_coeff: 0.0
    use_kl_loss: false
    kl_loss_coef: 0.001
    kl_loss_type: low_var_kl
    optim:
      lr: 0.001
      betas:
      - 0.9
      - 0.999
      eps: 0.001
      weight_decay: 0.01
      clip_grad: 1.0
      lr_warmup_steps: -1
      lr_warmup_steps_ratio: 0.0
      lr_scheduler_type: constant
      min_lr_ratio: 0.0
      num_cycles: 0.5
    checkpoint:
      save_contents:
      - model
      - optimizer
      - extra
    fsdp_config:
      dtype: float32
      model_dtype: float32
      fsdp_size: -1
      reshard_after_forward: true
      ulysses_sequence_parallel_size: 1
      ep_size: 1
      param_offload: false
      optimizer_offload: false
      offload_policy: false
  rollout:
    name: torch
    dtype: float32
    gpu_memory_utilization: 0.5
    max_num_seqs: 256
    max_num_batched_tokens: 8192
    free_cache_engine: true
    tensor_model_parallel_size: 1
    enforce_eager: false
    enable_chunked_prefill: null
    enable_prefix_caching: null
    max_model_len: null
    engine_kwargs:
      vllm: {}
    log_prob_micro_batch_size_per_gpu: null
    log_prob_use_dynamic_bsz: null
    log_prob_max_token_len_per_gpu: null
    n: 2
    temperature: 1.0
    top_p: 1.0
    top_k: -1
    ignore_eos: false
    oversample_ratio: 0.0
    partial_rollout: false
    max_staleness: 0
    timeout: null
    nnodes: 0
    n_gpus_per_node: null
    server_url: null
    checkpoint_engine:
      update_weights_bucket_megabytes: 512
    val_kwargs:
      n: 1
      do_sample: false
      temperature: 0.0
      top_p: 1.0
      top_k: -1
  ref:
    log_prob_micro_batch_size_per_gpu: null
    log_prob_use_dynamic_bsz: null
    log_prob_max_token_len_per_gpu: null
    use_torch_compile: null
    fsdp_config:
      ulysses_sequence_parallel_size: null
      param_offload: false
      offload_policy: false
critic:
  enable: null
  model:
    path: null
    trust_remote_code: null
    enable_gradient_checkpointing: true
  ppo_mini_batch_size: null
  ppo_epochs: null
  ppo_micro_batch_size_per_gpu: null
  use_dynamic_bsz: null
  ppo_max_token_len_per_gpu: null
  cliprange_value: 0.5
  loss_agg_mode: null
  optim:
    lr: 0.001
    betas:
    - 0.9
    - 0.999
    eps: 0.001
    weight_decay: 0.01
    clip_grad: 1.0
    lr_warmup_steps: -1
    lr_warmup_steps_ratio: 0.0
    lr_scheduler_type: constant
    min_lr_ratio: 0.0
    num_cycles: 0.5
  fsdp:
    ulysses_sequence_parallel_size: null
    ep_size: null
    use_torch_compile: null
    param_offload: false
    optimizer_offload: false
    offload_policy: false
reward:
  rule: null
  custom_reward_function:
    path: rewards.py
    name: compute_score
    reward_kwargs: {}
  reward_manager:
    name: naive
  reward_model:
    enable: false
    type: classifier
    model_path: null
    trust_remote_code: false
    label: null
    max_length: null
    enable_resource_pool: false
    nnodes: 0
    n_gpus_per_node: 8
    rollout:
      name: torch
      dtype: float32
      gpu_memory_utilization: 0.5
      max_num_seqs: 256
      max_num_batched_tokens: 8192
      free_cache_engine: true
      tensor_model_parallel_size: 1
      enforce_eager: true
      enable_chunked_prefill: null
      enable_prefix_caching: null
      max_model_len: null
      engine_kwargs:
        vllm: {}
  remote:
    url: null
    server_type: vllm
    model: null
    timeout: 120.0
    max_retries: 6
    batch_size: 16
    max_concurrency: 8
    token_env: COHORT_REWARD_TOKEN
    sanity_check: true
  polar:
    max_length: 16384
    max_response_length: 4096
    response_cut_side: right
    wrapper: sft
    strip_think: false
    score_transform: none
  sources: {}
  num_workers: 8
  timeout: 60.0
  on_failure: stop
  max_failure_ratio: 0.1
  missing_eos_penalty: 0.0
  reward_kwargs:
    max_resp_len: null
    overlong_buffer_cfg:
      enable: false
      len: 0
      penalty_factor: 1.0
      log: false
algorithm:
  adv_estimator: gae
  adv_estimator_path: null
  adv_estimator_kwargs: {}
  gamma: 1.0
  lam: 1.0
  use_kl_in_reward: false
  kl_penalty: kl
  kl_ctrl:
    type: fixed
    kl_coef: 0.001
    horizon: 10000.0
    target_kl: 0.1
  mask_truncated_responses: false
  rollout_correction:
    rollout_is: null
    rollout_is_threshold: 2.0
    rollout_is_batch_normalize: false
    bypass_mode: false
  filter_groups:
    enable: false
    metric: null
    max_num_gen_batches: 0
    path: null
    name: keep_group
    kwargs: {}
  norm_adv_by_std_in_grpo: true
  adv_epsilon: 1.0e-06
trainer:
  project_name: verl_examples
  experiment_name: gsm8k
  default_local_dir: gemma3-ppo
  logger:
  - console
  device: cpu
  n_gpus_per_node: 1
  nnodes: 1
  gpu_memory_gib: null
  peak_tflops: null
  ray_wait_register_center_timeout: 300.0
  seed: 1
  total_epochs: 30
  total_training_steps: 2
  critic_warmup: 0
  overlap_stages: false
  val_before_train: true
  test_freq: -1
  val_only: false
  log_val_generations: 0
  log_train_generations: 0
  rollout_data_dir: null
  validation_data_dir: null
  save_freq: 2
  max_actor_ckpt_to_keep: null
  resume_mode: auto
  resume_from_path: null
  save_final_model: true
ray_kwargs:
  ray_init: {}
eval:
  output_dir: null
  step: null
  pass_threshold: 1.0
  base_model: null
  endpoint:
    url: null
    model: null
    token_env: COHORT_EVAL_TOKEN
    timeout: 600.0
    max_retries: 5
    max_concurrency: 16
    extra_body: {}
