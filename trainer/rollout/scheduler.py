"""Run one round of generation and score its groups, to the end or until enough are complete."""

import threading
import time
from collections.abc import Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

from trainer.base.errors import UserError
from trainer.base.timing import Timings
from trainer.config.keys import ROLLOUT
from trainer.data.prompts import Prompt
from trainer.rollout.groups import GroupAssembler, GroupRequest
from trainer.rollout.scoring import Outcome, Scorer
from workers.interfaces import RolloutEngines
from workers.records import Group
from workers.requests import Completion, SamplingParams

# A round that may end early, overlap or time out is polled this many times on the way to the length limit.
_POLLS = 64
# Any other after so many tokens, so that trainer.worker_timeout bounds a stall and not a whole round.
_TOKENS_PER_CALL = 4096


class Cancelled(Exception):
    """The run is ending for another reason."""


@dataclass(frozen=True)
class Sampled:
    # In the order of their requests. Only complete groups have outcomes, under their index.
    groups: list[Group]
    outcomes: dict[int, list[Outcome]]


@dataclass(frozen=True)
class SchedulerSettings:
    # Seconds for one round.
    timeout: float | None
    # Whether complete groups are scored while the others are still generated.
    overlaps_scoring: bool
    prefetches: bool
    # Whether a reward model shares the training workers' devices.
    scores_on_training_devices: bool


class Scheduler:
    def __init__(self, settings: SchedulerSettings, engines: RolloutEngines, scorer: Scorer) -> None:
        self._engines, self._scorer = engines, scorer
        self._timeout, self._overlaps = settings.timeout, settings.overlaps_scoring
        self._polls_often = self._overlaps or settings.prefetches or self._timeout is not None
        self._cancelled = threading.Event()
        # Held during the updates, so that a reward model on the same devices waits its turn.
        self.training_devices: AbstractContextManager[object] = (
            threading.Lock() if settings.scores_on_training_devices and settings.prefetches else nullcontext()
        )

    def cancel(self) -> None:
        """End a round that runs in another thread."""
        self._cancelled.set()
        self._scorer.close()

    def run(
        self,
        prompts: Sequence[Prompt],
        requests: Sequence[GroupRequest],
        sampling: SamplingParams,
        timings: Timings,
        needed: int | None = None,
        due: Collection[int] = (),
    ) -> Sampled:
        """Generate until `needed` groups (by default all) are complete, among them those at `due`.

        The other groups are aborted, and come back as far as they got.
        """
        needed = len(requests) if needed is None else needed
        sampling = replace(sampling, may_be_cut=max(needed, len(due)) < len(requests))
        polls_often = sampling.may_be_cut or self._polls_often
        chunk = max(1, sampling.max_tokens // _POLLS) if polls_often else _TOKENS_PER_CALL
        assembler = GroupAssembler(requests, sampling)
        groups, complete = assembler.groups, assembler.complete
        outcomes: dict[int, list[Outcome]] = {}

        def score(indices: list[int]) -> None:
            with self.training_devices:
                scored = self._scorer.score([(prompts[i], requests[i].seed, groups[i]) for i in indices])
            outcomes.update(zip(indices, scored, strict=True))

        background = ThreadPoolExecutor(1)
        scoring: Future[None] | None = None
        try:
            with timings.of("gen"):
                self._engines.submit(assembler.requests)
                started = time.monotonic()
                while len(complete) < needed or not complete.issuperset(due):
                    assembler.add(self._step(chunk, started, len(complete), needed))
                    # One call at a time takes all that waits, so a slow reward still gets large batches.
                    if self._overlaps and (scoring is None or scoring.done()):
                        if scoring and scoring.exception():
                            break
                        if waiting := sorted(complete - outcomes.keys()):
                            scoring = background.submit(score, waiting)
                assembler.add(self._engines.sleep())
            with timings.of("reward"):
                if scoring:
                    scoring.result()
                if waiting := sorted(complete - outcomes.keys()):
                    score(waiting)
        finally:
            # After a failure, closing the reward ends whatever it is still doing.
            background.shutdown(wait=False)
        timings.sampled_tokens += assembler.new_tokens
        return Sampled(groups, outcomes)

    def _step(self, max_tokens: int, started: float, complete: int, needed: int) -> list[Completion]:
        if self._cancelled.is_set():
            raise Cancelled
        left = None if self._timeout is None else started + self._timeout - time.monotonic()
        try:
            if left is not None and left <= 0:
                raise TimeoutError
            return self._engines.step(max_tokens, left)
        except TimeoutError:
            raise UserError(
                f"A rollout took more than {ROLLOUT}.timeout={self._timeout:g} seconds, with {complete} of "
                f"{needed} groups complete. Raise the limit, or check that the rollout engine is not stuck."
            ) from None
