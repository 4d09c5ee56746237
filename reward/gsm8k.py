"""The GSM8K rule: the number after the last `#### ` must equal the ground truth as text."""

import re
from decimal import Decimal
from typing import Any

from reward.records import Score

_SEARCHED_TAIL = 300
_FINAL_ANSWER = re.compile(r"#### (-?[0-9.,]+)")
_PLAIN_NUMBER = re.compile(r"-?[0-9]*\.?[0-9]+")


def read_truth(ground_truth: Any) -> str:
    """The text of the right answer. Raises ValueError for a truth that no response could match."""
    if isinstance(ground_truth, int | float) and not isinstance(ground_truth, bool):
        # A column that holds one decimal stores 88 as 88.0, which a response writes as 88.
        ground_truth = format(Decimal(str(ground_truth)), "f").removesuffix(".0")
    if not isinstance(ground_truth, str) or not _PLAIN_NUMBER.fullmatch(ground_truth):
        raise ValueError('it must be the final number alone, without commas or spaces, such as "6512"')
    return ground_truth


def grade(response: str, truth: str) -> Score:
    numbers = _FINAL_ANSWER.findall(response[-_SEARCHED_TAIL:])
    right = float(bool(numbers) and numbers[-1].replace(",", "") == truth)
    return Score(right, {"acc": right})
