"""Kill a worker at a random moment of each of many runs: python -m benchmarks.kills

Every run must finish by itself, with each step logged once. In lock-step it must also have the metrics,
dumps and final weights of an unbroken run, bit for bit. The runs train a tiny model on CPU workers, on one
Ray of this command's own. The seed fixes which worker is killed, after which step and how far into the next.
"""

import io
import json
import os
import random
import re
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from transformers import AutoModelForSequenceClassification

from benchmarks.support.measuring import at_least, parser_for
from tests.forked import RAY_WORKER, forking
from tests.local_ray import ray_environment
from tests.tiny import save_tiny_model
from trainer import main_ppo

STEPS = 6
_ROLLOUT = "actor_rollout_ref.rollout"
_SEPARATE = ["actor_rollout_ref.hybrid_engine=false", f"{_ROLLOUT}.nnodes=1", f"{_ROLLOUT}.n_gpus_per_node=2"]
_ONE_TRAINER = "trainer.n_gpus_per_node=1"
# Which groups these train on depends on every engine's progress.
_PARTIAL = [f"{_ROLLOUT}.partial_rollout=true", f"{_ROLLOUT}.oversample_ratio=0.5"]
_REWARD_POOL = ["enable=true", "enable_resource_pool=true", "nnodes=1", "n_gpus_per_node=1"]
# Each layout's keys, and the sections of the workers that may be killed.
LAYOUTS = {
    "colocated": (["trainer.n_gpus_per_node=2"], ["trainer"]),
    "separate": ([_ONE_TRAINER, *_SEPARATE, *_PARTIAL, f"{_ROLLOUT}.max_staleness=1"], [_ROLLOUT]),
    "prefetching": ([_ONE_TRAINER, *_SEPARATE, f"{_ROLLOUT}.max_staleness=1"], ["trainer", _ROLLOUT]),
    "continuous": (
        [_ONE_TRAINER, *_SEPARATE, f"{_ROLLOUT}.scheduling=continuous", f"{_ROLLOUT}.max_staleness=2"],
        [_ROLLOUT, "trainer"],
    ),
    "reward model": (
        [_ONE_TRAINER, *(f"reward.reward_model.{key}" for key in _REWARD_POOL)],
        ["reward.reward_model", "trainer"],
    ),
}
# The limits after which a frozen worker counts as lost.
_SHORT_LIMITS = ["trainer.worker_timeout=12", "actor_rollout_ref.nccl_timeout=8"]
_REWARD = """
import zlib

def compute_score(solution_str, **_):
    return zlib.crc32(solution_str.encode()) / 2**32
"""


@dataclass(frozen=True)
class Kill:
    section: str
    # Both from 0 to 1: which of the section's workers, and how far into the wait for the next line.
    worker: float
    delay: float
    # How many lines of metrics the run has by then. With 0, it is starting or in its first validation.
    lines: int
    number: signal.Signals = signal.SIGKILL

    @classmethod
    def draw(cls, chance: random.Random, section: str, number: signal.Signals) -> "Kill":
        return cls(section, chance.random(), chance.random(), chance.randrange(STEPS + 2), number)


@dataclass(frozen=True)
class Outcome:
    status: int
    output: str
    folder: Path
    # The seconds from the first worker's start to each line of metrics, and to the end.
    moments: list[float]
    # None if there was no kill, or if the run had ended before it.
    victim: str | None

    def lines(self, name: str) -> list[dict[str, Any]]:
        file = self.folder / name
        return list(map(json.loads, file.read_text().splitlines())) if file.exists() else []

    @property
    def restarts(self) -> list[str]:
        """What each restarted."""
        matches = (
            re.match(r"Restart .*?, of (.*?)\. ", line["text"]) for line in self.lines("warnings.jsonl")
        )
        return [match[1] for match in matches if match]

    def faults(self, unbroken: "Outcome | None") -> list[str]:
        """How it falls short. Without an unbroken run to equal, it only has to do each step once."""
        if self.status:
            return [f"status {self.status}"]
        steps = [line["step"] for line in self.lines("metrics.jsonl")]
        faults = [] if steps == list(range(STEPS + 1)) else [f"steps {steps}"]
        ours, theirs = self._results(), unbroken._results() if unbroken else {}
        return faults + [f"other {name}" for name in theirs if ours.get(name) != theirs[name]]

    def _results(self) -> dict[str, Any]:
        metrics = [
            {name: value for name, value in line.items() if not name.startswith(("timing_s/", "perf/"))}
            for line in self.lines("metrics.jsonl")
        ]
        files = [*self.folder.glob("rollouts/*.jsonl"), self.folder / "final_model/model.safetensors"]
        return {"metrics": metrics} | {file.name: file.read_bytes() for file in files}


