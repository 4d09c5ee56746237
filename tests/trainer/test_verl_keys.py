"""Each key that verl's example scripts use works, is translated, is reported or is refused by name."""

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser

from tests.runs import long_form
from trainer.base.errors import UserError
from trainer.cli import command_line
from trainer.cli.compose import compose_directly
from trainer.config.load import load
from trainer.setup.machine import cluster_of

REQUIRED = "data.train_files=rows.parquet M.path=model algorithm.adv_estimator=grpo R.n=5"
REWARD_MODEL = "RM.enable=True RM.model_path=judge"
EIGHT = "trainer.n_gpus_per_node=8"


def overrides(text):
    return list(map(long_form, text.split()))


def keys(text):
    return list(map(command_line.key_of, overrides(text)))


def loaded(text):
    arguments = overrides(f"{REQUIRED} {text}")
    return load(compose_directly(arguments), list(map(command_line.key_of, arguments)))


def value_at(config, key):
    value = config.model_dump()
    for name in key.split("."):
        value = value[name]
    return value


# Each is a set of keys that act together.
WORKING = {
    "data": """
        data.train_files=['a.parquet','b.parquet'] data.val_files=['c.parquet'] data.train_batch_size=512
        data.max_prompt_length=1024 data.max_response_length=2048 data.truncation='left' data.shuffle=True
        data.seed=42 data.prompt_key=messages +data.apply_chat_template_kwargs.enable_thinking=False
        data.train_max_samples=1000 data.val_max_samples=100 data.image_key=images
    """,
    "filtered rows": "data.filter_overlong_prompts=True data.shuffle=False",
    "lora": """
        M.path=Qwen/Qwen3-8B M.trust_remote_code=True M.enable_gradient_checkpointing=False M.lora_rank=64
        M.lora_alpha=32 M.target_modules=all-linear M.exclude_modules='.*visual.*'
    """,
    "adapter": "M.lora_adapter_path=/models/adapter",
    "optimizer": """
        A.optim.lr=3e-6 A.optim.weight_decay=0.1 A.optim.betas=[0.9,0.95] A.optim.clip_grad=0.5
        A.optim.lr_warmup_steps=10 A.optim.lr_scheduler_type=cosine A.optim.min_lr_ratio=0.1
    """,
    "passes by responses": """
        A.optim.lr_warmup_steps_ratio=0.1 A.ppo_mini_batch_size=128 A.ppo_micro_batch_size_per_gpu=16
        R.log_prob_micro_batch_size_per_gpu=32 F.log_prob_micro_batch_size_per_gpu=40 A.ppo_epochs=2
        A.shuffle=True A.use_kl_loss=True A.kl_loss_coef=0.01 A.kl_loss_type=low_var_kl A.entropy_coeff=0.001
        A.clip_ratio=0.28 F.fsdp_config.param_offload=True
    """,
    "passes by tokens": """
        A.use_dynamic_bsz=True A.ppo_max_token_len_per_gpu=24576 R.log_prob_use_dynamic_bsz=True
        R.log_prob_max_token_len_per_gpu=30720 F.log_prob_use_dynamic_bsz=True
        F.log_prob_max_token_len_per_gpu=20480 A.use_kl_loss=True
    """,
    "dapo": """
        A.clip_ratio_low=0.2 A.clip_ratio_high=0.28 A.clip_ratio_c=10.0 A.loss_agg_mode=token-mean
        data.max_response_length=8192 data.gen_batch_size=1536 algorithm.filter_groups.enable=True
        algorithm.filter_groups.metric=acc algorithm.filter_groups.max_num_gen_batches=10
        reward.reward_manager.name=dapo +reward.reward_kwargs.overlong_buffer_cfg.enable=True
        +reward.reward_kwargs.overlong_buffer_cfg.len=4096 +reward.reward_kwargs.max_resp_len=8192
    """,
    "gspo": """
        A.policy_loss.loss_mode=gspo A.loss_agg_mode=seq-mean-token-mean A.clip_ratio_low=3e-4
        A.clip_ratio_high=4e-4
    """,
    "cispo": "A.policy_loss.loss_mode=cispo A.clip_ratio_low=10 A.clip_ratio_high=0.2",
    "sapo": "A.policy_loss.loss_mode=sapo A.tau_pos=0.9 A.tau_neg=1.1",
    "dppo": "A.policy_loss.loss_mode=dppo_tv A.clip_ratio_low=0.15 A.clip_ratio_c=10000",
    "pf ppo": "algorithm.adv_estimator=gae algorithm.use_pf_ppo=True algorithm.pf_ppo.weight_pow=3",
    "dr grpo": """
        A.loss_agg_mode=seq-mean-token-sum-norm A.loss_scale_factor=2048
        algorithm.norm_adv_by_std_in_grpo=False
    """,
    "sharding": """
        A.fsdp_config.param_offload=True A.fsdp_config.optimizer_offload=True A.fsdp_config.fsdp_size=32
        A.fsdp_config.reshard_after_forward=False A.fsdp_config.dtype=bfloat16
        trainer.save_freq=5
        A.fsdp_config.model_dtype=float32 A.checkpoint.save_contents=['model','optimizer','extra','hf_model']
        actor_rollout_ref.nccl_timeout=14400 +ray_kwargs.ray_init.num_gpus=4
        ray_kwargs.ray_init.runtime_env.py_executable=null
    """,
    "sampling": """
        R.name=vllm R.n=16 R.temperature=0.6 R.top_p=0.95 R.top_k=20 R.ignore_eos=True R.dtype=bfloat16
        R.tensor_model_parallel_size=4 R.gpu_memory_utilization=0.80 R.enable_chunked_prefill=False
        R.enforce_eager=True R.max_num_batched_tokens=10240 R.enable_prefix_caching=False
        R.max_model_len=10240 R.max_num_seqs=1024 +R.engine_kwargs.vllm.disable_mm_preprocessor_cache=True
        R.free_cache_engine=False R.checkpoint_engine.update_weights_bucket_megabytes=4096
    """,
    "validation": """
        data.val_files=[test.parquet] R.val_kwargs.n=4 R.val_kwargs.temperature=1.0 R.val_kwargs.top_p=0.7
        R.val_kwargs.top_k=-1 R.val_kwargs.do_sample=True +trainer.val_before_train=False trainer.test_freq=5
        trainer.log_val_generations=10 trainer.val_only=True
    """,
    "ppo": """
        algorithm.adv_estimator=gae algorithm.gamma=0.99 algorithm.lam=0.95 algorithm.use_kl_in_reward=True
        algorithm.kl_penalty=kl algorithm.kl_ctrl.kl_coef=0.002 algorithm.kl_ctrl.type=adaptive
        algorithm.kl_ctrl.horizon=20000 algorithm.kl_ctrl.target_kl=0.05 critic.model.path=Qwen/Qwen3-8B
        critic.optim.lr=2e-5 critic.optim.lr_warmup_steps_ratio=0.05 critic.fsdp.param_offload=True
        critic.fsdp.optimizer_offload=True critic.use_dynamic_bsz=True critic.ppo_max_token_len_per_gpu=98304
        critic.cliprange_value=0.2 critic.model.enable_gradient_checkpointing=False trainer.critic_warmup=20
    """,
    "critic by responses": "algorithm.adv_estimator=gae critic.ppo_micro_batch_size_per_gpu=32",
    "rloo": "algorithm.adv_estimator=rloo",
    "remax": "algorithm.adv_estimator=remax algorithm.use_kl_in_reward=True algorithm.kl_penalty=kl",
    "function": "FN.path=reward.py FN.name=score reward.num_workers=16 reward.reward_manager.name=naive",
    "reward model": f"""
        {REWARD_MODEL} RM.enable_resource_pool=True RM.n_gpus_per_node=4 RM.nnodes=1 RM.rollout.name=vllm
        RM.rollout.gpu_memory_utilization=0.8 RM.rollout.tensor_model_parallel_size=2
    """,
    "trainer": """
        trainer.project_name='verl_example' trainer.experiment_name=qwen2.5_3b trainer.nnodes=2
        trainer.logger=["console","wandb","tensorboard","file"] trainer.n_gpus_per_node=8 trainer.save_freq=20
        trainer.total_epochs=15 trainer.default_local_dir=/ckpts/run trainer.resume_mode=auto
    """,
    "steps": "trainer.total_training_steps=200",
}


