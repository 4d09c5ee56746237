"""What a pool worker runs: load a job, then answer calls until the driver hangs up.

The driver sends (the job, the most async calls at once), then (index, seed, request) for each call. The
worker sends (LOADED, (whether the handler is async, the job's texts, its keywords)), then (BEGUN, index) and
(index, reply) for each call, or (REFUSED, message) for a RewardError.
"""

import asyncio
import inspect
import os
import resource
import signal
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

from reward.errors import RewardError
from reward.processes.channel import Inbox, pack
from reward.processes.keeper import fork_worker
from reward.processes.seeding import seed_generators, with_own_stream

LOADED, BEGUN, REFUSED = "loaded", "begun", "refused"
# A scheduler may send these to every process of a job. What they mean is for the driver to decide.
DRIVER_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_USUAL_THREADS, _FILES_A_CALL = 32, 4

Handler = Callable[[Any], Any]


class Job(Protocol):
    """Picklable work for a pool."""

    @property
    def texts(self) -> dict[str, bytes]:
        """The user's files, by path. `load` adds those that it reads, and later workers start with them."""

    @property
    def keywords(self) -> set[str]:
        """The optional values that its requests must hold. `load` adds them."""

    def load(self) -> Handler:
        """Runs once in each worker. Gives a function, plain or async, from a request to its reply."""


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
            connection.sendall(pack((BEGUN, index)))
            seed_generators(seed)
            reply = handler(request)
            signal.alarm(0)  # One that the call left set would strike another call.
            connection.sendall(pack((index, reply)))


async def _serve_concurrently(handler: Handler, inbox: Inbox, connection: socket.socket, slots: int) -> None:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    # Each call may need a thread and some connections, beyond what Python and the system usually allow.
    loop.set_default_executor(ThreadPoolExecutor(_USUAL_THREADS + slots))
    files, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(files + _FILES_A_CALL * slots, most), most))

    async def answer(index: int, seed: int, request: Any) -> None:
        connection.sendall(pack((BEGUN, index)))
        connection.sendall(pack((index, await with_own_stream(handler(request), seed))))

    async with asyncio.TaskGroup() as calls:
        with suppress(EOFError):
            while True:
                loop.add_reader(connection, readable.set)
                await readable.wait()
                loop.remove_reader(connection)
                readable.clear()
                for call in inbox.read():
                    calls.create_task(answer(*call))


def _leave_signals_to_driver() -> None:
    """They arrive blocked. The worker's own children get the usual behaviour, so that it can end them."""
    block = partial(signal.pthread_sigmask, signal.SIG_BLOCK, DRIVER_SIGNALS)
    unblock = partial(signal.pthread_sigmask, signal.SIG_UNBLOCK, DRIVER_SIGNALS)

    def disregard(_number: int, _frame: object) -> None:
        """Unlike SIG_IGN, a handler does not pass to the programs that the worker starts."""

    def restore_defaults() -> None:
        for number in DRIVER_SIGNALS:
            if signal.getsignal(number) is disregard:
                signal.signal(number, signal.SIG_DFL)
        unblock()

    for number in DRIVER_SIGNALS:
        signal.signal(number, disregard)
    unblock()
    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore_defaults)
