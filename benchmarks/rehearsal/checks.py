"""Run each check in a process of its own, since they patch libraries and start process groups."""

import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from tempfile import TemporaryFile
from typing import IO


class Failure(Exception):
    """A check found a fault, and its message says all there is to say."""


def require(what: str, actual: object, expected: object) -> None:
    if actual != expected:
        raise Failure(f"{what}: expected {expected}, but found {actual}")


@dataclass(frozen=True)
class Check:
    name: str
    # Returns what it saw, or raises.
    run: Callable[[], str]


def run_checks(checks: Iterable[Check], jobs: int) -> list[str]:
    """Print a line for each check as it ends, and return the names of those that failed."""
    # A fork has the libraries imported already, which takes longer than most checks.
    context, failed = multiprocessing.get_context("fork"), []
    running: dict[object, tuple[Check, BaseProcess, IO[bytes]]] = {}

    def collect() -> None:
        for sentinel in wait([process.sentinel for _, process, _ in running.values()]):
            check, process, log = running.pop(sentinel)
            process.join()
            with log:
                if process.exitcode:
                    failed.append(check.name)
                    if process.exitcode < 0:
                        print(f"FAILED  {check.name}: ended by signal {-process.exitcode}")
                    log.seek(0)
                    print(log.read().decode(errors="replace"), end="", flush=True)

    for check in checks:
        while len(running) >= jobs:
            collect()
        log = TemporaryFile()  # noqa: SIM115
        process = context.Process(target=_run_and_report, args=(check, log), daemon=True)
        process.start()
        running[process.sentinel] = check, process, log
    while running:
        collect()
    return failed


def _run_and_report(check: Check, log: IO[bytes]) -> None:
    """What the libraries print goes to `log`, which is shown only after a failure."""
    console, start = os.fdopen(os.dup(1), "w"), time.monotonic()
    for descriptor in (1, 2):
        os.dup2(log.fileno(), descriptor)
    try:
        verdict, seen = "ok", check.run()
    except Failure as failure:
        verdict, seen = "FAILED", str(failure)
    except Exception as error:
        traceback.print_exc()
        verdict, seen = "FAILED", f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    print(f"{verdict:6}  {check.name}: {seen} [{time.monotonic() - start:.0f} s]", file=console, flush=True)
    sys.exit(verdict != "ok")
