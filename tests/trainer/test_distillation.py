"""Distillation's keys, its checks at start, and whole runs with teachers."""

import json
from contextlib import ExitStack

import pytest
from omegaconf import OmegaConf

from tests.cases import SAMPLE_DATA, needs_sample_data
from tests.obvious import plain_model
from tests.runs import STEADY, TWO, assert_close_runs, assert_same_run, chat_row, write_rows
from tests.tiny import VOCABULARY, save_tiny_model, tiny_tokenizer
from tests.tiny_vision import picture, save_tiny_vision_model
from tests.trainer.planning import config_of
from tests.trainer.test_verl_keys import loaded
from trainer.base.errors import UserError
from trainer.config.load import load
from trainer.data.diagnostics import Diagnostics
from trainer.setup.memory.estimate import estimate
from trainer.setup.plan import Planner

T, L = "distillation.teacher_models", "distillation.distillation_loss"
ON, ALONE = "distillation.enabled=true", f"{L}.use_task_rewards=false"
ONE = f"{ON} {T}.teacher_model.model_path=big"
PAIR = f"{ON} {T}.a.model_path=x {T}.a.key=1 {T}.b.model_path=y {T}.b.key=2"
GRADIENT, CORRECTION = f"{L}.loss_mode=k1 {L}.use_policy_gradient=true", "algorithm.rollout_correction"
POOL = "distillation.nnodes=1 distillation.n_gpus_per_node"


def teacher(path, mode="reverse_kl"):
    return [ON, f"{T}.teacher_model.model_path={path}", f"{L}.loss_mode={mode}"]


def pair(first, second, column="subject"):
    keys = {"a.model_path": first, "a.key": "even", "b.model_path": second, "b.key": "odd"}
    return [ON, f"distillation.teacher_key={column}", *(f"{T}.{key}={value}" for key, value in keys.items())]


def rows_by_subject(train):
    rows = [chat_row(index, subject=("even", "odd")[index % 2]) for index in range(10)]
    return f"data.train_files={write_rows(train.folder / 'subjects.jsonl', rows)}"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (ON, f"Set {T}.teacher_model.model_path"),
        (f"{ONE} {L}.loss_mode=k1", "does not depend on the teacher"),
        (f"{ONE} {L}.loss_mode=kl", "does not depend on the teacher"),
        (f"{ONE} {L}.loss_mode=reverse_kl {L}.use_policy_gradient=true", "teaches nothing"),
        (f"{ONE} {L}.policy_loss_mode=gspo", "should be 'vanilla'"),
        (f"{PAIR} {T}.b.key=null", f"Set {T}.b.key"),
        (f"{PAIR} {T}.b.key=1", "have key=1"),
        (f"{PAIR} {T}.b.num_replica=1", f"Did you mean {T}.b.num_replicas"),
        (f"{PAIR} {T}.b.num_replicas=-1", f"{T}.b.num_replicas=-1: it should"),
        (f"{PAIR} {T}.c=z", f"such as {T}.c.model_path"),
        (f"{PAIR} {T}.b.inference.quantization=fp8", "a quantised teacher"),
        (f"{PAIR} {POOL}=3", "cannot divide the 1 x 3 devices"),
        (f"{ONE} {POOL}=4 {T}.teacher_model.inference.tensor_model_parallel_size=3", "cannot divide"),
    ],
)
def test_settings_that_cannot_work_are_refused(keys, message):
    with pytest.raises(UserError, match=message):
        loaded(keys)


@pytest.mark.parametrize(
    ("keys", "shares"),
    [
        (f"{ONE} {POOL}=8", [(8, 8)]),
        (f"{ONE} {POOL}=8 {T}.teacher_model.num_replicas=2", [(8, 4)]),
        (f"{ONE} {POOL}=8 {T}.teacher_model.inference.tensor_model_parallel_size=2", [(8, 2)]),
        (f"{PAIR} {POOL}=8", [(4, 4), (4, 4)]),
        (f"{PAIR} {POOL}=8 {T}.a.num_replicas=3 {T}.b.num_replicas=1", [(6, 2), (2, 2)]),
        (
            f"{PAIR} {POOL}=8 {T}.a.num_replicas=1 {T}.a.inference.tensor_model_parallel_size=2",
            [(2, 2), (6, 6)],
        ),
    ],
)
def test_teachers_divide_their_devices(keys, shares):
    assert loaded(keys).config.distillation.device_shares() == shares


