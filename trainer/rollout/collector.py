"""Collect each step's batch: take prompts, generate, score and filter.

This is what the two kinds of scheduling share. They are in `lock_step.py` and `continuous.py`.
"""

import copy
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

from reward.errors import RewardError
from reward.records import Failure, Score
from trainer.algorithms.algorithm import Algorithm
from trainer.base.errors import UserError
from trainer.base.seeds import Stream
from trainer.base.timing import Timings
from trainer.data.prompts import PromptSet, PromptStream
from trainer.rollout.buffer import Buffer, BufferSettings, BufferState, Rollout
from trainer.rollout.episodes.engines import EpisodeEngines
from trainer.rollout.filtering import GroupFilter, HopelessFilter, first_failure
from trainer.rollout.image_features import ImageFeatures
from trainer.rollout.scheduler import Scheduler
from trainer.rollout.scoring import Outcome, ScoredGroup, Scorer
from trainer.rollout.stats import CollectionStats
from workers.records import Group, Response
from workers.requests import SamplingParams

_MOST_PROMPTS_WITHOUT_A_SCORE = 1024


@dataclass(frozen=True)
class CollectorSettings:
    buffer: BufferSettings
    sampling: SamplingParams
    seed: int
    # Of a filtered run. Its further rounds use up rows, so its steps are not known in advance.
    max_rounds: int
    max_epochs: int | None

    def is_out_of_epochs(self, prompts: int, epoch: int, position: int, state: BufferState) -> bool:
        if self.max_epochs is None or state.stats.is_complete:
            return False
        return (self.max_epochs - epoch) * prompts - position + len(state.rollouts) < self.buffer.batch_size


class Taken(NamedTuple):
    """A step's batch, what it took to collect, and the responses that stay in the buffer."""

    rollouts: list[Rollout]
    stats: CollectionStats
    left: list[Response]


