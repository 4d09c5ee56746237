"""The episodes that have begun, as the thread that drives the engines knows them."""

import time
from collections.abc import Collection, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue

from trainer.base.errors import UserError
from trainer.config.keys import ROLLOUT
from trainer.episodes.agent import Agent
from trainer.episodes.chat_format import ChatFormat
from trainer.episodes.conversation import Conversation
from trainer.rollout.episodes.event_loop import AgentLoop
from trainer.rollout.episodes.records import Episode, EpisodeRequest
from trainer.rollout.episodes.session import Call, EpisodeSession, Event, failed
from workers.records import Response
from workers.rollout.stop_strings import StopStrings


@dataclass(frozen=True)
class EpisodeSettings:
    # Those that the rows name.
    agents: Mapping[str, Agent]
    chat_format: ChatFormat
    max_prompt_length: int
    # Seconds that an episode may take outside the policy's turns.
    timeout: float | None
    # The most episodes that run at one time. Suspended ones do not count.
    max_concurrency: int | None
    # The run's, which may be none. A call's own are added to them.
    stop: StopStrings
    # Whether the engines wait for tools, so that their batches do not depend on timing.
    repeats_exactly: bool


@dataclass(eq=False)
class Running:
    request: EpisodeRequest
    # The policy's turns so far, by the digest of their context.
    replies: dict[int, Response]
    task: Future[None] = field(init=False)
    # What it waits for or has ended with. None while its agent works, which it has done since `since`.
    state: Call | Episode | None = None
    since: float = field(default_factory=time.monotonic)
    agent_seconds: float = 0.0
    # Generated since its request was submitted.
    new_tokens: list[int] = field(default_factory=list)


class RunningEpisodes:
    """Starts agents, and learns what they ask for. An episode lives until `end`, also through an abort."""

    def __init__(self, settings: EpisodeSettings) -> None:
        self._settings, self._loop = settings, AgentLoop(settings.agents)
        self._by_seed: dict[tuple[int, ...], Running] = {}
        self._events = SimpleQueue[tuple[Running, Event, float]]()
        self.close = self._loop.close

    def begin(self, request: EpisodeRequest) -> Running:
        """Start an episode, or go on with the one of that seed."""
        if running := self._by_seed.get(request.seed):
            running.request, running.new_tokens = request, []
            return running
        settings, row = self._settings, request.row
        self._by_seed[request.seed] = running = Running(request, dict(request.replies))
        session = EpisodeSession(
            request,
            Conversation(settings.chat_format, request.prompt.token_ids, row),
            settings.max_prompt_length,
            lambda event: self._events.put((running, event, time.monotonic())),
        )
        running.task = self._loop.start(lambda: session.run(settings.agents[str(row.agent)]))
        return running

    def end(self, running: Running) -> None:
        """Cancel its agent if that still runs. Nothing that it sends later is used."""
        self._by_seed.pop(running.request.seed, None)
        running.task.cancel()

    def end_others(self, group_seeds: Collection[tuple[int, ...]]) -> None:
        for seed, running in list(self._by_seed.items()):
            if seed[:-1] not in group_seeds:
                self.end(running)

    def answer(self, running: Running, reply: Response) -> None:
        call = running.state
        assert isinstance(call, Call)
        running.state, running.since = None, time.monotonic()
        self._loop.resolve(call.reply, reply)

    def listen(self, seconds: float = 0.0) -> None:
        """Take in all that the agents have sent. If that is nothing, wait so long for something."""
        while True:
            try:
                running, event, sent = self._events.get(timeout=seconds)
            except Empty:
                return
            seconds = 0.0
            if self._by_seed.get(running.request.seed) is running:
                self._receive(running, event, sent)

    def check_time(self, running: Running, now: float) -> None:
        """Fail an episode whose agent has been at work for too long.

        This is not left to the event loop, since an agent may block that, or ignore its cancellation.
        """
        limit = self._settings.timeout
        if (
            limit is not None
            and running.state is None
            and running.agent_seconds + now - running.since > limit
        ):
            cause = f"its tools and its own code took more than {ROLLOUT}.agent.timeout={limit:g} seconds."
            running.state = failed(running.request, cause)
            running.task.cancel()

    def _receive(self, running: Running, event: Event, sent: float) -> None:
        self.check_time(running, sent)
        if isinstance(running.state, Episode):
            return
        if isinstance(event, UserError):
            raise event
        if running.state is None:
            running.agent_seconds += max(0.0, sent - running.since)
        running.state = event
        if isinstance(event, Call) and (known := running.replies.get(event.digest)):
            room = event.request.limit - event.request.turn_start
            # An agent that runs again may come to the same context with less of its budget left.
            if len(known.token_ids) + (not known.finish_reason) > room:
                del running.replies[event.digest]
            elif known.finish_reason:
                self.answer(running, known)
