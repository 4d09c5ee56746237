"""The GSM8K rule: the number after the last `#### ` must equal the ground truth as text."""

import re
from typing import Any

from reward.records import Score
from reward.truth_text import truth_text

_SEARCHED_TAIL = 300
_FINAL_ANSWER = re.compile(r"#### (-?[0-9.,]+)")
_PLAIN_NUMBER = re.compile(r"-?[0-9]*\.?[0-9]+")


def read_truth(ground_truth: Any) -> str:
    """The text of the right answer. Raises ValueError for a truth that no response could match."""
    truth = truth_text(ground_truth)
    if not _PLAIN_NUMBER.fullmatch(truth):
        raise ValueError('it must be the final number alone, without commas or spaces, such as "6512"')
    return truth


def grade(response: str, truth: str) -> Score:
    numbers = _FINAL_ANSWER.findall(response[-_SEARCHED_TAIL:])
    right = float(bool(numbers) and numbers[-1].replace(",", "") == truth)
    return Score(right, {"acc": right})
