# Colocate the rollout engine with training. With false, it gets rollout.nnodes x rollout.n_gpus_per_node
# other devices.
hybrid_engine: true
# Seconds that a worker waits for the others in one collective operation.
nccl_timeout: 600

model:
  # Required. A transformers folder or a hub name.
  path: null
  # Run code that comes with the model or its tokenizer.
  trust_remote_code: false
  # Fields to set in the model's config, as in +actor_rollout_ref.model.override_config.rope_theta=1e6.
  override_config: {}
  # A Jinja chat template to use in place of the tokenizer's.
  custom_chat_template: null
  # Compute each layer again in the backward pass: far less memory for a third more arithmetic.
  enable_gradient_checkpointing: true
  # Above 0, only a LoRA adapter of this rank trains.
  lora_rank: 0
  # The adapter's term is multiplied by this over the rank.
  lora_alpha: 16
  # The layers that get an adapter: all-linear, a list of names such as [q_proj,v_proj], or a regular expression.
  target_modules: all-linear
  # Layers to leave out of those: a list of names, or a regular expression.
  exclude_modules: null
  # A PEFT LoRA adapter to start from, as a folder or a hub name. Its rank, alpha and layers are used.
  lora_adapter_path: null
  # Train only the language model of a model that reads images. An image is then encoded once a step.
  freeze_vision_tower: false

actor:
  # Prompts per optimizer update, at most data.train_batch_size, to which the default is lowered. A step's
  # last update takes what is left.
  ppo_mini_batch_size: 256
  # Epochs over each step's batch.
  ppo_epochs: 1
  # Split the groups into mini-batches in a new random order for each epoch.
  shuffle: false
  # A micro-batch holds as many tokens as this many responses would, each with its own prompt. With a shared
  # prompt, more responses fit. With null, the token budget decides. Micro-batches never change the result.
  ppo_micro_batch_size_per_gpu: null
  # Use the token budget even where a number of responses is set.
  use_dynamic_bsz: false
  # The token budget of a micro-batch, in which a shared prompt counts once. It must hold the longest sequence,
  # or a worker's share of it under sequence parallelism.
  # With null: 16384 on a GPU, and more if a sequence needs it. On a CPU, the longest prompt plus 512 to 1024.
  ppo_max_token_len_per_gpu: null
  # Tokens whose logits exist at one time. With null: 2048 on a GPU, 512 on a CPU.
  loss_chunk_size: null
  # Compile the model's layers, once for all lengths. The first step then takes a minute or two longer.
  use_torch_compile: false
  policy_loss:
    # vanilla (PPO's clipped loss), gspo, cispo, gpg, sapo, geo_mean, dppo_tv, dppo_kl, dro, clip_cov or kl_cov.
    # With the next key, the name of a function in that file.
    loss_mode: vanilla
    # A Python file with a custom loss.
    path: null
    # Free-form: further keyword arguments for that loss.
    kwargs: {}
    # dro: the weight of its penalty. It has no default.
    dro_beta: null
    # clip_cov: the largest share of a mini-batch's tokens that lose their gradient.
    clip_cov_ratio: 0.0002
    # clip_cov: they are drawn from those whose covariance is above this.
    clip_cov_lb: 1.0
    # clip_cov: and below this.
    clip_cov_ub: 5.0
    # kl_cov: the share of a mini-batch's tokens, with the largest covariance, that get a penalty.
    kl_cov_ratio: 0.0002
    # kl_cov: the weight of that penalty.
    ppo_kl_coef: 0.1
  # The default for both sides of the clip.
  clip_ratio: 0.2
  # The ratio is clipped below at 1 minus this. With null, clip_ratio.
  clip_ratio_low: null
  # The ratio is clipped above at 1 plus this. With null, clip_ratio.
  clip_ratio_high: null
  # The dual clip: the most that a ratio counts for at a negative advantage. Above 1; inf turns it off.
  clip_ratio_c: 3.0
  # sapo: how fast a token's gradient fades as its ratio leaves 1, at a positive advantage.
  tau_pos: 1.0
  # sapo: the same at a negative advantage.
  tau_neg: 1.05
  # How token losses become one number: token-mean, token-sum, seq-mean-token-sum, seq-mean-token-mean,
  # or seq-mean-token-sum-norm (Dr. GRPO's).
  loss_agg_mode: token-mean
  # What seq-mean-token-sum-norm divides by. With null, data.max_response_length.
  loss_scale_factor: null
  # The weight of the entropy bonus.
  entropy_coeff: 0.0
  # Add the KL divergence from the starting policy to the loss. Without LoRA, this keeps a second model.
  use_kl_loss: false
  # The weight of that term.
  kl_loss_coef: 0.001
  # Its estimator: kl (k1), abs, mse (k2) or low_var_kl (k3). With + appended, the gradient is that of k2.
  kl_loss_type: low_var_kl
  optim:
    # AdamW's learning rate.
    lr: 1.0e-6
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
  profiler:
    # Record the passes of all models on the training workers, in global_profiler.steps.
    enable: false
    # The workers that record. With none, rank 0.
    ranks: []
    # Let all of them record.
    all_ranks: false
    tool_config:
      torch:
        # Any of cpu, cuda, memory, shapes and stack. cpu is always recorded, and with none also cuda.
        contents: []
        # Write a trace for each stage of a step, and not one for all.
        discrete: false
        schedule:
          # Record only so many updates in a row. Below 1, all.
          active: 0
          # With discrete: leave out a step's first updates.
          skip_first: 0
          # With discrete: leave out so many before each run of active ones.
          wait: 0
          # With discrete: and so many more.
          warmup: 0
          # With discrete: the most such runs. With 0, there is no limit.
          repeat: 0
  checkpoint:
    # A checkpoint always has these three. With hf_model added, its actor/huggingface is a whole model.
    save_contents: [model, optimizer, extra]
  fsdp_config:
    # The precision that actor and reference compute in: float32, bfloat16, or float16 with loss scaling.
    # With auto: bfloat16 on a GPU that has it, else float32.
    dtype: auto
    # The precision of the weights that the optimizer updates, and of its state.
    model_dtype: float32
    # Workers that hold one copy of each model between them. -1 is all.
    # With null: those of one node where the memory estimate leaves room for that, else all.
    fsdp_size: null
    # Reduce gradients once an update and not in every micro-batch. Each worker then holds them whole, at
    # 4 bytes a trained parameter. With null: where the memory estimate leaves room for that.
    defer_gradient_reduce: null
    # Free a layer's gathered weights after its forward pass, and gather them again for the backward pass.
    reshard_after_forward: true
    # Workers that split each sequence between them. It must divide the workers and the attention heads.
    ulysses_sequence_parallel_size: 1
    # Workers that split each layer's experts between them. It must divide fsdp_size and the experts.
    ep_size: 1
    # Offload the actor's weights to the CPU during rollouts, and while rewards and the reference run.
    param_offload: false
    # Offload AdamW's state to the CPU except during updates.
    optimizer_offload: false
    # Offload weights, gradients and AdamW to the CPU, and bring each layer to the GPU for its turn.
    offload_policy: false

