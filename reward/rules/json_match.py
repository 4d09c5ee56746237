"""The JSON rules: credit for one well-formed object, for following the schema, and for each right value."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from data_prep.rows.json_objects import Unchecked, parse_object
from reward.records import EXHAUSTED, Score
from reward.rules.json_text import find_object

if TYPE_CHECKING:
    from data_prep.rows.json_validity import Schema

# Enough to teach the format first, and less than one right field of three.
_PARSING_CREDIT = 0.2
_SCHEMA_CREDIT = 0.2
# Rounding must not hide one wrong value deep inside a large answer.
_MOST_FOR_INEXACT = 1 - 1e-6


@dataclass(frozen=True)
class Target:
    """What a row asks for: any one of `truths` if there are some, and `schema` if there is one."""

    truths: Sequence[dict[str, Any]]
    schema: "Schema | None" = None


def read_truth(ground_truth: Any) -> dict[str, Any]:
    """The right object. Raises ValueError for a truth that no response could match."""
    try:
        return parse_object(_json_text(ground_truth))
    except ValueError as error:
        raise ValueError(f"it must be a JSON object or the text of one ({error})") from error


def read_other_answers(answers: Any) -> list[dict[str, Any]]:
    try:
        answers = json.loads(answers) if isinstance(answers, str) else answers
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(answers, list):
        raise ValueError("it must be a list of JSON objects or the text of one")
    return [read_truth(answer) for answer in answers]


def read_schema(schema: Any) -> "Schema":
    # Imported here so that rows without a schema do not wait for jsonschema to load.
    from data_prep.rows import json_validity

    return json_validity.read_schema(_json_text(schema))


def grade(response: str, target: Target) -> Score:
    given = find_object(response)
    parts = {"json_parsed": float(given is not None)}
    if target.truths:
        parts["json_fields"] = max(_credit(given, truth) for truth in target.truths)
    fault = None
    if target.schema is not None:
        fault = "there is no object" if given is None else target.schema.fault(given)
        parts["json_schema_valid"] = float(fault is None)
    exact = all(part == 1 for part in parts.values())
    if isinstance(fault, Unchecked):
        parts[EXHAUSTED] = 1.0
    return Score(1.0 if exact else _partial_score(parts), {"acc": float(exact), **parts})


def grade_exact(response: str, target: Target) -> Score:
    parts = grade(response, target).parts
    return Score(parts["acc"], parts)


def _partial_score(parts: dict[str, float]) -> float:
    schema_weight = _SCHEMA_CREDIT if "json_schema_valid" in parts else 0.0
    return (
        _PARSING_CREDIT * parts["json_parsed"]
        + schema_weight * parts.get("json_schema_valid", 0.0)
        + (1 - _PARSING_CREDIT - schema_weight) * parts.get("json_fields", 0.0)
    )


def _credit(given: Any, truth: Any) -> float:
    """From 0 to 1, and 1 only for equal JSON values: 88.0 is 88, but unlike in Python, true is not 1."""
    # An extra key or item counts as a wrong one, so guessing lowers the score.
    if isinstance(given, dict) and isinstance(truth, dict):
        credits = [_credit(given[key], truth[key]) for key in truth if key in given]
        places = len(truth) + len(given) - len(credits)
    elif isinstance(given, list) and isinstance(truth, list):
        credits = list(map(_credit, given, truth))
        places = max(len(given), len(truth))
    else:
        return float(isinstance(given, bool) == isinstance(truth, bool) and given == truth)
    return 1.0 if credits.count(1.0) == places else min(sum(credits) / places, _MOST_FOR_INEXACT)


def _json_text(value: Any) -> str:
    try:
        return value if isinstance(value, str) else json.dumps(value)
    except (TypeError, RecursionError) as error:
        raise ValueError(f"JSON cannot hold it: {error}") from error
