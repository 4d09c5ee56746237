"""An evaluation gives what a run's validation gives, whatever form the model is in."""

import math
import shutil
import statistics
from itertools import combinations

import numpy as np
import pytest

from reward.records import Score
from tests.evaluations import Evaluator
from tests.runs import long_form
from trainer.evaluation.estimates import best_of, summarise
from trainer.store.exporting import export

SAMPLED = ["R.val_kwargs.do_sample=true", "R.val_kwargs.temperature=1", "R.val_kwargs.n=4"]
SAVED = ["trainer.test_freq=2", "trainer.save_freq=2", "A.optim.lr=0.03"]


@pytest.fixture
def evaluate(train, capsys):
    return Evaluator(train, capsys)


def assert_reproduces(result, run, step):
    assert result.status == 0, result.err
    (metrics,), logged = result.metrics, run.metrics[step]
    expected = {name: value for name, value in logged.items() if name.startswith("val-")}
    assert expected and {name: metrics[name] for name in expected} == expected
    assert result.dump(step, "samples") == run.dump(step, "validation")


def responses(lines):
    return [line["response_ids"] for line in lines]


def files_in(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("sampling", [[], SAMPLED], ids=["greedy", "sampled"])
def test_an_export_and_a_checkpoint_reproduce_the_last_validation(train, evaluate, tmp_path, sampling):
    run = train.validated(*SAVED, *sampling, "A.use_kl_loss=true")
    assert responses(run.dump(0, "validation")) != responses(run.dump(2, "validation"))
    export(run.folder / "global_step_2", tmp_path / "exported")
    before = files_in(run.folder)

    def with_the_runs_config(*overrides):
        return evaluate.command(
            f"--config-path={run.folder}", "--config-name=config", *map(long_form, overrides)
        )

    assert_reproduces(with_the_runs_config(f"M.path={run.folder}/global_step_2"), run, 2)
    assert_reproduces(with_the_runs_config("M.path=exported", "eval.step=2"), run, 2)
    at_step_0 = responses(with_the_runs_config("M.path=exported").dump(0, "samples"))
    assert (at_step_0 == responses(run.dump(2, "validation"))) == (not sampling)
    assert_reproduces(with_the_runs_config(), run, 0)
    assert "is a run folder" in with_the_runs_config(f"M.path={run.folder}").err

    after = files_in(run.folder)
    assert before.items() <= after.items()
    assert {file.relative_to(run.folder).parts[:2] for file in after.keys() - before.keys()} == {
        ("eval", number) for number in "1234"
    }
    assert {file.name for file in run.folder.glob("eval/*/.*")} == {".evaluation"} and not (
        run.folder / "eval/5"
    ).exists()


def test_every_form_of_a_lora_run_has_its_adapter_once(train, evaluate, tmp_path):
    shutil.copytree(train.model, "base")
    first = train("M.path=base", "M.lora_rank=4", "A.optim.lr=0.03")
    keys = [*SAVED, *SAMPLED, "M.lora_rank=4", f"M.lora_adapter_path={first.folder}/final_model/lora_adapter"]
    run = train.validated(*keys, "M.path=base")
    checkpoint = run.folder / "global_step_2"
    export(checkpoint, tmp_path / "adapter", adapter_only=True)

    assert_reproduces(evaluate(*keys, "M.path=base"), run, 0)
    for path in (checkpoint, "adapter", run.folder / "final_model"):
        assert_reproduces(result := evaluate(*keys, f"M.path={path}", "eval.step=2"), run, 2)
    assert "lora_adapter_path is not applied" in result.err
    shutil.move("base", "moved")
    for path in (checkpoint, "adapter"):
        assert "eval.base_model" in evaluate.refused(*keys, f"M.path={path}")
        assert_reproduces(evaluate(*keys, f"M.path={path}", "eval.step=2", "eval.base_model=moved"), run, 2)


def test_keys_for_training_are_reported_and_not_in_the_way(evaluate, tmp_path):
    expected = evaluate().metrics
    keys = [
        *("data.train_files=gone", "algorithm.adv_estimator_path=gone.py", "critic.model.path=gone"),
        *("A.ppo_max_token_len_per_gpu=1", "M.lora_rank=2", "M.target_modules=[gone]"),
        *("trainer.logger=[wandb,tensorboard]", "trainer.validation_data_dir=dumps"),
        *("trainer.resume_mode=resume_path", "trainer.resume_from_path=gone", "eval.endpoint.timeout=3"),
        *("actor_rollout_ref.hybrid_engine=false", "R.nnodes=2", "R.n_gpus_per_node=8"),
    ]
    result = evaluate(*keys, "eval.output_dir=scores")
    assert (result.metrics, result.folder) == (expected, tmp_path / "scores/1")
    assert [key for key in keys if long_form(key).partition("=")[0] not in result.err] == []
    assert "eval.output_dir" not in result.err
    assert not [path for name in ("dumps", "wandb", "tensorboard") for path in tmp_path.rglob(name)]


def test_training_says_that_it_does_not_read_the_eval_keys(train):
    assert "No effect, as only trainer.main_eval reads it: eval.step\n" in train("eval.step=3").err


def test_what_is_missing_or_wrong_is_named(evaluate, no_weights):
    assert "data.val_files=FILE" in evaluate.command().err
    assert "Did you mean eval.step?" in evaluate.refused("eval.stepp=1")
    assert "no model folder" in evaluate.refused("M.path=./gone")
    assert "does not exist" in evaluate.refused("M.path=run/global_step_3")
    assert "Leave out eval.base_model" in evaluate.refused("eval.base_model=other")
    assert "Set eval.output_dir" in evaluate.refused("eval.output_dir=rewards.py")


def test_the_printed_and_written_estimates_are_those_of_the_samples(evaluate):
    result = evaluate(*SAMPLED, "FN.name=detailed")
    (metrics,), lines = result.metrics, result.dump(0, "samples")
    scores = np.array([line["score"] for line in lines]).reshape(5, 4)
    passes = np.array([line["acc"] for line in lines]).reshape(5, 4).sum(1)
    for name, values in {
        "reward/mean@4": scores.mean(1),
        "reward/best@4": scores.max(1),
        "pass@2": [1 - math.comb(4 - count, 2) / 6 for count in passes],
    }.items():
        mean, error = statistics.fmean(values), statistics.stdev(values) / 5**0.5
        assert (metrics[f"eval/toy/{name}"], metrics[f"eval/toy/{name}/stderr"]) == pytest.approx(
            (mean, error)
        )
        assert f"{mean:.4f} +/- {error:.4f}" in result.out
    assert "passes if acc is true" in result.out


def test_each_job_of_a_sweep_has_its_own_folder(evaluate, tmp_path):
    keys = evaluate.arguments(*SAMPLED, "eval.output_dir=scores", "trainer.seed=1,2")
    assert evaluate.command("-m", *keys).status == 0
    first, second = ((tmp_path / f"scores/seed={seed}/1/samples/0.jsonl").read_text() for seed in (1, 2))
    assert first != second


@pytest.mark.parametrize("n", [1, 2, 5, 8])
def test_best_at_k_is_the_mean_over_all_subsets(n):
    values = np.random.default_rng(n).integers(-3, 3, n).tolist()
    for k in range(1, n + 1):
        assert best_of(values, k) == pytest.approx(statistics.fmean(map(max, combinations(values, k))))
    assert best_of([1] + [0] * 4095, 2048) == pytest.approx(0.5)


def test_without_acc_the_threshold_decides_and_short_groups_leave_the_larger_k():
    summary = summarise([[Score(0.5, {}), Score(0.2, {})], [Score(0.1, {"acc": True})]], 2, 0.5)
    assert summary.pass_rule == "reward is at least eval.pass_threshold=0.5"
    assert {name: (e.value, e.prompts) for name, e in summary.passes.items()} == {
        "pass@1": (0.25, 2),
        "pass@2": (1, 1),
    }
    assert math.isnan(summary.passes["pass@2"].error)
