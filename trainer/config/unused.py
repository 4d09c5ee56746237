"""Find the keys that the other settings leave without effect, so that a user who sets one is warned."""

import inspect
from collections.abc import Callable, Iterable

from trainer.algorithms.advantages import ESTIMATORS
from trainer.algorithms.policy_losses import LOSSES
from trainer.config import judge_checks
from trainer.config.distillation_checks import mark_unused_in_distillation
from trainer.config.fields import Engine
from trainer.config.keys import ACTOR, MODEL, REF, ROLLOUT, defaults, flatten
from trainer.config.model_schema import Critic, ScoringPass
from trainer.config.reward_schema import Source
from trainer.config.schema import Config

# mark(condition, reason, section, names): if the condition holds, these space-separated keys are unused.
Mark = Callable[[object, str, str, str], None]
_KEYS_OF_A_LOSS = {
    "sapo": "tau_pos tau_neg",
    "dro": "policy_loss.dro_beta",
    "clip_cov": "policy_loss.clip_cov_ratio policy_loss.clip_cov_lb policy_loss.clip_cov_ub",
    "kl_cov": "policy_loss.kl_cov_ratio policy_loss.ppo_kl_coef",
}


def unused_keys(config: Config) -> dict[str, str]:
    """Map each unused key or section to the reason. Where two reasons apply, the later one is kept."""
    reasons = {"eval": "only trainer.main_eval reads it"}

    def mark(condition: object, reason: str, section: str, names: str) -> None:
        if condition:
            reasons.update({f"{section}.{name}": reason for name in names.split()})

    for mark_part in (
        _micro_batches,
        _models,
        _updates,
        _trainer,
        _algorithm,
        _dataflow,
        _rewards,
        _profiler,
    ):
        mark_part(config, mark)
    judge_checks.mark_unused(config, mark)
    mark_unused_in_distillation(config, mark)
    return reasons


def _micro_batches(config: Config, mark: Mark) -> None:
    actor, critic = config.actor_rollout_ref.actor, config.critic
    mark(actor.use_dynamic_bsz, "use_dynamic_bsz is on", ACTOR, "ppo_micro_batch_size_per_gpu")
    # A role without a token budget inherits the actor's.
    critic_inherits = not (critic.micro_batch_size(actor) or critic.ppo_max_token_len_per_gpu)
    budget_is_read = not actor.micro_batch_size or (config.may_have_critic and critic_inherits)
    for section, scoring in config.scoring_passes.items():
        by_count = scoring.micro_batch_size(actor)
        mark(not by_count, "the pass goes by tokens", section, "log_prob_micro_batch_size_per_gpu")
        mark(by_count, "the pass goes by a number of responses", section, "log_prob_max_token_len_per_gpu")
        budget_is_read |= not by_count and scoring.log_prob_max_token_len_per_gpu is None
    mark(not budget_is_read, "passes go by a number of responses", ACTOR, "ppo_max_token_len_per_gpu")
    scoring_keys = " ".join(ScoringPass.model_fields)
    mark(ROLLOUT not in config.scoring_passes, "the old log-probs need no pass", ROLLOUT, scoring_keys)
    mark(not config.has_reference, "there is no KL term", REF, scoring_keys)


def _models(config: Config, mark: Mark) -> None:
    roles = config.actor_rollout_ref
    model, placement = roles.model, "use_torch_compile fsdp_config"
    mark(not config.has_reference, "there is no KL term", REF, placement)
    mark(not model.uses_lora, "LoRA is off", MODEL, "lora_alpha target_modules exclude_modules")
    mark(model.lora_adapter_path, "the adapter lists its layers", MODEL, "target_modules exclude_modules")
    mark(model.uses_lora, "the reference is the actor without its training", REF, placement)
    for section, fsdp, names in (
        (f"{ACTOR}.fsdp_config", roles.actor.fsdp_config, "param_offload optimizer_offload"),
        (f"{REF}.fsdp_config", roles.ref.fsdp_config, "param_offload"),
        ("critic.fsdp", config.critic.fsdp, "param_offload optimizer_offload"),
    ):
        mark(fsdp.offload_policy, "offload_policy already keeps all on the host", section, names)


