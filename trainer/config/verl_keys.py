"""Keys that users bring from verl and that are not in `conf/`. A name that is a section covers all of it."""

from typing import Any, NamedTuple

from trainer.config.keys import ACTOR, MODEL, OVERRIDES, REF, REWARD_MODEL, ROLLOUT, Flat, covering

# Older keys that count a micro-batch's responses over all workers together.
OVER_ALL_WORKERS = (
    f"{ACTOR}.ppo_micro_batch_size",
    f"{ROLLOUT}.log_prob_micro_batch_size",
    f"{REF}.log_prob_micro_batch_size",
    "critic.ppo_micro_batch_size",
)

# Older name -> today's. The first that fits is taken, so a key stands before its section.
RENAMED = {
    "custom_reward_function.overlong_buffer": "reward.reward_kwargs.overlong_buffer_cfg",
    "custom_reward_function": "reward.custom_reward_function",
    **{
        f"reward_model.{name}": f"{REWARD_MODEL}.{name}"
        for name in ("enable", "enable_resource_pool", "n_gpus_per_node", "nnodes", "rollout", "max_length")
    },
    "reward_model.model.path": f"{REWARD_MODEL}.model_path",
    "reward_model.model.trust_remote_code": f"{REWARD_MODEL}.trust_remote_code",
    "reward_model.micro_batch_size_per_gpu": f"{REWARD_MODEL}.rollout.max_num_seqs",
    "reward_model.num_workers": "reward.num_workers",
    **{
        f"reward_model.{name}": f"reward.{name}"
        for name in ("max_concurrent", "max_rpm", "max_tpm", "estimated_tokens_per_request", "timeout")
    },
    **dict.fromkeys(("sandbox_fusion", "reward_model.sandbox_fusion"), "reward.sandbox_fusion"),
    "reward_model.reward_kwargs": "reward.reward_kwargs",
    "reward_model.reward_manager": "reward.reward_manager.name",
    "reward_model.overlong_buffer": "reward.reward_kwargs.overlong_buffer_cfg",
    **{key: f"{key}_per_gpu" for key in OVER_ALL_WORKERS},
    **{f"{role}.grad_clip": f"{role}.optim.clip_grad" for role in (ACTOR, "critic")},
    **{f"{role}.optim.warmup_style": f"{role}.optim.lr_scheduler_type" for role in (ACTOR, "critic")},
    # verl's rollout engine obeys these two, whatever the data's keys say.
    **{f"{ROLLOUT}.{part}_length": f"data.max_{part}_length" for part in ("prompt", "response")},
    "critic.model.fsdp_config": "critic.fsdp",
    "critic.ulysses_sequence_parallel_size": "critic.fsdp.ulysses_sequence_parallel_size",
    **{
        f"{role}.ulysses_sequence_parallel_size": f"{role}.fsdp_config.ulysses_sequence_parallel_size"
        for role in (ACTOR, REF)
    },
    **{f"{role}.fsdp_config.use_torch_compile": f"{role}.use_torch_compile" for role in (ACTOR, REF)},
    **{f"{ACTOR}.policy_loss.{name}": f"{ACTOR}.{name}" for name in ("tau_pos", "tau_neg")},
    f"{ACTOR}.fsdp_config.mixed_precision.param_dtype": f"{ACTOR}.fsdp_config.dtype",
    "trainer.profile_steps": "global_profiler.steps",
    f"{ACTOR}.freeze_vision_tower": f"{MODEL}.freeze_vision_tower",
}


def current_name(key: str) -> str:
    """Translate an older spelling of a key. Any other key is returned as it is."""
    old = covering(key, RENAMED)
    return RENAMED[old] + key.removeprefix(old) if old else key


def _keys(sections: str | tuple[str, ...], names: str) -> list[str]:
    sections = (sections,) if isinstance(sections, str) else sections
    return [f"{section}.{name}" for section in sections for name in names.split()]


