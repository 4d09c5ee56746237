"""Every key is known, explained, and either acts or says that it does not."""

import os
import re
import subprocess
import sys

import pytest
from omegaconf import OmegaConf
from pydantic import BaseModel

from tests.forked import forking
from tests.runs import long_form
from tests.tiny import tiny_config
from trainer.base.errors import UserError
from trainer.base.secrets import REDACTED
from trainer.config.keys import CONF, FREE_FORM, defaults, flatten, is_under, shown
from trainer.config.load import load
from trainer.config.schema import Config
from trainer.config.verl_keys import NO_EFFECT, RENAMED, UNSUPPORTED
from trainer.main_ppo import main
from trainer.setup.engines import engine_settings
from trainer.setup.machine import cluster_of, fit_to_machine
from trainer.setup.worker_settings import worker_settings
from workers.packing import TokenBudget

REQUIRED = ["data.train_files=rows.jsonl", "M.path=model", "algorithm.adv_estimator=grpo", "R.n=2"]
MODEL = ["RM.enable=true", "RM.model_path=m"]


def loaded(*overrides):
    overrides = [long_form(override) for override in (*REQUIRED, *overrides)]
    return load(OmegaConf.from_dotlist(overrides), [override.partition("=")[0] for override in overrides])


def test_only_the_default_mini_batch_is_lowered_to_the_batch():
    def sizes(batch, *more):
        config = loaded(f"data.train_batch_size={batch}", *more).config
        return config.actor_rollout_ref.actor.ppo_mini_batch_size, config.critic.ppo_mini_batch_size

    follows = "critic.ppo_mini_batch_size=${actor_rollout_ref.actor.ppo_mini_batch_size}"
    assert sizes(8, follows) == (8, 8) and sizes(512, follows) == (256, 256)
    assert sizes(8, "A.ppo_mini_batch_size=2") == (2, None)
    with pytest.raises(UserError, match="ppo_mini_batch_size=256 is more than"):
        sizes(8, "A.ppo_mini_batch_size=256")


def schema_keys(model, prefix=""):
    for name, field in model.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from schema_keys(field.annotation, f"{prefix}{name}.")
        else:
            assert field.is_required(), f"{prefix}{name} has a second default"
            yield prefix + name


def test_the_schema_and_the_yaml_have_the_same_keys():
    assert sorted(schema_keys(Config)) == sorted(defaults())
    assert {key for key, value in defaults().items() if value == {}} == set(FREE_FORM)


@pytest.mark.parametrize("file", sorted(CONF.glob("*/default.yaml")), ids=lambda file: file.parent.name)
def test_every_key_is_explained(file):
    lines = ["", *file.read_text().splitlines()]
    keys = [number for number, line in enumerate(lines) if re.match(r"\s*\w+: \S", line)]
    assert len(keys) == sum(is_under(key, file.parent.name) for key in defaults())
    assert [lines[number] for number in keys if not lines[number - 1].lstrip().startswith("# ")] == []


def test_defaults_that_change_results_are_verls():
    expected = """
        data.train_batch_size=1024 data.max_prompt_length=512 data.max_response_length=512 data.shuffle=true
        data.filter_overlong_prompts=false data.truncation=error A.optim.lr=1e-06 A.optim.weight_decay=0.01
        A.optim.betas=[0.9,0.999] A.optim.clip_grad=1.0 A.optim.lr_warmup_steps=-1 A.ppo_mini_batch_size=256
        A.optim.lr_scheduler_type=constant A.ppo_epochs=1 A.shuffle=false A.use_kl_loss=false A.clip_ratio=0.2
        A.kl_loss_coef=0.001 A.kl_loss_type=low_var_kl A.entropy_coeff=0.0 A.clip_ratio_c=3.0 R.n=1 R.top_k=-1
        A.loss_agg_mode=token-mean R.temperature=1.0 R.top_p=1.0 R.val_kwargs.n=1 R.val_kwargs.do_sample=false
        algorithm.adv_estimator=gae algorithm.norm_adv_by_std_in_grpo=true trainer.total_epochs=30
        trainer.test_freq=-1 trainer.val_before_train=true
    """
    pairs = dict(long_form(setting).split("=") for setting in expected.split())
    assert {key: shown(defaults()[key]) for key in pairs} == pairs


@pytest.mark.parametrize("prefix", ["", "+", "++"])
@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        ("data.train_batchsize", "data.train_batch_size"),
        ("A.optim.lrr", "A.optim.lr"),
        ("A.lr", "A.optim.lr"),
        ("actor_rolout_ref.rollout.n", "R.n"),
        ("temperature", "R.temperature"),
        ("trainer.savefreq", "trainer.save_freq"),
    ],
)
def test_an_unknown_key_gets_the_nearest_name(train, no_weights, prefix, wrong, right):
    expected = f"Unknown key {long_form(wrong)}. Did you mean {long_form(right)}?\n"
    assert train.refused(f"{prefix}{wrong}=1") == expected