@pytest.mark.parametrize("name", WORKING)
def test_a_working_key_reaches_the_config_without_a_warning(name):
    result = loaded(WORKING[name])
    given = OverridesParser.create().parse_overrides(overrides(WORKING[name]))
    expected = {override.key_or_group: override.value() for override in given}
    assert {key: value_at(result.config, key) for key in expected} == expected
    assert result.warnings == []


@pytest.mark.parametrize(
    ("loss_mode", "key", "acts"),
    [
        ("sapo", "tau_neg", False),
        ("dro", "policy_loss.dro_beta", False),
        ("kl_cov", "policy_loss.ppo_kl_coef", False),
        ("clip_cov", "policy_loss.clip_cov_ratio", True),
    ],
)
def test_a_key_that_acts_only_as_the_ratio_moves_is_reported_with_one_update_a_step(loss_mode, key, acts):
    one = f"data.train_batch_size=4 A.ppo_mini_batch_size=4 A.policy_loss.loss_mode={loss_mode} A.{key}=0.5"
    warning = f"No effect, as the ratio is always 1 with one update a step: actor_rollout_ref.actor.{key}"
    assert loaded(one).warnings == ([] if acts else [warning])
    assert loaded(f"{one} A.ppo_epochs=2").warnings == []


def test_verls_short_forms_of_values():
    config = loaded("trainer.logger=console A.fsdp_config.model_dtype=fp32 A.fsdp_config.dtype=bf16").config
    precisions = config.actor_rollout_ref.actor.fsdp_config
    assert (precisions.model_dtype, precisions.dtype) == ("float32", "bfloat16")
    assert config.trainer.logger == ["console"]


