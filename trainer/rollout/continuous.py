"""Continuous scheduling: the engines generate all the time, and each step takes the first full batch.

Three threads share the buffer. The generating thread starts a group whenever the engines have room, and the
staleness limit allows. The scoring thread scores and filters the groups that are complete. The loop's thread
takes batches. For a weight sync, generation is paused: every request is aborted, so that its tokens are in
the buffer and in a checkpoint, and is continued under the new weights as a partial rollout.
"""

import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from reward.records import Failure
from trainer.base.errors import UserError
from trainer.base.timing import Timings
from trainer.config.keys import ROLLOUT
from trainer.rollout.buffer import BufferState, Rollout
from trainer.rollout.collector import Collector, Taken
from trainer.rollout.groups import GroupRequest
from trainer.rollout.running import RunningGroups
from workers.records import Group, Response

# The most tokens that an engine decodes in one call. New requests and new weights wait for the call's end.
_TOKENS_PER_CALL = 16
# At the end of a run, how long an engine may take to finish its call.
_CLOSING_SECONDS = 10


@dataclass(frozen=True)
class ContinuousSettings:
    # The responses that all engines together generate at one time.
    capacity: int
    # No group is started for a later step than this.
    last_step: int
    # Seconds that a step may wait for its batch.
    timeout: float | None
    # Whether a thread scores groups as they complete. Otherwise a step does, when it needs a batch.
    overlaps_scoring: bool


