"""Means, best@k and pass@k, each with its standard error over the prompts."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from reward.records import Score, numeric_parts


@dataclass(frozen=True)
class Estimate:
    value: float
    # NaN for a single prompt.
    error: float
    prompts: int

    @classmethod
    def over(cls, values: Sequence[float]) -> "Estimate":
        error = np.std(values, ddof=1) / math.sqrt(len(values)) if len(values) > 1 else math.nan
        return cls(float(np.mean(values)), float(error), len(values))


@dataclass(frozen=True)
class Summary:
    """Of one data source."""

    prompts: int
    # By variable, then by a statistic such as `best@4`.
    variables: dict[str, dict[str, Estimate]]
    passes: dict[str, Estimate]
    pass_rule: str


def best_of(values: Sequence[float], k: int) -> float:
    """The mean, over all subsets of k values, of the subset's highest. For zeros and ones it is pass@k."""
    # The chance that the subset lies within the lowest i values, for i from all of them down to k - 1.
    counts = np.arange(len(values), k - 1, -1)
    within = np.cumprod([1.0, *((counts - k) / counts)])
    return float(-np.diff(within) @ np.sort(values)[counts - 1])


def summarise(groups: Sequence[Sequence[Score]], n: int, threshold: float) -> Summary:
    """Each group holds the scores of one prompt's responses: n, or fewer if some were left out."""
    by_variable: dict[str, list[list[float]]] = {"reward": []}
    for scores in groups:
        for name, values in (numeric_parts(scores) | {"reward": [score.value for score in scores]}).items():
            by_variable.setdefault(name, []).append(values)
    variables = {
        name: {f"mean@{n}": Estimate.over([float(np.mean(values)) for values in by_prompt])}
        | {f"best@{k}": estimate for k, estimate in _best_at_each_k(by_prompt, n) if k > 1}
        for name, by_prompt in by_variable.items()
    }

    all_have_acc = sum(map(len, by_variable.get("acc", []))) == sum(map(len, groups))
    judged = "acc" if all_have_acc else "reward"
    passed = [[float(value >= threshold) for value in values] for values in by_variable[judged]]
    is_boolean = all_have_acc and passed == by_variable["acc"]
    return Summary(
        len(groups),
        variables,
        {f"pass@{k}": estimate for k, estimate in _best_at_each_k(passed, n)},
        "acc is true" if is_boolean else f"{judged} is at least eval.pass_threshold={threshold:g}",
    )


def _best_at_each_k(groups: Sequence[Sequence[float]], n: int) -> Iterator[tuple[int, Estimate]]:
    """Over the prompts that have k values."""
    for k in [*(2**power for power in range((n - 1).bit_length())), n]:
        if bests := [best_of(values, k) for values in groups if len(values) >= k]:
            yield k, Estimate.over(bests)
