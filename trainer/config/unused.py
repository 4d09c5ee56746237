"""Keys that have a value and, under the other settings, no effect."""

import inspect
from collections.abc import Callable, Iterable

from trainer.algorithms.advantages import ESTIMATORS
from trainer.config.fields import Engine
from trainer.config.keys import ACTOR, MODEL, REF, ROLLOUT, defaults, flatten
from trainer.config.reward_schema import Source
from trainer.config.schema import Config

# If a condition holds, it records a reason for some names, parted by spaces, in a section.
Mark = Callable[[object, str, str, str], None]


def unused_keys(config: Config) -> dict[str, str]:
    """Keys that another setting leaves without effect, each with the reason."""
    data, trainer = config.data, config.trainer
    workers = config.actor_rollout_ref
    actor = workers.actor
    idle = {"eval": "only trainer.main_eval reads it"}

    def mark(condition: object, reason: str, section: str, names: str) -> None:
        if condition:
            idle.update({f"{section}.{name}": reason for name in names.split()})

    pass_keys = "log_prob_micro_batch_size_per_gpu log_prob_use_dynamic_bsz log_prob_max_token_len_per_gpu"
    mark(actor.use_dynamic_bsz, "use_dynamic_bsz is on", ACTOR, "ppo_micro_batch_size_per_gpu")
    critic = config.critic
    has_critic = config.may_have_critic
    tokens_read = not actor.micro_batch_size
    tokens_read |= has_critic and not (critic.micro_batch_size(actor) or critic.ppo_max_token_len_per_gpu)
    for section, scoring in config.scoring_passes.items():
        by_count = scoring.micro_batch_size(actor)
        mark(not by_count, "the pass goes by tokens", section, "log_prob_micro_batch_size_per_gpu")
        mark(by_count, "the pass goes by a number of responses", section, "log_prob_max_token_len_per_gpu")
        tokens_read |= not by_count and scoring.log_prob_max_token_len_per_gpu is None
    mark(not tokens_read, "passes go by a number of responses", ACTOR, "ppo_max_token_len_per_gpu")
    one_mini_batch = actor.ppo_mini_batch_size == data.train_batch_size
    mark(ROLLOUT not in config.scoring_passes, "the old log-probs need no pass", ROLLOUT, pass_keys)
    mark(
        one_mini_batch and not (has_critic and critic.ppo_mini_batch_size),
        "a step has one mini-batch",
        ACTOR,
        "shuffle",
    )
    mark(not actor.use_kl_loss, "use_kl_loss is off", ACTOR, "kl_loss_coef kl_loss_type")
    mark(not config.has_reference, "there is no KL term", REF, f"{pass_keys} use_torch_compile fsdp_config")
    lora = workers.model
    mark(not lora.uses_lora, "LoRA is off", MODEL, "lora_alpha target_modules exclude_modules")
    mark(lora.lora_adapter_path, "the adapter brings its own", MODEL, "target_modules exclude_modules")
    mark(
        lora.uses_lora,
        "the reference is the actor without its training",
        REF,
        "use_torch_compile fsdp_config",
    )
    for section, fsdp, names in (
        (f"{ACTOR}.fsdp_config", actor.fsdp_config, "param_offload optimizer_offload"),
        (f"{REF}.fsdp_config", workers.ref.fsdp_config, "param_offload"),
        ("critic.fsdp", critic.fsdp, "param_offload optimizer_offload"),
    ):
        mark(fsdp.offload_policy, "offload_policy already keeps all on the host", section, names)
    mark(None not in (actor.clip_ratio_low, actor.clip_ratio_high), "both sides are set", ACTOR, "clip_ratio")
    mark(
        one_mini_batch
        and actor.ppo_epochs == 1
        and not config.algorithm.rollout_correction.bypass_mode
        and not actor.policy_loss.path,
        "the ratio is always 1 with one update a step",
        ACTOR,
        "clip_ratio clip_ratio_low clip_ratio_high clip_ratio_c",
    )
    unscaled = "seq-mean-token-sum-norm" not in (actor.loss_agg_mode, has_critic and critic.loss_agg_mode)
    mark(unscaled, f"loss_agg_mode is {actor.loss_agg_mode}", ACTOR, "loss_scale_factor")
    for section, optim in ((f"{ACTOR}.optim", actor.optim), ("critic.optim", config.critic.optim)):
        mark(
            optim.lr_scheduler_type == "constant",
            "the schedule is constant",
            section,
            "min_lr_ratio num_cycles",
        )
        mark((optim.lr_warmup_steps or 0) > 0, "lr_warmup_steps is set", section, "lr_warmup_steps_ratio")
    mark(
        not config.algorithm.norm_adv_by_std_in_grpo, "advantages are not divided", "algorithm", "adv_epsilon"
    )

    mark(data.filter_overlong_prompts, "overlong prompts are dropped", "data", "truncation")
    mark(trainer.save_freq < 1, "trainer.save_freq is off", "trainer", "max_actor_ckpt_to_keep")
    whole_model = "hf_model" in actor.checkpoint.save_contents
    mark(whole_model and not trainer.saves_checkpoints, "no checkpoints are saved", ACTOR, "checkpoint")
    mark(not data.shuffle, "data.shuffle is off", "data", "seed")
    mark(trainer.total_training_steps, "total_training_steps is set", "trainer", "total_epochs")
    writes = "save_final_model rollout_data_dir save_freq save_interval_minutes"
    mark(trainer.val_only, "val_only is on", "trainer", writes)
    mark(
        trainer.resume_mode != "resume_path",
        f"resume_mode is {trainer.resume_mode}",
        "trainer",
        "resume_from_path",
    )
    sampling, section = workers.rollout.val_kwargs, f"{ROLLOUT}.val_kwargs"
    mark(sampling.temperature == 0, "the validation temperature is 0", section, "do_sample top_p top_k min_p")
    mark(not sampling.do_sample, "val_kwargs.do_sample is off", section, "temperature top_p top_k min_p")
    never = not config.validates
    mark(never, "no validation runs", "data", "val_files val_max_samples")
    mark(never, "no validation runs", section, "n do_sample temperature top_p top_k min_p")
    mark(never, "no validation runs", "trainer", "log_val_generations validation_data_dir")
    mark(trainer.val_before_train and not data.val_files, "no validation runs", "trainer", "val_before_train")

    _mark_algorithm(config, mark)
    _mark_dataflow(config, mark)
    _mark_rewards(config, mark)
    return idle


