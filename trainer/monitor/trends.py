"""Tell a change in a noisy curve from its noise."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# Validations that are taken together.
_SPAN = 3
# The best span is the best of many, and is compared anew after each validation. Three would not be enough.
_FALL_DEVIATIONS = 4
_RISE_ERRORS = 3


class Fall(NamedTuple):
    """The indices of the best earlier span, and of the latest."""

    best: slice
    latest: slice


def lasting_fall(values: Sequence[float], least: float) -> Fall | None:
    """Whether the latest values all lie below the best earlier ones: by `least`, and by more than noise."""
    if len(values) < 2 * _SPAN:
        return None
    curve = np.asarray(values)
    start = int(np.convolve(curve[:-_SPAN], np.ones(_SPAN), "valid").argmax())
    fall = Fall(slice(start, start + _SPAN), slice(len(curve) - _SPAN, len(curve)))
    best, latest = curve[fall.best], curve[fall.latest]
    is_clear = best.mean() - latest.mean() > max(least, _FALL_DEVIATIONS * _noise(curve))
    return fall if is_clear and latest.max() < best.min() else None


def has_risen(before: Sequence[float], after: Sequence[float]) -> bool:
    """By more than the error of the two means."""
    if min(len(before), len(after)) < 2:
        return False
    error = math.sqrt(sum(np.var(values, ddof=1) / len(values) for values in (before, after)))
    return bool(np.mean(after) - np.mean(before) > _RISE_ERRORS * error)


def _noise(curve: np.ndarray) -> float:
    """A point's standard deviation. Second differences lose a steady trend, and have 6 times its variance."""
    return float(np.abs(np.diff(curve, 2)).mean() * math.sqrt(math.pi / 2 / 6))