_FSDP = (f"{ACTOR}.fsdp_config", f"{REF}.fsdp_config")
_MODELS = (MODEL, "critic.model")
_ENGINES = (ROLLOUT, f"{REWARD_MODEL}.rollout")
_PROFILERS = (f"{ACTOR}.profiler", f"{ROLLOUT}.profiler")
_OPTIMIZERS = (f"{ACTOR}.optim", "critic.optim")
# It stands for every teacher, whatever its name.
_TEACHER = "distillation.teacher_models.teacher_model.inference"

# Only keys that, in verl, change speed, memory or rounding. One that changes what is learnt goes below.
_WITHOUT_EFFECT = {
    "FSDP2 has no such setting": _keys(_FSDP, "forward_prefetch use_orig_params"),
    "Cohort chooses the units of sharding": _keys((*_FSDP, "critic.fsdp"), "wrap_policy"),
    "param_offload and optimizer_offload decide": _keys((*_FSDP, "critic.fsdp"), "grad_offload"),
    "files are read where they are": _keys((*_MODELS, "data", "reward_model.model"), "use_shm"),
    "the rollout engine always gets merged weights": [f"{MODEL}.lora.merge"],
    "the reward model is loaded from its model_path": [f"{REWARD_MODEL}.rollout.load_format"],
    "only vLLM's arguments are read": _keys(_ENGINES, "engine_kwargs.sglang engine_kwargs.trtllm"),
    "vLLM's settings go under engine_kwargs.vllm": _keys(_ENGINES, "cudagraph_capture_sizes"),
    "all episodes run on one event loop": [f"{ROLLOUT}.agent.num_workers"],
    "a turn continues the sampled ids, so no second tokenisation can differ": _keys(
        f"{ROLLOUT}.multi_turn", "use_inference_chat_template tokenization_sanity_check_mode"
    ),
    f"{ROLLOUT}.n decides": [f"{ROLLOUT}.multi_turn.num_repeat_rollouts"],
    "it is computed wherever the estimator reads it": [f"{ACTOR}.calculate_sum_pi_squared"],
    "the actor's profiler records all models on its workers": _keys((REF, "critic"), "profiler"),
    "traces are written straight to global_profiler.save_path": [
        *_keys(_PROFILERS, "save_path relocate_results"),
        "global_profiler.relocate_results",
    ],
    "each step, and its rollout, has its own traces": [
        "global_profiler.profile_continuous_steps",
        f"{ROLLOUT}.profiler.tool_config.torch.discrete",
    ],
    "only torch's profiler runs": [
        *_keys(_PROFILERS, "tool_config.nsys tool_config.npu tool_config.torch_memory"),
        "global_profiler.global_tool_config",
    ],
    "gradients are always reduced in float32": _keys((*_FSDP, "critic.fsdp"), "mixed_precision.reduce_dtype"),
    "buffers keep the model's precision": _keys((*_FSDP, "critic.fsdp"), "mixed_precision.buffer_dtype"),
    "it is a setting of SGLang": [f"{ROLLOUT}.multi_stage_wake_up"],
    "the model's processor sizes and counts every image": ["data.image_patch_size"],
    "the entropy is always logged": [f"{ACTOR}.calculate_entropy"],
    "the prompt is shared wherever the model allows it": [f"{ACTOR}.use_prefix_grouper"],
    "the critic is always saved with its optimizer": ["critic.checkpoint.save_contents"],
    "a step waits for its checkpoint": _keys((ACTOR, "critic"), "checkpoint.async_save"),
    "the reference is sharded like the actor": _keys(
        f"{REF}.fsdp_config", "reshard_after_forward fsdp_size ep_size"
    ),
    "the rollout engine gets its weights from the actor": _keys(ROLLOUT, "load_format layered_summon"),
    "the reward model is not sharded by FSDP": _keys(
        "reward_model.model.fsdp_config", "param_offload fsdp_size wrap_policy reshard_after_forward"
    ),
    "the reference has no optimizer": [f"{REF}.fsdp_config.optimizer_offload"],
    "groups are always balanced by tokens": ["trainer.balance_batch"],
    "there is one kind of worker": ["trainer.use_legacy_worker_impl"],
    "vLLM runs inside the workers, and logs only errors": [
        *_keys(_ENGINES, "disable_log_stats"),
        f"{ROLLOUT}.mode",
    ],
    "passes never hold padding or the full logits": [
        *_keys((*_MODELS, ACTOR, "reward_model.model"), "use_remove_padding use_fused_kernels"),
        *_keys((ACTOR, REF, *_FSDP), "entropy_from_logits_with_chunking entropy_checkpointing"),
    ],
    "activations stay on the device": _keys(_MODELS, "enable_activation_offload"),
    "the reference has the actor's precision": _keys(
        f"{REF}.fsdp_config", "dtype model_dtype mixed_precision.param_dtype"
    ),
    "the rollout's log-probs are always kept": [f"{ROLLOUT}.calculate_log_probs"],
    "rows are read once, at start": _keys(
        "data", "return_raw_chat filter_overlong_prompts_workers dataloader_num_workers"
    ),
    f"{MODEL}.trust_remote_code decides": ["data.trust_remote_code"],
    "validation is batched by the rollout engine": _keys("data", "val_batch_size validation_shuffle"),
    "reward functions run beside the driver, outside Ray": ["reward.num_cpus_per_worker"],
    "the reward model always batches by tokens": _keys(
        "reward_model", "use_dynamic_bsz micro_batch_size forward_max_token_len_per_gpu"
    ),
    "Cohort chooses the kernels": [
        *_keys(OVERRIDES, "attn_implementation _attn_implementation"),
        *_keys(_MODELS, "use_liger fused_kernel_options tiled_mlp"),
    ],
    "the critic has the actor's precision and sharding": _keys(
        "critic.fsdp",
        "fsdp_size reshard_after_forward dtype model_dtype mixed_precision.param_dtype forward_prefetch "
        "use_orig_params",
    ),
    "the critic's passes all have one size": _keys(
        "critic", "forward_micro_batch_size forward_micro_batch_size_per_gpu forward_max_token_len_per_gpu"
    ),
    "a checkpoint is kept or removed whole": ["trainer.max_critic_ckpt_to_keep"],
    "a teacher runs like the reference, and not on an inference engine": _keys(
        _TEACHER,
        "name gpu_memory_utilization enforce_eager cudagraph_capture_sizes free_cache_engine engine_kwargs "
        "expert_parallel_size max_num_batched_tokens max_model_len max_num_seqs load_format limit_images "
        "enable_chunked_prefill enable_prefix_caching disable_log_stats skip_tokenizer_init prompt_length "
        "response_length",
    ),
    "a teacher has the actor's precision": [f"{_TEACHER}.dtype"],
    "a teacher is always read at a temperature of 1": [f"{_TEACHER}.temperature"],
    f"the head always runs in chunks of {ACTOR}.loss_chunk_size": _keys(
        "distillation.distillation_loss", "use_chunked_topk chunked_topk_chunk_size"
    ),
}

