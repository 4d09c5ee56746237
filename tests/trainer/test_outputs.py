"""The run folder, dumps, trackers, the console and sweeps."""

import fcntl
import io
import json
import shutil
import struct
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from reward.records import DataRow, Score
from tests.runs import Run, chat_row, read_lines, write_rows
from trainer.base.console import Console
from trainer.base.secrets import REDACTED, redact
from trainer.data.prompts import Prompt
from trainer.loop.validation import validation_metrics
from trainer.rollout.scoring import ScoredGroup

SECRET = "sk-0123456789"


def test_metrics_have_verls_names_and_agree_with_the_dump(train):
    run = train.validated("trainer.total_training_steps=3", "trainer.test_freq=2", "A.use_kl_loss=true")
    assert run.series("step") == [0, 1, 2, 3]
    assert [step["step"] for step in run.metrics if "val-core/toy/acc/mean@1" in step] == [0, 2, 3]
    names = {
        *(
            f"critic/{a}/{b}"
            for a in ("score", "rewards", "advantages", "returns")
            for b in ("mean", "max", "min")
        ),
        *(f"{a}_length/{b}" for a in ("response", "prompt") for b in ("mean", "max", "min", "clip_ratio")),
        *(f"actor/{a}" for a in ("pg_loss", "pg_clipfrac", "pg_clipfrac_lower", "ppo_kl", "entropy")),
        *(f"actor/{a}" for a in ("kl_loss", "kl_coef", "grad_norm", "lr")),
        *(f"training/{a}" for a in ("global_step", "epoch", "rollout_probs_diff_mean")),
        *(f"timing_s/{a}" for a in ("step", "gen", "reward", "old_log_prob", "ref", "adv", "update_actor")),
        *("timing_s/testing", "perf/total_num_tokens", "perf/time_per_step", "perf/throughput"),
    }
    metrics, lines = run.metrics[2], run.dump(2)
    assert names <= set(metrics)
    assert metrics["critic/score/mean"] == pytest.approx(sum(line["score"] for line in lines) / 12)
    assert metrics["critic/advantages/max"] == max(line["advantage"] for line in lines)
    responses, prompts = (sum(len(line[key]) for line in lines) for key in ("response_ids", "prompt_ids"))
    assert metrics["perf/total_num_tokens"] == prompts + responses
    assert metrics["perf/max_rank_tokens"] == prompts / 3 + responses - 12


def test_dumps_hold_every_field_in_order_of_prompt_and_sample(train):
    run = train.validated("FN.name=detailed", "data.shuffle=false")
    lines = run.dump(2)
    assert [line["uid"] for line in lines] == [f"2-{row}" for row in range(4, 8) for _ in range(3)]
    fields = {"input", "output", "gts", "score", "step", "uid", "data_source", "extra_info", "acc", "pred"}
    fields |= {"prompt_ids", "response_ids", "reward/uid"}
    fields |= {"raw_prompt", "raw_output", "response_tokens", "response_ended", "reward_seed"}
    assert set(run.dump(0, "validation")[0]) == fields
    assert set(lines[0]) == fields | {"advantage"}
    assert lines[0]["input"] == "user\nQuestion 4????assistant\n"
    assert (lines[0]["gts"], lines[0]["step"], lines[0]["extra_info"]) == ("4", 2, {"index": 4})
    assert run.series("val-aux/toy/score/mean@1") == run.series("val-aux/toy/reward/mean@1") != []
    assert run.series("reward/acc/mean")[1] == pytest.approx(sum(line["acc"] for line in lines) / 12)


def scored(source, *scores):
    prompt = Prompt(0, DataRow(source, "", None, {}, ""), [])
    return ScoredGroup(prompt, None, [Score(value, parts) for value, parts in scores])