def _mark_algorithm(config: Config, mark: Mark) -> None:
    algorithm, actor, critic = config.algorithm, config.actor_rollout_ref.actor, config.critic
    if not algorithm.adv_estimator_path:
        reads = inspect.signature(ESTIMATORS[algorithm.adv_estimator]).parameters
        reason = f"{algorithm.adv_estimator} does not read it"
        keys = {
            "gamma": "gamma",
            "lam": "lam",
            "epsilon": "adv_epsilon",
            "normalize_by_std": "norm_adv_by_std_in_grpo",
        }
        mark(True, reason, "algorithm", " ".join(key for name, key in keys.items() if name not in reads))
        mark(True, "no estimator's file is set", "algorithm", "adv_estimator_kwargs")
        sections = " ".join(name for name in type(critic).model_fields if name != "enable")
        mark("values" not in reads, f"{algorithm.adv_estimator} has no critic", "critic", sections)
        mark("values" not in reads, f"{algorithm.adv_estimator} has no critic", "trainer", "critic_warmup")
        by_count = critic.micro_batch_size(actor)
        other = "ppo_max_token_len_per_gpu" if by_count else "ppo_micro_batch_size_per_gpu"
        mark(
            "values" in reads, f"the critic goes by {'responses' if by_count else 'tokens'}", "critic", other
        )
    loss = actor.policy_loss
    mark(not loss.path, "no loss's file is set", f"{ACTOR}.policy_loss", "kwargs")
    mark(
        not loss.path and loss.loss_mode != "vanilla",
        f"{loss.loss_mode} has no dual clip",
        ACTOR,
        "clip_ratio_c",
    )
    mark(
        algorithm.kl_ctrl.type == "fixed" and algorithm.use_kl_in_reward,
        "the controller is fixed",
        "algorithm.kl_ctrl",
        "horizon target_kl",
    )
    mark(not algorithm.use_kl_in_reward, "there is no KL in the reward", "algorithm", "kl_penalty kl_ctrl")
    section = "algorithm.rollout_correction"
    mark(
        not config.importance_level,
        "there are no importance weights",
        section,
        "rollout_is_threshold rollout_is_batch_normalize",
    )
    mark(algorithm.rollout_correction.bypass_mode, "bypass_mode is on", section, "rollout_is")


