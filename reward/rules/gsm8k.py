"""The GSM8K rule: the number after the last `#### ` must equal the ground truth as text.

The last_number rule is the same without that marker.
"""

import re
from typing import Any

from reward.records import Score
from reward.rules.truth_text import plain_number, truth_text

_FINAL_ANSWER = re.compile(r"#### (-?[0-9.,]+)")
# A sign counts only at the start of a word, and a full stop or a comma only before a digit.
_NUMBER = re.compile(r"((?:(?<!\w)-)?[0-9]+(?:[.,][0-9]+)*)")


def read_truth(ground_truth: Any) -> set[str]:
    """Return the correct answer's spellings. Raises ValueError for a truth that no response could match."""
    truth = truth_text(ground_truth)
    if (number := plain_number(truth)) is None:
        raise ValueError('it must be the final number, such as "6512", or end in "#### " and that number')
    return {truth, number}


def grade(response: str, *truths: str) -> Score:
    return _grade_last(_FINAL_ANSWER.findall(response), truths)


def grade_last_number(response: str, *truths: str) -> Score:
    return _grade_last(_NUMBER.findall(response), truths)


def _grade_last(numbers: list[str], truths: tuple[str, ...]) -> Score:
    correct = float(bool(numbers) and numbers[-1].replace(",", "") in truths)
    return Score(correct, {"acc": correct})
