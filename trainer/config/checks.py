"""What can be wrong between keys that are each valid."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from trainer.config.keys import ACTOR, MODEL, REF, REWARD_MODEL, ROLLOUT, defaults, flatten
from trainer.config.schema import Config, RewardModel


def conflicts(config: Config) -> Iterator[str]:
    """Settings that cannot run."""
    data, actor, trainer = config.data, config.actor_rollout_ref.actor, config.trainer
    function, model = config.reward.custom_reward_function, config.reward.reward_model
    if actor.ppo_mini_batch_size > data.train_batch_size and not trainer.val_only:
        yield (
            f"{ACTOR}.ppo_mini_batch_size={actor.ppo_mini_batch_size} is more than "
            f"data.train_batch_size={data.train_batch_size}. Both count prompts: set it to "
            f"{data.train_batch_size} for one update a step, or lower for several."
        )
    if not data.val_files:
        asked = {
            f"trainer.test_freq={trainer.test_freq}": trainer.test_freq > 0,
            "trainer.val_only=true": trainer.val_only,
        }
        yield from (f"{key} needs rows to validate on. Set data.val_files." for key in asked if asked[key])
    if trainer.resume_mode == "resume_path" and not trainer.resume_from_path:
        yield "trainer.resume_mode=resume_path needs a checkpoint. Set trainer.resume_from_path."
    if model.enable and not model.model_path:
        yield f"{REWARD_MODEL}.enable=true needs a model. Set {REWARD_MODEL}.model_path."
    if model.enable and function.path:
        yield (
            f"Both reward.custom_reward_function.path and {REWARD_MODEL}.enable are set, but a run has one "
            "reward. Remove one of them."
        )
    for section, placed in config.reward_models.items():
        yield from _placement_conflicts(config, section, placed)
    dumps = [Path(path).resolve() for path in (trainer.rollout_data_dir, trainer.validation_data_dir) if path]
    if len(set(dumps)) < len(dumps):
        yield (
            "trainer.rollout_data_dir and trainer.validation_data_dir are one folder, where their files "
            "would overwrite each other. Give each its own."
        )


def _placement_conflicts(config: Config, section: str, model: RewardModel) -> Iterator[str]:
    rollout = config.actor_rollout_ref.rollout
    if model.enable_resource_pool:
        if not model.nnodes * model.n_gpus_per_node:
            yield f"{section}.enable_resource_pool=true needs devices. Set its nnodes and n_gpus_per_node."
    elif rollout.name == model.rollout.name == "vllm":
        shares = rollout.gpu_memory_utilization + model.rollout.gpu_memory_utilization
        for name, engine in ((ROLLOUT, rollout), (f"{section}.rollout", model.rollout)):
            if shares > 1 and not engine.free_cache_engine:
                yield (
                    f"With {name}.free_cache_engine=false, sampler and reward model are awake together, and "
                    f"their gpu_memory_utilization adds up to {shares:g}. Lower it, or let both sleep."
                )


def doubts(config: Config) -> Iterator[str]:
    """Settings that run, but are unlikely to learn."""
    actor, rollout = config.actor_rollout_ref.actor, config.actor_rollout_ref.rollout
    if config.trainer.val_only:
        return
    if rollout.n == 1:
        yield (
            f"{ROLLOUT}.n=1 leaves GRPO nothing to compare: each raw score becomes the advantage, with no "
            "baseline. Set it to 2 or more."
        )
    elif rollout.top_k == 1:
        yield f"{ROLLOUT}.top_k=1 makes all responses of a group equal, so nothing can be learnt. Raise it."
    if actor.optim.lr == 0:
        yield f"{ACTOR}.optim.lr=0, so the model will not change."
    if actor.fsdp_config.model_dtype == "bfloat16":
        yield f"With {ACTOR}.fsdp_config.model_dtype=bfloat16, small updates vanish. Prefer float32."


def idle_keys(config: Config) -> dict[str, str]:
    """Keys that another setting leaves without effect, each with the reason."""
    data, trainer, reward = config.data, config.trainer, config.reward
    workers = config.actor_rollout_ref
    actor, optim = workers.actor, workers.actor.optim
    idle: dict[str, str] = {}

    def mark(condition: object, reason: str, section: str, names: str) -> None:
        if condition:
            idle.update({f"{section}.{name}": reason for name in names.split()})

    pass_keys = "log_prob_micro_batch_size_per_gpu log_prob_use_dynamic_bsz log_prob_max_token_len_per_gpu"
    mark(actor.use_dynamic_bsz, "use_dynamic_bsz is on", ACTOR, "ppo_micro_batch_size_per_gpu")
    tokens_read = not actor.responses_a_pass
    for section, scoring in config.scoring_passes.items():
        by_count = scoring.responses_a_pass(actor)
        mark(not by_count, "the pass goes by tokens", section, "log_prob_micro_batch_size_per_gpu")
        mark(by_count, "the pass goes by a number of responses", section, "log_prob_max_token_len_per_gpu")
        tokens_read |= not by_count and scoring.log_prob_max_token_len_per_gpu is None
    mark(not tokens_read, "passes go by a number of responses", ACTOR, "ppo_max_token_len_per_gpu")
    one_mini_batch = actor.ppo_mini_batch_size == data.train_batch_size
    mark(one_mini_batch, "a step has one mini-batch", ROLLOUT, pass_keys)
    mark(one_mini_batch, "a step has one mini-batch", ACTOR, "shuffle")
    mark(not actor.use_kl_loss, "use_kl_loss is off", ACTOR, "kl_loss_coef kl_loss_type")
    mark(not actor.use_kl_loss, "use_kl_loss is off", REF, f"{pass_keys} fsdp_config")
    lora = workers.model
    mark(not lora.uses_lora, "LoRA is off", MODEL, "lora_alpha target_modules exclude_modules")
    mark(lora.lora_adapter_path, "the adapter brings its own", MODEL, "target_modules exclude_modules")
    mark(lora.uses_lora, "the reference is the actor without its training", REF, "fsdp_config")
    mark(None not in (actor.clip_ratio_low, actor.clip_ratio_high), "both sides are set", ACTOR, "clip_ratio")
    mark(
        one_mini_batch and actor.ppo_epochs == 1,
        "the ratio is always 1 with one update a step",
        ACTOR,
        "clip_ratio clip_ratio_low clip_ratio_high clip_ratio_c",
    )
    unscaled = actor.loss_agg_mode != "seq-mean-token-sum-norm"
    mark(unscaled, f"loss_agg_mode is {actor.loss_agg_mode}", ACTOR, "loss_scale_factor")
    constant = optim.lr_scheduler_type == "constant"
    mark(constant, "the schedule is constant", f"{ACTOR}.optim", "min_lr_ratio num_cycles")
    mark(
        (optim.lr_warmup_steps or 0) > 0, "lr_warmup_steps is set", f"{ACTOR}.optim", "lr_warmup_steps_ratio"
    )
    mark(
        not config.algorithm.norm_adv_by_std_in_grpo, "advantages are not divided", "algorithm", "adv_epsilon"
    )

    mark(data.filter_overlong_prompts, "overlong prompts are dropped", "data", "truncation")
    mark(not data.shuffle, "data.shuffle is off", "data", "seed")
    mark(trainer.total_training_steps, "total_training_steps is set", "trainer", "total_epochs")
    mark(trainer.val_only, "val_only is on", "trainer", "save_final_model rollout_data_dir save_freq")
    mark(
        trainer.resume_mode != "resume_path",
        f"resume_mode is {trainer.resume_mode}",
        "trainer",
        "resume_from_path",
    )
    sampling, section = workers.rollout.val_kwargs, f"{ROLLOUT}.val_kwargs"
    mark(sampling.temperature == 0, "the validation temperature is 0", section, "do_sample top_p top_k")
    mark(not sampling.do_sample, "val_kwargs.do_sample is off", section, "temperature top_p top_k")
    never = not config.validates
    mark(never, "no validation runs", "data", "val_files val_max_samples")
    mark(never, "no validation runs", section, "n do_sample temperature top_p top_k")
    mark(never, "no validation runs", "trainer", "log_val_generations validation_data_dir")
    mark(not data.val_files, "no validation runs", "trainer", "val_before_train")

    function, model = reward.custom_reward_function, reward.reward_model
    mark(
        not function.path, "no function's path is set", "reward.custom_reward_function", "name reward_kwargs"
    )
    pooled, on_vllm = (
        model.enable_resource_pool,
        "gpu_memory_utilization tensor_model_parallel_size enforce_eager",
    )
    on_vllm += " enable_chunked_prefill enable_prefix_caching max_model_len engine_kwargs"
    if model.enable:
        mark(model.rollout.name != "vllm", "only vLLM reads it", f"{REWARD_MODEL}.rollout", on_vllm)
        mark(not pooled, "the model shares the trainer's devices", REWARD_MODEL, "nnodes n_gpus_per_node")
        mark(pooled, "the model has devices of its own", f"{REWARD_MODEL}.rollout", "free_cache_engine")
    model_keys = (
        "model_path trust_remote_code label max_length enable_resource_pool nnodes n_gpus_per_node rollout"
    )
    mark(not model.enable, f"{REWARD_MODEL}.enable is off", REWARD_MODEL, model_keys)
    mark(function.path or model.enable, "a function or a model gives the reward", "reward", "rule")
    return idle


def changed_but_idle(config: Config, keys: Iterable[str], reason: str) -> list[str]:
    """For keys that the machine or the model, and not another key, leaves without effect."""
    values = flatten(config.model_dump())
    changed = [key for key in keys if values[key] != defaults()[key]]
    return [f"No effect, as {reason}: {', '.join(changed)}"] if changed else []
