"""Health checks: each warning on a run that is built to cause it, and none on curves that look alike."""

import re

import numpy as np
import pytest

from reward.records import Score
from tests.cases import ROOT
from tests.runs import read_lines
from tests.trainer.saved_runs import ORIGIN, config_of
from trainer.config.keys import defaults, is_under
from trainer.monitor.health import HealthChecks
from trainer.rollout.scoring import ScoredGroup
from trainer.run.monitoring import health_settings
from trainer.run.resume import changed_metrics
from trainer.store.checkpoints import Checkpoint
from workers.placement.colocated import ColocatedEngine

REWARDS = """
import zlib


def mostly_flat(solution_str, extra_info, **_):
    score = zlib.crc32(solution_str.encode()) / 2**32 if extra_info["index"] == 0 else 0
    return {"score": score, "cited": 0, "polite": True, "length_penalty": 0, "characters": len(solution_str)}


def partial_marks(solution_str, **_):
    return {"score": 0.1 * solution_str.isascii() + 0.01 * solution_str.isalpha(), "acc": 0}


def gamed(solution_str, extra_info, **_):
    plain = sum(map(str.isascii, solution_str)) / 8
    return plain if extra_info["index"] < 20 else 1 - plain
"""


def warnings_of(train, *overrides):
    (train.folder / "built.py").write_text(REWARDS)
    run = train("trainer.rollout_data_dir=null", *overrides)
    warnings = [line.removeprefix("Warning: ") for line in run.err.splitlines()]
    for warning in warnings:
        keys = re.findall(r"\b(?:data|actor_rollout_ref|reward|algorithm|trainer)(?:\.\w+)+", warning)
        assert keys and all(any(is_under(known, key) for known in defaults()) for key in keys), warning
    return warnings


def test_a_constant_part_zero_variance_groups_and_truncated_responses_are_each_warned_of_once(train):
    options = ["FN.path=built.py", "FN.name=mostly_flat", "R.n=5", "data.max_response_length=3"]
    part, flat, cut = warnings_of(train, *options, "trainer.total_training_steps=12")
    assert part.startswith("The reward's part cited has given 0 to every response for 10 steps")
    assert re.match(r"In the last 10 steps, [89]\d% of the groups had one score", flat)
    assert "of the responses ran into data.max_response_length=3" in cut


def test_collapsing_entropy_is_warned_of_and_truncated_responses_are_not_with_ignore_eos(train):
    options = ["FN.path=built.py", "FN.name=partial_marks", "R.ignore_eos=true", "data.max_response_length=2"]
    warnings = warnings_of(train, *options, "A.optim.lr=0.1", "R.n=8", "trainer.total_training_steps=22")
    assert sum(warning.startswith("The entropy has fallen to") for warning in warnings) == 1
    assert not any("ran into" in warning for warning in warnings)


def test_a_rollout_engine_that_drifts_away_is_warned_of_before_its_gap_is_large(train, monkeypatch):
    monkeypatch.setattr(ColocatedEngine, "sync_weights", lambda *_, **__: None)
    options = ["R.dtype=bf16", "R.free_cache_engine=false", "R.ignore_eos=true", "data.max_response_length=2"]
    options += ["A.optim.lr=8e-5", "A.optim.lr_warmup_steps=16", "trainer.total_training_steps=18"]
    first, *later = warnings_of(train, *options)
    assert first.startswith("The gap between the rollout log-probs and the actor's has grown")
    assert not any("has grown" in warning for warning in later)


def test_a_reward_that_rises_while_validation_falls_is_warned_of(train):
    sampled = ["R.val_kwargs.do_sample=true", "R.val_kwargs.temperature=1", "R.val_kwargs.n=8"]
    (warning,) = warnings_of(
        train,
        *("FN.path=built.py", "FN.name=gamed", "R.ignore_eos=true", "R.n=8", "A.optim.lr=1e-2"),
        *(f"data.val_files={train.val_file}", "trainer.test_freq=2", *sampled),
        "trainer.total_training_steps=14",
    )
    assert re.match(r"Since step \d+, the training reward has risen .* validation has fallen", warning)


def checks_of(*overrides):
    return HealthChecks(health_settings(config_of(*overrides)))


NAMES = {
    "score": "critic/score/mean",
    "lowest": "critic/score/min",
    "highest": "critic/score/max",
    "acc": "reward/acc/mean",
    "flat": "training/flat_group_ratio",
    "cut": "response_length/clip_ratio",
    "entropy": "actor/entropy",
    "tokens": "training/trained_tokens",
    "gap": "training/rollout_logprobs_diff_mean",
    "stale": "rollout/staleness/max",
    "val": "val-core/toy/acc/mean@1",
}


def lines_of(steps=30, **curves):
    curves = {"score": 0.4, "lowest": 0, "highest": 1, "entropy": 1, "tokens": 100} | curves
    spread = {NAMES[name]: np.broadcast_to(curve, steps) for name, curve in curves.items()}
    return [{"step": i + 1} | {name: float(curve[i]) for name, curve in spread.items()} for i in range(steps)]