def _updates(config: Config, mark: Mark) -> None:
    actor, critic, has_critic = config.actor_rollout_ref.actor, config.critic, config.may_have_critic
    one_mini_batch = actor.ppo_mini_batch_size == config.data.train_batch_size
    critic_splits = has_critic and critic.ppo_mini_batch_size
    mark(one_mini_batch and not critic_splits, "a step has one mini-batch", ACTOR, "shuffle")
    mark(not actor.use_kl_loss, "use_kl_loss is off", ACTOR, "kl_loss_coef kl_loss_type")
    mark(None not in (actor.clip_ratio_low, actor.clip_ratio_high), "both sides are set", ACTOR, "clip_ratio")
    loss, clips = actor.policy_loss, "clip_ratio clip_ratio_low clip_ratio_high clip_ratio_c"
    if not loss.path:
        # Unlike these, clip_cov changes the gradient at a ratio of 1.
        off_one = " ".join([clips, *(_KEYS_OF_A_LOSS[name] for name in ("sapo", "dro", "kl_cov"))])
        mark(config.ratio_is_always_one, "the ratio is always 1 with one update a step", ACTOR, off_one)
        has_dual_clip = config.loss_mode in ("vanilla", "dppo_tv", "dppo_kl")
        mark(not has_dual_clip, f"{config.loss_mode} has no dual clip", ACTOR, "clip_ratio_c")
        has_clip = "clipping" in inspect.signature(LOSSES[config.loss_mode]).parameters
        mark(not has_clip, f"{config.loss_mode} does not clip", ACTOR, clips)
        mark(True, "no loss's file is set", f"{ACTOR}.policy_loss", "kwargs")
    for name, keys in _KEYS_OF_A_LOSS.items():
        mark(loss.path or loss.loss_mode != name, f"the loss is not {name}", ACTOR, keys)
    unscaled = "seq-mean-token-sum-norm" not in (actor.loss_agg_mode, has_critic and critic.loss_agg_mode)
    mark(unscaled, f"loss_agg_mode is {actor.loss_agg_mode}", ACTOR, "loss_scale_factor")
    for section, optim in ((f"{ACTOR}.optim", actor.optim), ("critic.optim", critic.optim)):
        is_constant = optim.lr_scheduler_type == "constant"
        mark(is_constant, "the schedule is constant", section, "min_lr_ratio num_cycles")
        mark((optim.lr_warmup_steps or 0) > 0, "lr_warmup_steps is set", section, "lr_warmup_steps_ratio")


def _trainer(config: Config, mark: Mark) -> None:
    data, trainer, roles = config.data, config.trainer, config.actor_rollout_ref
    mark(data.filter_overlong_prompts, "overlong prompts are dropped", "data", "truncation")
    mark(trainer.save_freq < 1, "trainer.save_freq is off", "trainer", "max_actor_ckpt_to_keep")
    whole_model = "hf_model" in roles.actor.checkpoint.save_contents
    mark(whole_model and not trainer.saves_checkpoints, "no checkpoints are saved", ACTOR, "checkpoint")
    mark(not data.shuffle, "data.shuffle is off", "data", "seed")
    mark(trainer.total_training_steps, "total_training_steps is set", "trainer", "total_epochs")
    writes = "save_final_model rollout_data_dir save_freq save_interval_minutes"
    mark(trainer.val_only, "val_only is on", "trainer", writes)
    mode = trainer.resume_mode
    mark(mode != "resume_path", f"resume_mode is {mode}", "trainer", "resume_from_path")
    sampling, section = roles.rollout.val_kwargs, f"{ROLLOUT}.val_kwargs"
    mark(sampling.temperature == 0, "the validation temperature is 0", section, "do_sample top_p top_k min_p")
    mark(not sampling.do_sample, "val_kwargs.do_sample is off", section, "temperature top_p top_k min_p")
    never = not config.validates
    mark(never, "no validation runs", "data", "val_files val_max_samples")
    mark(never, "no validation runs", section, "n do_sample temperature top_p top_k min_p")
    mark(never, "no validation runs", "trainer", "log_val_generations validation_data_dir")
    mark(
        trainer.val_before_train and not data.has_validation_rows,
        "no validation runs",
        "trainer",
        "val_before_train",
    )


