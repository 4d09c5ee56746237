"""The built-in rules, and `RuleReward`, which picks one for each row.

To add a rule, write a function beside the others and decorate it with `@_rule`. It takes a row, so that a
bad ground truth is refused at start-up, and returns the function that scores that row's samples.
Then run `make docs`, and describe the rule in docs/rules.md.
"""

import importlib
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from functools import cache
from typing import Any, NamedTuple, TypeVar

from reward import think_format
from reward.errors import GradingError, RewardError, describe, quote
from reward.records import DataRow, Sample, Score
from reward.rules import (
    dapo_math,
    exact_match,
    geometry3k,
    gsm8k,
    json_match,
    math_boxed,
    math_equivalence,
    numina,
    ruler,
    search_r1,
)
from reward.rules.truth_text import truth_text
from reward.think_format import final_text, whole_text, without_prefill

_Value = TypeVar("_Value")
Grader = Callable[[Sample], Score]
_MakeGrader = Callable[[DataRow], Grader]


class _Rule(NamedTuple):
    make_grader: _MakeGrader
    default_for: Sequence[str]
    needs_time_limit: Callable[[DataRow], bool]
    load_library: Callable[[], object]


_RULES: dict[str, _Rule] = {}
RULE_NAMES = _RULES.keys()  # the choices of `reward.rule`


def _rule(
    name: str,
    default_for: Sequence[str] = (),
    needs_time_limit: Callable[[DataRow], bool] = lambda _: False,
    load_library: Callable[[], object] = lambda: None,
) -> Callable[[_MakeGrader], _MakeGrader]:
    """Register a rule as `reward.rule=<name>`.

    Without that key, it scores the rows whose data_source matches a glob in `default_for`. Rows for which
    `needs_time_limit` is true are graded in a process pool, because a response could keep a library busy.
    `load_library` imports an optional library, and raises RewardError if that is missing.
    """

    def register(make_grader: _MakeGrader) -> _MakeGrader:
        _RULES[name] = _Rule(make_grader, default_for, needs_time_limit, load_library)
        return make_grader

    return register


@_rule("gsm8k", default_for=["openai/gsm8k"])
def _gsm8k(data_row: DataRow) -> Grader:
    truths = _read(gsm8k.read_truth, data_row.ground_truth)
    return lambda sample: gsm8k.grade(final_text(sample), *truths)


def _has_schema(data_row: DataRow) -> bool:
    return not _is_absent(data_row.extra_info.get("schema"))


@_rule("json", default_for=["json_output"], needs_time_limit=_has_schema)
def _json(data_row: DataRow) -> Grader:
    target = _json_target(data_row)
    return lambda sample: json_match.grade(whole_text(sample), target)


@_rule("json_exact", needs_time_limit=_has_schema)
def _json_exact(data_row: DataRow) -> Grader:
    target = _json_target(data_row)
    return lambda sample: json_match.grade_exact(whole_text(sample), target)


@_rule("dapo_math", default_for=["math_dapo", "math", "math_dapo_reasoning", "aime*"])
def _dapo_math(data_row: DataRow) -> Grader:
    truths = _read(dapo_math.read_truth, data_row.ground_truth)
    return lambda sample: dapo_math.grade(final_text(sample), *truths)


@_rule("math_verify", needs_time_limit=lambda _: True, load_library=math_equivalence.load_library)
def _math_verify(data_row: DataRow) -> Grader:
    truth = _read(math_equivalence.read_truth, data_row.ground_truth)
    return lambda sample: math_equivalence.grade(whole_text(sample), truth)


_MATH = ("lighteval/MATH", "DigitalLearningGmbH/MATH-lighteval", "HuggingFaceH4/MATH-500")


@_rule("math_boxed", default_for=_MATH)
def _math_boxed(data_row: DataRow) -> Grader:
    # Two of MATH's solutions have an empty box. No answer to them is right, and they must not stop a run.
    is_known_gap = data_row.data_source in _MATH and data_row.ground_truth == ""
    truths = set() if is_known_gap else _read(math_boxed.read_truth, data_row.ground_truth)
    return lambda sample: math_boxed.grade(final_text(sample), truths)


@_rule(
    "geometry3k",
    default_for=["hiyouga/geometry3k"],
    needs_time_limit=lambda _: True,
    load_library=ruler.load_library,
)
def _geometry3k(data_row: DataRow) -> Grader:
    truth = _read(truth_text, data_row.ground_truth)
    return lambda sample: geometry3k.grade(whole_text(sample), truth)


@_rule("numina", default_for=["numina_*"], needs_time_limit=lambda _: True, load_library=ruler.load_library)
def _numina(data_row: DataRow) -> Grader:
    truth = _read(truth_text, data_row.ground_truth)
    return lambda sample: numina.grade(final_text(sample), truth)


@_rule("search_r1", default_for=["searchR1_*"])
def _search_r1(data_row: DataRow) -> Grader:
    targets = _read(search_r1.read_truth, data_row.ground_truth)
    return lambda sample: search_r1.grade(final_text(sample), targets)


