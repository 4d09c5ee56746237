"""Small run folders written by hand, and the data in a report's page."""

import json
import re

import yaml

from tests.runs import write_rows
from trainer.report import main


def response(step, row, sample, **fields):
    return {
        "input": f"Question {row}",
        "output": f"Answer {sample} to {row} at {step}",
        "gts": str(row),
        "score": step * sample / 4,
        "step": step,
        "uid": f"{step}-{row}",
        "data_source": "toy",
        "response_tokens": 10 + sample,
        "acc": sample,
    } | fields


def write_run(folder, steps=3, rows=2, lr=1e-6, dumps="run/rollouts", finished=True):
    """It was started as `run`. Each group's scores are 0 and a quarter of the step."""
    (folder / "rollouts").mkdir(parents=True)
    trainer = {"default_local_dir": "run", "rollout_data_dir": dumps, "total_training_steps": 1000}
    config = {"trainer": trainer, "actor_rollout_ref": {"actor": {"optim": {"lr": lr}}}}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    times = {"timing_s/gen": 3, "timing_s/update_actor": 1, "timing_s/step": 4}
    metrics = [{"step": step, "critic/score/mean": step / 8, **times} for step in range(1, steps + 1)]
    write_rows(folder / "metrics.jsonl", metrics)
    for step in range(1, steps + 1):
        lines = [response(step, row, i, advantage=i - 0.5) for row in range(rows) for i in range(2)]
        write_rows(folder / f"rollouts/{step}.jsonl", lines)
    if finished:
        (folder / ".finished").touch()
    return folder


def make_report(folder, *arguments):
    assert main([*map(str, arguments), "-o", str(folder / "report.html")]) == 0
    return folder / "report.html"


def _data(page, name):
    text = re.search(f'<script type="application/json" id="{name}">(.*?)</script>', page.read_text(), re.S)
    return json.loads(text[1])


def content_of(page):
    return _data(page, "content")


def groups_in(page, kind="training", run=0):
    return _data(page, f"groups-{run}-{kind}")
