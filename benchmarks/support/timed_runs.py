"""Run Cohort or TRL in a process of its own, and time it from outside by the stamps of the reward."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from benchmarks.support.measuring import KEEPING_FREED_MEMORY, ROOT, peak_gib
from benchmarks.support.trl_run import TrlSettings
from benchmarks.support.workloads import Workload, common_arguments

PHASES = ("gen", "ref", "teacher", "update_actor")
_POLL_SECONDS = 0.2


class RunFailed(Exception):
    pass


@dataclass(frozen=True)
class Step:
    phases_s: dict[str, float]
    # For each response, group by group.
    lengths: list[int]
    scores: list[float]
    # The part of its phases that comes before the reward.
    before_reward_s: float


@dataclass(frozen=True)
class Run:
    steps: list[Step]
    # From the start of the process to each batch's first reward call.
    stamps: list[float]
    peak_gib: float
    # The usual sum of the peaks of the processes that it started.
    children_gib: float

    @property
    def trained(self) -> range:
        """The steps whose updates are timed. The first is warm-up, if there is another."""
        return range(min(1, len(self.steps) - 2), len(self.steps) - 1)

    @property
    def sampled(self) -> range:
        """Between two stamps lie one batch's update and the next batch's sampling."""
        return range(self.trained.start + 1, self.trained.stop + 1)

    @property
    def step_s(self) -> float:
        return (self.stamps[-1] - self.stamps[self.trained.start]) / len(self.trained)

    def phase_s(self, phase: str) -> float:
        steps = self.sampled if phase == "gen" else self.trained
        return statistics.fmean(self.steps[index].phases_s.get(phase, 0) for index in steps)


def run_cohort(model: str, work: Workload, prompts: Sequence[str], overrides: Sequence[str]) -> Run:
    with TemporaryDirectory() as scratch:
        folder, count = Path(scratch), len(prompts) // work.prompts
        rows = (json.dumps({"prompt": [{"role": "user", "content": prompt}]}) + "\n" for prompt in prompts)
        (folder / "problems.jsonl").write_text("".join(rows))
        sizes = {"n": work.n, "response_tokens": work.response_tokens, "steps": count}
        arguments = [
            *common_arguments(folder, model, work.prompts, work.prompt_tokens, **sizes),
            *work.arguments(),
            f"data.train_files={folder / 'problems.jsonl'}",
            "data.shuffle=false",
            f"reward.custom_reward_function.path={ROOT / 'benchmarks/support/stamp_reward.py'}",
            "trainer.logger=[console]",
            "trainer.save_freq=-1",
            f"trainer.rollout_data_dir={folder / 'dumps'}",
            *overrides,
        ]
        watched = _watch("Cohort", [sys.executable, "-m", "trainer.main_ppo", *arguments], folder, {})
        steps = []
        for number, metrics in enumerate(_lines(folder / "run/metrics.jsonl"), 1):
            dump = _lines(folder / f"dumps/{number}.jsonl")
            phases = {phase: metrics.get(f"timing_s/{phase}", 0) for phase in PHASES}
            lengths, scores = [len(row["response_ids"]) for row in dump], [row["score"] for row in dump]
            steps.append(Step(phases, lengths, scores, phases["gen"]))
        return _checked("Cohort", work, count, steps, *watched)


def run_trl(python: str, model: str, work: Workload, prompts: Sequence[str], settings: TrlSettings) -> Run:
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        task = {"model": model, "prompts": prompts, "work": asdict(work), "settings": asdict(settings)}
        (folder / "task.json").write_text(json.dumps(task))
        command = [python, "-m", "benchmarks.support.trl_run", str(folder / "task.json")]
        watched = _watch("TRL", command, folder, KEEPING_FREED_MEMORY if settings.keep_memory else {})
        done = json.loads((folder / "steps.json").read_text())
        steps = [
            Step(step["phases_s"], step["lengths"], step["scores"], step["scored_at"] - step["began_at"])
            for step in done
        ]
        return _checked("TRL", work, len(prompts) // work.prompts, steps, *watched)


def child_environment(variables: dict[str, str]) -> dict[str, str]:
    """For a process that imports the benchmarks, whichever folder it starts in."""
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return os.environ | variables | {"PYTHONPATH": search_path, "HF_HUB_DISABLE_TELEMETRY": "1"}


def _lines(file: Path) -> list[dict[str, Any]]:
    with file.open(encoding="utf-8") as lines:
        return list(map(json.loads, lines))


def _watch(
    name: str, command: list[str], folder: Path, variables: dict[str, str]
) -> tuple[list[float], float, float]:
    stamps, log = folder / "stamps", folder / "log"
    environment = child_environment(variables | {"STEP_TIME_STAMPS": str(stamps)})
    peak, children, start = 0.0, [], time.time()
    with (
        log.open("w") as output,
        subprocess.Popen(command, env=environment, stdout=output, stderr=output) as process,
    ):
        while process.poll() is None:
            peak = max(peak, peak_gib(process.pid))
            with suppress(psutil.NoSuchProcess):
                if stamps.exists():
                    others = psutil.Process(process.pid).children(recursive=True)
                    children.append(sum(peak_gib(other.pid) for other in others))
            time.sleep(_POLL_SECONDS)
    if process.returncode:
        ending = log.read_text(errors="replace")[-3000:]
        raise RunFailed(f"{name} ended with status {process.returncode}:\n{ending}")
    calls = sorted(float(stamp) - start for stamp in stamps.read_text().split())
    return calls, peak, statistics.median_high(children or [0])


def _checked(
    name: str, work: Workload, count: int, steps: list[Step], calls: list[float], peak: float, children: float
) -> Run:
    if len(calls) != count * work.responses:
        raise RunFailed(f"{name} scored {len(calls)} responses, and not {count * work.responses}.")
    if work.ignore_eos and any(set(step.lengths) != {work.response_tokens} for step in steps):
        raise RunFailed(f"{name} trained on fewer tokens than the workload asks for.")
    return Run(steps, calls[:: work.responses], peak, children)
