"""Run one rollout and score its groups: to its end or until enough are complete, within the time limit."""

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
from trainer.rollout.scoring import Outcome, Scorer
from workers.placement.launch import RolloutEngines
from workers.records import Group
from workers.rollout.engine import Request, SamplingParams

# The driver looks at a rollout this many times on the way to the length limit.
_LOOKS = 64
# Otherwise after so many decoding passes, so that trainer.worker_timeout bounds a stall and not a rollout.
_PASSES_A_CALL = 4096


class Cancelled(Exception):
    """The run is ending for another reason."""


@dataclass(frozen=True)
class Sampled:
    # By the index of their request. Only complete groups are scored.
    groups: dict[int, Group]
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
    def __init__(self, settings: SchedulerSettings, samplers: RolloutEngines, scorer: Scorer) -> None:
        self.samplers, self._scorer = samplers, scorer
        self._timeout, self._overlaps = settings.timeout, settings.overlaps_scoring
        self._is_watched = self._overlaps or settings.prefetches or self._timeout is not None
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
        requests: Sequence[Request],
        sampling: SamplingParams,
        timings: Timings,
        needed: int | None = None,
        due: Collection[int] = (),
    ) -> Sampled:
        """It ends when `needed` groups are complete, by default all, and among them those at `due`."""
        needed = len(requests) if needed is None else needed
        sampling = replace(sampling, may_be_cut=max(needed, len(due)) < len(requests))
        is_watched = sampling.may_be_cut or self._is_watched
        stretch = max(1, sampling.max_tokens // _LOOKS) if is_watched else _PASSES_A_CALL
        complete: dict[int, Group] = {}
        outcomes: dict[int, list[Outcome]] = {}

        def score(indices: list[int]) -> None:
            with self.training_devices:
                found = self._scorer.score([(prompts[i], requests[i].seed, complete[i]) for i in indices])
            outcomes.update(zip(indices, found, strict=True))

        background = ThreadPoolExecutor(1)
        scoring: Future[None] | None = None
        try:
            with timings.of("gen"):
                self.samplers.begin_rollout(requests, sampling)
                started = time.monotonic()
                while len(complete) < needed or not complete.keys() >= set(due):
                    complete |= self._advance(stretch, started, len(complete), needed)
                    # One call at a time takes all that waits, so a slow reward still gets large batches.
                    if self._overlaps and (scoring is None or scoring.done()):
                        if scoring and scoring.exception():
                            break
                        if waiting := sorted(complete.keys() - outcomes.keys()):
                            scoring = background.submit(score, waiting)
                unfinished = self.samplers.end_rollout()
            with timings.of("reward"):
                if scoring:
                    scoring.result()
                if waiting := sorted(complete.keys() - outcomes.keys()):
                    score(waiting)
        finally:
            # After a failure, closing the reward ends whatever it is still doing.
            background.shutdown(wait=False)
        groups = complete | unfinished
        # New tokens are counted here, since a batch leaves some out and has older ones.
        after = sum(len(own.token_ids) for group in groups.values() for own in group.responses)
        before = sum(len(own.token_ids) for request in requests for own in request.begun)
        timings.sampled_tokens += after - before
        return Sampled(groups, outcomes)

    def _advance(self, tokens: int, started: float, complete: int, needed: int) -> dict[int, Group]:
        if self._cancelled.is_set():
            raise Cancelled
        left = None if self._timeout is None else started + self._timeout - time.monotonic()
        try:
            if left is not None and left <= 0:
                raise TimeoutError
            return self.samplers.advance_rollout(tokens, left)
        except TimeoutError:
            raise UserError(
                f"A rollout took more than {ROLLOUT}.timeout={self._timeout:g} seconds, with {complete} of "
                f"{needed} groups complete. Raise the limit, or check that the sampler is not stuck."
            ) from None