def given(checks, lines):
    return [name for line in lines for name, _ in checks.warnings(line["step"], line)]


def ramp(first, last, steps=10):
    return np.concatenate([np.linspace(first, last, steps), np.full(30 - steps, last)])


SETTLING = {"flat": ramp(0.5, 1), "entropy": ramp(1.4, 0.02), "cut": ramp(0.9, 0, 15)}
STUCK = ["entropy_collapse", "flat_groups"]
TAUGHT = ("distillation.enabled=true", "distillation.teacher_models.teacher_model.model_path=big")
STALE = ("R.partial_rollout=true", "R.max_staleness=2", "R.oversample_ratio=0.5")


@pytest.mark.parametrize(
    ("overrides", "curves", "expected"),
    [
        pytest.param((), SETTLING | {"score": ramp(0.02, 1, 8)}, [], id="solved"),
        pytest.param(
            (), SETTLING | {"score": ramp(-9, 0, 8), "lowest": -9, "highest": 0}, [], id="best at 0"
        ),
        pytest.param((), SETTLING | {"score": ramp(0, 0.1), "highest": 0.1}, STUCK, id="partial marks"),
        pytest.param((), SETTLING | {"score": ramp(0, 1), "acc": 0.1}, STUCK, id="format without accuracy"),
        pytest.param((), {"score": 0.98, "flat": 0.9}, ["flat_groups"], id="too easy from the start"),
        pytest.param(
            ("algorithm.adv_estimator=gae",), {"flat": 1}, [], id="a critic learns from zero-variance groups"
        ),
        pytest.param(TAUGHT, {"flat": 1}, [], id="a teacher teaches zero-variance groups"),
        pytest.param(
            (*TAUGHT, "distillation.distillation_loss.use_task_rewards=false"),
            SETTLING | {"score": 0, "highest": 0},
            [],
            id="the entropy follows the teacher's",
        ),
        pytest.param(
            ("A.loss_agg_mode=seq-mean-token-sum",),
            {"entropy": ramp(500, 10), "tokens": ramp(5000, 100)},
            [],
            id="shorter responses",
        ),
        pytest.param((), {"gap": ramp(1e-6, 1e-4, 30)}, [], id="growing rounding"),
        pytest.param((), {"gap": ramp(0, 0.012, 30)}, ["growing_sampler_gap", "sampler_gap"], id="both gaps"),
        pytest.param(
            STALE, {"gap": [0] * 5 + [0.2] * 25, "stale": [0] * 5 + [1] * 25}, [], id="steadily stale"
        ),
        pytest.param(STALE, {"gap": ramp(0.02, 0.5, 30), "stale": 1}, ["growing_sampler_gap"], id="staler"),
        pytest.param((), {"score": ramp(0.6, 0.2, 30), "val": ramp(0.6, 0.2, 30)}, [], id="both fall"),
        pytest.param((), {"score": ramp(0.2, 0.7, 30), "val": ramp(0.5, 0.48, 30)}, [], id="a slight fall"),
        pytest.param((), {"score": ramp(0.2, 0.7, 30), "val": [0.5] * 29 + [0]}, [], id="one bad validation"),
        pytest.param((), {"entropy": np.nan, "gap": np.inf, "val": np.nan}, [], id="not finite"),
    ],
)
def test_curves_cause_exactly_the_expected_warnings(overrides, curves, expected):
    assert sorted(given(checks_of(*overrides), lines_of(**curves))) == expected


def test_noise_seldom_passes_for_a_fall_and_seldom_hides_one():
    """100 prompts, validated 30 times, at an accuracy that is level or that falls from 60% to 25%."""
    random, settings = np.random.default_rng(0), health_settings(config_of())

    def share_warned(accuracy):
        draws = [
            lines_of(score=ramp(0.2, 0.7, 30), val=random.binomial(100, accuracy) / 100) for _ in range(100)
        ]
        return np.mean([bool(given(HealthChecks(settings), lines)) for lines in draws])

    assert share_warned(np.full(30, 0.5)) <= 0.03
    assert share_warned(np.linspace(0.6, 0.25, 30)) >= 0.9


def with_scores(checks, parts_at, score=0.4):
    warnings = []
    for line in lines_of(score=score):
        scores = [Score(i % 2, parts_at(line["step"], i), before_penalties=i % 2) for i in range(32)]
        checks.see_scores([ScoredGroup(None, None, scores)])
        warnings += given(checks, [line])
    return warnings


def test_a_part_is_left_alone_if_it_is_late_has_been_learnt_or_the_task_is_solved():
    def parts(step, sample):
        late, learnt = step > 8 and not sample, 5 if step > 3 else sample
        return {"late": late, "learnt": learnt, "rm_truncated": False, "stuck": 0.5, "note": "text"}

    assert with_scores(checks_of(), parts) == ["constant_part/stuck"]
    assert with_scores(checks_of(), parts, score=0.9) == []


