"""Collect each step's batch in rounds: all engines start a round together, and end it together."""

from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

from trainer.base.seeds import Stream
from trainer.base.timing import Timings
from trainer.rollout.buffer import Rollout, Round
from trainer.rollout.collector import Collector, Taken
from trainer.rollout.groups import GroupRequest
from trainer.rollout.stats import CollectionStats
from workers.errors import WorkerLost
from workers.requests import SamplingParams


class LockStepCollector(Collector):
    """No decision depends on timing, so a CPU run repeats exactly."""

    @contextmanager
    def prefetching(self, step: int, timings: Timings) -> Iterator[None]:
        """If collecting fails, the block's work counts, the batch is undone, and `check_failure` tells."""
        with ThreadPoolExecutor(1) as background:
            try:
                with self._scheduler.training_devices:
                    collecting = background.submit(self._fill, step, timings)
                    yield
                self._failure = collecting.exception()
            except BaseException as failure:
                # The run may go on with new workers, and then needs its reward.
                self._scheduler.cancel(closes_reward=not isinstance(failure, WorkerLost))
                raise
        if self._failure:
            discarded = self._buffer.restart(self._buffer.rollouts)
            self._stats = CollectionStats(started=self._stats.started, discarded=discarded)

    def _take(self, step: int, timings: Timings) -> Taken:
        self._fill(step, timings)
        return self._remove_batch(step)

    def _fill(self, step: int, timings: Timings) -> None:
        """Run rounds until the buffer holds the step's batch."""
        buffer, stats = self._buffer, self._stats
        stats.discarded += buffer.expire(step)
        with self._scheduler.staying_awake(timings):
            self._run_rounds(step, timings)
            if self._algorithm.has_greedy_baseline:
                self._add_baselines([r for r in buffer.ready(step) if r.baseline is None], timings)
        self._scorer.check_failures(stats.failures, stats.scored)
        stats.is_complete = True

    def _run_rounds(self, step: int, timings: Timings) -> None:
        settings, buffer, stats = self._settings, self._buffer, self._stats
        take = self.stream.take if settings.buffer.draws_whole_batches else self.stream.take_across_epochs
        starts, dropped_in_a_row = Counter[int](), 0
        while planned := buffer.next_round(step):
            if self._filter:
                self._filter.check(step, planned.needed, buffer.scored_count, dropped_in_a_row, stats)
            new = list(map(Rollout, take(planned.new_prompts)))
            buffer.rollouts += new
            rollouts = planned.continued + new
            for rollout in rollouts:
                if not rollout.seed:
                    self._begin(rollout, step, starts)
            complete = self._generate(rollouts, settings.sampling, timings, planned)
            dropped = [rollout for rollout in complete if not self._passes_filter(rollout)]
            buffer.remove(dropped)
            dropped_in_a_row = dropped_in_a_row + len(dropped) if len(dropped) == len(complete) else 0
            stats.rounds += bool(planned.needed)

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
                self._record_scores(rollout, outcomes)
        return [rollout for rollout in rollouts if rollout.scores is not None]

    def _add_baselines(self, rollouts: Sequence[Rollout], timings: Timings) -> None:
        if rollouts:
            greedy = [Rollout(r.prompt_number, (r.seed[0], Stream.BASELINE, *r.seed[2:])) for r in rollouts]
            self._generate(greedy, replace(self._settings.sampling, n=1, temperature=0), timings)
            for rollout, baseline in zip(rollouts, greedy, strict=True):
                rollout.baseline = (
                    baseline.scores[0].value if baseline.scores and baseline.scores[0] else None
                )