@_rule("exact_match", default_for=["shapes"])
def _exact_match(data_row: DataRow) -> Grader:
    truth = _read(exact_match.read_truth, data_row.ground_truth)

    def grade(sample: Sample) -> Score:
        # A prefill is the answer's start or, if it ends between words, may only lead up to the answer.
        between_words = sample.prefill[-1:].isspace() or sample.text[:1].isspace()
        readings = [without_prefill(sample), sample] if between_words else [sample]
        scores = (exact_match.grade(final_text(reading), truth) for reading in readings)
        return max(scores, key=lambda score: score.value)

    return grade


@_rule("last_number", default_for=["directory"])
def _last_number(data_row: DataRow) -> Grader:
    truths = _read(gsm8k.read_truth, data_row.ground_truth)
    return lambda sample: gsm8k.grade_last_number(final_text(sample), *truths)


@_rule("think_format")
def _think_format(data_row: DataRow) -> Grader:
    return think_format.grade


class RuleReward:
    """Grades in this process, with the named rule or, given None, the default for each row's data_source."""

    def __init__(self, rule: str | None) -> None:
        if rule is not None:
            _RULES[rule].load_library()
        self._rule = rule
        self._limited_rules: set[str] = set()  # those that a row has sent to the process pool
        self.name = "built-in rules, by data_source" if rule is None else f"built-in rule {rule}"

    def check(self, data_rows: Iterable[DataRow]) -> None:
        for data_row in data_rows:
            self._grader(data_row)

    def load_libraries(self) -> None:
        """Import ahead in a new process, so that the first call's time limit is not spent on it."""
        for name in self._limited_rules:
            _RULES[name].load_library()
        if self._limited_rules & {"json", "json_exact"}:
            importlib.import_module("data_prep.rows.json_validity")

    def needs_time_limit(self, data_row: DataRow) -> bool:
        name = self._rule_name(data_row)
        if is_limited := _RULES[name].needs_time_limit(data_row):
            self._limited_rules.add(name)
        return is_limited

    def score(self, samples: Sequence[Sample]) -> list[Score]:
        return [self._score(sample) for sample in samples]

    def _score(self, sample: Sample) -> Score:
        grade = self._grader(sample.data_row)
        try:
            return grade(sample)
        except Exception as error:
            raise GradingError(
                f"{sample.data_row.where}: the {self._rule_name(sample.data_row)} rule failed on the "
                f"response {quote(sample.text)} ({describe(error)})."
            ) from error

    def _grader(self, data_row: DataRow) -> Grader:
        name = self._rule_name(data_row)
        _RULES[name].load_library()
        try:
            return _RULES[name].make_grader(data_row)
        except _UnusableRow as error:
            raise RewardError(f"{data_row.where}: the {name} rule {error}") from error

    def _rule_name(self, data_row: DataRow) -> str:
        if name := self._rule or default_rule(data_row.data_source):
            return name
        known = ", ".join(glob for rule in _RULES.values() for glob in rule.default_for)
        raise RewardError(
            f"{data_row.where}: no built-in rule scores data_source {quote(data_row.data_source)} (there are "
            f"rules for {known}). Set reward.rule to one of {', '.join(_RULES)}, give a function with "
            "reward.custom_reward_function.path, or a model with reward.reward_model.enable=true and "
            "reward.reward_model.model_path."
        )


@cache
def default_rule(data_source: str) -> str | None:
    matches = (name for name in _RULES for glob in _RULES[name].default_for if fnmatchcase(data_source, glob))
    return next(matches, None)


class _UnusableRow(Exception):
    """A rule cannot score this row. The message completes "the <name> rule ..."."""


def _read(reader: Callable[[Any], _Value], value: Any, field: str = "the ground truth") -> _Value:
    """Apply `reader` to a row's value, and refuse the row if that is missing or raises ValueError."""
    if value is None:
        raise _UnusableRow(f"needs {field}, and this row has none. Add it or remove the row.")
    try:
        return reader(value)
    except ValueError as error:
        raise _UnusableRow(
            f"cannot use {field} {quote(value)}: {error}. Correct or remove the row."
        ) from error


def _json_target(data_row: DataRow) -> json_match.Target:
    schema, other_answers = None, data_row.extra_info.get("other_answers")
    if _has_schema(data_row):
        schema = _read(json_match.read_schema, data_row.extra_info["schema"], "extra_info.schema")
    if _is_absent(data_row.ground_truth) and _is_absent(other_answers):
        if schema is None:
            raise _UnusableRow(
                "needs a ground truth or extra_info.schema, and this row has neither. Add one or remove "
                "the row."
            )
        return json_match.Target([], schema)
    truths = [_read(json_match.read_truth, data_row.ground_truth)]
    if schema is not None and (violation := schema.violation(truths[0])):
        raise _UnusableRow(
            f"can never give full marks: the ground truth breaks extra_info.schema ({violation}). "
            "Correct one of them."
        )
    if not _is_absent(other_answers):
        truths += _read(json_match.read_other_answers, other_answers, "extra_info.other_answers")
    return json_match.Target(truths, schema)


def _is_absent(value: Any) -> bool:
    # Tables often hold blank text where a row has no value.
    return value is None or (isinstance(value, str) and not value.strip())
