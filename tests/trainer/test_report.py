"""What a report reads and holds. tests/stack/test_report_page.py opens it in a browser."""

import fcntl
import math
import random
import shutil
import statistics
import subprocess
import sys
import tracemalloc
from collections import Counter

import pytest
import yaml

from tests.cases import ROOT
from tests.evaluations import Evaluator
from tests.reports import content_of, groups_in, make_report, response, write_run
from tests.runs import write_rows
from trainer.report import main
from trainer.report.responses import read_responses
from trainer.rescore.saved import read_groups
from trainer.store.dumps import files_in, folders_of


def only_run(folder, *arguments):
    (run,) = content_of(make_report(folder, *arguments))["runs"]
    return run | {"curves": dict(run["curves"]), "dumps": dict(run["dumps"])}


def test_a_real_run_that_has_moved_is_reported_in_full(train, tmp_path, capsys):
    run = train.validated("trainer.test_freq=2", "FN.name=detailed", "A.optim.lr=0")
    evaluation = Evaluator(train, capsys)(f"trainer.default_local_dir={run.folder}")
    assert len(groups_in(make_report(tmp_path, evaluation.folder), "validation")) == 5
    run.folder = run.folder.rename(tmp_path / "moved")

    report = only_run(tmp_path, run.folder)
    assert (report["status"], report["gaps"]) == ("finished", [])
    assert report["dumps"] == {"training": None, "validation": None}
    assert "optim.lr=0" in report["warnings"][0]["text"]
    for name in {name for step in run.metrics for name in step} - {"step"}:
        assert report["curves"][name]["values"] == pytest.approx(run.series(name), rel=1e-5)
    changed = {key for key, _, is_changed in report["config"] if is_changed}
    assert "actor_rollout_ref.rollout.n" in changed and "actor_rollout_ref.rollout.top_p" not in changed
    shown = [item for group in groups_in(tmp_path / "report.html") for item in group["responses"]]
    assert [(item["text"], item["score"], item["advantage"], item["tokens"]) for item in shown] == [
        (line["raw_output"] or line["output"], line["score"], line["advantage"], len(line["response_ids"]))
        for line in run.dump(1) + run.dump(2)
    ]
    assert [name for name, _ in shown[0]["parts"]] == ["acc", "pred", "reward/uid"]
    seen = Counter(group["prompt"] for group in groups_in(tmp_path / "report.html", "validation"))
    assert list(seen.values()) == [2] * 5


@pytest.mark.parametrize(
    ("run", "home", "dumps", "place"),
    [
        ("work/out/run", "out/run", "dumps", "work/dumps"),
        ("work/renamed", "/gone/run", "/gone/run/dumps", "work/renamed/dumps"),
        ("copy/run", "/gone/run", "/gone/dumps", "copy/dumps"),
        ("work/run", "run", "{}/elsewhere", "elsewhere"),
        ("work/out/run", "{}/work/out/run", "dumps", "work/dumps"),
        ("work/run/val_only", "run", "run/dumps", "work/run/dumps/val_only"),
    ],
)
def test_dumps_are_found_from_another_working_folder(tmp_path, run, home, dumps, place):
    for folder in (run, place):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
    config = {"trainer.default_local_dir": home, "trainer.validation_data_dir": dumps}
    config = {key: value.format(tmp_path) for key, value in config.items()}
    assert folders_of(tmp_path / run, config) == {"validation": tmp_path / place}


def cut(file, size=9):
    file.write_bytes(file.read_bytes()[:-size])


@pytest.mark.parametrize(
    ("harm", "words", "steps", "groups"),
    [
        (lambda run: (run / ".finished").unlink(), "not finished. Its metrics end at step 3 of 1,000", 3, 6),
        (lambda run: cut(run / "metrics.jsonl"), "metrics.jsonl is cut off in line 3", 2, 6),
        (lambda run: cut(run / "rollouts/2.jsonl"), "rollouts/2.jsonl is cut off in line 4", 3, 6),
        (lambda run: (run / "rollouts/2.jsonl").write_bytes(b"\xff\n[]\n{}\n"), "line 1 and 2 more", 3, 4),
        (lambda run: (run / "warnings.jsonl").write_text('{"te'), "warnings.jsonl is cut off", 3, 6),
        (lambda run: shutil.copy(run / "rollouts/1.jsonl", run / "rollouts/3.jsonl"), "another run's", 3, 6),
        (lambda run: shutil.rmtree(run / "rollouts"), "training dumps were not found", 3, 0),
        (lambda run: (run / "config.yaml").write_text("a: [1"), "config.yaml is damaged", 3, 0),
    ],
)
def test_a_damaged_run_gets_a_partial_report_that_says_so(tmp_path, capsys, harm, words, steps, groups):
    harm(folder := write_run(tmp_path / "run"))
    report = only_run(tmp_path, folder)
    assert words in report["gaps"][0] and f"is partial. {report['gaps'][0]}" in capsys.readouterr().err
    assert report["curves"]["critic/score/mean"]["values"] == [step / 8 for step in range(1, steps + 1)]
    assert (len(groups_in(tmp_path / "report.html")) if report["dumps"] else 0) == groups