# Key -> why it changes nothing.
NO_EFFECT = {key: reason for reason, keys in _WITHOUT_EFFECT.items() for key in keys}


class Unsupported(NamedTuple):
    """A feature that Cohort lacks. Its keys are accepted only at the values in `off`, or null."""

    feature: str
    off: tuple[Any, ...]


_ROLES = (ACTOR, REF, *_FSDP, "critic", "critic.fsdp", "reward_model")
_ENGINE_SPLITS = _keys(_ENGINES, "data_parallel_size expert_parallel_size pipeline_model_parallel_size")
_SEEDS = [*_keys((ROLLOUT, *_FSDP), "seed"), *_keys((ACTOR, "critic"), "data_loader_seed")]

# Keys, their feature, and the values that leave it off.
_MISSING_FEATURES: list[tuple[Any, ...]] = [
    (["critic.model.lora_rank"], "LoRA for the critic", 0),
    (["trainer.default_hdfs_dir"], "HDFS", None),
    (_keys(_ROLES, "strategy"), "this training backend", "fsdp2", "fsdp"),
    ([f"{ROLLOUT}.agent.agent_loop_config_path"], "loop classes, other than as an agent's function", None),
    ([f"{ROLLOUT}.multi_turn.interaction_config_path"], "simulated users, other than in an agent's function"),
    ([f"{ROLLOUT}.do_sample"], "greedy training", True),
    (["data.video_key"], "videos", "videos"),
    (["data.audio_key"], "sound", "audios"),
    (["data.reward_fn_key"], "another column for the data source", "data_source"),
    ([f"{ACTOR}.use_token_level_loss"], "averaging other than by loss_agg_mode", True),
    ([f"{MODEL}.torch_dtype"], "setting the precision other than under fsdp_config"),
    (["reward_model.ulysses_sequence_parallel_size"], "sequence parallelism for a reward model", 1),
    (_ENGINE_SPLITS, "splitting an engine other than by tensor_model_parallel_size", 1),
    (_keys(_ENGINES, "quantization"), "a quantised engine"),
    ([f"{ROLLOUT}.over_sample_rate"], "aborting requests other than by oversample_ratio", 0),
    (_keys(_OPTIMIZERS, "optimizer"), "another optimizer", "AdamW"),
    (_keys(_OPTIMIZERS, "optimizer_impl"), "another optimizer", "torch.optim"),
    (_keys(_OPTIMIZERS, "override_optimizer_config"), "passing arguments to the optimizer"),
    (_keys(_OPTIMIZERS, "zero_indexed_step"), "a schedule that counts from 1", True),
    (_keys(OVERRIDES, "attention_dropout embd_pdrop resid_pdrop"), "dropout", 0),
    (_keys(_MODELS, "hf_config_path"), "a config from another folder"),
    ([*_keys(_MODELS, "tokenizer_path"), "data.tokenizer"], "a tokenizer from another folder"),
    (_keys((*_MODELS, "reward_model.model"), "external_lib"), "importing a library for a model"),
    ([f"{MODEL}.lora.rank"], "setting LoRA other than by lora_rank", 0),
    (_SEEDS, "a seed besides trainer.seed and data.seed"),
    (_keys("data", "custom_cls sampler"), "a custom data set or sampler class"),
    ([f"{_TEACHER}.quantization", f"{_TEACHER}.engine_kwargs.vllm.quantization"], "a quantised teacher"),
    ([f"{_TEACHER}.engine_kwargs.vllm.hf_overrides"], "changing a teacher's config"),
    (_keys(_PROFILERS, "tool"), "another profiler", "torch"),
    (_keys((*_PROFILERS, "global_profiler"), "finish_hook_cmd"), "running a command after profiling"),
    (
        _keys(f"{ROLLOUT}.profiler.tool_config.torch", "profile_token_start profile_token_end"),
        "a token window",
    ),
]
UNSUPPORTED = {key: Unsupported(name, tuple(off)) for keys, name, *off in _MISSING_FEATURES for key in keys}


def config_overrides(section: Flat) -> Flat:
    """The fields of an `override_config` that go into the model's config."""
    return {
        name: value
        for name, value in _unnested(section).items()
        if f"{OVERRIDES[0]}.{name}" not in NO_EFFECT | UNSUPPORTED
        # verl's files list this one as null.
        and (name, value) != ("max_position_embeddings", None)
    }


def keys_in_overrides(values: Flat) -> Flat:
    """Each field of the `override_config` sections as a key, since the tables above name some."""
    sections = {key: values[key] for key in OVERRIDES if isinstance(values.get(key), dict)}
    return {f"{key}.{name}": value for key in sections for name, value in _unnested(sections[key]).items()}


def _unnested(section: Flat) -> Flat:
    """verl's scripts for Megatron put the fields under `model_config`."""
    inner = section.get("model_config")
    if not isinstance(inner, dict):
        return section
    return {name: value for name, value in section.items() if name != "model_config"} | inner