class Runs:
    """Runs in this process, on the Ray that it is connected to. That Ray must serve nothing else."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._count = folder, 0
        model = save_tiny_model(folder / "model")
        save_tiny_model(folder / "judge", auto_class=AutoModelForSequenceClassification, num_labels=1)
        (folder / "reward.py").write_text(_REWARD)
        for name, rows in (("train", 48), ("val", 4)):
            lines = (json.dumps({"prompt": f"{name} question {index}"}) + "\n" for index in range(rows))
            (folder / f"{name}.jsonl").write_text("".join(lines))
        self._arguments = [
            *(f"data.{name}_files={folder}/{name}.jsonl" for name in ("train", "val")),
            f"data.cache_dir={folder}/cache",
            "data.train_batch_size=4",
            "data.max_response_length=24",
            f"actor_rollout_ref.model.path={model}",
            "actor_rollout_ref.actor.ppo_mini_batch_size=2",
            "actor_rollout_ref.actor.optim.lr=1e-3",
            "actor_rollout_ref.actor.use_kl_loss=true",
            f"{_ROLLOUT}.n=3",
            # So that responses end at varied lengths.
            f"{_ROLLOUT}.stop_token_ids={list(range(5, 200, 12))}",
            "algorithm.adv_estimator=grpo",
            "trainer.device=cpu",
            f"trainer.total_training_steps={STEPS}",
            "trainer.test_freq=2",
            "trainer.save_freq=2",
            "trainer.rollout_data_dir=${trainer.default_local_dir}/rollouts",
        ]

    def run(
        self, layout: str, *keys: str, kill: Kill | None = None, moments: Sequence[float] = ()
    ) -> Outcome:
        """`moments` are an unbroken run's, and scale the kill's delay."""
        self._count += 1
        folder, output = self._folder / f"run{self._count}", io.StringIO()
        reward = f"reward.custom_reward_function.path={self._folder}/reward.py"
        if layout == "reward model":
            reward = f"reward.reward_model.model_path={self._folder}/judge"
        arguments = [*self._arguments, *LAYOUTS[layout][0], reward, f"trainer.default_local_dir={folder}"]
        arguments += _SHORT_LIMITS if kill and kill.number == signal.SIGSTOP else []
        watcher = _Watcher(folder / "metrics.jsonl", kill, moments)
        watcher.start()
        try:
            with redirect_stdout(output), redirect_stderr(output):
                status = main_ppo.main([*arguments, *keys])
        finally:
            watcher.has_ended.set()
            watcher.join()
        return Outcome(status, output.getvalue(), folder, watcher.moments, watcher.victim)


def live_workers(section: str = "") -> dict[str, int]:
    """The process id of each of the connected Ray's workers in a section, by the worker's name."""
    from ray._private import state

    actors = state.actors(actor_state_name="ALIVE").values()
    return {a["Name"].rpartition(":")[0]: a["Pid"] for a in actors if a["Name"].startswith(section)}


class _Watcher(threading.Thread):
    def __init__(self, metrics: Path, kill: Kill | None, expected: Sequence[float]) -> None:
        super().__init__()
        self._metrics, self._kill, self._expected = metrics, kill, [0.0, *expected]
        self.has_ended, self.moments = threading.Event(), list[float]()
        self.victim: str | None = None

    def run(self) -> None:
        while not live_workers() and not self.has_ended.wait(0.05):
            pass
        began, kill, due = time.monotonic(), self._kill, None
        while not self.has_ended.wait(0.005):
            now = time.monotonic() - began
            lines = self._metrics.read_text().count("\n") if self._metrics.exists() else 0
            self.moments += [now] * (lines - len(self.moments))
            if kill and due is None and lines >= kill.lines:
                due = now + kill.delay * (self._expected[kill.lines + 1] - self._expected[kill.lines])
            if kill and due is not None and now >= due and (workers := live_workers(kill.section)):
                name = sorted(workers)[int(kill.worker * len(workers))]
                with suppress(ProcessLookupError):
                    os.kill(workers[name], kill.number)
                    self.victim, kill = name, None
        self.moments.append(time.monotonic() - began)


@contextmanager
def _own_ray(home: Path) -> Iterator[None]:
    """On loopback only. Its workers are forks of one process, so that none has to import torch."""
    environment = forking(os.environ | ray_environment(home) | {"OMP_NUM_THREADS": "1"}, RAY_WORKER)
    with patch.dict(os.environ, environment):
        import ray

        ray.init(address="local", num_cpus=3, include_dashboard=False, object_store_memory=200 * 2**20)
        try:
            yield
        finally:
            ray.shutdown()


def main(arguments: Sequence[str] | None = None) -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--runs", type=at_least(1), default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--freeze", action="store_true", help="Make the worker hang, with SIGSTOP.")
    options = parser.parse_args(arguments)
    sent = signal.SIGSTOP if options.freeze else signal.SIGKILL
    chance, unbroken, failures = random.Random(options.seed), dict[str, Outcome](), 0
    with TemporaryDirectory() as name, _own_ray(Path(name, "home")):
        runs = Runs(Path(name))
        for number in range(options.runs):
            turn, index = divmod(number, len(options.layouts))
            layout = options.layouts[index]
            if layout not in unbroken:
                unbroken[layout] = runs.run(layout)
                if unbroken[layout].status:
                    sys.exit(unbroken[layout].output)
            sections, expected = LAYOUTS[layout][1], None if layout == "continuous" else unbroken[layout]
            # A run that ends before its kill, or has no more use for the victim, shows nothing.
            while True:
                kill = Kill.draw(chance, sections[turn % len(sections)], sent)
                outcome = runs.run(layout, kill=kill, moments=unbroken[layout].moments)
                if (faults := outcome.faults(expected)) or outcome.restarts:
                    break
            failures += bool(faults)
            moment = f"after step {kill.lines - 1}" if kill.lines else "at the start"
            result = "; ".join(faults) or ("equal to the unbroken run" if expected else "finished")
            restarted = ", ".join(outcome.restarts) or "nothing"
            verb = "froze" if options.freeze else "killed"
            print(f"{layout}: {verb} {outcome.victim} {moment}, restarted {restarted}: {result}", flush=True)
            if faults:
                print(outcome.output)
    print(f"{options.runs - failures} of {options.runs} runs healed.")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