def test_keys_in_a_users_file_are_checked_and_groups_compose(train, tmp_path):
    (tmp_path / "mine/experiment").mkdir(parents=True)
    (tmp_path / "mine/typo.yaml").write_text("defaults: [ppo_trainer, _self_]\ntrainer: {sead: 3}\n")
    (tmp_path / "mine/experiment/short.yaml").write_text("# @package _global_\ntrainer: {seed: 3}\n")
    assert "Did you mean trainer.seed?" in train.refused("--config-dir", "mine", "--config-name", "typo")
    assert train("--config-dir=mine", "+experiment=short").config["trainer"]["seed"] == 3


def test_plus_is_accepted_on_declared_keys(train):
    config = train("+trainer.seed=5", "++data.shuffle=false", "+FN.reward_kwargs.a.b=1").config
    assert (config["trainer"]["seed"], config["data"]["shuffle"]) == (5, False)
    assert config["reward"]["custom_reward_function"]["reward_kwargs"] == {"a": {"b": 1}}


def test_a_saved_config_is_resolved_and_repeats_its_run(train, tmp_path):
    first = train("A.clip_ratio_c=inf", "trainer.experiment_name=007")
    assert "${" not in str(first.config)
    assert [key for key, value in flatten(first.config).items() if value == "auto"] == ["trainer.resume_mode"]
    again = ["trainer.default_local_dir=again", "trainer.rollout_data_dir=again/rollouts"]
    assert main([f"--config-path={first.folder}", "--config-name=config", *again]) == 0
    assert (tmp_path / "again/rollouts/2.jsonl").read_text() == (
        first.folder / "rollouts/2.jsonl"
    ).read_text()


def test_an_overlong_penalty_needs_tokens_to_grow_over():
    buffer = "reward.reward_kwargs.overlong_buffer_cfg"
    with pytest.raises(UserError, match=r"overlong_buffer_cfg\.len=0 must be at least 1"):
        loaded(f"{buffer}.enable=true", f"{buffer}.len=0")


def test_no_key_is_in_two_tables():
    assert not set(NO_EFFECT) & {*defaults(), *UNSUPPORTED, *RENAMED}
    known = [*defaults(), *NO_EFFECT, *UNSUPPORTED]
    assert [new for new in RENAMED.values() if not any(is_under(key, new) for key in known)] == []


@pytest.mark.parametrize("key", UNSUPPORTED)
def test_a_missing_feature_is_accepted_only_when_off(key):
    reward_model = ["RM.enable=true", "RM.model_path=m"]
    for off in UNSUPPORTED[key].off:
        assert loaded(*reward_model, f"{key}={shown(off)}").warnings == []
    with pytest.raises(UserError, match=f"^{key}.*not supported yet"):
        loaded(*reward_model, f"{key}=7")


def test_null_and_switched_off_sections_are_harmless():
    nulls = ["algorithm.rollout_correction", "data.apply_chat_template_kwargs", "A.optim"]
    assert (
        loaded(*(f"{key}=null" for key in nulls), "reward_model.rollout.name=null").config == loaded().config
    )


def test_keys_without_effect_are_reported():
    result = loaded(*(f"{key}=1" for key in NO_EFFECT))
    assert result.config == loaded().config
    reported = [key for warning in result.warnings for key in warning.rpartition(": ")[2].split(", ")]
    assert sorted(reported) == sorted(NO_EFFECT)


