"""The JSON rules: credit for one well-formed object, for following the schema, and for each right value."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from data_prep.rows.json_objects import Unchecked, parse_object
from reward.records import Score
from reward.rules import EXHAUSTED
from reward.rules.json_text import find_object

if TYPE_CHECKING:
    from data_prep.rows.json_validity import Schema

# Enough to teach the format first, and less than one right field of three.
_PARSING_CREDIT = 0.2
_SCHEMA_CREDIT = 0.2
# Rounding must not hide one wrong value deep inside a large answer.
_MAX_INEXACT = 1 - 1e-6


@dataclass(frozen=True)
class Target:
    """What a row asks for: any one of `truths` if there are some, and `schema` if there is one."""

    truths: Sequence[dict[str, Any]]
    schema: "Schema | None" = None


def read_truth(ground_truth: Any) -> dict[str, Any]:
    """Return the correct object. Raises ValueError for a truth that no response could match."""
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
    predicted = find_object(response)
    components = {"json_parsed": float(predicted is not None)}
    if target.truths:
        components["json_fields"] = max(_similarity(predicted, truth) for truth in target.truths)
    violation = None
    if target.schema is not None:
        violation = "there is no object" if predicted is None else target.schema.violation(predicted)
        components["json_schema_valid"] = float(violation is None)
    exact = all(value == 1 for value in components.values())
    if isinstance(violation, Unchecked):
        components[EXHAUSTED] = 1.0
    return Score(1.0 if exact else _partial_score(components), {"acc": float(exact), **components})


def grade_exact(response: str, target: Target) -> Score:
    components = grade(response, target).parts
    return Score(components["acc"], components)


def _partial_score(components: dict[str, float]) -> float:
    schema_weight = _SCHEMA_CREDIT if "json_schema_valid" in components else 0.0
    return (
        _PARSING_CREDIT * components["json_parsed"]
        + schema_weight * components.get("json_schema_valid", 0.0)
        + (1 - _PARSING_CREDIT - schema_weight) * components.get("json_fields", 0.0)
    )


def _similarity(predicted: Any, truth: Any) -> float:
    """Return 0 to 1, with 1 only for equal JSON values: 88.0 is 88, but unlike in Python, true is not 1."""
    # An extra key or item counts as a wrong one, so guessing lowers the score.
    if isinstance(predicted, dict) and isinstance(truth, dict):
        scores = [_similarity(predicted[key], truth[key]) for key in truth if key in predicted]
        places = len(truth) + len(predicted) - len(scores)
    elif isinstance(predicted, list) and isinstance(truth, list):
        scores = list(map(_similarity, predicted, truth))
        places = max(len(predicted), len(truth))
    else:
        return float(isinstance(predicted, bool) == isinstance(truth, bool) and predicted == truth)
    return 1.0 if scores.count(1.0) == places else min(sum(scores) / places, _MAX_INEXACT)


def _json_text(value: Any) -> str:
    try:
        return value if isinstance(value, str) else json.dumps(value)
    except (TypeError, RecursionError) as error:
        raise ValueError(f"JSON cannot hold it: {error}") from error