class ContinuousCollector(Collector):
    """A group is started only if it can be trained on within the staleness limit, and then always is.

    So no response is dropped for being long, and training sees the lengths that the policy generates.
    """

    def __init__(self, settings: ContinuousSettings, *arguments: Any) -> None:
        """The further arguments are a `Collector`'s."""
        super().__init__(*arguments)
        self._continuous = settings
        longest_prompt = len(self._data.prompts.extremes[0].token_ids)
        sampling = replace(self._settings.sampling, may_be_cut=True, longest_prompt=longest_prompt)
        self._running = RunningGroups[Rollout](self._scheduler.engines, sampling)
        # Guards the buffer, its statistics, the prompt stream and all fields below.
        self._changed = threading.Condition()
        # The step after the engines' weights, and the first step that has not taken its batch.
        self._step = self._next_step = 0
        # Incomplete groups that no engine has, in the order in which they start.
        self._waiting = deque[Rollout]()
        # Complete groups without scores, each with the seed that it was generated with.
        self._unscored: dict[Rollout, tuple[int, ...]] = {}
        self._starts, self._dropped_in_a_row = Counter[int](), 0
        # Of the background's work, since a step last got them.
        self._timings, self._recomputed_tokens = Timings(), 0
        self._needs_batch = self._is_generating = self._is_closed = False
        self._generating: threading.Thread | None = None
        # Validation uses the reward too.
        self._reward_in_use = threading.Lock()
        if settings.overlaps_scoring:
            self._in_background(self._score_all)

    def resume(self, step: int) -> None:
        with self._changed:
            if step != self._step:
                self._step, self._next_step, self._starts = step, step, Counter()
            self._stats.discarded += self._buffer.expire(step)
            pending = self._buffer.pending(step)
            self._unscored = {rollout: rollout.seed for rollout in pending if rollout.is_complete}
            incomplete = (rollout for rollout in pending if not rollout.is_complete)
            self._waiting = deque(sorted(incomplete, key=lambda rollout: not rollout.seed))
            self._is_generating = True
            self._changed.notify_all()
        self._generating = self._in_background(self._generate)

    def pause(self, timings: Timings) -> dict[str, float]:
        self._stop_generating()
        with self._changed:
            background, self._timings = self._timings, Timings()
            recomputed, self._recomputed_tokens = self._recomputed_tokens, 0
        timings.seconds |= {"gen": 0.0, "reward": 0.0} | background.seconds
        timings.sampled_tokens = background.sampled_tokens
        return {"rollout/recomputed_tokens": recomputed}

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_generating = self._is_generating
        self._stop_generating()
        self.check_failure(is_needed=was_generating)
        with self._reward_in_use:
            yield
        if was_generating:
            self.resume(self._step)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
        self._stop_generating(_CLOSING_SECONDS)

    @property
    def is_out_of_epochs(self) -> bool:
        with self._changed:
            return super().is_out_of_epochs

    def snapshot(self) -> BufferState:
        with self._changed:
            return super().snapshot()

    def _take(self, step: int, timings: Timings) -> Taken:
        limit = self._continuous.timeout
        deadline = math.inf if limit is None else time.monotonic() + limit
        with timings.of("wait"), self._changed:
            # Until the next sync, every new token has a staleness of 0, so these stay as they are.
            staleness = {rollout: rollout.staleness(step) for rollout in self._buffer.rollouts}
            self._needs_batch, self._next_step = True, step
            self._changed.notify_all()
            while True:
                self.check_failure(is_needed=True)
                if self._buffer.has_batch(staleness):
                    break
                if self._unscored and not self._continuous.overlaps_scoring:
                    self._score_complete_groups()
                elif (left := deadline - time.monotonic()) <= 0:
                    raise UserError(
                        f"Step {step} waited more than {ROLLOUT}.timeout={limit:g} seconds for its batch, "
                        f"with {self._buffer.scored_count} groups complete. Raise the limit, or check that "
                        "the rollout engines and the reward are not stuck."
                    )
                else:
                    self._changed.wait(None if limit is None else left)
            self._needs_batch, self._next_step = False, step + 1
            self._stats.rounds = math.ceil(self._rounds_scored())
            return self._remove_batch(step)

    def _in_background(self, work: Callable[[], None]) -> threading.Thread:
        def run() -> None:
            try:
                work()
            except BaseException as failure:  # The loop's thread raises it, in `check_failure`.
                with self._changed:
                    self._failure = self._failure or failure
                    self._changed.notify_all()

        # A worker that is stuck must not keep the process from ending.
        thread = threading.Thread(target=run, name="cohort-rollout", daemon=True)
        thread.start()
        return thread

    def _stop_generating(self, timeout: float | None = None) -> None:
        with self._changed:
            self._is_generating = False
            self._changed.notify_all()
        if self._generating:
            self._generating.join(timeout)

    def _generate(self) -> None:
        """The generating thread's work, from `resume` until a pause."""
        running = self._running
        chunk = min(_TOKENS_PER_CALL, math.ceil(self._settings.sampling.max_tokens / 32))
        while (admitted := self._wait_for_work()) is not None:
            started, prompts = time.perf_counter(), self._data.prompts
            running.start(
                {r: GroupRequest.of(prompts[r.prompt_number], r.seed, r.responses) for r in admitted}
            )
            self._update(running.poll(chunk), started)
        if running.unfinished_requests and not self._is_closed:
            started = time.perf_counter()
            self._update(running.abort(), started)

    def _wait_for_work(self) -> list[Rollout] | None:
        """Return the groups to start, once there are any or some are running. Returns None for a pause."""
        with self._changed:
            while self._is_generating:
                if (admitted := self._admit()) or self._running.unfinished_requests:
                    return admitted
                self._changed.wait()
        return None

    def _admit(self) -> list[Rollout]:
        """Choose groups until the engines are full: those that have begun first, and the oldest of them."""
        buffer, waiting, admitted = self._buffer, self._waiting, []
        room = self._continuous.capacity - self._running.unfinished_requests
        most_groups = buffer.capacity(self._step, self._next_step, self._continuous.last_step)
        while room > 0:
            if not (waiting and waiting[0].seed):
                if len(buffer.rollouts) - len(waiting) >= most_groups or not (waiting or self._draw()):
                    break
                self._begin(waiting[0], self._step, self._starts)
                waiting[0].responses = [Response.of([], [], None)] * self._settings.sampling.n
            admitted.append(rollout := waiting.popleft())
            unfinished = [response for response in rollout.responses if not response.finish_reason]
            self._recomputed_tokens += sum(len(response.token_ids) for response in unfinished)
            room -= len(unfinished)
        return admitted

    def _draw(self) -> bool:
        """Take further prompts from the data. Returns whether there are any to take."""
        settings, buffer, stream = self._settings, self._buffer, self.stream
        if settings.max_epochs is not None:
            rows_left = (settings.max_epochs - stream.epoch) * len(self._data.prompts) - stream.position
            # Rows past the last epoch only fill up the last batch.
            if rows_left <= 0 and not (
                self._needs_batch and len(buffer.rollouts) < settings.buffer.batch_size
            ):
                return False
        new = list(
            map(
                Rollout, stream.take(settings.buffer.batch_size if settings.buffer.draws_whole_batches else 1)
            )
        )
        buffer.rollouts += new
        self._waiting += new
        return True

    def _update(self, responses: Mapping[Rollout, list[Response]], started: float) -> None:
        """Put what the engines have returned since `started` into the buffer."""
        with self._changed:
            self._timings.add("gen", time.perf_counter() - started)
            self._timings.sampled_tokens += self._running.new_tokens
            self._running.new_tokens = 0
            for rollout, so_far in responses.items():
                rollout.responses = so_far
                if rollout.is_complete:
                    self._unscored[rollout] = rollout.seed
                    self._changed.notify_all()

    def _score_all(self) -> None:
        """The scoring thread's work. A call takes all that waits, so a slow reward gets large batches."""
        with self._changed:
            while self._changed.wait_for(lambda: self._unscored or self._is_closed) and not self._is_closed:
                self._score_complete_groups()

    def _score_complete_groups(self) -> None:
        """Score and filter them. The caller holds the lock, which is free while the reward works."""
        seeds, sampling = dict(self._unscored), self._settings.sampling
        prompts = [self._data.prompts[rollout.prompt_number] for rollout in seeds]
        items = [
            (prompt, seed, Group(list(prompt.token_ids), rollout.responses))
            for prompt, (rollout, seed) in zip(prompts, seeds.items(), strict=True)
        ]
        self._changed.release()
        try:
            with self._reward_in_use:
                started = time.perf_counter()
                scored = self._scorer.score(items)
        finally:
            self._changed.acquire()
        self._timings.add("reward", time.perf_counter() - started)

        # Checked first, so that an outage leaves no group in a checkpoint with its scores missing.
        failures = [outcome for outcomes in scored for outcome in outcomes if isinstance(outcome, Failure)]
        total = max(
            self._stats.scored + len(items) * sampling.n, self._settings.buffer.batch_size * sampling.n
        )
        self._scorer.check_failures(self._stats.failures + failures, total)
        for (rollout, seed), outcomes in zip(seeds.items(), scored, strict=True):
            # A group that expired meanwhile has another seed, or none.
            if self._unscored.get(rollout) == seed:
                self._record_scores(rollout, outcomes)
                del self._unscored[rollout]
                self._filter_group(rollout)
        self._changed.notify_all()
        self._check_filter()

    def _filter_group(self, rollout: Rollout) -> None:
        try:
            is_kept = self._passes_filter(rollout)
        except BaseException:
            # With its scores, a checkpoint would hold it as a group that has passed.
            rollout.scores = None
            raise
        self._dropped_in_a_row = 0 if is_kept else self._dropped_in_a_row + 1
        if not is_kept:
            self._buffer.remove([rollout])

    def _check_filter(self) -> None:
        buffer, kept = self._settings.buffer, self._buffer.scored_count
        if self._filter and buffer.round_size and kept < buffer.batch_size:
            stats = replace(self._stats, rounds=math.floor(self._rounds_scored()))
            self._filter.check(self._next_step, buffer.round_size, kept, self._dropped_in_a_row, stats)

    def _rounds_scored(self) -> float:
        """There are no rounds, but a filter's limit and metric count groups in that unit."""
        buffer = self._settings.buffer
        return self._stats.scored / self._settings.sampling.n / (buffer.round_size or buffer.batch_size)
