"""The math-verify rule: 1 if the response's final answer is mathematically equal to the truth, else 0.

The library's time-outs are off: they need the main thread, cannot stop native code, and leave no trace
in the result. The caller sets the limit.
"""

import logging
from functools import cache, lru_cache
from types import ModuleType
from typing import Any

from reward.errors import RewardError, describe
from reward.records import Score
from reward.rules import EXHAUSTED
from reward.rules.truth_text import one_line, truth_text
from reward.think_format import after_thinking

_INSTALL = "Install it with: pip install 'cohort-rl[math]'"
_MATHS_DELIMITERS = ("$", "\\boxed", "\\(", "\\[")


@cache
def load_library() -> ModuleType:
    """Import math-verify. Raises RewardError unless it is installed and works."""
    try:
        import math_verify

        # It warns that its time-outs are off.
        logging.getLogger("math_verify").setLevel(logging.ERROR)
        # With an ANTLR runtime that it was not built for, it reads no LaTeX and says nothing.
        half, decimal = _parse(math_verify, "$\\frac{\\sqrt{4}}{4}$"), _parse(math_verify, "0.5")
        works = _verify(math_verify, half, decimal)
    except Exception as error:  # A mismatched ANTLR runtime raises a bare Exception on import.
        raise RewardError(
            f"The math_verify rule needs math-verify ({describe(error)}). {_INSTALL}"
        ) from error
    if not works:
        raise RewardError(f"The installed math-verify cannot read LaTeX. {_INSTALL}")
    return math_verify


def read_truth(ground_truth: Any) -> list[Any]:
    """Return the library's parses of the truth. Raises ValueError if it has none."""
    return _read_truth_text(truth_text(ground_truth))


def grade(response: str, truth: list[Any]) -> Score:
    library = load_library()
    try:
        predicted = _parse(library, after_thinking(response))
        correct = _verify(library, truth, predicted)
    except (MemoryError, ImportError, OSError):
        raise
    except Exception as error:  # SymPy raises many types on expressions that make no sense.
        # If the library still accepts the truth itself, the fault lies in the response.
        if not _verify(library, truth, truth):
            raise
        wrong = {"acc": 0.0, "math_parsed": 0.0, "math_error": 1.0, "pred": describe(error)}
        return Score(0.0, wrong | {EXHAUSTED: float(isinstance(error, RecursionError))})
    pred = next((reading for reading in predicted if isinstance(reading, str)), "")[:300]
    acc, parsed = float(correct), float(bool(predicted))
    return Score(acc, {"acc": acc, "math_parsed": parsed, "math_error": 0.0, "pred": pred})


@lru_cache(maxsize=4096)
def _read_truth_text(text: str) -> list[Any]:
    library = load_library()
    # The library finds LaTeX only between delimiters; bare, it would read "2\sqrt{3}" as 2.
    delimited = any(mark in text.replace("\\$", "") for mark in _MATHS_DELIMITERS)
    latex = text if delimited else f"\\boxed{{{one_line(text)}}}"
    try:
        readings = _parse(library, latex)
        # `grade` relies on this, and should not find out only when some response leads it there.
        is_usable = bool(readings) and _verify(library, readings, readings)
    except Exception as error:
        raise ValueError(f"math-verify fails on it ({describe(error)})") from error
    if not is_usable:
        raise ValueError("math-verify finds no answer in it")
    return readings


def _parse(library: ModuleType, text: str) -> list[Any]:
    return list(library.parse(text, parsing_timeout=None, raise_on_error=True))


def _verify(library: ModuleType, truth: list[Any], predicted: list[Any]) -> bool:
    return bool(library.verify(truth, predicted, timeout_seconds=None, raise_on_error=True))