# An older setting and today's, a pair a line.
OLDER = {
    "rewards": """
        custom_reward_function.path=reward.py FN.path=reward.py
        custom_reward_function.name=score FN.name=score
        +custom_reward_function.reward_kwargs.scale=2 FN.reward_kwargs.scale=2
        reward_model.num_workers=16 reward.num_workers=16
        reward_model.reward_manager=dapo reward.reward_manager.name=dapo
        +reward_model.reward_kwargs.max_resp_len=400 reward.reward_kwargs.max_resp_len=400
        reward_model.overlong_buffer.enable=True reward.reward_kwargs.overlong_buffer_cfg.enable=True
        custom_reward_function.overlong_buffer.len=128 reward.reward_kwargs.overlong_buffer_cfg.len=128
    """,
    "reward model": """
        reward_model.enable=True RM.enable=True
        reward_model.model.path=judge RM.model_path=judge
        reward_model.enable_resource_pool=True RM.enable_resource_pool=True
        reward_model.n_gpus_per_node=4 RM.n_gpus_per_node=4
        reward_model.nnodes=1 RM.nnodes=1
        reward_model.rollout.name=vllm RM.rollout.name=vllm
        reward_model.micro_batch_size_per_gpu=32 RM.rollout.max_num_seqs=32
        reward_model.max_length=4096 RM.max_length=4096
    """,
    "workers": """
        A.ppo_micro_batch_size=128 A.ppo_micro_batch_size_per_gpu=16
        R.log_prob_micro_batch_size=256 R.log_prob_micro_batch_size_per_gpu=32
        F.log_prob_micro_batch_size=64 F.log_prob_micro_batch_size_per_gpu=8
        critic.ppo_micro_batch_size=256 critic.ppo_micro_batch_size_per_gpu=32
        A.grad_clip=0.5 A.optim.clip_grad=0.5
        critic.grad_clip=2.0 critic.optim.clip_grad=2.0
        A.optim.warmup_style=cosine A.optim.lr_scheduler_type=cosine
        critic.optim.warmup_style=cosine critic.optim.lr_scheduler_type=cosine
        A.ulysses_sequence_parallel_size=2 A.fsdp_config.ulysses_sequence_parallel_size=2
        F.ulysses_sequence_parallel_size=4 F.fsdp_config.ulysses_sequence_parallel_size=4
        critic.ulysses_sequence_parallel_size=2 critic.fsdp.ulysses_sequence_parallel_size=2
        A.fsdp_config.use_torch_compile=True A.use_torch_compile=True
        A.freeze_vision_tower=True M.freeze_vision_tower=True
        critic.model.fsdp_config.param_offload=True critic.fsdp.param_offload=True
        R.prompt_length=1024 data.max_prompt_length=1024
        R.response_length=2048 data.max_response_length=2048
    """,
}


@pytest.mark.parametrize("name", OLDER)
def test_an_older_key_yields_the_current_config_and_says_so(name):
    old, new = (" ".join(OLDER[name].split()[side::2]) for side in (0, 1))
    result = loaded(f"{EIGHT} {old}")
    assert result.config == loaded(f"{EIGHT} {new}").config
    for old_key, new_key in zip(keys(old), keys(new), strict=True):
        # Free-form arguments are translated as one value.
        old_key, new_key = old_key.removesuffix(".scale"), new_key.removesuffix(".scale")
        assert f"{old_key} is an older name, read as {new_key}." in result.warnings


