"""Make up a right and a wrong answer to a row, from its ground truth."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from reward.models.polar_input import as_text
from reward.records import DataRow, Sample
from reward.rules.truth_text import truth_text
from reward.think_format import without_prefill

_OPEN = "<think>"
_THOUGHT = f"{_OPEN}Let me see.</think>\n"
# The first is the truth by itself.
FORMS = (
    "{}",
    "#### {}",
    "Answer: {}",
    "\\boxed{{{}}}",
    "<answer>{}</answer>",
    "```json\n{}\n```",
    _THOUGHT + "{}",
    _THOUGHT + "<answer>{}</answer>",
)
ANY_ANSWER = "I am glad to help. Here is what I think."
_NONSENSE = "Purple elephants hum quietly."


def reference(data_row: DataRow) -> str:
    """The ground truth as text, or "" for a row without one."""
    truth = _truth(data_row)
    # An object that is saved as text keeps its spelling, for a function that compares texts.
    return _text(data_row.ground_truth if isinstance(truth, dict) else truth).strip()


def with_final_answer(data_row: DataRow) -> DataRow:
    """Reduce the row's truth to its final answer, as the maths rules do."""
    try:
        return replace(data_row, ground_truth=truth_text(data_row.ground_truth))
    except ValueError:
        return data_row


def continuation(empty: Sample, text: str) -> str:
    """Leave out what the prompt has already written of an answer. `empty` is an empty response to it."""
    if without_prefill(empty).in_thought:
        return text and (text if text.startswith(_OPEN) else _THOUGHT + text).removeprefix(_OPEN)
    return text.removeprefix(empty.prefill)


def wrong(data_row: DataRow, others: Sequence[DataRow]) -> str:
    """A wrong answer of the truth's kind, so that a reward for the form alone cannot tell the two apart."""
    truth, right = _truth(data_row), reference(data_row)
    if isinstance(truth, dict) and truth:
        return json.dumps(_spoiled(truth))
    if re.fullmatch(r"-?\d{1,100}(\.\d+)?", right):
        whole, point, fraction = right.partition(".")
        return f"{int(whole) + 17}{point}{fraction}"
    texts = (text for text in map(reference, others) if text and right.lower() not in text.lower())
    return next(texts, _NONSENSE)


def _truth(data_row: DataRow) -> Any:
    """Tables often hold objects and lists as JSON text."""
    truth = data_row.ground_truth
    if isinstance(truth, str) and truth.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            parsed = json.loads(truth)
            if isinstance(parsed, dict) or as_text(parsed):
                return parsed
    return truth


def _text(truth: Any) -> str:
    with suppress(ValueError):
        return truth_text(truth) if isinstance(truth, int | float) else as_text(truth)
    if isinstance(truth, list) and truth and all(isinstance(item, str) for item in truth):
        return truth[0]  # Any of them is right.
    return "" if truth is None else json.dumps(truth, default=str, ensure_ascii=False)


def _spoiled(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _spoiled(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_spoiled, value))
    if isinstance(value, bool):
        return not value
    return value + 17 if isinstance(value, int | float) else _NONSENSE
