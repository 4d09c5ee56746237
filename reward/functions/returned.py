"""Read what a user's reward function returned as a Score."""

import math
from collections.abc import Mapping, Set
from decimal import Decimal
from numbers import Real
from typing import Any

from reward.errors import quote
from reward.records import Score


def read_score(returned: Any) -> Score:
    """Convert a number, or a dict with "score". Raises ValueError with a description of anything else."""
    if not isinstance(returned, Mapping):
        value = finite_number(returned)
        if value is None:
            raise ValueError(quote(returned))
        return Score(value, {"acc": value}, acc_is_implied=True)
    if "score" not in returned:
        raise ValueError(f'a dict without "score" (its keys: {quote(list(returned))})')
    value = finite_number(returned["score"])
    if value is None:
        raise ValueError(f'a dict whose "score" is {quote(returned["score"])}')
    try:
        return Score(value, {str(key): to_json(item) for key, item in returned.items()} | {"score": value})
    except RecursionError:
        raise ValueError("a dict with a value that contains itself or is nested too deeply") from None


def finite_number(value: Any) -> float | None:
    # Arrays and tensors are known by their methods, so that torch need not be imported.
    if hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1:
        value = value.item()
    if not isinstance(value, Real | Decimal):
        return None
    try:
        number = float(value)
    except OverflowError:
        return None
    return number if math.isfinite(number) else None


def to_json(value: Any) -> Any:
    """Convert to a value that JSON can hold. NaN and infinity become None, which no mean includes."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or isinstance(value, bool):
        return value
    # A subclass, such as an enum, exists only in the process that loaded the user's file.
    if isinstance(value, int):
        return int(value)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, Real | Decimal):
        return finite_number(value)
    if isinstance(value, Mapping):
        return {str(key): to_json(item) for key, item in value.items()}
    if isinstance(value, Set):
        return [to_json(item) for item in sorted(value, key=repr)]
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    return str(value)
