"""What can be wrong between keys that are each valid."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from trainer.algorithms.advantages import ESTIMATORS, NEED_SEVERAL_RESPONSES
from trainer.algorithms.policy_losses import LOSSES
from trainer.config import judge_checks
from trainer.config.keys import ACTOR, ROLLOUT, shown
from trainer.config.reward_schema import RewardModel
from trainer.config.schema import Config


def conflicts(config: Config) -> Iterator[str]:
    """Settings that cannot run."""
    data, actor, trainer = config.data, config.actor_rollout_ref.actor, config.trainer
    if actor.ppo_mini_batch_size > data.train_batch_size and not trainer.val_only:
        yield (
            f"{ACTOR}.ppo_mini_batch_size={actor.ppo_mini_batch_size} is more than "
            f"data.train_batch_size={data.train_batch_size}. Both count prompts: set it to "
            f"{data.train_batch_size} for one update a step, or lower for several."
        )
    if data.val_files and data.val_fraction:
        yield "data.val_files and data.val_fraction each give rows to validate on. Set one of them to null."
    if not data.has_validation_rows:
        remedy = "Set data.val_files, or hold out a share of the training rows with data.val_fraction."
        if trainer.test_freq > 0:
            yield f"trainer.test_freq={trainer.test_freq} needs rows to validate on. {remedy}"
        if trainer.val_only:
            yield f"trainer.val_only=true needs rows to validate on. {remedy}"
    if trainer.resume_mode == "resume_path" and not trainer.resume_from_path:
        yield "trainer.resume_mode=resume_path needs a checkpoint. Set trainer.resume_from_path."
    roles = config.actor_rollout_ref
    if config.global_profiler.steps and roles.rollout.profiler.enable and roles.rollout.server_url:
        yield f"{ROLLOUT}.profiler cannot record a server. Turn it off, and use vLLM's own profiler."
    yield from _reward_conflicts(config)
    yield from judge_checks.conflicts(config)
    yield from _algorithm_conflicts(config)
    yield from _estimator_conflicts(config)
    yield from _loss_conflicts(config)
    yield from _dataflow_conflicts(config)
    if config.is_continuous:
        yield from _continuous_conflicts(config)
    dumps = [Path(path).resolve() for path in (trainer.rollout_data_dir, trainer.validation_data_dir) if path]
    if len(set(dumps)) < len(dumps):
        yield (
            "trainer.rollout_data_dir and trainer.validation_data_dir are one folder, where their files "
            "would overwrite each other. Give each a folder."
        )


def _reward_conflicts(config: Config) -> Iterator[str]:
    reward = config.reward
    for section, source in reward.by_section.items():
        model, key = source.reward_model, f"{section}.reward_model"
        if model.enable and not model.model_path:
            yield f"{key}.enable=true needs a model. Set {key}.model_path."
        # Otherwise the rules would score in the model's place.
        names_model = source.remote.url or (reward.sources and model.model_path)
        if names_model and not (model.enable or source.judge.has_rubric):
            yield f"{section} names a server or a model, but {key}.enable is off. Set it to true."
    short_form = {
        "reward.rule": reward.rule,
        "reward.custom_reward_function.path": reward.custom_reward_function.path,
        "reward.reward_model.enable": reward.reward_model.enable,
    }
    for key in (key for key, value in short_form.items() if value and reward.sources):
        yield f"{key} is the short form for a single source. Move it under a name in reward.sources."
    for section, placed in config.reward_models.items():
        yield from _placement_conflicts(config, section, placed)
    buffer, limit = reward.reward_kwargs.overlong_buffer_cfg, config.overlong_limit
    if buffer.enable and not 0 < buffer.len <= min(limit, config.data.max_response_length):
        yield (
            f"reward.reward_kwargs.overlong_buffer_cfg.len={buffer.len} must be at least 1, and within both "
            f"data.max_response_length={config.data.max_response_length} and "
            "reward.reward_kwargs.max_resp_len. A longer buffer would penalise every response."
        )


def _not_built_in(setting: str, choices: Iterable[str], path_key: str) -> str:
    return f"{setting} is not built in. Choose from {', '.join(choices)}, or name its file in {path_key}."


def _algorithm_conflicts(config: Config) -> Iterator[str]:
    algorithm, workers, batch = config.algorithm, config.actor_rollout_ref, config.data.train_batch_size
    loss, control = workers.actor.policy_loss, algorithm.kl_ctrl
    if not algorithm.adv_estimator_path and algorithm.adv_estimator not in ESTIMATORS:
        key = "algorithm.adv_estimator"
        yield _not_built_in(f"{key}={algorithm.adv_estimator}", ESTIMATORS, f"{key}_path")
    if not loss.path and loss.loss_mode not in LOSSES:
        key = f"{ACTOR}.policy_loss"
        yield _not_built_in(f"{key}.loss_mode={loss.loss_mode}", LOSSES, f"{key}.path")
    responses = batch * workers.rollout.n
    if algorithm.use_kl_in_reward and control.type == "adaptive" and control.horizon <= responses / 5:
        yield (
            f"algorithm.kl_ctrl.horizon={control.horizon:g} must be above {responses / 5:g}, a fifth of a "
            f"step's {responses} responses. Otherwise one step could make the KL's weight zero or negative."
        )
    if algorithm.mask_truncated_responses and workers.rollout.ignore_eos:
        yield (
            f"{ROLLOUT}.ignore_eos=true truncates every response, so algorithm.mask_truncated_responses=true "
            "would leave nothing to train on. Turn one off."
        )


def _estimator_conflicts(config: Config) -> Iterator[str]:
    algorithm = config.algorithm
    if algorithm.adv_estimator_path:
        return
    setting = f"algorithm.adv_estimator={algorithm.adv_estimator}"
    is_alone = config.actor_rollout_ref.rollout.n == 1 and not config.trainer.val_only
    if algorithm.adv_estimator in NEED_SEVERAL_RESPONSES and is_alone:
        yield f"{setting} gives a group of one no advantage. Set {ROLLOUT}.n to 2 or more."
    if algorithm.reads_sum_pi_squared and algorithm.rollout_correction.bypass_mode:
        yield f"{setting} needs the actor's old log-probs. Turn algorithm.rollout_correction.bypass_mode off."
    names, weights = algorithm.gdpo_reward_keys, algorithm.gdpo_reward_weights
    if algorithm.adv_estimator == "gdpo" and (not names or len(set(names)) < len(names)):
        yield f"{setting} needs algorithm.gdpo_reward_keys: the reward's components, each named once."
    elif algorithm.adv_estimator == "gdpo" and len(weights) not in (0, len(names)):
        yield f"algorithm.gdpo_reward_weights needs one weight for each of the {len(names)} gdpo_reward_keys."


def _loss_conflicts(config: Config) -> Iterator[str]:
    loss, key = config.actor_rollout_ref.actor.policy_loss, f"{ACTOR}.policy_loss"
    correction, section = config.algorithm.rollout_correction, "algorithm.rollout_correction"
    if not loss.path and loss.loss_mode == "dro" and loss.dro_beta is None:
        yield f"{key}.loss_mode=dro needs the weight of its penalty. Set {key}.dro_beta."
    if not loss.path and loss.loss_mode == "clip_cov" and loss.clip_cov_lb >= loss.clip_cov_ub:
        yield f"{key}.clip_cov_lb must be below clip_cov_ub, or no token is ever clipped."
    if correction.reinforces and (loss.path or loss.loss_mode not in ("vanilla", "gpg")):
        yield f"{section}.loss_type=reinforce and {key}.loss_mode={loss.loss_mode} are two losses. Keep one."
    try:
        correction.criteria()
    except ValueError as error:
        yield (
            f"{section}.rollout_rs={correction.rollout_rs} with rollout_rs_threshold="
            f"{shown(correction.rollout_rs_threshold)}: {error}."
        )


def _dataflow_conflicts(config: Config) -> Iterator[str]:
    rollout, group_filter = config.actor_rollout_ref.rollout, config.algorithm.filter_groups
    if group_filter.enable and not (group_filter.metric or group_filter.path):
        key = "algorithm.filter_groups"
        yield f"{key}.enable=true needs {key}.metric, such as acc, or its path."
    batch, rounds = config.data.train_batch_size, group_filter.max_num_gen_batches
    most_groups = rounds * (config.data.gen_batch_size or batch)
    if group_filter.enable and rounds > 0 and most_groups < batch:
        yield (
            f"algorithm.filter_groups.max_num_gen_batches={rounds} rounds of data.gen_batch_size="
            f"{config.data.gen_batch_size} cannot fill data.train_batch_size={batch}. Raise one of them."
        )
    if rollout.partial_rollout and not rollout.max_staleness:
        yield (
            f"{ROLLOUT}.partial_rollout=true trains on tokens from earlier steps. "
            f"Set {ROLLOUT}.max_staleness to 1 or more."
        )
    if config.has_rollout_pool and not (rollout.nnodes and rollout.n_gpus_per_node):
        yield (
            f"actor_rollout_ref.hybrid_engine=false needs devices to sample on. Set {ROLLOUT}.nnodes and "
            f"{ROLLOUT}.n_gpus_per_node, or {ROLLOUT}.server_url."
        )
    if rollout.server_url and rollout.name == "torch":
        yield f"{ROLLOUT}.server_url is for a vLLM server. Remove {ROLLOUT}.name=torch."


def _continuous_conflicts(config: Config) -> Iterator[str]:
    setting = f"{ROLLOUT}.scheduling=continuous"
    if config.is_colocated:
        yield (
            f"{setting} needs engines on devices of their own. Set actor_rollout_ref.hybrid_engine=false "
            f"with {ROLLOUT}.nnodes and {ROLLOUT}.n_gpus_per_node, or set {ROLLOUT}.server_url."
        )
    if not config.actor_rollout_ref.rollout.max_staleness:
        yield (
            f"{setting} trains on tokens from earlier steps. Set {ROLLOUT}.max_staleness to 1 or more: "
            "2 to 4 is usual."
        )
    for section, source in config.reward.by_section.items():
        if source.is_batched:
            yield (
                f"{setting} scores groups before their batch is known, but the function in {section} is "
                "batched, and must get a whole batch. Score one response a call, or use lock_step."
            )


def _placement_conflicts(config: Config, section: str, model: RewardModel) -> Iterator[str]:
    rollout = config.actor_rollout_ref.rollout
    if model.enable_resource_pool:
        if not (model.nnodes and model.n_gpus_per_node):
            yield f"{section}.enable_resource_pool=true needs devices. Set its nnodes and n_gpus_per_node."
    elif config.is_colocated and rollout.name == model.rollout.name == "vllm":
        shares = rollout.gpu_memory_utilization + model.rollout.gpu_memory_utilization
        for name, engine in ((ROLLOUT, rollout), (f"{section}.rollout", model.rollout)):
            if shares > 1 and not engine.free_cache_engine:
                yield (
                    f"With {name}.free_cache_engine=false, rollout and reward model are awake together, and "
                    f"their gpu_memory_utilization adds up to {shares:g}. Lower it, or let both sleep."
                )


def algorithm_warnings(config: Config) -> Iterator[str]:
    """Settings that run, but are unlikely to learn."""
    actor, rollout = config.actor_rollout_ref.actor, config.actor_rollout_ref.rollout
    if config.ray_kwargs.starts_workers_through_uv:
        key = "ray_kwargs.ray_init.runtime_env.py_executable"
        yield f"No effect, as workers need no command of their own under uv: {key}"
    if config.trainer.val_only:
        return
    aborts = rollout.oversample_ratio or config.algorithm.filter_groups.enable or config.is_continuous
    if rollout.partial_rollout and not aborts:
        yield f"{ROLLOUT}.partial_rollout=true has nothing to abort. Set {ROLLOUT}.oversample_ratio above 0."
    if rollout.n == 1 and config.algorithm.filter_groups.enable and not config.algorithm.filter_groups.path:
        yield f"With {ROLLOUT}.n=1, algorithm.filter_groups has nothing to compare and keeps every group."
    never_stops = rollout.ignore_eos and not (rollout.stop or rollout.stop_token_ids)
    if never_stops and config.reward.missing_eos_penalty:
        yield f"With {ROLLOUT}.ignore_eos=true, reward.missing_eos_penalty falls on every response alike."
    reward, algorithm = config.reward, config.algorithm
    has_penalty = reward.missing_eos_penalty or reward.reward_kwargs.overlong_buffer_cfg.enable
    if algorithm.adv_estimator == "gdpo" and (has_penalty or algorithm.use_kl_in_reward):
        yield "gdpo reads only algorithm.gdpo_reward_keys, so a penalty on the score teaches nothing."
    yield from judge_checks.warnings(config)
    if rollout.top_k == 1:
        yield f"{ROLLOUT}.top_k=1 makes all responses of a group equal, so nothing can be learnt. Raise it."
    if rollout.min_p == 1:
        yield f"{ROLLOUT}.min_p=1 makes all responses of a group equal, so nothing can be learnt. Lower it."
    if actor.optim.lr == 0:
        yield f"{ACTOR}.optim.lr=0, so the model will not change."
    if actor.fsdp_config.model_dtype == "bfloat16":
        yield f"With {ACTOR}.fsdp_config.model_dtype=bfloat16, small updates vanish. Prefer float32."
