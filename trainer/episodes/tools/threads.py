"""Run users' code away from the episodes' event loop, so that time limits hold even if it blocks.

Async tools share one other event loop, since they may share connections and locks. Each call of a plain
function has a thread. Python cannot stop a thread, so all are daemons, and a late result is dropped.
"""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import cache
from threading import Thread
from typing import Any, TypeVar

T = TypeVar("T")

_running: set[asyncio.Task[Any]] = set()


@cache
def _tools_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, name="async tools", daemon=True).start()
    return loop


def submit(work: Callable[[], Awaitable[T]]) -> Future[T]:
    """Start a coroutine on the tools' event loop. Cancelling the future cancels it."""

    async def guarded() -> T:
        task = asyncio.current_task()
        assert task is not None
        _running.add(task)
        task.add_done_callback(_running.discard)
        try:
            return await work()
        except (SystemExit, KeyboardInterrupt, asyncio.CancelledError) as error:
            if task.cancelling():
                raise
            # As they are, these would end the loop, or pass for a cancellation of the episode.
            raise RuntimeError(repr(error)) from error

    return asyncio.run_coroutine_threadsafe(guarded(), _tools_loop())


async def on_tools_loop(work: Callable[[], Awaitable[T]]) -> T:
    return await asyncio.wrap_future(submit(work))


async def call_user(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Call a plain or async function."""
    if inspect.iscoroutinefunction(function):
        return await on_tools_loop(lambda: function(*arguments, **keywords))
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function(*arguments, **keywords))
        except BaseException as error:
            # asyncio cannot pass on the others.
            is_plain = isinstance(error, Exception) and not isinstance(error, StopIteration)
            future.set_exception(error if is_plain else RuntimeError(repr(error)))

    Thread(target=run, name="tool", daemon=True).start()
    value = await asyncio.wrap_future(future)
    return await on_tools_loop(lambda: value) if inspect.isawaitable(value) else value


async def wait_for_cancelled(seconds: float) -> None:
    """Give the calls that were cancelled some time to release their state."""

    async def wait() -> None:
        if ending := [task for task in _running if task.cancelling()]:
            await asyncio.wait(ending)

    # The limit is kept on this loop, as a tool may be blocking the other.
    await asyncio.wait([waiting := asyncio.wrap_future(submit(wait))], timeout=seconds)
    waiting.cancel()