def test_validation_statistics():
    right, wrong = (1.0, {"acc": True, "pred": "4"}), (-1.0, {"acc": False, "pred": "5"})
    batch = [
        scored("a", right, wrong, wrong),
        scored("a", right, right, right),
        scored("b", *[(2.0, {})] * 3),
    ]
    metrics = validation_metrics(batch, 3)
    assert metrics == validation_metrics(batch[::-1], 3)
    core = {
        name: value for name, value in metrics.items() if name.startswith("val-core/") and "/std" not in name
    }
    expected = {
        "val-core/a/acc/mean@3": (1 / 3 + 1) / 2,
        "val-core/a/acc/best@3/mean": (1 - (2 / 3) ** 3 + 1) / 2,
        "val-core/a/acc/maj@3/mean": (7 / 27 + 1) / 2,
        "val-core/b/reward/mean@3": 2,
        "val-core/b/reward/best@3/mean": 2,
    }
    assert core == pytest.approx(expected, abs=0.02)
    assert metrics["val-aux/a/acc/std@3"] == pytest.approx((2 / 9) ** 0.5 / 2)
    assert metrics["val-aux/a/acc/worst@2/mean"] == pytest.approx((1 / 9 + 1) / 2, abs=0.02)
    assert metrics["val-aux/a/reward/mean@3"] == pytest.approx(1 / 3)


def test_a_part_is_averaged_over_the_rows_that_have_it():
    batch = [
        scored("a", (0.0, {"extra": 4})),
        scored("a", (1.0, {"extra": None})),
        scored("a", (1.0, {"extra": 10**400})),
    ]
    assert validation_metrics(batch, 1) == {"val-aux/a/extra/mean@1": 4, "val-core/a/reward/mean@1": 2 / 3}


def test_a_second_run_archives_the_first_ones_files(train, tmp_path):
    folder = tmp_path / "shared"
    first = train(folder=folder).metrics
    (folder / "notes.txt").write_text("mine")
    second = train("trainer.total_training_steps=1", "trainer.resume_mode=disable", folder=folder)
    assert "earlier_runs" in second.out and second.series("step") == [1]
    assert read_lines(folder / "earlier_runs/1/metrics.jsonl") == first
    assert (folder / "earlier_runs/1/final_model/model.safetensors").exists() and (
        folder / "notes.txt"
    ).exists()
    assert sorted(file.name for file in (folder / "rollouts/earlier_runs/1").iterdir()) == [
        "1.jsonl",
        "2.jsonl",
    ]
    assert "would replace" in train.refused(f"M.path={folder}/final_model", folder=folder)


def test_validating_a_trained_model_leaves_its_run_alone(train):
    trained = train.validated("trainer.test_freq=2")
    options = [f"data.val_files={train.val_file}", "data.train_files=null", "data.train_batch_size=2"]
    train(*options, "trainer.val_only=true", f"M.path={trained.folder}/final_model", folder=trained.folder)
    (metrics,) = read_lines(trained.folder / "val_only/metrics.jsonl")
    assert metrics["val-core/toy/acc/mean@1"] == trained.series("val-core/toy/acc/mean@1")[1]
    assert len(trained.dump(2)) == 12