def _algorithm(config: Config, mark: Mark) -> None:
    algorithm, estimator = config.algorithm, config.algorithm.adv_estimator
    mark(not algorithm.norm_adv_by_std_in_grpo, "advantages are not divided", "algorithm", "adv_epsilon")
    if not algorithm.adv_estimator_path:
        reads = inspect.signature(ESTIMATORS[estimator]).parameters
        keys = {"epsilon": "adv_epsilon", "normalize_by_std": "norm_adv_by_std_in_grpo"}
        for name in ("gamma", "lam", *keys):
            mark(name not in reads, f"{estimator} does not read it", "algorithm", keys.get(name, name))
        mark(True, "no estimator's file is set", "algorithm", "adv_estimator_kwargs")
        critic_keys = " ".join(name for name in Critic.model_fields if name != "enable")
        mark("values" not in reads, f"{estimator} has no critic", "critic", critic_keys)
        mark("values" not in reads, f"{estimator} has no critic", "trainer", "critic_warmup")
        if "values" in reads:
            by_count = config.critic.micro_batch_size(config.actor_rollout_ref.actor)
            mark(by_count, "the critic goes by responses", "critic", "ppo_max_token_len_per_gpu")
            mark(not by_count, "the critic goes by tokens", "critic", "ppo_micro_batch_size_per_gpu")
    is_fixed = algorithm.use_kl_in_reward and algorithm.kl_ctrl.type == "fixed"
    mark(is_fixed, "the controller is fixed", "algorithm.kl_ctrl", "horizon target_kl")
    mark(not algorithm.use_kl_in_reward, "there is no KL in the reward", "algorithm", "kl_penalty kl_ctrl")
    section, weight_keys = "algorithm.rollout_correction", "rollout_is_threshold rollout_is_batch_normalize"
    mark(not config.importance_level, "there are no importance weights", section, weight_keys)
    correction = algorithm.rollout_correction
    mark(correction.bypass_mode and not correction.reinforces, "bypass_mode is on", section, "rollout_is")
    mark(not correction.bypass_mode, "bypass_mode is off", section, "loss_type")
    mark(not correction.rollout_rs, "rollout_rs is off", section, "rollout_rs_threshold")
    is_gdpo = estimator == "gdpo" and not algorithm.adv_estimator_path
    mark(not is_gdpo, "the estimator is not gdpo", "algorithm", "gdpo_reward_keys gdpo_reward_weights")
    mark(algorithm.pf_ppo.reweight_method != "pow", "the method is not pow", "algorithm.pf_ppo", "weight_pow")
    mark(not algorithm.use_pf_ppo, "use_pf_ppo is off", "algorithm", "pf_ppo")
    mark(estimator != "gae", "only gae resamples", "algorithm", "use_pf_ppo pf_ppo")


def _dataflow(config: Config, mark: Mark) -> None:
    rollout, group_filter = config.actor_rollout_ref.rollout, config.algorithm.filter_groups
    section, unfiltered = "algorithm.filter_groups", not group_filter.enable
    mark(group_filter.path, "your function filters the groups", section, "metric")
    mark(not group_filter.path, "no filter's file is set", section, "name kwargs")
    mark(unfiltered, "groups are not filtered", section, "metric max_num_gen_batches path name kwargs")
    mark(unfiltered, "groups are not filtered", "data", "gen_batch_size")
    has_pool = config.has_rollout_pool
    mark(not has_pool, "this run has no separate rollout devices", ROLLOUT, "nnodes n_gpus_per_node")
    mark(has_pool, "the rollout engine has separate devices", ROLLOUT, "free_cache_engine")
    engine = " ".join(name for name in Engine.model_fields if name not in ("name", "dtype", "max_num_seqs"))
    mark(rollout.server_url, "the server's settings apply", ROLLOUT, engine)
    mark(not rollout.server_url, "there is no rollout server", ROLLOUT, "max_server_outage")
    on_policy = config.is_colocated and not rollout.partial_rollout
    mark(on_policy, "a colocated engine without partial_rollout is never stale", ROLLOUT, "max_staleness")
    mark(config.is_continuous, "scheduling is continuous", ROLLOUT, "oversample_ratio partial_rollout")
    mark(config.overlap_obstacle, str(config.overlap_obstacle), "trainer", "overlap_stages")


