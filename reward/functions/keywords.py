"""The keywords that a user's function is called with."""

import inspect
from collections.abc import Callable, Collection
from typing import Any

ROW_KEYWORDS = ("data_source", "solution_str", "ground_truth", "extra_info")
BATCH_KEYWORDS = ("data_sources", "solution_strs", "ground_truths", "extra_infos")
# Some of verl's own reward files call the response this, and take only the other keywords that they name.
PREDICTION = "predict_str"
# Only a function that names one gets it. A batched function may use either name.
_SINGULAR = {
    "raw_solution_strs": "raw_solution_str",
    "prompts": "prompt",
    "response_ids": "response_ids",
    "finish_reasons": "finish_reason",
    "columns": "columns",
}
# What verl adds to extra_info for a response of one turn.
_ADDED_BY_VERL: dict[str, Callable[[], Any]] = {
    "num_turns": lambda: 2,
    "rollout_reward_scores": dict,
    "tool_rewards": list,
    "turn_scores": list,
}


def singular(keyword: str) -> str:
    return _SINGULAR.get(keyword, keyword)


def parameters_of(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    parameters = dict(inspect.signature(function, follow_wrapped=False).parameters)
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        # A decorator, such as one that retries, passes on what it does not name.
        parameters = {**inspect.signature(function).parameters, **parameters}
    return parameters


def named_keywords(function: Callable[..., Any], batched: bool, user_kwargs: Collection[str]) -> list[str]:
    """List the optional keywords that the function names and `user_kwargs` does not set."""
    return [
        name
        for name, parameter in parameters_of(function).items()
        if (singular(name) if batched else name) in _SINGULAR.values()
        and name not in user_kwargs
        and parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        # A `prompt` with a default value is a judge's instruction, not the row's prompt.
        and not (
            singular(name) == "prompt" and parameter.default is not parameter.empty and parameter.default
        )
        and not (name == "columns" and parameter.default is not parameter.empty)
    ]


class ExtraInfo(dict[str, Any]):
    """A row's extra_info, in which verl's added keys can be looked up. Iteration yields only the row's."""

    def __missing__(self, key: str) -> Any:
        return _ADDED_BY_VERL[key]()

    def __contains__(self, key: object) -> bool:
        return key in _ADDED_BY_VERL or super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a plain dict, since the processes that a function starts may not find this class."""
        return dict, (dict(self),)
