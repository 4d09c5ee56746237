"""The comparison of learning with TRL's. No test depends on how fast anything is."""

import json
import zlib
from types import SimpleNamespace

import pytest
import torch

from benchmarks import learning
from benchmarks.support import learning_run
from benchmarks.support.learning_run import Curve, Task
from benchmarks.support.trl_run import TrlSettings
from benchmarks.support.workloads import random_model
from reward.records import Score
from tests.obvious import plain_model


def lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def points(accuracies, step_s):
    return [
        {"step": step, "accuracy": accuracy, "wall_s": 10 + step * step_s, "cpu_s": step * step_s}
        for step, accuracy in enumerate(accuracies)
    ]


def test_on_the_same_responses_both_trainers_reach_the_same_weights(tmp_path, model_folder, monkeypatch):
    from trl import GRPOTrainer

    def grade(response, target):
        # A random model writes no JSON. Scores this close together also bring out the advantage's epsilon.
        checksum = zlib.crc32(f"{response}{target.truths}".encode())
        return Score(checksum / 2**32 / 1000, {"acc": checksum % 2})

    monkeypatch.setattr("reward.rules.json_match.grade", grade)
    task, ours, theirs = Task(str(model_folder()), 1, 3, 2, 3), Curve(0), Curve(0)
    dumps = tmp_path / "dumps"
    overrides = [f"trainer.rollout_data_dir={dumps}", "trainer.save_final_model=true"]
    learning_run.train_cohort(task, tmp_path, ours, [*overrides, "data.max_prompt_length=256"])

    def replay(trainer, prompt_ids, *_):
        rows = lines(dumps / f"{trainer.state.global_step + 1}.jsonl")
        assert prompt_ids == [row["prompt_ids"] for row in rows]
        return [row["response_ids"] for row in rows], None, None

    monkeypatch.setattr(GRPOTrainer, "_generate_single_turn", replay)
    trainer = learning_run.train_trl(task, tmp_path / "trl", theirs, TrlSettings(micro_batch=8))

    norms = [step["actor/grad_norm"] for step in lines(tmp_path / "run/metrics.jsonl")[1:]]
    assert [step["grad_norm"] for step in trainer.state.log_history[:3]] == pytest.approx(norms, rel=1e-4)
    start, cohort, trl = (
        torch.nn.utils.parameters_to_vector(model.parameters()).detach()
        for model in (plain_model(task.model), plain_model(tmp_path / "run/final_model"), trainer.model)
    )
    assert (trl - cohort).norm() < 1e-3 * (cohort - start).norm()
    assert [point["step"] for point in ours.points] == [0, 2, 3]
    for name in ("step", "accuracy", "reward"):
        assert [point[name] for point in theirs.points] == [point[name] for point in ours.points]


def test_both_clocks_stand_still_during_evaluation(monkeypatch):
    now = [100.0]
    monkeypatch.setattr(
        learning_run, "time", SimpleNamespace(time=lambda: now[0], process_time=lambda: now[0] / 2)
    )

    def score():
        now[0] += 1000
        return [Score(0.5, {"acc": 0}), Score(1, {"acc": 1})]

    curve = Curve(started_at=90)
    for step in range(3):
        curve.evaluate(step, score)
        now[0] += 4
    assert [(point["wall_s"], point["cpu_s"]) for point in curve.points] == [(10, 50), (14, 52), (18, 54)]
    assert (curve.points[0]["accuracy"], curve.points[0]["reward"]) == (0.5, 0.75)


@pytest.mark.parametrize(
    ("cohort", "against_spread", "sooner"),
    [
        ([0, 0.5, 0.7], "within", {"wall_s": 130 / 20, "cpu_s": 12}),
        ([0, 0.4, 0.9], "above", {"wall_s": 130 / 30, "cpu_s": 6}),
        ([0, 0.4, 0.4], "below", None),
        ([0.5, 0.5, 0.5], "within", None),
    ],
)
def test_the_mean_of_the_seeds_has_to_reach_trls_lowest_final_accuracy(cohort, against_spread, sooner):
    trl = [points([0, 0.6, 0.8], 50), points([0, 0.2, 0.5], 70)]
    result = learning.compare({"Cohort": [points(cohort, 5), points(cohort, 15)], "TRL": trl})
    assert (result["target"], result["against_spread"], result["sooner"]) == (0.5, against_spread, sooner)


@pytest.mark.stack
def test_finished_runs_are_kept_unless_their_settings_differ(tmp_path, capsys):
    model = random_model(tmp_path / "model")
    arguments = [str(tmp_path), "--model", model, "--seeds", "1", "--steps", "1", "--held-out", "2"]
    arguments += ["--repeats", "1"]
    assert learning.main(arguments) == 0
    first = capsys.readouterr().out
    for start, end in json.loads(first.splitlines()[-1])["means"].values():
        assert 0 < start["wall_s"] < end["wall_s"] and 0 < start["cpu_s"] < end["cpu_s"]
    assert (tmp_path / "learning.png").read_bytes().startswith(b"\x89PNG")

    assert learning.main(arguments) == 0
    assert capsys.readouterr().out.splitlines() == first.splitlines()[2:]
    assert learning.main([*arguments, "--steps", "2"]) == 1
    assert "holds a run with other settings" in capsys.readouterr().err
