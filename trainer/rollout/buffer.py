"""The groups between generation and training: which to generate next, train on, keep or restart.

By default the buffer is empty after each step. Filtering and oversampling start more groups than a step
trains on. With partial rollouts, what is left keeps its tokens, and grows one step staler each step.
Under continuous scheduling, the buffer holds the groups of several steps to come.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from reward.records import Score
from trainer.rollout.stats import CollectionStats
from workers.records import Response


@dataclass(eq=False)
class Rollout:
    """A group from the moment that its prompt is taken from the data, until it is trained on or dropped."""

    # Its place among the run's training prompts.
    prompt_number: int
    # Empty until generation starts, as are the responses. Those may be partial.
    seed: tuple[int, ...] = ()
    responses: list[Response] = field(default_factory=list)
    # None until it is complete and scored. A None entry is a response whose reward failed.
    scores: list[Score | None] | None = None
    baseline: float | None = None

    @property
    def is_complete(self) -> bool:
        return bool(self.responses) and all(response.finish_reason for response in self.responses)

    def staleness(self, step: int) -> int:
        """By how many steps its oldest token is behind the policy that `step` trains."""
        versions = [response.policy_version for response in self.responses if response.token_ids]
        return step - 1 - min(versions, default=step - 1)


@dataclass
class BufferState:
    """The buffer, as a checkpoint holds it."""

    rollouts: list[Rollout] = field(default_factory=list)
    stats: CollectionStats = field(default_factory=CollectionStats)


@dataclass(frozen=True)
class BufferSettings:
    batch_size: int
    # Groups that a round must complete. With None, as many as the batch lacks.
    round_size: int | None
    oversample_ratio: float
    # Whether what a step leaves over keeps its tokens. Otherwise only its prompt is kept.
    partial_rollout: bool
    max_staleness: int

    @property
    def draws_whole_batches(self) -> bool:
        """Otherwise rounds differ in size from the batch, and no row at an epoch's end need be dropped."""
        return not (self.round_size or self.oversample_ratio)

    def started_for(self, needed: int) -> int:
        # Rounded, since 1.1 * 10 is a little more than 11.
        return math.ceil(round((1 + self.oversample_ratio) * needed, 6))


@dataclass(frozen=True)
class Round:
    """One call of the rollout engines."""

    continued: list[Rollout]
    new_prompts: int
    # It ends when so many groups are complete, and among them the continued ones at these indices.
    needed: int
    due: set[int]


class Buffer:
    """Oldest first. A group in its last allowed step is waited for, so that long responses are not lost."""

    def __init__(self, settings: BufferSettings, rollouts: Sequence[Rollout] = ()) -> None:
        self._settings, self.rollouts = settings, list(rollouts)

    @property
    def scored_count(self) -> int:
        return sum(rollout.scores is not None for rollout in self.rollouts)

    def pending(self, step: int) -> list[Rollout]:
        """Return the groups without scores, oldest first."""
        return _oldest_first([rollout for rollout in self.rollouts if rollout.scores is None], step)

    def expire(self, step: int) -> int:
        """Restart what would be too stale for `step`. Returns the number of responses that this discards."""
        limit = self._settings.max_staleness
        return self.restart([rollout for rollout in self.rollouts if rollout.staleness(step) > limit])

    def next_round(self, step: int) -> Round | None:
        """Plan the next round, or return None once the step's batch is ready."""
        settings, pending = self._settings, self.pending(step)
        due = sum(settings.partial_rollout and r.staleness(step) >= settings.max_staleness for r in pending)
        lacking = settings.batch_size - (len(self.rollouts) - len(pending))
        if lacking <= 0 and not due:
            return None
        needed = (settings.round_size or lacking) if lacking > 0 else 0
        size = max(settings.started_for(needed), due)
        return Round(pending[:size], max(0, size - len(pending)), needed, set(range(due)))

    def capacity(self, step: int, next_step: int, last_step: int) -> int:
        """Return how many groups may have begun, under continuous scheduling.

        A group that begins under the weights before `step` must be trained on by `step + max_staleness`.
        So there is room for one batch for each step from `next_step` until then.
        """
        steps = min(step + self._settings.max_staleness, last_step) - next_step + 1
        return steps * self._settings.batch_size

    def has_batch(self, staleness: Mapping[Rollout, int]) -> bool:
        """Whether a step may take its batch under continuous scheduling. Absent groups have a staleness of 0.

        It takes the oldest scored groups, but only if later steps can still train on all the others within
        the limit. With a limit of 2, it may leave no group of staleness 2, and one batch of staleness 1.
        """
        batch_size, limit = self._settings.batch_size, self._settings.max_staleness
        held = Counter(staleness.get(rollout, 0) for rollout in self.rollouts)
        scored = Counter(staleness.get(r, 0) for r in self.rollouts if r.scores is not None)
        held_older = scored_older = 0
        for age in sorted(held, reverse=True):
            held_older, scored_older = held_older + held[age], scored_older + scored[age]
            if scored_older < min(batch_size, held_older - (limit - age) * batch_size):
                return False
        return scored_older >= batch_size

    def ready(self, step: int) -> list[Rollout]:
        """Return the step's batch, in the order of the data."""
        scored = [rollout for rollout in self.rollouts if rollout.scores is not None]
        chosen = set(_oldest_first(scored, step)[: self._settings.batch_size])
        return [rollout for rollout in scored if rollout in chosen]

    def take(self, step: int) -> tuple[list[Rollout], int]:
        """Remove the step's batch. Also returns the number of responses discarded from what is left."""
        batch = self.ready(step)
        self.remove(batch)
        return batch, 0 if self._settings.partial_rollout else self.restart(self.rollouts)

    def remove(self, rollouts: Sequence[Rollout]) -> None:
        gone = set(rollouts)
        self.rollouts = [rollout for rollout in self.rollouts if rollout not in gone]

    @staticmethod
    def restart(rollouts: Sequence[Rollout]) -> int:
        """Keep only their prompts. Returns the number of responses that this discards."""
        discarded = sum(len(rollout.responses) for rollout in rollouts)
        for rollout in rollouts:
            rollout.seed, rollout.responses, rollout.scores, rollout.baseline = (), [], None, None
        return discarded


def _oldest_first(rollouts: Sequence[Rollout], step: int) -> list[Rollout]:
    return sorted(rollouts, key=lambda rollout: -rollout.staleness(step))
