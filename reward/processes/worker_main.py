"""What a pool worker runs: load a job, then serve calls until the driver disconnects.

The driver sends (the job, the most async calls at once), then (index, seed, request) for each call. The
worker sends (LOADED, (whether the handler is async, the job's texts, its keywords)), then (STARTED, index)
and (index, reply) for each call, or (REFUSED, message) for a RewardError.
"""

import asyncio
import inspect
import os
import resource
import signal
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from reward.errors import RewardError
from reward.processes.channel import Inbox, pack
from reward.processes.keeper import fork_worker
from reward.processes.seeding import seed_generators, with_random_stream

LOADED, STARTED, REFUSED = "loaded", "started", "refused"
# A scheduler may send these to every process of a job. What they mean is for the driver to decide.
DRIVER_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_DEFAULT_THREADS, _FILES_PER_CALL = 32, 4

Handler = Callable[[Any], Any]


@dataclass(frozen=True, kw_only=True)
class Job(ABC):
    """Picklable work for a pool. The pool copies what `load` adds to these fields back to the driver."""

    # The user's files, by path. Later workers start from these, so editing a file does not affect the run.
    texts: dict[str, bytes] = field(default_factory=dict)
    keywords: set[str] = field(default_factory=set)  # the optional values that requests must hold

    @abstractmethod
    def load(self) -> Handler:
        """Run once in each worker, and return a plain or async function from a request to its reply."""


def main(channel: int, lifeline: int, driver: int) -> None:
    connection = socket.socket(fileno=channel)
    connection.set_inheritable(False)
    fork_worker(socket.socket(fileno=lifeline), driver)
    _leave_signals_to_driver()
    inbox = Inbox(connection)
    with suppress(EOFError, ConnectionError):
        while not (jobs := inbox.read()):
            pass
        job, slots = jobs[0]
        try:
            seed_generators(0)
            handler = job.load()
            is_async = inspect.iscoroutinefunction(handler)
            connection.sendall(pack((LOADED, (is_async, job.texts, job.keywords))))
            if is_async:
                asyncio.run(_serve_concurrently(handler, inbox, connection, slots))
            else:
                _serve(handler, inbox, connection)
        except RewardError as error:
            connection.sendall(pack((REFUSED, str(error))))


def _serve(handler: Handler, inbox: Inbox, connection: socket.socket) -> None:
    while True:
        for index, seed, request in inbox.read():
            connection.sendall(pack((STARTED, index)))
            seed_generators(seed)
            reply = handler(request)
            signal.alarm(0)  # One that the call left set would strike another call.
            connection.sendall(pack((index, reply)))


async def _serve_concurrently(handler: Handler, inbox: Inbox, connection: socket.socket, slots: int) -> None:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    # Each call may need a thread and some connections, beyond what Python and the system usually allow.
    loop.set_default_executor(ThreadPoolExecutor(_DEFAULT_THREADS + slots))
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (min(soft_limit + _FILES_PER_CALL * slots, hard_limit), hard_limit)
    )

    async def serve_call(index: int, seed: int, request: Any) -> None:
        connection.sendall(pack((STARTED, index)))
        connection.sendall(pack((index, await with_random_stream(handler(request), seed))))

    async with asyncio.TaskGroup() as calls:
        with suppress(EOFError):
            while True:
                loop.add_reader(connection, readable.set)
                await readable.wait()
                loop.remove_reader(connection)
                readable.clear()
                for call in inbox.read():
                    calls.create_task(serve_call(*call))


def _leave_signals_to_driver() -> None:
    """Ignore the driver's signals, which start blocked. Children get the defaults, so they can be ended."""
    block = partial(signal.pthread_sigmask, signal.SIG_BLOCK, DRIVER_SIGNALS)
    unblock = partial(signal.pthread_sigmask, signal.SIG_UNBLOCK, DRIVER_SIGNALS)

    def ignore(_number: int, _frame: object) -> None:
        """Unlike SIG_IGN, a handler does not pass to the programs that the worker starts."""

    def restore_defaults() -> None:
        for number in DRIVER_SIGNALS:
            if signal.getsignal(number) is ignore:
                signal.signal(number, signal.SIG_DFL)
        unblock()

    for number in DRIVER_SIGNALS:
        signal.signal(number, ignore)
    unblock()
    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore_defaults)
