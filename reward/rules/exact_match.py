"""The exact_match rule: the whole response, after any thinking, must be the answer."""

from typing import Any

from reward.records import Score
from reward.rules.truth_text import only_item


def read_truth(value: Any) -> str:
    value = only_item(value)
    # A column with a gap in it stores 88 as 88.0.
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, str | int) or not _normalise(str(value)):
        raise ValueError("it must be a text or a whole number, and not empty")
    return _normalise(str(value))


def grade(text: str, truth: str) -> Score:
    correct = float((answer := _normalise(text)) == truth)
    return Score(correct, {"acc": correct, "pred": answer})


def _normalise(text: str) -> str:
    """Ignore case, runs of white space and a closing full stop."""
    return " ".join(text.casefold().split()).removesuffix(".")