@pytest.mark.parametrize(
    ("setting", "unused_with", "active_with"),
    [
        ("A.kl_loss_coef=0.001", [], ["A.use_kl_loss=true"]),
        ("F.log_prob_max_token_len_per_gpu=9000", [], ["A.use_kl_loss=true"]),
        ("A.ppo_micro_batch_size_per_gpu=2", ["A.use_dynamic_bsz=true"], []),
        (
            "A.ppo_max_token_len_per_gpu=9000",
            ["A.ppo_micro_batch_size_per_gpu=2", "data.train_batch_size=256"],
            ["A.ppo_micro_batch_size_per_gpu=2"],
        ),
        ("R.log_prob_micro_batch_size_per_gpu=2", ["A.use_dynamic_bsz=true"], []),
        ("R.log_prob_micro_batch_size_per_gpu=2", ["data.train_batch_size=256"], []),
        ("A.clip_ratio_high=0.28", ["data.train_batch_size=256"], []),
        ("A.clip_ratio=0.1", ["A.clip_ratio_low=0.2", "A.clip_ratio_high=0.3"], ["A.clip_ratio_low=0.2"]),
        ("A.loss_scale_factor=9", [], ["A.loss_agg_mode=seq-mean-token-sum-norm"]),
        ("A.optim.min_lr_ratio=0.1", [], ["A.optim.lr_scheduler_type=cosine"]),
        ("A.optim.lr_warmup_steps_ratio=0.1", ["A.optim.lr_warmup_steps=3"], []),
        ("data.truncation=left", ["data.filter_overlong_prompts=true"], []),
        ("data.val_files=v", ["trainer.val_before_train=false"], []),
        ("trainer.val_before_train=true", [], ["data.val_files=v"]),
        ("trainer.total_epochs=2", ["trainer.total_training_steps=5"], []),
        (
            "R.val_kwargs.temperature=1",
            ["data.val_files=v"],
            ["data.val_files=v", "R.val_kwargs.do_sample=true"],
        ),
        ("RM.model_path=m", [], ["RM.enable=true"]),
        ("RM.rollout.tensor_model_parallel_size=2", MODEL, [*MODEL, "RM.rollout.name=vllm"]),
        ("RM.nnodes=1", MODEL, [*MODEL, "RM.enable_resource_pool=true"]),
        ("M.lora_alpha=8", [], ["M.lora_rank=4"]),
        ("M.target_modules=[q_proj]", ["M.lora_adapter_path=a"], ["M.lora_rank=4"]),
        ("F.fsdp_config.param_offload=true", ["A.use_kl_loss=true", "M.lora_rank=4"], ["A.use_kl_loss=true"]),
        ("FN.name=f", [], ["FN.path=f.py"]),
        ("reward.rule=json", ["FN.path=f.py"], []),
    ],
)
def test_a_key_that_another_setting_leaves_unused_is_reported(setting, unused_with, active_with):
    key = long_form(setting).partition("=")[0]
    assert any(
        warning.startswith("No effect") and key in warning
        for warning in loaded(setting, *unused_with).warnings
    )
    assert loaded(setting, *active_with).warnings == []


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (["custom_reward_function.path=f.py"], ["FN.path=f.py"]),
        (["custom_reward_function.reward_kwargs={a: {b: 1}}"], ["FN.reward_kwargs.a.b=1"]),
        (["reward_model.enable=true", "reward_model.model.path=m"], ["RM.enable=true", "RM.model_path=m"]),
        (["A.grad_clip=0.5"], ["A.optim.clip_grad=0.5"]),
        (["A.optim.warmup_style=cosine"], ["A.optim.lr_scheduler_type=cosine"]),
        (
            ["A.ppo_micro_batch_size=8", "trainer.n_gpus_per_node=2"],
            ["A.ppo_micro_batch_size_per_gpu=4", "trainer.n_gpus_per_node=2"],
        ),
    ],
)
def test_older_names_work_and_say_so(old, new):
    assert loaded(*old).config == loaded(*new).config != loaded().config
    assert "older name" in loaded(*old).warnings[0]


def test_an_older_name_that_contradicts_the_new_one_is_refused():
    with pytest.raises(UserError, match="the two differ"):
        loaded("A.grad_clip=0.5", "A.optim.clip_grad=1.0")
    with pytest.raises(UserError, match="the two differ"):
        loaded("A.ulysses_sequence_parallel_size=2", "A.fsdp_config.ulysses_sequence_parallel_size=4")


@pytest.mark.parametrize(
    "setting", ["R.n=1", "R.top_k=1", "A.optim.lr=0", "A.fsdp_config.model_dtype=bfloat16"]
)
def test_settings_that_cannot_learn_are_flagged(train, setting):
    assert long_form(setting) in train(setting).err


def test_a_warm_up_by_ratio_and_one_that_never_ends(train):
    run = train("trainer.total_training_steps=5", "A.optim.lr_warmup_steps_ratio=0.5")
    assert run.series("actor/lr") == [0, 5e-4, 1e-3, 1e-3, 1e-3]
    assert "lasts the whole run" in train("A.optim.lr_warmup_steps=2").err
    cosine = ["A.optim.lr_scheduler_type=cosine", "A.optim.num_cycles=1"]
    assert train(*cosine).series("actor/lr") == pytest.approx([1e-3, 0])


