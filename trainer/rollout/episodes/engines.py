"""`RolloutEngines` for which a request may be a whole episode, so that all scheduling works with agents.

Each turn becomes a request to the real engines. While they decode, agents and their tools run on another
thread. An aborted episode is only suspended: its agent keeps its state, and its next turn waits.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from itertools import count

from trainer.rollout.episodes.records import Episode, EpisodeCompletion, EpisodeRequest, PartialEpisode
from trainer.rollout.episodes.running import EpisodeSettings, Running, RunningEpisodes
from trainer.rollout.episodes.session import Call
from workers.interfaces import RolloutEngines
from workers.records import Response
from workers.requests import Completion, Request, SamplingParams

# The most tokens that the engines decode before further turns can join them.
_TOKENS_PER_CALL = 16
# In a run that repeats exactly, how long the engines wait for an agent. A slower one joins when it is ready.
_PATIENCE_SECONDS = 5.0
# With nothing to decode, how long a call waits before it lets its caller check for a pause or a time limit.
_IDLE_SECONDS = 0.05


class EpisodeEngines:
    """To repeat exactly, a turn joins the engines at a fixed point: after they have decoded one further
    call's tokens, or when they run out of work. Its tools run meanwhile. Otherwise it joins when it is ready.
    """

    def __init__(self, engines: RolloutEngines, settings: EpisodeSettings) -> None:
        self._engines, self._settings, self._episodes = engines, settings, RunningEpisodes(settings)
        self._ids, self._calls = count(), 0
        # By the engines' ids: the ids of plain requests, and the episodes with the turn that they wait for.
        self._plain: dict[int, int] = {}
        self._turns: dict[int, tuple[Running, Call]] = {}
        # The other submitted episodes, each with the call at which it may go on.
        self._outside: dict[Running, int] = {}
        # Those that wait for room under `max_concurrency`.
        self._queued = deque[EpisodeRequest]()
        self._finished: list[Completion] = []
        self.sync_weights, self.close = engines.sync_weights, self._episodes.close
        # Takes the seeds of the groups that may still be continued. Another thread may call it.
        self.end_others = self._episodes.end_others

    def submit(self, requests: Sequence[Request]) -> None:
        plain = []
        for request in requests:
            if isinstance(request, EpisodeRequest):
                self._queued.append(request)
            else:
                plain.append(replace(request, id=next(self._ids), sampling=self._sampling(request.sampling)))
                self._plain[plain[-1].id] = request.id
        self._begin_queued()
        # Even with none, since colocated engines wake together.
        self._engines.submit(plain)

    def step(self, max_tokens: int | None, timeout: float | None = None) -> list[Completion]:
        self._advance(self._engines.step, max_tokens, timeout)
        while max_tokens is None and (self._plain or self._turns or self._outside or self._queued):
            self._advance(self._engines.step, max_tokens, timeout)
        return self._hand_over()

    def poll(self, max_tokens: int, timeout: float | None = None) -> list[Completion]:
        decode = self._engines.step if self._settings.repeats_exactly else self._engines.poll
        self._advance(decode, max_tokens, timeout)
        return self._hand_over()

    def abort(self, ids: Collection[int]) -> list[Completion]:
        wanted = set(ids)
        stopped = [id for id, outer in self._plain.items() if outer in wanted]
        stopped += [id for id, (running, _) in self._turns.items() if running.request.id in wanted]
        self._take(self._engines.abort(stopped) if stopped else ())
        return self._suspend(wanted.__contains__)

    def sleep(self) -> list[Completion]:
        self._take(self._engines.sleep())
        return self._suspend(lambda _: True)

    def _advance(
        self,
        decode: Callable[[int, float | None], list[Completion]],
        max_tokens: int | None,
        timeout: float | None,
    ) -> None:
        self._begin_queued()
        is_idle = not (self._plain or self._turns)
        self._episodes.listen(_IDLE_SECONDS if is_idle and self._are_all_at_work() else 0.0)
        # An agent may give up a call, and make another or end.
        if abandoned := [id for id, (running, call) in self._turns.items() if running.state is not call]:
            self._take(self._engines.abort(abandoned))
        due = [running for running, call in self._outside.items() if is_idle or call <= self._calls]
        if turns := [self._turn(running) for running in self._wait_for(due)]:
            self._engines.submit(turns)
        self._calls += 1
        if self._plain or self._turns:
            self._take(decode(min(max_tokens or _TOKENS_PER_CALL, _TOKENS_PER_CALL), timeout))

    def _begin_queued(self) -> None:
        limit = self._settings.max_concurrency or math.inf
        while self._queued and len(self._outside) + len(self._turns) < limit:
            self._outside[self._episodes.begin(self._queued.popleft())] = self._calls

    def _are_all_at_work(self) -> bool:
        return bool(self._outside) and all(running.state is None for running in self._outside)

    def _wait_for(self, episodes: list[Running]) -> list[Running]:
        """Finish those that have ended, and return those that ask for a turn, in a fixed order."""
        patience = _PATIENCE_SECONDS if self._settings.repeats_exactly else 0.0
        for running in episodes:
            while running.state is None and (now := time.monotonic()) < running.since + patience:
                self._episodes.listen(_IDLE_SECONDS)
                self._episodes.check_time(running, now)
        asking, now = [], time.monotonic()
        self._episodes.listen()
        for running in sorted(episodes, key=lambda running: running.request.id):
            self._episodes.check_time(running, now)
            if isinstance(running.state, Episode):
                self._episodes.end(running)
                episode = running.state
                if episode.summary.failure:
                    episode = replace(
                        episode,
                        turns=PartialEpisode.of_replies(running.replies).turns,
                        replies=running.replies,
                    )
                self._complete(running, episode)
            elif running.state:
                asking.append(running)
        return asking

    def _turn(self, running: Running) -> Request:
        call = running.state
        assert isinstance(call, Call)
        partial = running.replies.get(call.digest)
        request = replace(
            call.request,
            id=next(self._ids),
            sampling=self._sampling(running.request.sampling, call.stop),
            generated_ids=[*call.request.generated_ids, *(partial.token_ids if partial else ())],
        )
        del self._outside[running]
        self._turns[request.id] = running, call
        return request

    def _sampling(self, sampling: SamplingParams, stop: tuple[str, ...] = ()) -> SamplingParams:
        """Requests keep arriving, and only those with equal parameters share a batch of the torch engine."""
        settings = self._settings
        if stop:
            sampling = replace(sampling, stop=replace(settings.stop, strings=settings.stop.strings + stop))
        return replace(sampling, longest_prompt=max(settings.max_prompt_length, sampling.longest_prompt or 0))

    def _take(self, completions: Iterable[Completion]) -> None:
        for completion in completions:
            if completion.id in self._plain:
                self._finished.append(replace(completion, id=self._plain.pop(completion.id)))
                continue
            running, call = self._turns.pop(completion.id)
            self._outside[running] = self._calls + self._settings.repeats_exactly
            running.new_tokens += completion.token_ids
            if completion.token_ids and running.state is call:
                reply = completion.appended_to(running.replies.get(call.digest) or Response.of([]))
                running.replies[call.digest] = reply
                if reply.finish_reason:
                    self._episodes.answer(running, reply)

    def _suspend(self, is_wanted: Callable[[int], bool]) -> list[Completion]:
        for request in (request for request in self._queued if is_wanted(request.id)):
            partial = PartialEpisode.of_replies(request.replies)
            self._finished.append(
                EpisodeCompletion(request.id, [], [], None, partial.policy_version, partial)
            )
        self._queued = deque(request for request in self._queued if not is_wanted(request.id))
        episodes = [running for running in self._outside if is_wanted(running.request.id)]
        self._wait_for(episodes)
        for running in episodes:
            if running in self._outside:
                self._complete(running, PartialEpisode.of_replies(running.replies))
        return self._hand_over()

    def _complete(self, running: Running, response: Episode | PartialEpisode) -> None:
        del self._outside[running]
        id, reason, version = running.request.id, response.finish_reason, response.policy_version
        self._finished.append(EpisodeCompletion(id, running.new_tokens, [], reason, version, response))

    def _hand_over(self) -> list[Completion]:
        finished, self._finished = self._finished, []
        return finished
