"""TRL's form of reward function: how to tell it, the lists that it gets, and what it returns and logs."""

import copy
import inspect
import json
import math
import statistics
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from reward.functions.keywords import BATCH_KEYWORDS, ROW_KEYWORDS, parameters_of
from reward.functions.returned import finite_number, read_score, to_json
from reward.records import Sample

COMPLETIONS, COMPLETION_IDS = "completions", "completion_ids"
# What a function gets besides the row's columns.
KEYWORDS = ("prompts", COMPLETIONS, COMPLETION_IDS, "trainer_state", "log_extra", "log_metric")
# An episode's extra_info has its environment's attributes under this name.
ENVIRONMENT, ENVIRONMENTS = "environment_attributes", "environments"
# TRL keeps these columns from a function.
_HIDDEN_COLUMNS = ("prompt", "completion")


@dataclass(frozen=True)
class RunLength:
    """A run that trains nothing counts as being at its end."""

    total_steps: int = 0
    steps_per_epoch: float = math.inf


def is_trl_form(function: Callable[..., Any], user_kwargs: Collection[str], *, by_default: bool) -> bool:
    """Tell the form by the signature. `by_default` decides for one that names no keyword of either form."""
    names = parameters_of(function).keys() - user_kwargs
    if names & {"solution_str", "solution_strs"}:
        return False
    if names & {COMPLETIONS, COMPLETION_IDS, ENVIRONMENTS}:
        return True
    return by_default and names.isdisjoint([*ROW_KEYWORDS, *BATCH_KEYWORDS, "raw_solution_str"])


def needed_keywords(function: Callable[..., Any]) -> set[str]:
    """List the keywords without a default. Any that is not in `KEYWORDS` must be a column."""
    parameters = inspect.signature(function, follow_wrapped=False).parameters
    return {
        name
        for name, parameter in parameters.items()
        if parameter.default is parameter.empty
        and parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }


def columns_of(columns: Collection[str]) -> list[str]:
    return [name for name in columns if name not in (*KEYWORDS, *_HIDDEN_COLUMNS)]


def keywords_for(samples: Sequence[Sample], length: RunLength) -> dict[str, Any]:
    """Build one call's keywords, in built-in types. The worker adds the two for logging."""
    rows, step = [sample.data_row for sample in samples], samples[0].steps_done
    names = columns_of(dict.fromkeys(name for row in rows for name in row.columns))
    keywords: dict[str, Any] = {name: [row.columns.get(name) for row in rows] for name in names}
    keywords["prompts"] = [row.prompt for row in rows]
    keywords[COMPLETIONS] = list(map(_completion, samples))
    states = [
        sample.transcript.extra_info.get(ENVIRONMENT) if sample.transcript else None for sample in samples
    ]
    if any(state is not None for state in states):
        keywords[ENVIRONMENTS] = [None if state is None else SimpleNamespace(**state) for state in states]
    # An endpoint returns none, and empty lists would pass for responses of no length.
    if all(sample.token_ids for sample in samples):
        keywords[COMPLETION_IDS] = [list(sample.token_ids) for sample in samples]
    keywords["trainer_state"] = SimpleNamespace(
        global_step=step, max_steps=length.total_steps or max(step, 1), epoch=step / length.steps_per_epoch
    )
    return keywords


def _completion(sample: Sample) -> list[dict[str, Any]] | str:
    if isinstance(sample.data_row.prompt, str):
        return sample.whole.text
    if not sample.transcript:
        return [{"role": "assistant", "content": sample.text}]
    return list(map(_with_parsed_arguments, sample.transcript.messages))


def _with_parsed_arguments(message: dict[str, Any]) -> dict[str, Any]:
    """In OpenAI's form, a call's arguments are JSON text. In TRL's they are a dict."""
    message = copy.deepcopy(message)
    for call in message.get("tool_calls") or ():
        with suppress(KeyError, TypeError, ValueError):  # An agent may keep its calls in any form.
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return message


@dataclass
class LogExtra:
    """One call's `log_extra`, which keeps a value for each response under each name."""

    by_name: dict[str, list[Any]] = field(default_factory=dict)

    def __call__(self, column: str, values: Iterable[Any]) -> None:
        self.by_name.setdefault(str(column), []).extend(map(to_json, values))


@dataclass
class LogMetric:
    """One call's `log_metric`, which keeps numbers about the whole call."""

    by_name: dict[str, list[float]] = field(default_factory=dict)

    def __call__(self, name: str, value: float) -> None:
        if (number := finite_number(value)) is not None:
            self.by_name.setdefault(str(name), []).append(number)


def logged_components(extra: LogExtra, metrics: LogMetric, count: int) -> list[dict[str, Any]]:
    """Return what a call logged, as the reward components of each of its `count` responses."""
    means = {name: statistics.fmean(values) for name, values in metrics.by_name.items()}
    columns = {name: values for name, values in extra.by_name.items() if len(values) == count}
    for name in extra.by_name.keys() - columns.keys():
        warnings.warn(f"log_extra({name!r}) is not recorded: it needs one value a completion.", stacklevel=1)
    return [means | {name: values[index] for name, values in columns.items()} for index in range(count)]


def read_result(returned: Any, components: dict[str, Any]) -> dict[str, Any] | None:
    """Return the fields of a Score, or None where the function does not apply. TRL reads NaN as None."""
    if returned is None or (not hasattr(returned, "keys") and _is_nan(returned)):
        return None
    score = read_score(returned)
    # Unlike in verl, a bare number is not logged as an accuracy.
    return {"value": score.value, "parts": components | ({} if score.acc_is_implied else score.parts)}


def _is_nan(value: Any) -> bool:
    try:
        return math.isnan(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):  # `read_score` says what it is instead.
        return False
