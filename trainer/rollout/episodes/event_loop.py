"""The thread on whose event loop all agents run, beside the one that drives the rollout engines."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from contextlib import AsyncExitStack
from typing import Any, TypeVar

from reward.errors import describe
from trainer.base.errors import UserError
from trainer.episodes.agent import Agent

_Value = TypeVar("_Value")
# How long cancelled episodes may take to release their state, and then the agents to close.
_CLOSING_SECONDS = 10


class AgentLoop:
    """The agents have started when this is built. Any thread may use it."""

    def __init__(self, agents: Mapping[str, Agent]) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()
        self._closing, started = asyncio.Event(), Future[asyncio.AbstractEventLoop]()
        # An agent that is stuck must not keep the process from ending.
        self._thread = threading.Thread(
            target=asyncio.run, args=[self._serve(agents, started)], name="cohort-agents", daemon=True
        )
        self._thread.start()
        self._loop = started.result()

    def start(self, episode: Callable[[], Awaitable[None]]) -> Future[None]:
        """Cancelling the result cancels the episode."""

        async def tracked() -> None:
            task = asyncio.current_task()
            assert task is not None
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
            await episode()

        return asyncio.run_coroutine_threadsafe(tracked(), self._loop)

    def resolve(self, future: asyncio.Future[_Value], value: _Value) -> None:
        # Its agent may have cancelled it.
        self._loop.call_soon_threadsafe(lambda: None if future.done() else future.set_result(value))

    def close(self) -> None:
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._closing.set)
            self._thread.join(2 * _CLOSING_SECONDS)

    async def _serve(self, agents: Mapping[str, Agent], started: Future[asyncio.AbstractEventLoop]) -> None:
        async with AsyncExitStack() as stack:
            for name, agent in agents.items():
                try:
                    await agent.start()
                except BaseException as error:
                    await stack.aclose()
                    wrapped = UserError(f"The agent {name} could not start: {describe(error)}.")
                    started.set_exception(error if isinstance(error, UserError) else wrapped)
                    return
                stack.push_async_callback(agent.close)
            started.set_result(asyncio.get_running_loop())
            await self._closing.wait()
            for task in self._tasks:
                # A second cancellation would interrupt its clean-up.
                if not task.cancelling():
                    task.cancel()
            if self._tasks:
                await asyncio.wait(self._tasks, timeout=_CLOSING_SECONDS)