@pytest.mark.parametrize(
    ("keys", "unused"),
    [
        ("", f"{T}.teacher_model.model_path=big {L}.topk=8"),
        (ONE, f"{L}.topk=8 {L}.clip_ratio_low=0.1 distillation.n_gpus_per_node=2 {T}.teacher_model.key=x"),
        (PAIR, f"{T}.teacher_model.model_path=z {T}.b.inference.enforce_eager=true {T}.b.num_replicas=2"),
        (f"{ONE} {ALONE}", f"algorithm.adv_estimator=gae A.use_kl_loss=true {L}.distillation_loss_coef=2"),
        (f"{ONE} {ALONE}", "algorithm.adv_estimator=gae A.policy_loss.loss_mode=sapo A.tau_pos=2"),
        (f"{ONE} {GRADIENT} A.ppo_mini_batch_size=4 data.train_batch_size=4", f"{L}.clip_ratio_high=0.3"),
        (
            f"{ONE} {ALONE} {GRADIENT} {CORRECTION}.bypass_mode=true",
            f"algorithm.adv_estimator=gae {CORRECTION}.loss_type=reinforce {CORRECTION}.rollout_is=token",
        ),
    ],
)
def test_keys_without_effect_are_reported(keys, unused):
    warnings = loaded(f"{keys} {unused}").warnings
    named = {key.rpartition(".")[2] for text in warnings for key in text.rpartition(": ")[2].split(", ")}
    assert named == {setting.partition("=")[0].rpartition(".")[2] for setting in unused.split()}


def test_the_saved_config_of_named_teachers_loads_without_warnings():
    config = loaded(f"{PAIR} data.val_files=rows").config
    again = load(OmegaConf.create(config.model_dump()))
    assert (again.config, again.warnings) == (config, [])


@needs_sample_data
def test_the_distillation_keys_of_verls_scripts_are_accepted():
    scripts = json.loads((SAMPLE_DATA / "verl_scripts.json").read_text())
    found = [
        [key for key in keys if key.lstrip("+").startswith("distillation.")] for keys in scripts.values()
    ]
    shares = [loaded(" ".join(keys)).config.distillation.device_shares() for keys in found if keys]
    assert shares == [[(8, 8)], [(4, 2)], [(2, 2), (2, 2)], [(4, 2)]]


def test_a_teacher_that_does_not_fit_the_policy_is_refused_at_start(
    train, model_folder, tmp_path, no_weights
):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<think>"])
    other = save_tiny_model(tmp_path / "other", tokenizer=tokenizer, vocab_size=VOCABULARY + 1)
    assert f"is unknown to the policy and token {VOCABULARY} to the teacher" in train.refused(*teacher(other))
    small = save_tiny_model(tmp_path / "small", vocab_size=VOCABULARY - 1)
    assert f"knows only {VOCABULARY - 1} tokens" in train.refused(*teacher(small))
    short = save_tiny_model(tmp_path / "short", "gpt2", max_position_embeddings=16)
    assert f"For {T}.teacher_model.model_path={short}: The longest" in train.refused(*teacher(short))
    assert "Choose forward_kl_topk" in train.refused(*teacher(model_folder("bloom")))


def test_a_row_without_a_teacher_is_refused_at_start(train, no_weights):
    assert "has no subject, and the teachers' keys are even, odd" in train.refused(*pair(*[train.model] * 2))
    assert "has data_source 'toy'" in train.refused(*pair(train.model, train.model, "data_source"))


def test_a_teacher_that_cannot_read_its_rows_images_is_refused_at_start(
    train, vision_folder, tmp_path, no_weights
):
    student = vision_folder("qwen2_5_vl")
    (tmp_path / "one.png").write_bytes(picture())
    rows = write_rows(
        tmp_path / "seen.jsonl", [chat_row(i, "<image>?", images=["one.png"]) for i in range(4)]
    )
    keys = [f"M.path={student}", f"data.train_files={rows}"]
    tokenizer = Planner(config_of(train, *keys), ExitStack(), Diagnostics()).tokenizer
    blind = save_tiny_model(tmp_path / "blind", tokenizer=tokenizer, vocab_size=len(tokenizer))
    assert "which its teacher cannot read" in train.refused(*keys, *teacher(blind))
    coarse = tmp_path / "coarse"
    save_tiny_vision_model(coarse, "qwen2_5_vl")
    settings = coarse / "preprocessor_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"patch_size": 8}))
    assert "into other tokens than the policy" in train.refused(*keys, *teacher(coarse))


def test_without_any_reward_the_held_out_kl_falls_and_a_run_resumes_exactly(train, model_folder):
    train.use_defaults("FN.path", "algorithm.adv_estimator")
    options = [*teacher(model_folder("qwen3")), ALONE, "A.optim.lr=1e-2", "trainer.save_freq=3"]
    options += ["trainer.total_training_steps=6", "trainer.test_freq=3"]
    run = train.validated(*options)
    assert "distillation by reverse_kl, and no other loss" in run.out and "Warning" not in run.out + run.err
    before, _, after = kls = run.series("val-aux/toy/teacher_kl/mean@1")
    assert after < 0.75 * before
    assert run.series("val-core/toy/reward/mean@1") == pytest.approx([-kl for kl in kls])
    assert not (run.folder / "global_step_3/critic").exists()

    first = train.validated(*options, "trainer.total_training_steps=3")
    assert_same_run(train.validated(*options, folder=first.folder), run)


