"""A maths ground truth as text, whatever type its column has."""

from decimal import Decimal
from typing import Any

LONGEST_TRUTH = 1000


def truth_text(ground_truth: Any) -> str:
    """Raises ValueError unless the truth is a finite number or a short text."""
    if isinstance(ground_truth, int | float) and not isinstance(ground_truth, bool):
        number = Decimal(str(ground_truth))
        if not number.is_finite():
            raise ValueError("it is not a finite number")
        # A column that holds one decimal stores 88 as 88.0, which a response writes as 88.
        ground_truth = format(number, "f").removesuffix(".0")
    if not isinstance(ground_truth, str) or not ground_truth.strip():
        raise ValueError("it must be the final answer, as a number or as text")
    if len(ground_truth) > LONGEST_TRUTH:
        raise ValueError(f"it must be the final answer alone, in at most {LONGEST_TRUTH:,} characters")
    return ground_truth