def test_a_constant_source_is_named_without_its_parts_unless_it_has_full_marks():
    def parts(_, sample):
        fixed = {"maths/score": 0, "maths/acc": 0, "acc": 0, "form/score": 1}
        return fixed | {"mine/score": sample, "mine/cited": 0}

    checks = checks_of(*(f"reward.sources.{name}.rule=gsm8k" for name in ("maths", "form", "mine")))
    assert with_scores(checks, parts) == ["constant_source/maths", "constant_part/mine/cited"]


@pytest.mark.parametrize("resumed_at", [3, 12, 25])
def test_a_resumed_run_is_warned_of_what_an_unbroken_one_is(resumed_at):
    lines = [{"step": 0, NAMES["val"]: 0.5, "val-aux/toy/x/mean@1": None}]
    lines += lines_of(score=ramp(0.1, 0.6, 30), val=ramp(0.5, 0.1, 30), entropy=ramp(1, 0.01), cut=0.9)
    unbroken, resumed = checks_of(), checks_of()
    early, late = given(unbroken, lines[:resumed_at]), given(unbroken, lines[resumed_at:])
    assert sorted(early + late) == ["cut_responses", "entropy_collapse", "validation_falls"]
    resumed.recall(lines[:resumed_at], early)
    assert given(resumed, lines[resumed_at:]) == late


def test_a_reward_that_varied_before_a_resume_is_not_called_constant():
    recalling, fresh = checks_of(), checks_of()
    recalling.recall(lines_of(2), [])
    for checks, expected in ((recalling, []), (fresh, ["constant_reward"])):
        for _ in range(3):
            checks.see_scores([ScoredGroup(None, None, [Score(1, {}, before_penalties=1)])])
        assert given(checks, lines_of(1, score=1, lowest=1)) == expected


def test_only_a_warning_that_was_given_is_not_given_again():
    lines = lines_of(cut=0.9)
    for earlier, expected in (([], ["cut_responses"]), (["cut_responses"], [])):
        (checks := checks_of()).recall(lines[:20], earlier)
        assert given(checks, lines[20:]) == expected


@pytest.mark.parametrize(
    ("change", "curves", "expected"),
    [
        ("data.val_files=hard", {"score": ramp(0.1, 0.6, 30), "val": np.repeat([0.9, 0.1], 15)}, []),
        (
            "A.optim.lr=0.1",
            {"score": ramp(0.1, 0.6, 30), "val": np.repeat([0.9, 0.1], 15)},
            ["validation_falls"],
        ),
        ("A.loss_agg_mode=seq-mean-token-mean", {"entropy": np.repeat([100, 1], 15)}, []),
        ("reward.missing_eos_penalty=1", {"entropy": np.repeat([1, 0.01], 15)}, ["entropy_collapse"]),
        ("R.dtype=bf16", {"gap": np.repeat([1e-6, 0.05], 15)}, []),
    ],
)
def test_a_curve_is_not_compared_across_a_change_of_its_keys(change, curves, expected):
    before, after = config_of(), config_of(change)
    lines = lines_of(**curves)
    changed = changed_metrics(Checkpoint(None, None, ORIGIN, before.model_dump()), ORIGIN, after)
    (checks := HealthChecks(health_settings(after), dict.fromkeys(changed, 15))).recall(lines[:15], [])
    assert given(checks, lines[15:]) == expected


def test_a_new_reward_that_is_constant_is_warned_of_once_over_several_resumes(train):
    (train.folder / "new.py").write_text("def compute_score(**_):\n    return 0.5\n")
    folder = (first := train("trainer.save_freq=1", "trainer.total_training_steps=1")).folder
    for last, how in ((2, first.on_purpose), (4, []), (5, [])):
        train(
            "trainer.save_freq=1",
            "FN.path=new.py",
            f"trainer.total_training_steps={last}",
            *how,
            folder=folder,
        )
    named = [(line["step"], line["name"]) for line in read_lines(folder / "warnings.jsonl") if line["name"]]
    assert named == [(4, "constant_reward")]


def test_the_page_has_every_warning():
    source = "".join(
        (ROOT / "trainer/monitor" / name).read_text() for name in ("health.py", "constant_rewards.py")
    )
    names = {*re.findall(r'(?:texts\[|yield f?)"(\w+)', source), *re.findall(r'"(\w+)": self\._', source)}
    names |= set(
        re.findall(r'self\.warn\(.*, step, "(\w+)"\)', (ROOT / "trainer/monitor/reporting.py").read_text())
    )
    table = (ROOT / "docs/metrics.md").read_text().partition("## Warnings")[2].partition("\n## ")[0]
    assert set(re.findall(r"^\| `(\w+)` \|", table, re.M)) == names