def _profiler(config: Config, mark: Mark) -> None:
    actor, rollout = config.actor_rollout_ref.actor.profiler, config.actor_rollout_ref.rollout.profiler
    trace, section = actor.tool_config.torch, f"{ACTOR}.profiler.tool_config.torch.schedule"
    has_cycles = trace.discrete and trace.schedule.active > 0
    mark(not has_cycles, "they need discrete and active", section, "skip_first wait warmup repeat")
    for role, keys in ((ACTOR, actor), (ROLLOUT, rollout)):
        mark(keys.all_ranks, "all_ranks is on", f"{role}.profiler", "ranks")
        mark(not keys.enable, "that profiler is off", f"{role}.profiler", "ranks all_ranks tool_config")
        mark(
            keys.enable and not config.global_profiler.steps,
            "global_profiler.steps is empty",
            role,
            "profiler",
        )
    is_off = not (actor.enable or rollout.enable)
    mark(
        not config.global_profiler.steps,
        "global_profiler.steps is empty",
        "global_profiler",
        "tool save_path",
    )
    mark(
        is_off,
        "neither the actor's nor the rollout's profiler is on",
        "global_profiler",
        "tool steps save_path",
    )


def _rewards(config: Config, mark: Mark) -> None:
    reward, sources = config.reward, config.reward.by_section.values()
    for section, source in reward.by_section.items():
        _reward_source(section, source, mark)
    source_keys = "custom_reward_function reward_model remote polar"
    mark(reward.sources, "reward.sources defines the reward", "reward", source_keys)
    has_function = any(source.custom_reward_function.path for source in sources)
    only_models = not has_function and all(source.reward_model.enable for source in sources)
    mark(only_models, "only models compute the reward", "reward", "num_workers timeout")
    mark(not has_function, "no function computes the reward", "reward", "max_concurrency")
    mark(reward.on_failure == "stop", "a failure stops the run", "reward", "max_failure_ratio")
    off, section = not reward.reward_kwargs.overlong_buffer_cfg.enable, "reward.reward_kwargs"
    mark(off, "there is no overlong penalty", section, "max_resp_len")
    mark(off, "there is no overlong penalty", f"{section}.overlong_buffer_cfg", "len penalty_factor log")


def _reward_source(section: str, source: Source, mark: Mark) -> None:
    function, model, key = source.custom_reward_function, source.reward_model, f"{section}.reward_model"
    if not function.path:
        mark(True, "no function's path is set", f"{section}.custom_reward_function", "name reward_kwargs")
        mark(source.reward_manager.name == "batch", "no function's path is set", section, "reward_manager")
    mark(function.path or model.enable, "a function or a model computes the reward", section, "rule")
    is_polar = model.enable and model.type == "polar"
    mark(not is_polar, "the source is not POLAR", section, "polar remote.sanity_check")
    server_keys = "server_type model timeout max_retries max_outage batch_size max_concurrency token_env"
    mark(not source.remote.url, "no server's url is set", f"{section}.remote", server_keys)
    mark(is_polar, f"POLAR has one output, and {section}.polar.max_length", key, "label max_length")
    placement = "enable_resource_pool nnodes n_gpus_per_node rollout"
    if not model.enable:
        model_keys = f"type model_path trust_remote_code label max_length {placement}"
        mark(True, f"{key}.enable is off", key, model_keys)
    elif source.remote.url:
        mark(True, "a server runs the model", key, placement)
    else:
        on_vllm = "gpu_memory_utilization tensor_model_parallel_size enforce_eager enable_chunked_prefill"
        on_vllm += " enable_prefix_caching max_model_len engine_kwargs"
        mark(model.rollout.name != "vllm", "only vLLM reads it", f"{key}.rollout", on_vllm)
        has_pool = model.enable_resource_pool
        mark(not has_pool, "the model shares the trainer's devices", key, "nnodes n_gpus_per_node")
        mark(has_pool, "the model has separate devices", f"{key}.rollout", "free_cache_engine")


def changed_but_unused(config: Config, keys: Iterable[str], reason: str) -> list[str]:
    """Warn of those `keys` that the user changed, when the machine or the model leaves them unused."""
    values = flatten(config.model_dump())
    changed = [key for key in keys if values[key] != defaults()[key]]
    return [f"No effect, as {reason}: {', '.join(changed)}"] if changed else []
