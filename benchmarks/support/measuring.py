"""Peak memory, fresh processes, patches that must take effect, and tables. Memory is read on Linux."""

import argparse
import multiprocessing
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar
from unittest.mock import patch

ROOT = Path(__file__).resolve().parents[2]
# What `workers.runtime.hardware.reuse_freed_memory` does, for another program.
KEEPING_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(256 * 2**20), "MALLOC_TRIM_THRESHOLD_": str(2**62)}

Result = TypeVar("Result")


class NotReached(Exception):
    """A patch changed nothing, so what was measured under it says nothing."""


def parser_for(description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def at_least(least: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be {least} or more")
        return int(text)

    return number


def peak_gib(process: int | str = "self") -> float:
    """Its resident peak, or 0 once it has ended. Unlike `ru_maxrss`, that owes nothing to its parent."""
    try:
        status = Path(f"/proc/{process}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return 0
    match = re.search(r"VmHWM:\s+(\d+) kB", status)
    return int(match[1]) / 2**20 if match else 0


def in_fresh_process(function: Callable[..., Result], *arguments: Any) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


@contextmanager
def replaced(target: str, function: Callable[..., Any]) -> Iterator[None]:
    """Put `function` in place of a function or method, by its dotted name. It has to be called."""
    was_called = False

    def recording(*args: Any, **kwargs: Any) -> Any:
        nonlocal was_called
        was_called = True
        return function(*args, **kwargs)

    with patch(target, recording):
        yield
    if not was_called:
        raise NotReached(f"{target} was never called")


def print_row(label: str, cells: Sequence[object], label_width: int = 34) -> None:
    """Columns have a fixed width, so that a row can be shown as soon as it is known."""
    print(f"{label:{label_width}}" + "".join(f" {cell!s:>11}" for cell in cells), flush=True)
