"""A trainer's worker in this process, with the phases of a step as methods that can be timed apart."""

import argparse
import ctypes
import random
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers
from torch import Tensor

from benchmarks.support.measuring import at_least, peak_gib
from benchmarks.support.workloads import DTYPES, Workload, common_arguments
from trainer.cli.command import Job, run_command
from trainer.config.load import load
from trainer.loop.updates import totals_of
from trainer.setup.plan import Plan, make_plan
from workers.placement.worker import ModelWorker
from workers.ranks import Ranks
from workers.records import Group, Response, TokenScores, TrainingGroup
from workers.rollout.engine import Request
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
    # The relative error of the sampler's log-probs against the actor's.
    sampler_error: float = 0.0


def add_model_options(parser: argparse.ArgumentParser) -> None:
    model = parser.add_mutually_exclusive_group()
    model.add_argument(
        "--layers", type=at_least(1), default=3, help="of a random model of SmolLM2-135M's shape (default 3)"
    )
    model.add_argument("--model", help="a folder or a hub name, in place of the random model")
    parser.add_argument("--dtype", choices=DTYPES, default=DTYPES[0])


def relative_error(actual: Sequence[float], expected: Sequence[float]) -> float:
    own, other = torch.tensor(actual, dtype=torch.float64), torch.tensor(expected, dtype=torch.float64)
    return ((own - other).norm() / other.norm()).item()


def plan_for(model: str, work: Workload) -> Plan:
    """Through the trainer's own config, so that every default is the product's."""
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
        self._plan = plan_for(model, work)
        self.worker = ModelWorker(self._plan.workers, Ranks())
        self.actor = self.worker._actor
        self.set_work(work)

    def set_work(self, work: Workload) -> None:
        rng, length = random.Random(0), work.response_tokens
        draw = partial(rng.choices, range(self.actor.policy.model.config.get_text_config().vocab_size))

        def response() -> Response:
            return Response(draw(k=length), [0.0] * length, [True] * length, False, 0)

        self._work = work
        self._groups = [
            Group(draw(k=work.prompt_tokens), [response() for _ in range(work.n)])
            for _ in range(work.prompts)
        ]
        self._advantages = [torch.full((length,), rng.gauss(0, 1)) for _ in range(work.responses)]
        self._sampled: list[Group] = []
        self._reference: list[Tensor] = []
        self._old: list[Tensor] = []

    def for_sampler(self, groups: list[Group]) -> list[Group]:
        return groups

    def for_passes(self, groups: list[Group]) -> list[Group]:
        return groups

    def needs_old_pass(self) -> bool:
        return False

    def measure(self, phases: Collection[str], repeats: int) -> Measured:
        """A first run warms up, and gives peaks and results. Times are the best of the further runs."""
        found = Measured()
        for moment in self.actor.optimizer.moments():
            moment.zero_()
        for phase in self._with_companions(phases):
            _reset_peak()
            self._phase(phase)()
            found.peak_gib[phase] = peak_gib()
            found.results[phase] = self._result(phase)
        if "gen" in phases:
            samplers = [p for group in self._sampled for own in group.responses for p in own.logprobs]
            actors = torch.cat(_logprobs(self.worker.score_with_actor(self._sampled)))
            found.sampler_error = relative_error(samplers, actors.tolist())
        runs = [self.time(phases) for _ in range(repeats)]
        found.seconds = {phase: min(run[phase] for run in runs) for phase in phases}
        return found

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
        groups, worker = self.for_sampler(self._groups), self.worker
        requests = [Request(group.prompt_ids, (0, index)) for index, group in enumerate(groups)]
        worker.sync_weights(0)
        worker.begin_rollout(
            requests, SamplingParams(len(groups[0].responses), self._work.response_tokens, ignore_eos=True)
        )
        self._sampled = list(worker.advance_rollout(None).values())
        worker.end_rollout()

    def _run_ref(self) -> None:
        if self._work.kl_coef:
            self._reference = _logprobs(self.worker.score_with_reference(self.for_passes(self._groups)))

    def _run_old(self) -> None:
        groups = self.for_passes(self._groups)
        self._old = _logprobs(self.worker.score_with_actor(groups)) if self.needs_old_pass() else []

    def _run_passes(self) -> None:
        groups, batch = self.for_passes(self._groups), []
        for index, group in enumerate(groups):
            own = slice(index * len(group.responses), (index + 1) * len(group.responses))
            batch.append(
                TrainingGroup(
                    group, self._advantages[own], self._old[own] or None, self._reference[own] or None
                )
            )
        self.actor.backward(
            batch, partial(self._plan.algorithm.objective, totals_of(groups, self._plan.config))
        )

    def _run_adamw(self) -> None:
        self.actor.optimizer.step(0.0)

    def _result(self, phase: str) -> list[float]:
        optimizer = self.actor.optimizer
        if phase == "passes":
            return _sample(master.grad for master in optimizer.masters if master.grad is not None)
        if phase == "adamw":
            return _sample(optimizer.moments())
        return [p for own in self._reference for p in own.tolist()] if phase == "ref" else []


def _logprobs(scores: list[list[TokenScores]]) -> list[Tensor]:
    return [own.logprobs for group in scores for own in group]


def _sample(tensors: Iterable[Tensor]) -> list[float]:
    return [value for tensor in tensors for value in tensor.flatten()[::_SAMPLE].tolist()]


def _reset_peak() -> None:
    # Or the memory that glibc has kept from an earlier phase would count for this one.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
