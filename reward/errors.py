"""The error that rewards raise, and how it quotes what came from a user or a model."""

import reprlib
from typing import Any

_LONGEST_CAUSE = 300


class RewardError(Exception):
    """Scoring cannot go on. The message is shown without a traceback."""


class GradingError(RewardError):
    """A rule failed on one response, which the failure policy may skip."""


def quote(value: Any) -> str:
    """Format a value of any size as one short line, with control codes escaped."""
    shortener = reprlib.Repr()
    shortener.maxstring = shortener.maxother = 60
    return " ".join(shortener.repr(value).split())


def printable(text: str) -> str:
    """Shorten text of any size to one line without control codes."""
    line = " ".join("".join(c if c.isprintable() else " " for c in text).split())
    return line[:_LONGEST_CAUSE] + "..." if len(line) > _LONGEST_CAUSE else line


def describe(error: BaseException) -> str:
    """Format an exception as one short, printable line."""
    try:
        cause = printable(str(error))
    except (ValueError, RecursionError):  # It holds a number too long, or an expression too deep, to write.
        cause = ""
    return f"{type(error).__name__}: {cause}" if cause else type(error).__name__
