"""Score each row with a built-in rule: the one that is asked for, or the one that its data source names."""

import importlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from reward import think_format
from reward.errors import GradingError, RewardError, describe, quote
from reward.records import DataRow, Sample, Score
from reward.rules import dapo_math, exact_match, gsm8k, json_match, math_equivalence

_Value = TypeVar("_Value")
_Grader = Callable[[Sample], Score]

_TRUTH = "the ground truth"
_RULE_OF_SOURCE = {
    "openai/gsm8k": "gsm8k",
    "json_output": "json",
    "shapes": "exact_match",
    "math_dapo": "dapo_math",
    "math": "dapo_math",
    "math_dapo_reasoning": "dapo_math",
}
_AIME_PREFIX = "aime"


class _UnusableRow(Exception):
    """Its message completes "the <name> rule ..."."""


def _gsm8k(data_row: DataRow) -> _Grader:
    truths = _read(gsm8k.read_truth, data_row.ground_truth, _TRUTH)
    return lambda answer: gsm8k.grade(think_format.final_text(answer), *truths)


def _dapo_math(data_row: DataRow) -> _Grader:
    truths = _read(dapo_math.read_truth, data_row.ground_truth, _TRUTH)
    return lambda answer: dapo_math.grade(think_format.final_text(answer), *truths)


def _math_verify(data_row: DataRow) -> _Grader:
    truth = _read(math_equivalence.read_truth, data_row.ground_truth, _TRUTH)
    return lambda answer: math_equivalence.grade(think_format.whole_text(answer), truth)


def _exact_match(data_row: DataRow) -> _Grader:
    truth = _read(exact_match.read_truth, data_row.ground_truth, _TRUTH)

    def grade(answer: Sample) -> Score:
        # A prefill may be the answer's start, or words that lead up to it.
        leads_up = answer.prefill[-1:].isspace() or answer.text[:1].isspace()
        readings = [think_format.without_prefill(answer)] * leads_up + [answer]
        scores = (exact_match.grade(think_format.final_text(own), truth) for own in readings)
        return max(scores, key=lambda score: score.value)

    return grade


def _json(data_row: DataRow) -> _Grader:
    target = _json_target(data_row)
    return lambda answer: json_match.grade(think_format.whole_text(answer), target)


def _json_exact(data_row: DataRow) -> _Grader:
    target = _json_target(data_row)
    return lambda answer: json_match.grade_exact(think_format.whole_text(answer), target)


# Each reads what it needs from a row, and gives the function that grades that row's answers.
_RULES: dict[str, Callable[[DataRow], _Grader]] = {
    "gsm8k": _gsm8k,
    "json": _json,
    "json_exact": _json_exact,
    "dapo_math": _dapo_math,
    "math_verify": _math_verify,
    "exact_match": _exact_match,
    "think_format": lambda data_row: think_format.grade,
}
RULE_NAMES: tuple[str, ...] = tuple(_RULES)


class RuleReward:
    """The named rule for every row or, with None, the rule of each row's data source."""

    def __init__(self, rule: str | None) -> None:
        if rule is not None and rule not in _RULES:
            raise RewardError(f"reward.rule={rule} is not a built-in rule. Choose from: {', '.join(_RULES)}.")
        if rule == "math_verify":
            math_equivalence.load_library()
        self._rule = rule
        self.name = "built-in rules, by data_source" if rule is None else f"built-in rule {rule}"

    def check(self, data_rows: Iterable[DataRow]) -> None:
        for data_row in data_rows:
            self._grader(data_row)

    def load_libraries(self) -> None:
        """In a new process, so that the first call's time limit is not spent on importing."""
        if self._rule == "math_verify":
            math_equivalence.load_library()
        else:
            importlib.import_module("data_prep.rows.json_validity")

    def needs_time_limit(self, data_row: DataRow) -> bool:
        """Whether grading this row calls a library that a response can keep busy without end."""
        rule = self._rule_name(data_row)
        has_schema = not _is_absent(data_row.extra_info.get("schema"))
        return rule == "math_verify" or (rule in ("json", "json_exact") and has_schema)

    def score(self, answers: Sequence[Sample]) -> list[Score]:
        return [self._score(answer) for answer in answers]

    def _score(self, answer: Sample) -> Score:
        grade = self._grader(answer.data_row)
        try:
            return grade(answer)
        except Exception as error:
            raise GradingError(
                f"{answer.data_row.where}: the {self._rule_name(answer.data_row)} rule failed on the "
                f"response {quote(answer.text)} ({describe(error)})."
            ) from error

    def _grader(self, data_row: DataRow) -> _Grader:
        name = self._rule_name(data_row)
        try:
            return _RULES[name](data_row)
        except _UnusableRow as error:
            raise RewardError(f"{data_row.where}: the {name} rule {error}") from error

    def _rule_name(self, data_row: DataRow) -> str:
        source = data_row.data_source
        name = self._rule or ("dapo_math" if source.startswith(_AIME_PREFIX) else _RULE_OF_SOURCE.get(source))
        if name is None:
            raise RewardError(
                f"{data_row.where}: no built-in rule scores data_source {quote(source)} (there are rules "
                f"for {', '.join(_RULE_OF_SOURCE)}, {_AIME_PREFIX}*). Set reward.rule to one of "
                f"{', '.join(_RULES)}, give a function with reward.custom_reward_function.path, "
                "or a model with reward.reward_model.enable=true and reward.reward_model.model_path."
            )
        return name


def _json_target(data_row: DataRow) -> json_match.Target:
    raw_schema, other_answers = data_row.extra_info.get("schema"), data_row.extra_info.get("other_answers")
    schema = (
        None if _is_absent(raw_schema) else _read(json_match.read_schema, raw_schema, "extra_info.schema")
    )
    if _is_absent(data_row.ground_truth) and _is_absent(other_answers):
        if schema is None:
            raise _UnusableRow(
                "needs a ground truth or extra_info.schema, and this row has neither. Add one or remove "
                "the row."
            )
        return json_match.Target([], schema)
    truths = [_read(json_match.read_truth, data_row.ground_truth, _TRUTH)]
    if schema is not None and (fault := schema.fault(truths[0])):
        raise _UnusableRow(
            f"can never give full marks: {_TRUTH} breaks extra_info.schema ({fault}). Correct one of them."
        )
    if not _is_absent(other_answers):
        truths += _read(json_match.read_other_answers, other_answers, "extra_info.other_answers")
    return json_match.Target(truths, schema)


def _is_absent(value: Any) -> bool:
    """Tables often hold blank text where a row has no value."""
    return value is None or (isinstance(value, str) and not value.strip())


def _read(reader: Callable[[Any], _Value], value: Any, field: str) -> _Value:
    if value is None:
        raise _UnusableRow(f"needs {field}, and this row has none. Add it or remove the row.")
    try:
        return reader(value)
    except ValueError as error:
        raise _UnusableRow(
            f"cannot use {field} {quote(value)}: {error}. Correct or remove the row."
        ) from error