def test_groups_without_an_advantage_still_learn_from_their_own_teacher(train, model_folder):
    """The even rows' teacher is the student as it begins, and all scores are equal."""
    options = [rows_by_subject(train), "data.shuffle=false", "FN.name=flat_on_even_rows", "M.lora_rank=2"]
    options += ["data.train_batch_size=1", "A.ppo_mini_batch_size=1", "A.optim.lr=0", f"{L}.loss_mode=k2"]
    models = train.model, model_folder("qwen3")
    first, second = train(*options, *pair(*models)).series("actor/distillation/loss")
    assert first == pytest.approx(0, abs=1e-9) and second > 0.1
    swapped = train(*options, *pair(*reversed(models)), "trainer.total_training_steps=1").metrics[0]
    assert swapped["critic/advantages/max"] == 0 and swapped["actor/grad_norm"] > 0.1


def test_rows_that_have_a_rule_are_still_scored(train):
    train.use_defaults("FN.path")
    rows = [chat_row(index, data_source=("toy", "openai/gsm8k")[index % 2]) for index in range(4)]
    rows[0]["reward_model"] = None
    file = write_rows(train.folder / "mixed.jsonl", rows)
    options = [*teacher(train.model, "k1"), f"{L}.use_policy_gradient=true", f"data.train_files={file}"]
    assert "no built-in rule scores" in train.refused(*options)
    run = train(*options, ALONE, f"data.val_files={file}", "trainer.total_training_steps=1")
    core = sorted(name for name in run.metrics[0] if name.startswith("val-core/"))
    assert core == ["val-core/openai/gsm8k/acc/mean@1", "val-core/toy/reward/mean@1"]
    assert run.series("actor/distillation/abs_loss") == pytest.approx([0], abs=1e-5)


def test_a_filter_that_compares_scores_needs_a_reward_for_every_row(train, no_weights):
    train.use_defaults("FN.path")
    filtered = ["algorithm.filter_groups.enable=true", "algorithm.filter_groups.metric=seq_reward"]
    assert "no built-in rule scores" in train.refused(*teacher(train.model), ALONE, *filtered)


@pytest.mark.parametrize("mode", ["reverse_kl", "forward_kl_topk", "k3"])
def test_a_teacher_that_overflows_is_named(train, tmp_path, mode):
    path, model = save_tiny_model(tmp_path / "large"), plain_model(train.model)
    model.model.norm.weight.data.fill_(60_000)
    model.save_pretrained(path)
    message = train.refused(*teacher(path, mode), "A.fsdp_config.dtype=float16")
    assert f"{T}.teacher_model.model_path={path} gave values that are not finite" in message


def test_the_memory_estimate_has_the_teacher_where_it_is(train, model_folder):
    def phases(*keys):
        config = config_of(train, *teacher(model_folder("qwen3")), "trainer.device=cuda", *keys)
        with ExitStack() as stack:
            planner = Planner(config, stack, Diagnostics(), runs_here=False)
            return estimate(planner.workloads.of(planner)).phases

    beside, offloaded = phases(), phases("distillation.fsdp_config.param_offload=true")
    apart = phases("distillation.nnodes=1", "distillation.n_gpus_per_node=2")
    assert beside["Update"]["teacher"] == beside["Teacher"]["teacher"] == offloaded["Teacher"]["teacher"] > 0
    assert apart["Teacher, on its own devices"]["teacher"] == pytest.approx(
        beside["Update"]["teacher"] / 2, 0.01
    )
    for update in (offloaded["Update"], apart["Update"]):
        assert (update["teacher"], update["teachers' heads"]) == (0, VOCABULARY * 32 * 2)


@pytest.mark.stack
def test_teachers_on_several_workers_or_on_their_own_give_one_workers_run(
    train, cluster, model_folder, tmp_path
):
    wide = save_tiny_model(tmp_path / "wide", hidden_size=48, vocab_size=VOCABULARY + 3)
    rows = rows_by_subject(train)
    options = [rows, rows.replace("train_files", "val_files"), *pair(wide, model_folder("gemma2")), STEADY]
    options += [f"{L}.loss_mode=reverse_kl", "A.ppo_mini_batch_size=3", "A.ppo_micro_batch_size_per_gpu=2"]
    one = train(*options)
    assert_close_runs(train(*options, TWO, "distillation.fsdp_config.param_offload=true"), one, train.model)
    sizes = [f"{T}.a.num_replicas=1", f"{T}.a.inference.tensor_model_parallel_size=2"]
    apart = train(*options, *f"{POOL}=3".split(), *sizes)
    assert f"{wide} on 2 devices of its own" in apart.out
    assert_close_runs(apart, one, train.model)
