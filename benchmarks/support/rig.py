"""A training worker in this process, with the phases of a step as methods that can be timed apart."""

import argparse
import ctypes
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers
from torch import Tensor

from benchmarks.support.batches import generate, random_batch
from benchmarks.support.measuring import at_least, peak_gib
from benchmarks.support.workloads import DTYPES, Workload, common_arguments
from trainer.algorithms.aggregation import Totals
from trainer.cli.command import Job, run_command
from trainer.config.load import load
from trainer.setup.plan import Plan, make_plan
from workers.interfaces import Role
from workers.placement.worker import ModelWorker
from workers.ranks import Ranks
from workers.records import Batch
from workers.requests import SamplingParams

PHASES = ("gen", "ref", "old", "passes", "adamw")
# Results keep one of this many numbers, so that they add nothing to a peak.
_SAMPLE = 1009


@dataclass
class Measured:
    """Each by phase."""

    seconds: dict[str, float] = field(default_factory=dict)
    peak_gib: dict[str, float] = field(default_factory=dict)
    results: dict[str, list[float]] = field(default_factory=dict)
    # The relative error of the rollout engine's log-probs against the actor's.
    rollout_error: float = 0.0


def add_model_options(parser: argparse.ArgumentParser) -> None:
    model = parser.add_mutually_exclusive_group()
    model.add_argument(
        "--layers", type=at_least(1), default=3, help="of a random model of SmolLM2-135M's shape (default 3)"
    )
    model.add_argument("--model", help="a folder or a hub name, in place of the random model")
    parser.add_argument("--dtype", choices=DTYPES, default=DTYPES[0])


def relative_error(actual: Sequence[float], expected: Sequence[float]) -> float:
    values, targets = torch.tensor([actual, expected], dtype=torch.float64)
    return ((values - targets).norm() / targets.norm()).item()


def plan_for(model: str, work: Workload) -> Plan:
    """Plan a run from its command line, so that every default is the trainer's."""
    plans = []

    def make(job: Job) -> None:
        with ExitStack() as stack:
            plans.append(make_plan(load(job.composed, job.typed_keys).config, stack))

    transformers.logging.disable_progress_bar()
    with TemporaryDirectory() as folder:
        sizes = {"n": work.n, "response_tokens": work.response_tokens, "steps": 1}
        arguments = common_arguments(Path(folder), model, work.prompts, work.prompt_tokens, **sizes)
        if status := run_command(make, arguments + work.arguments()):
            raise SystemExit(status)
    return plans[0]


class Rig:
    """The passes run on fixed random tokens and the weights never change, so results can be compared."""

    def __init__(self, model: str, work: Workload) -> None:
        plan = plan_for(model, work)
        self._algorithm, self._worker = plan.algorithm, ModelWorker(plan.workers, Ranks())
        self._actor = self._worker.roles.learners["actor"]
        self.set_work(work)

    def set_work(self, work: Workload) -> None:
        vocabulary = self._actor.policy.model.config.get_text_config().vocab_size
        self._work, self._batch = work, random_batch(vocabulary, work.shapes)

    # The ablation replaces these three.

    def for_engine(self, batch: Batch) -> Batch:
        return batch

    def for_passes(self, batch: Batch) -> Batch:
        return batch

    def needs_old_pass(self) -> bool:
        return False

    def measure(self, phases: Collection[str], repeats: int) -> Measured:
        """A first run warms up, and yields peaks and results. Times are the best of the further runs."""
        measured = Measured()
        for moment in self._actor.optimizer.moments():
            moment.zero_()
        for phase in self._with_companions(phases):
            _reset_peak()
            self._phase(phase)()
            measured.peak_gib[phase] = peak_gib()
            measured.results[phase] = self._result(phase)
        if "gen" in phases:
            logprobs = self._worker.score("actor", self._generated).logprobs
            assert self._generated.rollout_logprobs is not None
            measured.rollout_error = relative_error(
                self._generated.rollout_logprobs.tolist(), logprobs.tolist()
            )
        runs = [self.time(phases) for _ in range(repeats)]
        measured.seconds = {phase: min(run[phase] for run in runs) for phase in phases}
        return measured

    def time(self, phases: Collection[str] = PHASES) -> dict[str, float]:
        seconds = {}
        for phase in self._with_companions(phases):
            start = time.perf_counter()
            self._phase(phase)()
            seconds[phase] = time.perf_counter() - start
        return seconds

    @staticmethod
    def _with_companions(phases: Collection[str]) -> list[str]:
        """Only the optimizer clears what the passes leave, and only they give it its work."""
        update = {"old", "passes", "adamw"}
        return [phase for phase in PHASES if phase in phases or (phase in update and update & set(phases))]

    def _phase(self, name: str) -> Callable[[], None]:
        return getattr(self, f"_run_{name}")

    def _run_gen(self) -> None:
        batch, engine = self.for_engine(self._batch), self._worker.engine
        assert engine is not None
        sampling = SamplingParams(len(batch.rows[0]), self._work.response_tokens, ignore_eos=True)
        engine.sync_weights(0)
        self._generated = generate(engine, batch, sampling)
        engine.sleep()

    def _run_ref(self) -> None:
        if self._work.kl_coef:
            self._batch = replace(self._batch, ref_logprobs=self._score("reference"))

    def _run_old(self) -> None:
        self._batch = replace(
            self._batch, old_logprobs=self._score("actor") if self.needs_old_pass() else None
        )

    def _score(self, role: Role) -> Tensor:
        return self._worker.score(role, self.for_passes(self._batch)).logprobs

    def _run_passes(self) -> None:
        totals = Totals.of(self._batch, self._algorithm.loss_scale_factor)
        self._actor.backward(self.for_passes(self._batch), partial(self._algorithm.objective, totals))

    def _run_adamw(self) -> None:
        self._actor.optimizer.step(0.0)

    def _result(self, phase: str) -> list[float]:
        optimizer = self._actor.optimizer
        if phase == "passes":
            return _sample(master.grad for master in optimizer.masters if master.grad is not None)
        if phase == "adamw":
            return _sample(optimizer.moments())
        reference = self._batch.ref_logprobs
        return reference.tolist() if phase == "ref" and reference is not None else []


def _sample(tensors: Iterable[Tensor]) -> list[float]:
    return [value for tensor in tensors for value in tensor.flatten()[::_SAMPLE].tolist()]


def _reset_peak() -> None:
    # Or the memory that glibc has kept from an earlier phase would count for this one.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