rollout:
  # The rollout engine: torch or vllm. With auto: vllm on a GPU where it is installed, else torch.
  name: auto
  # Responses per prompt.
  n: 1
  # Above 0. Every log-prob in training is taken at this temperature too.
  temperature: 1.0
  # Sample from the likeliest tokens whose probabilities add up to this.
  top_p: 1.0
  # Sample from this many of the likeliest tokens. -1 or 0 sets no limit.
  top_k: -1
  # Sample from the tokens that have at least this fraction of the likeliest one's probability.
  min_p: 0.0
  # Texts that end a response, also in validation. The response keeps the token that completes one.
  stop: []
  # Further tokens that end a response, and stay in it.
  stop_token_ids: []
  # Go on past the model's end tokens to data.max_response_length, and train on every token.
  ignore_eos: false
  # With lock_step, the engines generate a step's batch in rounds. With continuous, separate engines generate
  # all the time, and a step takes the first full batch. That needs max_staleness, and does not repeat exactly.
  scheduling: lock_step
  # Start this fraction more groups than a step needs, and stop when enough are complete.
  oversample_ratio: 0.0
  # Keep what a step leaves over, and continue unfinished responses under the new weights.
  partial_rollout: false
  # The greatest staleness of a trained token, in steps. Without a colocated engine, it also lets the next
  # batch be prefetched during training: from 1, or with partial_rollout from 2.
  max_staleness: 0
  # Seconds that one rollout may take in all, or a continuous step may wait for its batch.
  # With null, only trainer.worker_timeout bounds it.
  timeout: null
  # Nodes for the rollout engines, with hybrid_engine=false.
  nnodes: 0
  # Devices on each of those.
  n_gpus_per_node: null
  # The address of a vLLM server of yours, which the run then uses as its rollout engine.
  server_url: null
  # Seconds for which that server may be away, as in a restart, before the run stops.
  max_server_outage: 600
  # The rollout engine's precision: float32 or bfloat16. With auto, the actor's.
  dtype: auto
  # The engine's share of the memory of a GPU or, on a CPU, of the machine: for torch its cache, for vLLM
  # its weights too.
  gpu_memory_utilization: 0.5
  # The most responses that are generated at one time.
  max_num_seqs: 256
  # The most tokens in one pass. With torch, a longer prompt has a pass to itself.
  max_num_batched_tokens: 8192
  # Release the engine's memory after each rollout.
  free_cache_engine: true
  # vLLM: workers that share one engine. It must divide the workers and the attention heads.
  tensor_model_parallel_size: 1
  # vLLM: run without compilation and CUDA graphs, which starts sooner and samples more slowly.
  enforce_eager: false
  # vLLM: split long prompts over several passes. With null, vLLM decides.
  enable_chunked_prefill: null
  # vLLM: reuse the keys and values of equal prefixes, such as a group's prompt. With null, vLLM decides.
  enable_prefix_caching: null
  # vLLM: the longest sequence. With null, the longest prompt plus data.max_response_length.
  max_model_len: null
  engine_kwargs:
    # Free-form: further arguments for vllm.LLM.
    vllm: {}
  checkpoint_engine:
    # MiB of sharded weights that are gathered at one time, on their way to the rollout engine.
    update_weights_bucket_megabytes: 512
  # As the actor's ppo_micro_batch_size_per_gpu, for the pass that computes the old log-probs.
  log_prob_micro_batch_size_per_gpu: null
  # As the actor's use_dynamic_bsz, for that pass. With null, the actor's.
  log_prob_use_dynamic_bsz: null
  # The token budget of that pass. With null, the actor's.
  log_prob_max_token_len_per_gpu: null
  multi_turn:
    # Refuse a run in which no row has an agent. As in verl, agent_name or default_agent_loop chooses the agent.
    enable: false
    # tool_agent's YAML file, which lists tool classes and MCP servers.
    tool_config_path: null
    # tool_agent's Python file, whose functions are marked with cohort_rl.tools.function_tool.
    function_tool_path: null
    # How the model writes a tool call, for every agent. It is checked against the chat template.
    format: hermes
    # The most turns of the policy. Calls in the last one do not run. With null, there is no limit.
    max_assistant_turns: null
    # The most rounds of tool results. With null, there is no limit.
    max_user_turns: null
    # How many of a turn's calls run, at the same time. Further ones get no result. With null, all run.
    max_parallel_calls: 1
    # The characters that are kept of a tool's result. With null, all.
    max_tool_response_length: 256
    # The part of a longer result that is removed.
    tool_response_truncate_side: middle
    # Seconds for one call. A longer one fails its episode, under reward.on_failure. With null, there is no limit.
    tool_timeout: 120
    # When a tool raises on valid arguments: fail the episode, or show the exception to the model, as verl does.
    on_tool_exception: fail
  profiler:
    # Record generation and weight loading, in global_profiler.steps.
    enable: false
    # The workers that record, which with separate engines are counted within each engine. With none, rank 0.
    ranks: []
    # Let all of them record.
    all_ranks: false
    tool_config:
      torch:
        # As the actor's.
        contents: []
  val_kwargs:
    # Responses per validation prompt.
    n: 1
    # Sample in validation, by the next four keys. Otherwise it is greedy.
    do_sample: false
    # The temperature of validation; 0 is greedy.
    temperature: 0.0
    # As top_p, for validation.
    top_p: 1.0
    # As top_k, for validation.
    top_k: -1
    # As min_p, for validation.
    min_p: 0.0
  agent:
    # The agent of a row without an agent_name column. single_turn_agent samples one reply.
    default_agent_loop: single_turn_agent
    # Seconds that an episode may spend in its tools and its agent's code. The policy's turns do not count.
    # An episode that takes longer is a failure under reward.on_failure. With null, there is no limit.
    timeout: 600
    # The most episodes that run at one time, as where each needs a sandbox. With null, a whole batch does.
    max_concurrency: null
    function:
      # A Python file with an agent that calls the policy's OpenAI-compatible endpoint. It becomes the default agent.
      path: null
      # The agent's plain or async function in that file.
      name: run
      # Further keywords for that function.
      kwargs: {}
      # The score of an episode whose function lets out the error of a full context, if the run has no reward.
      full_context_reward: 0.0
    environment:
      # A Python file that defines TRL's `tools`, its `environment_factory` or both. It becomes the default agent.
      path: null
    verifiers:
      # An installed verifiers environment. It becomes the default agent, and its rows are `verifiers:train`.
      id: null
      # The keywords of its load_environment or, for a taskset, its `env` config.
      args: {}
      # The most tasks to load from each split. An endless taskset needs it.
      max_tasks: null
      # Whether it may use sandboxes and judges on other machines.
      allow_hosted: false
      # Whether it may use a harness or a sandbox that runs the policy's commands.
      allow_shell: false

ref:
  # As the actor's ppo_micro_batch_size_per_gpu, for the reference's pass.
  log_prob_micro_batch_size_per_gpu: null
  # As the actor's use_dynamic_bsz, for that pass. With null, the actor's.
  log_prob_use_dynamic_bsz: null
  # The token budget of that pass. With null, the actor's.
  log_prob_max_token_len_per_gpu: null
  # As the actor's. With null, the actor's value.
  use_torch_compile: null
  fsdp_config:
    # As the actor's. With null, the actor's value.
    ulysses_sequence_parallel_size: null
    # Offload the reference's weights to the CPU except during its pass.
    param_offload: false
    # Keep them there during its pass too, and bring each layer to the GPU for its turn.
    offload_policy: false