@pytest.mark.parametrize(
    "settings",
    [
        "R.response_length=1024 data.max_response_length=512",
        "reward_model.model.path=one RM.model_path=other",
        f"{EIGHT} A.ppo_micro_batch_size=128 A.ppo_micro_batch_size_per_gpu=4",
    ],
)
def test_two_names_with_two_values_are_refused(settings):
    with pytest.raises(UserError, match="the two differ"):
        loaded(settings)


WITHOUT_EFFECT = """
    data.return_raw_chat=True data.filter_overlong_prompts_workers=8 data.val_batch_size=1312
    M.use_remove_padding=True M.use_fused_kernels=True M.enable_activation_offload=True M.use_shm=True
    M.use_liger=True +M.lora.merge=True F.fsdp_config.ep_size=2
    A.entropy_from_logits_with_chunking=True F.entropy_from_logits_with_chunking=True
    A.entropy_checkpointing=True F.entropy_checkpointing=True A.fsdp_config.entropy_checkpointing=True
    A.fsdp_config.forward_prefetch=True F.fsdp_config.forward_prefetch=True A.fsdp_config.use_orig_params=True
    F.fsdp_config.use_orig_params=True A.fsdp_config.grad_offload=False F.fsdp_config.fsdp_size=8
    F.fsdp_config.reshard_after_forward=True F.fsdp_config.model_dtype=bf16 F.fsdp_config.dtype=bfloat16
    R.load_format=safetensors R.layered_summon=True R.calculate_log_probs=True trainer.balance_batch=True
    +R.engine_kwargs.sglang.attention_backend=flashinfer
    critic.model.use_remove_padding=True critic.fsdp.grad_offload=False
    reward_model.use_dynamic_bsz=True reward_model.micro_batch_size=16
    reward_model.forward_max_token_len_per_gpu=98304 reward_model.model.use_remove_padding=True
    reward_model.model.fsdp_config.param_offload=True
"""


def test_a_key_without_effect_changes_nothing_and_is_reported():
    context = f"{REWARD_MODEL} algorithm.adv_estimator=gae A.use_kl_loss=True"
    result = loaded(f"{context} {WITHOUT_EFFECT}")
    assert result.config == loaded(context).config
    assert all(warning.startswith("No effect") for warning in result.warnings)
    reported = [key for warning in result.warnings for key in warning.rpartition(": ")[2].split(", ")]
    assert sorted(reported) == sorted(keys(WITHOUT_EFFECT))


def test_a_missing_feature_may_be_switched_off():
    result = loaded("""
        A.strategy=fsdp2 F.strategy=fsdp critic.strategy=fsdp2
        reward_model.ulysses_sequence_parallel_size=1 +M.override_config.attention_dropout=0.
        +M.override_config.embd_pdrop=0. +M.override_config.resid_pdrop=0. R.data_parallel_size=1
        A.optim.optimizer=AdamW trainer.default_hdfs_dir=null
    """)
    assert result.config == loaded("").config
    assert result.warnings == []


def test_a_missing_feature_that_is_on_is_refused_by_name():
    settings = """
        A.strategy=megatron reward_model.ulysses_sequence_parallel_size=4 critic.model.lora_rank=8
        A.profiler.tool=nsys global_profiler.finish_hook_cmd=upload
        +M.hf_config_path=other +M.override_config.attention_dropout=0.1
        A.optim.optimizer=Muon R.seed=7
        R.multi_turn.interaction_config_path=users.yaml
    """
    with pytest.raises(UserError) as refusal:
        loaded(settings)
    assert [key for key in keys(settings) if key not in str(refusal.value)] == []
    assert str(refusal.value).count("not supported yet") == len(keys(settings))


def test_only_verls_own_uv_command_is_kept_from_rays_workers():
    def passed_on(command):
        arguments = [*overrides(REQUIRED), f"ray_kwargs.ray_init.runtime_env.py_executable='{command}'"]
        result = load(compose_directly(arguments), list(map(command_line.key_of, arguments)))
        options = cluster_of(result.config.replace({"trainer.n_gpus_per_node": 2})).ray_options
        return options["runtime_env"]["py_executable"], len(result.warnings)

    assert passed_on("uv -v run --frozen --all-packages --extra vllm --extra fsdp") == (None, 1)
    assert passed_on("uv run --with sympy") == ("uv run --with sympy", 0)