def test_an_empty_folder_and_a_live_run_say_what_they_are(tmp_path):
    (tmp_path / "empty").mkdir()
    assert only_run(tmp_path, tmp_path / "empty")["status"] == "empty"
    folder = write_run(tmp_path / "run", finished=False)
    (folder / "rollouts/.4.jsonl.partial").write_text('{"inp')
    with (folder / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert only_run(tmp_path, folder)["gaps"] == [
            "The run is still being written, and is at step 3 of 1,000."
        ]
    assert only_run(tmp_path, folder)["status"] == "unfinished"


def test_a_sweep_names_its_jobs_and_the_keys_that_differ(tmp_path):
    for name, lr, kwargs in (
        ("a", 1e-6, {"x": 1, "y": 2}),
        ("b", 1e-5, {"x": 1, "y": 3, "api_key": "sk-01234"}),
    ):
        file = write_run(tmp_path / "sweep" / name, lr=lr) / "config.yaml"
        reward = {"reward": {"custom_reward_function": {"reward_kwargs": kwargs}}}
        file.write_text(file.read_text() + yaml.safe_dump(reward))
    write_run(tmp_path / "sweep/a/earlier_runs/1")
    write_run(tmp_path / "sweep/a/eval/1")
    report = content_of(page := make_report(tmp_path, tmp_path / "sweep", tmp_path / "sweep/b"))
    assert [run["name"] for run in report["runs"]] == ["a", "b"]
    assert [key.rpartition(".")[2] for key in report["differing"]] == ["lr", "y", "api_key"]
    assert "sk-01234" not in page.read_text()


def test_only_the_subfolders_that_a_run_writes_are_passed_over(tmp_path):
    runs = ["earlier_runs_again", "global_step_size=2", "val_only=True", "wandb_test"]
    for name in (*runs, "global_step_2", "val_only", "wandb", ".draft"):
        write_run(tmp_path / "sweep" / name)
    assert [run["name"] for run in content_of(make_report(tmp_path, tmp_path / "sweep"))["runs"]] == runs


def test_interleaved_lines_make_the_groups_that_rescoring_does(tmp_path):
    lines = [response(1, row, i, uid=None) for i, row in enumerate([0, 1, 1, 2, 0, 2])]
    write_rows(tmp_path / "1.jsonl", lines)
    expected = [[lines[i] for i in places] for places in ([0, 4], [1, 2], [3, 5])]
    assert read_groups(tmp_path / "1.jsonl") == expected
    groups = groups_in(make_report(tmp_path, tmp_path), "validation")
    assert [[item["text"] for item in group["responses"]] for group in groups] == [
        [line["output"] for line in group] for group in expected
    ]


def test_a_flag_is_not_taken_by_its_start(tmp_path):
    with pytest.raises(SystemExit):
        main([str(tmp_path), "--out", str(tmp_path / "a.html")])


def test_a_folder_of_dumps_has_curves_from_its_lines(tmp_path):
    curves = only_run(tmp_path, write_run(tmp_path / "run") / "rollouts")["curves"]
    assert {name: curve["values"] for name, curve in curves.items()} == {
        "dumps/training/score": [0.125, 0.25, 0.375],
        "dumps/training/length": [10.5] * 3,
        "dumps/training/correlation": [1] * 3,
    }


def test_a_sample_keeps_every_step_and_whole_histories_and_says_so(tmp_path):
    report = only_run(tmp_path, write_run(tmp_path / "run", steps=10, rows=20), "--max-mb", 0.03)
    groups = groups_in(tmp_path / "report.html")
    assert f"holds {len(groups)} of the 200 training groups" in report["dumps"]["training"]
    seen = Counter(group["prompt"] for group in groups)
    assert 40 < len(groups) < 80 and sum(count < 10 for count in seen.values()) <= 1


def test_a_sample_also_holds_the_groups_with_the_highest_scores(tmp_path):
    folder = write_run(tmp_path / "run", steps=2, rows=200)
    scores = {170: 7, 171: 5, 172: 5}
    lines = [response(2, row, i, score=scores.get(row, 1) * i) for row in range(200) for i in range(2)]
    write_rows(folder / "rollouts/2.jsonl", lines)
    report = only_run(tmp_path, folder, "--max-mb", 0.04)
    groups = groups_in(tmp_path / "report.html")
    added = {group["uid"] for group in groups if group.get("keptForScore")}
    assert set() < added <= {"2-170", "2-171", "2-172"} <= {group["uid"] for group in groups}
    assert f"regardless of score, except {len(added)} that scored highest" in report["dumps"]["training"]


def test_a_prompt_keeps_its_id_under_another_chat_template(tmp_path):
    chat = {"raw_prompt": [{"role": "user", "content": "Hello"}]}
    changes = [{}, {"input": "[INST] Hello"}, {"cohort/tools": [{"name": "f"}]}, {"raw_prompt": "Bye"}]
    for step, change in enumerate(changes):
        write_rows(tmp_path / f"{step}.jsonl", [response(step, 0, 0) | chat | change])
    ids = [group["prompt"] for group in groups_in(make_report(tmp_path, tmp_path), "validation")]
    assert ids[0] == ids[1] and len(set(ids)) == 3


def test_a_spans_correlation_is_that_of_its_responses_less_their_groups_means(tmp_path):
    rng, centred = random.Random(0), {}
    for step in range(30):
        lines = []
        for row in range(6):
            scores, lengths = [rng.random() + row for _ in range(3)], rng.sample(range(1, 99), 3)
            pairs = list(zip(scores, lengths, strict=True))
            lines += [response(step, row, 0, score=score, response_tokens=length) for score, length in pairs]
            centred.setdefault(step, []).extend((x - sum(scores) / 3, y - sum(lengths) / 3) for x, y in pairs)
        write_rows(tmp_path / f"{step}.jsonl", lines)
    spans = only_run(tmp_path, tmp_path)["correlations"]["validation"]["spans"]
    assert [(span["first"], span["last"], span["groups"]) for span in spans] == [(0, 2, 18), (27, 29, 18)]
    for span in spans:
        pairs = [pair for step in range(span["first"], span["last"] + 1) for pair in centred[step]]
        assert span["correlation"] == pytest.approx(statistics.correlation(*zip(*pairs, strict=True)))


def test_huge_dumps_are_read_in_part_and_in_little_memory(tmp_path):
    for step in range(9):
        write_rows(
            tmp_path / f"{step}.jsonl", [response(step, row, 0, output="x" * 4000) for row in range(250)]
        )
    tracemalloc.start()
    report = read_responses("training", files_in(tmp_path), 100_000, [])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert list(report.curves["score"]) == [0, 4, 8] and report.groups_read == 750
    assert 70_000 < sum(map(len, report.groups)) <= 100_000 and peak < 400_000


def test_a_thinned_curve_keeps_its_ends_its_spikes_and_its_total(tmp_path):
    values = [{777: 50, 1234: -50, 1500: math.nan, 1501: 10**400}.get(step, 1) for step in range(3000)]
    write_rows(tmp_path / "metrics.jsonl", [{"step": step, "x": value} for step, value in enumerate(values)])
    curve = only_run(tmp_path, tmp_path, "--max-mb", 0.001)["curves"]["x"]
    points = dict(zip(curve["steps"], curve["values"], strict=True))
    assert len(points) <= content_of(tmp_path / "report.html")["thinnedTo"] == 200
    assert points.items() >= {0: 1, 777: 50, 1234: -50, 2999: 1}.items()
    assert (curve["sum"], curve["notFinite"]) == (2996, 2)


def test_a_thinned_curve_keeps_its_last_finite_value(tmp_path):
    values = [step % 3 for step in range(2000)] + [math.nan]
    write_rows(tmp_path / "metrics.jsonl", [{"step": step, "x": value} for step, value in enumerate(values)])
    curve = only_run(tmp_path, tmp_path, "--max-mb", 0.001)["curves"]["x"]
    assert (curve["steps"][-2:], curve["values"][-2:]) == ([1999, 2000], [1, None])


def test_mistakes_get_a_message_and_overwrite_nothing(tmp_path, capsys):
    metrics = write_run(tmp_path / "run") / "metrics.jsonl"
    before = metrics.read_text()
    for arguments, words in (
        ([tmp_path / "absent", "-o", tmp_path / "a.html"], "does not exist"),
        ([metrics, "-o", tmp_path / "a.html"], "is a file"),
        ([metrics.parent, "-o", metrics], "is not an HTML file"),
    ):
        assert main(list(map(str, arguments))) == 1 and words in capsys.readouterr().err
    assert metrics.read_text() == before and not (tmp_path / "a.html").exists()


def test_the_command_imports_no_model_library(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "trainer.report", write_run(tmp_path / "run")]
    done = subprocess.run([*command, "-o", tmp_path / "a.html"], cwd=ROOT, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "yaml" in imported and not imported & {"torch", "transformers"}
