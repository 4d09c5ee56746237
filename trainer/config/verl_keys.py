"""Keys that users bring from verl and that are not in `conf/`. A name that is a section covers all of it."""

from dataclasses import dataclass
from typing import Any

from trainer.config.keys import ACTOR, MODEL, REF, REWARD_MODEL, ROLLOUT

# Older keys that count a micro-batch's responses over all workers together.
OVER_ALL_WORKERS = (
    f"{ACTOR}.ppo_micro_batch_size",
    f"{ROLLOUT}.log_prob_micro_batch_size",
    f"{REF}.log_prob_micro_batch_size",
    "critic.ppo_micro_batch_size",
)

# Older name -> today's.
RENAMED = {
    "custom_reward_function": "reward.custom_reward_function",
    **{
        f"reward_model.{name}": f"{REWARD_MODEL}.{name}"
        for name in ("enable", "enable_resource_pool", "n_gpus_per_node", "nnodes", "rollout", "max_length")
    },
    "reward_model.model.path": f"{REWARD_MODEL}.model_path",
    "reward_model.model.trust_remote_code": f"{REWARD_MODEL}.trust_remote_code",
    "reward_model.micro_batch_size_per_gpu": f"{REWARD_MODEL}.rollout.max_num_seqs",
    "reward_model.num_workers": "reward.num_workers",
    "reward_model.reward_kwargs": "reward.reward_kwargs",
    "reward_model.reward_manager": "reward.reward_manager.name",
    "reward_model.overlong_buffer": "reward.reward_kwargs.overlong_buffer_cfg",
    **{key: f"{key}_per_gpu" for key in OVER_ALL_WORKERS},
    **{f"{role}.grad_clip": f"{role}.optim.clip_grad" for role in (ACTOR, "critic")},
    **{f"{role}.optim.warmup_style": f"{role}.optim.lr_scheduler_type" for role in (ACTOR, "critic")},
    "critic.model.fsdp_config": "critic.fsdp",
    "critic.ulysses_sequence_parallel_size": "critic.fsdp.ulysses_sequence_parallel_size",
    **{
        f"{role}.ulysses_sequence_parallel_size": f"{role}.fsdp_config.ulysses_sequence_parallel_size"
        for role in (ACTOR, REF)
    },
}


def _keys(sections: str | tuple[str, ...], names: str) -> list[str]:
    sections = (sections,) if isinstance(sections, str) else sections
    return [f"{section}.{name}" for section in sections for name in names.split()]


_FSDP = (f"{ACTOR}.fsdp_config", f"{REF}.fsdp_config")

_WITHOUT_EFFECT = {
    "FSDP2 has no such setting": _keys(_FSDP, "forward_prefetch use_orig_params"),
    "the reference is sharded like the actor": _keys(f"{REF}.fsdp_config", "reshard_after_forward fsdp_size"),
    "the sampler always gets its weights from the actor": _keys(ROLLOUT, "load_format layered_summon"),
    "the reward model is not sharded by FSDP": _keys(
        "reward_model.model.fsdp_config", "param_offload fsdp_size"
    ),
    "the reference has no optimizer": [f"{REF}.fsdp_config.optimizer_offload"],
    "groups are always balanced by tokens": ["trainer.balance_batch"],
    "there is one kind of worker": ["trainer.use_legacy_worker_impl"],
    "vLLM runs inside the workers, and logs only errors": _keys(ROLLOUT, "disable_log_stats mode"),
    f"{REWARD_MODEL}.max_length decides": _keys(f"{REWARD_MODEL}.rollout", "prompt_length response_length"),
    "passes never hold padding or the full logits": [
        *_keys((MODEL, "critic.model"), "use_remove_padding use_fused_kernels"),
        *_keys((ACTOR, REF, *_FSDP), "entropy_from_logits_with_chunking entropy_checkpointing"),
    ],
    "nothing is compiled": _keys((ACTOR, REF, *_FSDP), "use_torch_compile"),
    "activations stay on the device": [f"{MODEL}.enable_activation_offload"],
    "the reference has the actor's precision": _keys(f"{REF}.fsdp_config", "dtype model_dtype"),
    "the sampler's log-probs are always kept": [f"{ROLLOUT}.calculate_log_probs"],
    "rows are read once, at start": _keys(
        "data", "return_raw_chat filter_overlong_prompts_workers dataloader_num_workers"
    ),
    f"{MODEL}.trust_remote_code decides": ["data.trust_remote_code"],
    "validation is batched by the sampler": _keys("data", "val_batch_size validation_shuffle"),
    "reward functions run beside the driver, outside Ray": ["reward.num_cpus_per_worker"],
    "the reward model always batches by tokens": ["reward_model.use_dynamic_bsz"],
    "data.max_prompt_length and data.max_response_length decide": _keys(
        ROLLOUT, "prompt_length response_length"
    ),
    "Cohort chooses the attention kernel": [f"{MODEL}.override_config.attn_implementation"],
    "the critic has the actor's precision and sharding": [
        *_keys(
            "critic.fsdp",
            "fsdp_size reshard_after_forward dtype model_dtype forward_prefetch use_orig_params",
        ),
    ],
    "the critic's passes all have one size": _keys(
        "critic", "forward_micro_batch_size forward_micro_batch_size_per_gpu forward_max_token_len_per_gpu"
    ),
    "a checkpoint is kept or removed whole": ["trainer.max_critic_ckpt_to_keep"],
}

# Key -> why it changes nothing.
NO_EFFECT = {key: reason for reason, keys in _WITHOUT_EFFECT.items() for key in keys}


@dataclass(frozen=True)
class Unsupported:
    """A feature that Cohort lacks. Its keys are accepted only at values that leave it off, or null."""

    feature: str
    off: tuple[Any, ...]


def _unsupported(keys: list[str], feature: str, *off: Any) -> dict[str, Unsupported]:
    return dict.fromkeys(keys, Unsupported(feature, off))


UNSUPPORTED = {
    **_unsupported(_keys((*_FSDP, "critic.fsdp"), "offload_policy"), "offloading during a pass", False),
    **_unsupported(
        _keys((*_FSDP, "critic.fsdp"), "ulysses_sequence_parallel_size"), "sequence parallelism", 1
    ),
    **_unsupported(_keys(_FSDP, "ep_size"), "expert parallelism", 1),
    **_unsupported([f"{MODEL}.freeze_vision_tower"], "training on images", False),
    **_unsupported(["critic.model.lora_rank"], "LoRA for the critic", 0),
    **_unsupported(["trainer.default_hdfs_dir"], "HDFS", None),
    **_unsupported(_keys((ACTOR, REF, "critic"), "strategy"), "this training backend", "fsdp2", "fsdp"),
    **_unsupported([f"{ROLLOUT}.multi_turn.enable"], "multi-turn rollout", False),
    **_unsupported([f"{ROLLOUT}.do_sample"], "greedy training", True),
    **_unsupported(["data.reward_fn_key"], "another column for the data source", "data_source"),
    **_unsupported(["algorithm.rollout_correction.rollout_rs"], "rejection sampling", None),
    **_unsupported(["distillation"], "distillation"),
    **_unsupported(["global_profiler", *_keys((ACTOR, ROLLOUT, REF), "profiler")], "verl's profiler"),
}
