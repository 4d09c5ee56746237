"""Collect each step's batch: take prompts, generate, score and filter, in as many rounds as that needs."""

import copy
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from reward.errors import RewardError
from reward.records import Failure, Score
from trainer.algorithms.algorithm import Algorithm
from trainer.base.errors import UserError
from trainer.base.seeds import Stream
from trainer.base.timing import Timings
from trainer.data.prompts import PromptSet, PromptStream
from trainer.rollout.buffer import Buffer, BufferSettings, BufferState, Rollout, Round
from trainer.rollout.filtering import GroupFilter, HopelessFilter, first_failure
from trainer.rollout.groups import GroupRequest
from trainer.rollout.image_features import ImageFeatures
from trainer.rollout.scheduler import Scheduler
from trainer.rollout.scoring import ScoredGroup, Scorer
from trainer.rollout.stats import CollectionStats
from workers.records import Group
from workers.requests import SamplingParams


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


class Collector:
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
        self._prefetch_failure: BaseException | None = None

    def next_batch(
        self, step: int, timings: Timings
    ) -> tuple[list[ScoredGroup], list[Failure], dict[str, float]]:
        """Return the step's groups, the reward's failures on the way to them, and the rollout's metrics."""
        self._fill(step, timings)
        rollouts, discarded = self._buffer.take(step)
        stats, self._stats = self._stats, CollectionStats()
        scored, repeats = [], Counter[int]()
        for rollout in rollouts:
            item, number = self._scored_group(rollout), rollout.prompt_number
            repeats[number] += 1
            suffix = f".{repeats[number]}" if repeats[number] > 1 else ""
            lacks_baseline = self._algorithm.has_greedy_baseline and item.baseline is None
            if len(item.scores) >= self._fewest_scores and not lacks_baseline:
                scored.append(replace(item, uid=f"{step}-{item.prompt.index}{suffix}"))
        if not scored:
            raise UserError(f"No group of step {step} is left to train on. {first_failure(stats.failures)}")
        left = [response for rollout in self._buffer.rollouts for response in rollout.responses]
        staleness = [
            step - 1 - response.policy_version for item in scored for response in item.group.responses
        ]
        stats.discarded += discarded
        stats.unscored += sum(len(rollout.responses) for rollout in rollouts) - len(staleness)
        metrics = stats.metrics(staleness, left, bool(self._filter)) | {"training/epoch": self.stream.epoch}
        return self._features.for_training(scored, timings), stats.failures, metrics

    @property
    def is_out_of_epochs(self) -> bool:
        position = len(self._data.prompts), self.stream.epoch, self.stream.position
        return self._settings.is_out_of_epochs(*position, BufferState(self._buffer.rollouts, self._stats))

    def snapshot(self) -> BufferState:
        """Copy the buffer. Responses and scores are never changed in place, so they are shared."""
        stats = replace(self._stats, failures=list(self._stats.failures))
        return BufferState(list(map(copy.copy, self._buffer.rollouts)), stats)

    @contextmanager
    def prefetching(self, step: int, timings: Timings) -> Iterator[None]:
        """Collect that step's batch in the background, while the block trains on the current one.

        If collecting fails, the block's work still counts: the batch is undone, and `check_prefetch` tells.
        """
        with ThreadPoolExecutor(1) as background, ExitStack() as on_failure:
            on_failure.callback(self._scheduler.cancel)
            with self._scheduler.training_devices:
                collecting = background.submit(self._fill, step, timings)
                yield
            self._prefetch_failure = collecting.exception()
            on_failure.pop_all()
        if self._prefetch_failure:
            discarded = self._buffer.restart(self._buffer.rollouts)
            self._stats = CollectionStats(started=self._stats.started, discarded=discarded)

    def check_prefetch(self, *, is_needed: bool) -> str | None:
        """Raise what prefetching met. If it only cost a batch that no step needs, return a warning."""
        failure = self._prefetch_failure
        if failure and (is_needed or not isinstance(failure, RewardError | HopelessFilter)):
            raise failure
        return f"A batch for a step after the last could not be collected: {failure}" if failure else None

    def _fill(self, step: int, timings: Timings) -> None:
        """Run rounds until the buffer holds the step's batch."""
        settings, buffer, stats = self._settings, self._buffer, self._stats
        take = self.stream.take if settings.buffer.draws_whole_batches else self.stream.take_across_epochs
        starts, dropped_in_a_row = Counter[int](), 0
        stats.discarded += buffer.expire(step)
        while planned := buffer.next_round(step):
            if self._filter:
                kept = sum(rollout.scores is not None for rollout in buffer.rollouts)
                self._filter.check(step, planned.needed, kept, dropped_in_a_row, stats)
            new = list(map(Rollout, take(planned.new_prompts)))
            buffer.rollouts += new
            rollouts = planned.continued + new
            for rollout in rollouts:
                if not rollout.seed:
                    # A small data set may come round again within one step.
                    number = rollout.prompt_number
                    index = self._data.prompts[number].index + starts[number] * self._data.rows_read
                    rollout.seed = (settings.seed, Stream.ROLLOUT, step, index)
                    starts[number] += 1
                    stats.started += settings.sampling.n
            complete = self._generate(rollouts, settings.sampling, timings, planned)
            dropped = [rollout for rollout in complete if not self._passes_filter(rollout)]
            buffer.remove(dropped)
            dropped_in_a_row = dropped_in_a_row + len(dropped) if len(dropped) == len(complete) else 0
            stats.rounds += bool(planned.needed)
        if self._algorithm.has_greedy_baseline:
            self._add_baselines(
                [rollout for rollout in buffer.ready(step) if rollout.baseline is None], timings
            )
        self._scorer.check_failures(stats.failures, stats.scored)
        stats.is_complete = True

    def _generate(
        self,
        rollouts: Sequence[Rollout],
        sampling: SamplingParams,
        timings: Timings,
        planned: Round | None = None,
    ) -> list[Rollout]:
        """Advance the rollouts, and return those that are now complete and scored."""
        prompts = [self._data.prompts[rollout.prompt_number] for rollout in rollouts]
        requests = [GroupRequest.of(p, r.seed, r.responses) for p, r in zip(prompts, rollouts, strict=True)]
        requests = self._features.for_sampling(requests, timings)
        until = (planned.needed, planned.due) if planned else (None, ())
        sampled = self._scheduler.run(prompts, requests, sampling, timings, *until)
        for index, rollout in enumerate(rollouts):
            rollout.responses = sampled.groups[index].responses
            if outcomes := sampled.outcomes.get(index):
                rollout.scores = [outcome if isinstance(outcome, Score) else None for outcome in outcomes]
                self._stats.failures += [outcome for outcome in outcomes if isinstance(outcome, Failure)]
                self._stats.scored += len(outcomes)
        return [rollout for rollout in rollouts if rollout.scores is not None]

    def _add_baselines(self, rollouts: Sequence[Rollout], timings: Timings) -> None:
        if rollouts:
            greedy = [Rollout(r.prompt_number, (r.seed[0], Stream.BASELINE, *r.seed[2:])) for r in rollouts]
            self._generate(greedy, replace(self._settings.sampling, n=1, temperature=0), timings)
            for rollout, baseline in zip(rollouts, greedy, strict=True):
                rollout.baseline = (
                    baseline.scores[0].value if baseline.scores and baseline.scores[0] else None
                )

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