class Collector(ABC):
    def __init__(
        self,
        settings: CollectorSettings,
        algorithm: Algorithm,
        data: PromptSet,
        stream: PromptStream,
        scheduler: Scheduler,
        scorer: Scorer,
        features: ImageFeatures,
        state: BufferState,
    ) -> None:
        self._settings, self._algorithm, self._data, self.stream = settings, algorithm, data, stream
        self._scheduler, self._scorer, self._features = scheduler, scorer, features
        self._buffer, self._stats = Buffer(settings.buffer, state.rollouts), state.stats
        self._filter = algorithm.group_filter and GroupFilter(
            algorithm.group_filter, scorer, settings.max_rounds, settings.buffer.batch_size
        )
        # A lone survivor of its group would have its raw score for an advantage.
        self._fewest_scores = min(2, settings.sampling.n) if algorithm.compares_within_groups else 1
        # What ended the work in the background.
        self._failure: BaseException | None = None

    def next_batch(
        self, step: int, timings: Timings
    ) -> tuple[list[ScoredGroup], list[Failure], dict[str, float]]:
        """Return the step's groups, the reward's failures on the way to them, and the rollout's metrics."""
        rollouts, stats, left = self._take(step, timings)
        scored, tried = self._trainable(step, rollouts), len(rollouts)
        # A small batch may hold only rows that no reward function applies to. The next one takes its place.
        while not scored and stats.failures and all(failure.not_applicable for failure in stats.failures):
            if tried >= min(len(self._data.prompts), _MOST_PROMPTS_WITHOUT_A_SCORE):
                break
            stats.unscored += sum(len(rollout.responses) for rollout in rollouts)
            rollouts, later, left = self._take(step, timings)
            scored, tried, stats = self._trainable(step, rollouts), tried + len(rollouts), stats.plus(later)
        if not scored:
            raise UserError(f"No group of step {step} is left to train on. {first_failure(stats.failures)}")
        staleness = [
            step - 1 - response.policy_version for item in scored for response in item.group.responses
        ]
        stats.unscored += sum(len(rollout.responses) for rollout in rollouts) - len(staleness)
        metrics = stats.metrics(staleness, left, bool(self._filter)) | {"training/epoch": self.stream.epoch}
        return self._features.for_training(scored, timings), stats.failures, metrics

    def _trainable(self, step: int, rollouts: Sequence[Rollout]) -> list[ScoredGroup]:
        """Return the groups that have enough scores for an advantage."""
        scored, repeats = [], Counter[int]()
        for rollout in rollouts:
            item, number = self._scored_group(rollout), rollout.prompt_number
            repeats[number] += 1
            suffix = f".{repeats[number]}" if repeats[number] > 1 else ""
            lacks_baseline = self._algorithm.has_greedy_baseline and item.baseline is None
            if len(item.scores) >= self._fewest_scores and not lacks_baseline:
                scored.append(replace(item, uid=f"{step}-{item.prompt.index}{suffix}"))
        return scored

    @property
    def is_out_of_epochs(self) -> bool:
        position = len(self._data.prompts), self.stream.epoch, self.stream.position
        return self._settings.is_out_of_epochs(*position, BufferState(self._buffer.rollouts, self._stats))

    def snapshot(self) -> BufferState:
        """Copy the buffer. Responses and scores are never changed in place, so they are shared."""
        stats = replace(self._stats, failures=list(self._stats.failures))
        return BufferState(list(map(copy.copy, self._buffer.rollouts)), stats)

    def prefetching(self, step: int, timings: Timings) -> AbstractContextManager[None]:
        """Collect that step's batch in the background, while the block trains on the current one."""
        return nullcontext()

    def check_failure(self, *, is_needed: bool) -> str | None:
        """Raise what the background met. If it only cost a batch that no step needs, return a warning."""
        failure = self._failure
        if failure and (is_needed or not isinstance(failure, RewardError | HopelessFilter)):
            raise failure
        return f"A batch for a step after the last could not be collected: {failure}" if failure else None

    # The next four do nothing in lock-step, where the engines are idle between two steps.

    def pause(self, timings: Timings) -> dict[str, float]:
        """Take all requests back from the engines, for a snapshot and a weight sync. Returns metrics."""
        return {}

    def resume(self, step: int) -> None:  # noqa: B027
        """Generate for `step` and later ones. The engines have the weights of the step before."""

    def paused(self) -> AbstractContextManager[None]:
        """Leave the engines and the reward to the block."""
        return nullcontext()

    def close(self) -> None:  # noqa: B027
        """End the work in the background."""

    @abstractmethod
    def _take(self, step: int, timings: Timings) -> Taken:
        """Get the step's batch into the buffer, and return `_remove_batch(step)`."""

    def _remove_batch(self, step: int) -> Taken:
        rollouts, discarded = self._buffer.take(step)
        stats, self._stats = self._stats, CollectionStats()
        stats.discarded += discarded
        if isinstance(engines := self._scheduler.engines, EpisodeEngines):
            engines.end_others({rollout.seed for rollout in self._buffer.rollouts})
        return Taken(rollouts, stats, [response for r in self._buffer.rollouts for response in r.responses])

    def _begin(self, rollout: Rollout, step: int, starts: Counter[int]) -> None:
        """Give a group its seed. `starts` counts the step's prompts, since one may come round again."""
        number = rollout.prompt_number
        index = self._data.prompts[number].index + starts[number] * self._data.rows_read
        rollout.seed = (self._settings.seed, Stream.ROLLOUT, step, index)
        starts[number] += 1
        self._stats.started += self._settings.sampling.n

    def _record_scores(self, rollout: Rollout, outcomes: Sequence[Outcome]) -> None:
        rollout.scores = [outcome if isinstance(outcome, Score) else None for outcome in outcomes]
        self._stats.failures += [outcome for outcome in outcomes if isinstance(outcome, Failure)]
        self._stats.scored += len(outcomes)

    def _scored_group(self, rollout: Rollout) -> ScoredGroup:
        assert rollout.scores is not None
        prompt = self._data.prompts[rollout.prompt_number]
        group = Group(list(prompt.token_ids), rollout.responses)
        return ScoredGroup.of(prompt, group, rollout.scores, rollout.baseline)

    def _passes_filter(self, rollout: Rollout) -> bool:
        if not self._filter:
            return True
        item = self._scored_group(rollout)
        if len(item.scores) < self._fewest_scores:
            self._stats.unscored += len(rollout.responses)
            return False
        if not (is_kept := self._filter.keeps(item, rollout.seed)):
            self._stats.filtered_groups += 1
            self._stats.filtered += len(item.scores)
            self._stats.unscored += len(rollout.responses) - len(item.scores)
        return is_kept