def _mark_dataflow(config: Config, mark: Mark) -> None:
    rollout, group_filter = config.actor_rollout_ref.rollout, config.algorithm.filter_groups
    section = "algorithm.filter_groups"
    mark(group_filter.path, "a function of your own filters", section, "metric")
    mark(not group_filter.path, "no filter's file is set", section, "name kwargs")
    mark(
        not group_filter.enable,
        "groups are not filtered",
        section,
        "metric max_num_gen_batches path name kwargs",
    )
    mark(not group_filter.enable, "groups are not filtered", "data", "gen_batch_size")
    mark(
        not config.has_rollout_pool,
        "sampling has no devices of its own in this run",
        ROLLOUT,
        "nnodes n_gpus_per_node",
    )
    mark(config.has_rollout_pool, "the sampler has devices of its own", ROLLOUT, "free_cache_engine")
    engine = " ".join(name for name in Engine.model_fields if name not in ("name", "dtype", "max_num_seqs"))
    mark(rollout.server_url, "the server has its own settings", ROLLOUT, engine)
    mark(not rollout.server_url, "no server samples", ROLLOUT, "max_server_outage")
    on_policy = config.is_colocated and not rollout.partial_rollout
    mark(on_policy, "a hybrid engine without partial_rollout is never behind", ROLLOUT, "max_staleness")
    mark(config.overlap_obstacle, str(config.overlap_obstacle), "trainer", "overlap_stages")


def _mark_rewards(config: Config, mark: Mark) -> None:
    reward = config.reward
    for section, source in reward.by_section.items():
        _mark_source(section, source, mark)
    own = "custom_reward_function reward_model remote polar"
    mark(reward.sources, "reward.sources gives the reward", "reward", own)
    pooled = any(
        source.custom_reward_function.path or not source.reward_model.enable
        for source in reward.by_section.values()
    )
    mark(not pooled, "only models give the reward", "reward", "num_workers timeout")
    has_function = any(source.custom_reward_function.path for source in reward.by_section.values())
    mark(not has_function, "no function gives the reward", "reward", "max_concurrency")
    mark(reward.on_failure == "stop", "a failure stops the run", "reward", "max_failure_ratio")
    off = not reward.reward_kwargs.overlong_buffer_cfg.enable
    mark(off, "there is no overlong penalty", "reward.reward_kwargs", "max_resp_len")
    mark(
        off,
        "there is no overlong penalty",
        "reward.reward_kwargs.overlong_buffer_cfg",
        "len penalty_factor log",
    )


def _mark_source(section: str, source: Source, mark: Mark) -> None:
    function, model, key = source.custom_reward_function, source.reward_model, f"{section}.reward_model"
    mark(
        not function.path,
        "no function's path is set",
        f"{section}.custom_reward_function",
        "name reward_kwargs",
    )
    mark(
        source.reward_manager.name == "batch" and not function.path,
        "no function's path is set",
        section,
        "reward_manager",
    )
    mark(function.path or model.enable, "a function or a model gives the reward", section, "rule")
    placement, is_polar = (
        "enable_resource_pool nnodes n_gpus_per_node rollout",
        model.enable and model.type == "polar",
    )
    mark(not is_polar, "the source is not POLAR", section, "polar remote.sanity_check")
    mark(
        not source.remote.url,
        "no server's url is set",
        f"{section}.remote",
        "server_type model timeout max_retries max_outage batch_size max_concurrency token_env",
    )
    mark(is_polar, f"POLAR has one output, and {section}.polar.max_length", key, "label max_length")
    if not model.enable:
        mark(
            True,
            f"{key}.enable is off",
            key,
            f"type model_path trust_remote_code label max_length {placement}",
        )
    elif source.remote.url:
        mark(True, "a server runs the model", key, placement)
    else:
        on_vllm = "gpu_memory_utilization tensor_model_parallel_size enforce_eager enable_chunked_prefill"
        on_vllm += " enable_prefix_caching max_model_len engine_kwargs"
        mark(model.rollout.name != "vllm", "only vLLM reads it", f"{key}.rollout", on_vllm)
        mark(
            not model.enable_resource_pool,
            "the model shares the trainer's devices",
            key,
            "nnodes n_gpus_per_node",
        )
        mark(
            model.enable_resource_pool,
            "the model has devices of its own",
            f"{key}.rollout",
            "free_cache_engine",
        )


def changed_but_unused(config: Config, keys: Iterable[str], reason: str) -> list[str]:
    """For keys that the machine or the model, and not another key, leaves without effect."""
    values = flatten(config.model_dump())
    changed = [key for key in keys if values[key] != defaults()[key]]
    return [f"No effect, as {reason}: {', '.join(changed)}"] if changed else []
