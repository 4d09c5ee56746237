"""Run one round of generation and score its groups, to the end or until enough are complete."""

import math
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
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
# One that only overlaps is polled no more often than this, in tokens, since each call has its cost.
_FEWEST_TOKENS_PER_CALL = 16
# Any other after so many tokens, so that trainer.worker_timeout bounds a stall and not a whole round.
_TOKENS_PER_CALL = 4096
# A reward model gets a round's groups in this many calls.
_REWARD_MODEL_CALLS = 8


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
    # On the workers or on a server.
    has_reward_model: bool


class Scheduler:
    def __init__(self, settings: SchedulerSettings, engines: RolloutEngines, scorer: Scorer) -> None:
        self._settings, self.engines, self._scorer = settings, engines, scorer
        self._cancelled = threading.Event()
        self._stays_awake = self._is_awake = False
        # Held during the updates, so that a reward model on the same devices waits its turn.
        self.training_devices: AbstractContextManager[object] = (
            threading.Lock() if settings.scores_on_training_devices and settings.prefetches else nullcontext()
        )

    @contextmanager
    def staying_awake(self, timings: Timings) -> Iterator[None]:
        """Let the engines sleep only after the block's last round, so that they get their weights once.

        A reward model on the same devices needs their memory after every round.
        """
        self._stays_awake = not self._settings.scores_on_training_devices
        try:
            yield
        finally:
            self._stays_awake = False
        if self._is_awake:
            with timings.of("gen"):
                self._end_round(())

    def cancel(self, *, closes_reward: bool) -> None:
        """End a round that runs in another thread. Closing the reward also ends a call to it."""
        self._cancelled.set()
        if closes_reward:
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
        settings, needed = self._settings, len(requests) if needed is None else needed
        sampling = replace(sampling, may_be_cut=max(needed, len(due)) < len(requests))
        assembler = GroupAssembler(requests, sampling)
        groups, complete = assembler.groups, assembler.complete
        outcomes: dict[int, list[Outcome]] = {}

        def score(indices: list[int]) -> None:
            with self.training_devices:
                scored = self._scorer.score([(prompts[i], requests[i].seed, groups[i]) for i in indices])
            outcomes.update(zip(indices, scored, strict=True))

        # A model's scores depend on their batch, by rounding. So its batches must not depend on timing:
        # they have a fixed size, and the engines step together, which fixes the order of the groups.
        is_fixed = settings.overlaps_scoring and settings.has_reward_model
        call_size = math.ceil(len(requests) / _REWARD_MODEL_CALLS) if is_fixed else None
        advance = self.engines.step if is_fixed or sampling.may_be_cut else self.engines.poll
        chunk, background = self._tokens_per_call(sampling), ThreadPoolExecutor(1)
        calls: list[Future[None]] = []
        # Complete groups in the order of their completion, and how many of them have gone to the reward.
        order, handed_over = dict.fromkeys(sorted(complete)), 0
        try:
            with timings.of("gen"):
                self.engines.submit(assembler.requests)
                started = time.monotonic()
                while len(complete) < needed or not complete.issuperset(due):
                    if any(call.done() and call.exception() for call in calls[-_REWARD_MODEL_CALLS:]):
                        break
                    # Otherwise one call at a time takes all that waits, so a slow reward gets large batches.
                    is_free = settings.overlaps_scoring and (is_fixed or not calls or calls[-1].done())
                    while is_free and len(order) - handed_over >= (call_size or 1):
                        indices = list(order)[handed_over:][:call_size]
                        calls.append(background.submit(score, indices))
                        handed_over += len(indices)
                    with self._time_left(started, len(complete), needed) as timeout:
                        assembler.add(advance(chunk, timeout))
                    order |= dict.fromkeys(sorted(complete - order.keys()))
                unfinished = len(complete) < len(requests)
                assembler.add(self._end_round({r.id for r in assembler.requests} if unfinished else ()))
            with timings.of("reward"):
                for call in calls:
                    call.result()
                if waiting := sorted(complete - outcomes.keys()):
                    score(waiting)
        finally:
            # After a failure, closing the reward ends whatever it is still doing.
            background.shutdown(wait=False, cancel_futures=True)
        timings.sampled_tokens += assembler.new_tokens
        return Sampled(groups, outcomes)

    def _tokens_per_call(self, sampling: SamplingParams) -> int:
        settings = self._settings
        if sampling.may_be_cut or settings.timeout is not None:
            return max(1, sampling.max_tokens // _POLLS)
        if settings.overlaps_scoring or settings.prefetches:
            return max(_FEWEST_TOKENS_PER_CALL, sampling.max_tokens // _POLLS)
        return _TOKENS_PER_CALL

    def _end_round(self, ids: Collection[int]) -> list[Completion]:
        """Abort these requests, which are all that are left, and let the engines sleep if it is time."""
        self._is_awake = self._stays_awake
        if not self._stays_awake:
            return self.engines.sleep()
        return self.engines.abort(ids) if ids else []

    @contextmanager
    def _time_left(self, started: float, complete: int, needed: int) -> Iterator[float | None]:
        """Yield the seconds that the round has left, for one call of the engines."""
        if self._cancelled.is_set():
            raise Cancelled
        limit = self._settings.timeout
        left = None if limit is None else started + limit - time.monotonic()
        try:
            if left is not None and left <= 0:
                raise TimeoutError
            yield left
        except TimeoutError:
            raise UserError(
                f"A rollout took more than {ROLLOUT}.timeout={limit:g} seconds, with {complete} of "
                f"{needed} groups complete. Raise the limit, or check that the rollout engine is not stuck."
            ) from None
