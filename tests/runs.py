"""Whole runs through the command line, in this process, on a tiny model."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import yaml

from tests.obvious import flat, plain_model, relative_error
from trainer.main_ppo import main
from trainer.store import checkpoints

_SHORT = {
    "M": "actor_rollout_ref.model",
    "A": "actor_rollout_ref.actor",
    "R": "actor_rollout_ref.rollout",
    "F": "actor_rollout_ref.ref",
    "RM": "reward.reward_model",
    "FN": "reward.custom_reward_function",
}

TWO = "trainer.n_gpus_per_node=2"
# Adam's usual epsilon would turn the rounding noise in a gradient that should be zero into a full step.
STEADY = "A.optim.eps=1e-3"

REWARDS = """
import os
import random
import signal
import zlib


def compute_score(solution_str, **_):
    return zlib.crc32(solution_str.encode()) / 2**32


def letters(solution_str, **_):
    return sum(c.isascii() and c.isalpha() for c in solution_str) / 8


def flat_on_even_rows(solution_str, extra_info, **_):
    return 0.1 if extra_info["index"] % 2 == 0 else compute_score(solution_str)


def noisy(**_):
    return random.random()


def detailed(solution_str, **_):
    return {"score": compute_score(solution_str), "acc": len(solution_str) % 2 == 0, "pred": "x", "uid": 1}


def raises(extra_info, api_key=None, **_):
    if extra_info["index"] == 5:
        raise KeyError(f"no such thing {api_key}")
    return 0.0


def signalling(extra_info, **_):
    # As noisy, but sends the driver the signal named in the file `signal` when it meets row 5.
    if extra_info["index"] == 5 and os.path.exists("signal"):
        with open("signal") as file:
            number = signal.Signals[file.read()]
        os.remove("signal")
        os.kill(int(os.environ["DRIVER_PID"]), number)
    return random.random()


def outage(solution_str, extra_info, **_):
    # Fails on the row whose index is in the file `outage`.
    if os.path.exists("outage"):
        with open("outage") as file:
            if file.read() == str(extra_info["index"]):
                raise ConnectionError("the judge is away")
    return compute_score(solution_str)


def not_a_number(**_):
    return float("nan")


def huge_on_row_1(solution_str, extra_info, **_):
    return (huge if extra_info["index"] == 1 else compute_score)(solution_str)


def huge(solution_str, **_):
    return 1e300 * compute_score(solution_str)
"""


def long_form(override):
    """`A.optim.lr=1` -> `actor_rollout_ref.actor.optim.lr=1`."""
    bare = override.lstrip("+")
    head, dot, rest = bare.partition(".")
    return override.removesuffix(bare) + _SHORT.get(head, head) + dot + rest


def chat_row(index, text=None, **fields):
    return {
        "data_source": "toy",
        "prompt": [{"role": "user", "content": f"Question {index}" + "?" * index if text is None else text}],
        "reward_model": {"style": "rule", "ground_truth": str(index)},
        "extra_info": {"index": index},
        **fields,
    }


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_lines(path):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in Path(path).read_text().split("\n")[:-1]]


@dataclass
class Run:
    status: int
    out: str
    err: str
    folder: Path

    @property
    def metrics(self):
        return read_lines(self.folder / "metrics.jsonl")

    @property
    def results(self):
        """The metrics without those that measure the machine."""
        timed = ("timing_s/", "perf/")
        return [
            {name: value for name, value in step.items() if not name.startswith(timed)}
            for step in self.metrics
        ]

    @property
    def config(self):
        return yaml.safe_load((self.folder / "config.yaml").read_text())

    @property
    def weights(self):
        return flat(plain_model(self.folder / "final_model").parameters())

    @property
    def saved_steps(self):
        return checkpoints.steps_in(self.folder)

    @property
    def on_purpose(self):
        """The overrides that continue this run's newest checkpoint, whatever has changed."""
        newest = checkpoints.folder_of(self.folder, self.saved_steps[-1])
        return ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={newest}"]

    def series(self, name):
        return [step[name] for step in self.metrics if name in step]

    def dump(self, step, kind="rollouts"):
        return read_lines(self.folder / kind / f"{step}.jsonl")


class Runner:
    """Two steps on 4 of 10 prompts with 3 responses each, unless overrides say otherwise."""

    def __init__(self, folder, model, capsys):
        self.folder, self.model, self._capsys, self._count = folder, model, capsys, 0
        (folder / "rewards.py").write_text(REWARDS)
        self.train_file = write_rows(folder / "train.jsonl", map(chat_row, range(10)))
        self.val_file = write_rows(folder / "val.jsonl", map(chat_row, range(20, 25)))
        self._base = [
            f"data.train_files={self.train_file}",
            f"data.cache_dir={folder / 'cache'}",
            "data.train_batch_size=4",
            "data.max_response_length=8",
            f"M.path={model}",
            "A.ppo_mini_batch_size=4",
            "A.optim.lr=1e-3",
            "R.n=3",
            "algorithm.adv_estimator=grpo",
            f"FN.path={folder / 'rewards.py'}",
            "trainer.device=cpu",
            "trainer.total_training_steps=2",
            "trainer.save_interval_minutes=null",
            "trainer.rollout_data_dir=${trainer.default_local_dir}/rollouts",
        ]

    def use_defaults(self, *keys):
        """Leave these keys off the command line from now on."""
        self._base = [override for override in self._base if override.partition("=")[0] not in keys]

    def arguments(self, *overrides):
        return [long_form(override) for override in (*self._base, *overrides)]

    def attempt(self, *overrides, folder=None):
        self._count += 1
        folder = folder or self.folder / f"run{self._count}"
        self._capsys.readouterr()
        status = main(self.arguments(f"trainer.default_local_dir={folder}", *overrides))
        return Run(status, *self._capsys.readouterr(), folder)

    def __call__(self, *overrides, folder=None):
        run = self.attempt(*overrides, folder=folder)
        assert run.status == 0, run.err
        return run

    def validated(self, *overrides, folder=None):
        dumps = "trainer.validation_data_dir=${trainer.default_local_dir}/validation"
        return self(f"data.val_files={self.val_file}", dumps, *overrides, folder=folder)

    def refused(self, *overrides, folder=None):
        """The error message of a run that must fail as a user's mistake does."""
        run = self.attempt(*overrides, folder=folder)
        assert run.status == 1
        assert "Traceback" not in run.err + run.out, run.err
        message = run.err.partition("Error: ")[2]
        assert 0 < len(message) < 900
        return message


def assert_same_run(actual, expected):
    assert actual.results == expected.results
    assert torch.equal(actual.weights, expected.weights)
    for step in expected.series("training/global_step"):
        assert actual.dump(step) == expected.dump(step)


def assert_close_runs(actual, expected, start):
    assert actual.series("step") == expected.series("step")
    for step in expected.series("training/global_step"):
        for ours, theirs in zip(actual.dump(step), expected.dump(step), strict=True):
            assert (ours["uid"], ours["response_ids"]) == (theirs["uid"], theirs["response_ids"])
    for ours, theirs in zip(actual.results, expected.results, strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=2e-5)
    start = flat(plain_model(start).parameters())
    assert relative_error(actual.weights - start, expected.weights - start) < 1e-3
