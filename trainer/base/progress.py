"""Say how far a long loop has got, in lines that suit a terminal and a log file alike."""

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

from trainer.base.console import Console

_Item = TypeVar("_Item")
_SECONDS_BETWEEN_LINES = 15


def warn_of_wait(text: str) -> None:
    """Shown each time, since a server may be away more than once."""
    Console().warn(text)


def with_progress(items: Iterable[_Item], what: str, total: int | None = None) -> Iterator[_Item]:
    """Yield the items, and print the progress now and then. A short loop prints nothing."""
    started = last_line = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if (now := time.monotonic()) - last_line >= _SECONDS_BETWEEN_LINES:
            last_line, line = now, f"{what}: {done:,}"
            if total:
                line += f" of {total:,}, {tqdm.format_interval((now - started) / done * (total - done))} left"
            Console().say(line)
