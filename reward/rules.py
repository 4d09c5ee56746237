"""Score each row with the built-in rule that its data source names."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from reward import gsm8k, json_match
from reward.errors import RewardError, quote
from reward.records import Answer, Question, Score


class _Rule(NamedTuple):
    read_truth: Callable[[Any], Any]
    grade: Callable[[str, Any], Score]


_RULES = {
    "gsm8k": _Rule(gsm8k.read_truth, gsm8k.grade),
    "json": _Rule(json_match.read_truth, json_match.grade),
}
_RULE_OF_SOURCE = {"openai/gsm8k": "gsm8k", "json_output": "json"}


class RuleReward:
    """The named rule for every row or, with None, the rule of each row's data source."""

    def __init__(self, rule: str | None) -> None:
        if rule is not None and rule not in _RULES:
            raise RewardError(f"reward.rule={rule} is not a built-in rule. Choose from: {', '.join(_RULES)}.")
        self._rule = rule
        self.name = "built-in rules, by data_source" if rule is None else f"built-in rule {rule}"

    def check(self, questions: Iterable[Question]) -> None:
        for question in questions:
            self._rule_and_truth(question)

    def score(self, answers: Sequence[Answer]) -> list[Score]:
        scores = []
        for answer in answers:
            rule, truth = self._rule_and_truth(answer.question)
            scores.append(rule.grade(answer.text, truth))
        return scores

    def _rule_and_truth(self, question: Question) -> tuple[_Rule, Any]:
        name = self._rule or _RULE_OF_SOURCE.get(question.data_source)
        if name is None:
            raise RewardError(
                f"{question.where}: no built-in rule scores data_source {quote(question.data_source)} "
                f"(there are rules for {', '.join(_RULE_OF_SOURCE)}). Set reward.rule to "
                f"{' or '.join(_RULES)}, give a function with reward.custom_reward_function.path, "
                "or a model with reward.reward_model.enable=true and reward.reward_model.model_path."
            )
        if question.ground_truth is None:
            raise RewardError(
                f"{question.where}: the {name} rule needs reward_model.ground_truth, and this row has none. "
                "Add it or remove the row."
            )
        try:
            return _RULES[name], _RULES[name].read_truth(question.ground_truth)
        except ValueError as error:
            raise RewardError(
                f"{question.where}: the {name} rule cannot use reward_model.ground_truth "
                f"{quote(question.ground_truth)}: {error}. Correct or remove the row."
            ) from error
