"""The JSON rule: credit for giving one valid object, and more for each field that is right."""

import json
from typing import Any

from reward.json_text import find_object, parse_object
from reward.records import Score

# Enough to teach the format first, and less than one right field of three.
_PARSING_CREDIT = 0.2


def read_truth(ground_truth: Any) -> dict[str, Any]:
    """The right object. Raises ValueError for a truth that no response could match."""
    try:
        return parse_object(ground_truth if isinstance(ground_truth, str) else json.dumps(ground_truth))
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"it must be a JSON object or the text of one ({error})") from error


def grade(response: str, truth: dict[str, Any]) -> Score:
    given = find_object(response)
    if given is None:
        return Score(0.0, {"acc": 0.0, "json_parsed": 0.0, "json_fields": 0.0})
    right = sum(key in given and _equal(given[key], value) for key, value in truth.items())
    # An extra key counts as a wrong field, so guessing at names lowers the score.
    share = right / len(truth.keys() | given.keys())
    value = _PARSING_CREDIT + (1 - _PARSING_CREDIT) * share
    return Score(value, {"acc": float(share == 1), "json_parsed": 1.0, "json_fields": share})


def _equal(given: Any, truth: Any) -> bool:
    """Equality of JSON values: 88.0 is 88, but unlike in Python, true is not 1."""
    if isinstance(given, dict) and isinstance(truth, dict):
        return given.keys() == truth.keys() and all(_equal(given[key], truth[key]) for key in truth)
    if isinstance(given, list) and isinstance(truth, list):
        return len(given) == len(truth) and all(map(_equal, given, truth))
    return isinstance(given, bool) == isinstance(truth, bool) and given == truth