def test_a_folder_in_use_is_refused(train, shared_run, tmp_path):
    run = Run(0, "", "", shutil.copytree(shared_run().folder, tmp_path / "claimed"))
    with (run.folder / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "Another run" in train.refused(folder=run.folder)
    assert run.series("step") == [1, 2]


def wandb_history(file):
    """The file is a LevelDB log: records in blocks of 32 KiB, each piece behind a 7-byte header."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, pieces = file.read_bytes(), []
    for start in range(0, len(content), 32768):
        block = io.BytesIO(content[start + (0 if start else 7) : start + 32768])
        while len(header := block.read(7)) == 7:
            _, size, kind = struct.unpack("<IHB", header)
            pieces.append(block.read(size))
            if kind in (1, 4):
                items, pieces = Record.FromString(b"".join(pieces)).history.item, []
                if items:
                    yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def test_wandb_and_tensorboard_get_every_metric_and_no_secret(train, monkeypatch):
    monkeypatch.setenv("JUDGE_TOKEN", f"{SECRET}-from-the-environment")
    monkeypatch.setattr(sys, "argv", ["main_ppo.py"])
    run = train.validated(
        "trainer.logger=[wandb,tensorboard]",
        f"+FN.reward_kwargs.api_key={SECRET}",
        "+FN.reward_kwargs.judge={token:${oc.env:JUDGE_TOKEN},max_tokens:5}",
    )
    assert "step:1" not in run.out
    (file,) = run.folder.glob("wandb/offline-run-*/*.wandb")
    events = EventAccumulator(str(run.folder / "tensorboard")).Reload()
    for logged, metrics in zip(wandb_history(file), run.metrics, strict=True):
        assert logged["_step"] == (step := metrics.pop("step"))
        assert {name: logged[name] for name in metrics} == metrics
        for name, value in metrics.items():
            assert {event.step: event.value for event in events.Scalars(name)}[step] == pytest.approx(value)

    kwargs = run.config["reward"]["custom_reward_function"]["reward_kwargs"]
    assert kwargs == {"api_key": REDACTED, "judge": {"token": REDACTED, "max_tokens": 5}}
    assert b"max_tokens" in file.read_bytes()
    assert [
        path for path in run.folder.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()
    ] == []


def test_wandb_gets_the_responses_and_a_resumed_job_continues_its_run(train, tmp_path, monkeypatch):
    for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    folder, seen = tmp_path / "tracked", set()

    def job(*options):
        shown = ["trainer.log_train_generations=5", "trainer.log_val_generations=2"]
        run = train.validated("trainer.logger=wandb", "trainer.save_freq=1", *shown, *options, folder=folder)
        (file,) = set(folder.glob("wandb/offline-run-*/*.wandb")) - seen
        seen.add(file)
        return (
            run,
            file,
            [(logged["_step"], logged["training/global_step"]) for logged in wandb_history(file)],
        )

    run, first, steps = job()
    assert steps == [(0, 0), (1, 1), (2, 2)]
    for name, step, kind, places in (
        ("train", 2, "rollouts", [0, 3, 6, 9, 1]),
        ("val", 0, "validation", [0, 1]),
    ):
        (file,) = first.parent.glob(f"files/media/table/{name}/generations_{step}_*.json")
        table = json.loads(file.read_text())
        assert {"input", "output", "score", "step"} <= set(table["columns"])
        lines = [run.dump(step, kind)[place] for place in places]
        assert table["data"] == [[line[column] for column in table["columns"]] for line in lines]

    # As after a kill between checkpoints: wandb has had step 2, and would drop it the second time.
    (folder / "latest_checkpointed_iteration.txt").write_text("1")
    _, resumed, steps = job("trainer.total_training_steps=3")
    assert resumed.name == first.name and steps == [(3, 2), (4, 3)]
    _, fresh, steps = job("trainer.resume_mode=disable", "trainer.total_training_steps=1")
    assert fresh.name != first.name and steps == [(0, 0), (1, 1)]


def test_warnings_are_kept_as_shown_and_archived_like_metrics(train, tmp_path):
    (tmp_path / "failing.py").write_text(
        "def compute_score(solution_str, extra_info, api_key, **_):\n"
        "    assert extra_info['index'] % 4, api_key\n"
        "    return len(solution_str)\n"
    )
    options = ["FN.path=failing.py", f"+FN.reward_kwargs.api_key={SECRET}", "data.shuffle=false"]
    options += [
        "reward.on_failure=skip",
        "reward.max_failure_ratio=0.5",
        "trainer.save_freq=1",
        "A.optim.lr=0",
    ]
    run = train(*options)
    file, lines = run.folder / "warnings.jsonl", read_lines(run.folder / "warnings.jsonl")
    assert "".join(f"Warning: {line['text']}\n" for line in lines) == run.err
    assert [(line["step"], line["name"]) for line in lines] == [(None, None), (1, None), (2, None)]
    assert REDACTED in file.read_text() and SECRET not in file.read_text()

    file.write_text(file.read_text() + '{"step": 1, "te')
    (run.folder / "latest_checkpointed_iteration.txt").write_text("1")
    train(*options, "trainer.total_training_steps=3", folder=run.folder)
    assert [line["step"] for line in read_lines(file) if line["step"]] == [1, 2, 3]
    assert read_lines(run.folder / "earlier_runs/1/warnings_after_the_checkpoint.jsonl") == lines[2:]
    kept = read_lines(file)
    train("trainer.resume_mode=disable", "trainer.total_training_steps=1", folder=run.folder)
    assert not file.exists() and read_lines(run.folder / "earlier_runs/2/warnings.jsonl") == kept


def test_a_secret_reaches_the_reward_but_not_its_error_message(train):
    options = ["FN.name=raises", "data.shuffle=false"]
    assert f"no such thing {REDACTED}" in train.refused(*options, f"+FN.reward_kwargs.api_key={SECRET}")
    assert SECRET not in train.refused(f"+FN.reward_kwargs.api_key={SECRET},x")
    assert "Give the secret again" in train.refused(f"+FN.reward_kwargs.api_key='{REDACTED}'")


def test_what_counts_as_a_secret():
    kept = {
        "prompt_key": "prompt",
        "max_tokens": 5,
        "eos_token": "</s>",
        "url": "http://host/v1?x=1",
        "key": None,
    }
    kept |= {"answer_key": "answer", "think_token": "<think>"}
    assert redact(kept) == kept
    assert set(
        redact({"api_keys": ["a"], "accessToken": "b", "judge_key_2": "c", "X-Api-Key": 4}).values()
    ) == {REDACTED}
    hidden = {
        "HF_TOKEN": "a",
        "headers": {"Authorization": "b"},
        "urls": ["https://me:c@host/?api_key=d&x=1"],
    }
    assert redact(hidden) == {
        "HF_TOKEN": REDACTED,
        "headers": {"Authorization": REDACTED},
        "urls": [f"https://{REDACTED}@host/?api_key={REDACTED}&x=1"],
    }


def test_the_console_has_a_line_a_step_and_samples_as_text(train, shared_run, tmp_path):
    rows = write_rows(tmp_path / "odd.jsonl", [chat_row(0, "\x1b[2J\r[bold]Hi\nstep:9 - fake")] * 4)
    run = train(f"data.train_files={rows}", "trainer.log_train_generations=2")
    lines = [line for line in run.out.splitlines() if line.startswith("step:")]
    assert [line.split(" - ")[0] for line in lines] == ["step:1", "step:2"]
    assert all("critic/score/mean:" in line and "left:" in line and len(line) < 200 for line in lines)
    assert run.out.count(r"\x1b[2J\r[bold]Hi") == 4
    assert not set(run.out) & set("\x1b\r\x07\x08")
    assert "Response" not in shared_run().out


def test_a_terminal_gets_a_progress_bar(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    console = Console()
    with console.progress(0, 4):
        console.advance(1)
        console.say("a line")
    assert (
        " 25%|" in terminal.getvalue() and "step 1/4" in terminal.getvalue() and "left" in terminal.getvalue()
    )


def test_each_job_of_a_sweep_has_a_separate_folder_and_its_lone_result(train, tmp_path):
    sweep = train("-m", "trainer.seed=1,2", "A.optim.lr=1e-3,1e-2", f"+FN.reward_kwargs.api_key={SECRET}")
    names = sorted(path.name for path in sweep.folder.iterdir())
    assert names == ["lr=0.001,seed=1", "lr=0.001,seed=2", "lr=0.01,seed=1", "lr=0.01,seed=2"]
    alone = train("trainer.seed=2", "A.optim.lr=1e-2")
    assert read_lines(sweep.folder / names[3] / "rollouts/2.jsonl") == alone.dump(2)
    assert SECRET not in sweep.out + sweep.err
    assert not [path for path in tmp_path.rglob("*.yaml") if SECRET in path.read_text()]


def test_a_failed_job_fails_the_sweep_but_not_the_other_jobs(train, tmp_path):
    sweep = train.attempt("-m", f"data.train_files=../absent.jsonl,{train.train_file}")
    assert sweep.status == 1 and "Traceback" not in sweep.err
    (metrics,) = sweep.folder.glob("train_files=*/metrics.jsonl")
    assert len(read_lines(metrics)) == 2