def test_keys_that_change_only_speed_and_memory_reach_the_worker():
    def settings(*overrides, prompt=100):
        config = fit_to_machine(loaded("trainer.device=cpu", *overrides).config)
        devices, rollout = cluster_of(config).training_pool, config.actor_rollout_ref.rollout
        return worker_settings(
            config,
            prompt,
            engine_settings(config, "R", rollout, devices, tiny_config(), 612),
            None,
            frozenset(),
        )

    usual = settings()
    assert (usual.actor.update_budget, usual.actor.score_budget, usual.roles.get("reference")) == (
        TokenBudget(912),
        TokenBudget(912),
        None,
    )
    assert settings(prompt=300).actor.update_budget == TokenBudget(1324)
    assert settings("data.max_response_length=4000").actor.update_budget == TokenBudget(4100)
    other = settings(
        *(
            "A.use_kl_loss=true",
            "A.use_dynamic_bsz=true",
            "A.ppo_max_token_len_per_gpu=700",
            "A.loss_chunk_size=9",
        ),
        *("R.log_prob_use_dynamic_bsz=false", "R.log_prob_micro_batch_size_per_gpu=3"),
        *("F.log_prob_micro_batch_size_per_gpu=5", "F.log_prob_max_token_len_per_gpu=900"),
        *("R.max_num_seqs=7", "R.max_num_batched_tokens=11", "R.gpu_memory_utilization=0.25"),
        "M.enable_gradient_checkpointing=false",
    )
    assert other.actor.update_budget == TokenBudget(700)
    assert other.roles["reference"].score_budget == TokenBudget(900)
    assert other.actor.score_budget == TokenBudget(unshared_sequences=3)
    assert (other.head.chunk_size, other.engine.max_sequences, other.engine.max_tokens) == (9, 7, 11)
    assert other.engine.memory_share == 0.25 == settings("trainer.n_gpus_per_node=2").engine.memory_share
    assert usual.actor.gradient_checkpointing and not other.actor.gradient_checkpointing


def test_the_plan_states_the_sizes_that_the_run_then_has(train, model_folder):
    sizes = ["data.train_batch_size=5", "A.ppo_mini_batch_size=2", "A.ppo_epochs=2"]
    run = train(*sizes, "A.ppo_micro_batch_size_per_gpu=2", "R.ignore_eos=true")
    for words in (
        "5 prompts x 3 samples = 15 responses",
        "6 a step, each on 2 prompts (6 responses) but the last of a pass, on 1",
        "2 an update",
        "2 in total",
        "1 worker on cpu",
        "actor in float32, torch rollout engine in float32",
        "prompt computed once a group",
    ):
        assert words in run.out
    assert len(run.dump(1)) == 15
    assert run.series("perf/micro_batches") == [(2 + 2 + 1) * 2] * 2
    assert "its prompt computed 3 times" in train("A.ppo_micro_batch_size_per_gpu=1").out
    plain = train(f"M.path={model_folder('bloom')}", "A.loss_chunk_size=2")
    assert "one sequence at a time" in plain.out
    assert "one sequence at a time: actor_rollout_ref.actor.loss_chunk_size\n" in plain.err


def test_wandb_variables_win_over_defaults_but_not_over_keys(monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "project")
    monkeypatch.setenv("WANDB_NAME", "name")
    assert (
        loaded("trainer.experiment_name=mine").config.trainer.default_local_dir == "checkpoints/project/mine"
    )


def test_the_help_prints_no_secret(train, capsys):
    with pytest.raises(SystemExit):
        main(train.arguments("+FN.reward_kwargs.api_key=hunter2-hunter2", "--help"))
    shown = capsys.readouterr().out
    assert "train_batch_size" in shown and "hunter2" not in shown


@pytest.mark.parametrize("flags", ["--cfg job", "--cfg=all", "-c job --resolve"])
def test_a_printed_config_masks_typed_secrets(train, capsys, flags):
    typed = [
        "+FN.reward_kwargs.api_key=hunter2",
        "+FN.reward_kwargs.headers={authorization:hunter2}",
        "reward.remote.url='http://me:hunter2@judge'",
    ]
    assert main([*train.arguments(*typed, "trainer.seed=4321"), *flags.split()]) == 0
    shown = capsys.readouterr().out
    assert "seed: 4321" in shown and f"api_key: {REDACTED}" in shown and "hunter2" not in shown


def test_hydras_info_masks_them_too(tmp_path):
    """In a separate process, since the flag leaves Hydra's logging on."""
    command = [sys.executable, "-m", "trainer.main_ppo", long_form("+FN.reward_kwargs.api_key=hunter2")]
    environment = forking(os.environ, "trainer.main_ppo")
    shown = subprocess.check_output([*command, "--info", "config"], cwd=tmp_path, env=environment, text=True)
    assert f"api_key: {REDACTED}" in shown and "hunter2" not in shown


def test_the_clip_keys_are_reported_for_a_built_in_loss_that_does_not_clip():
    keys = "A.ppo_epochs=2", "A.clip_ratio_high=0.3"
    assert not any("clip" in warning for warning in loaded(*keys).warnings)
    assert "does not clip" in " ".join(loaded(*keys, "A.policy_loss.loss_mode=gpg").warnings)
