"""Decide whether a scored group is trained on."""

from collections.abc import Sequence
from typing import Any

from trainer.base.errors import UserError

# What a filter may ask for, by naming it as a parameter.
KEYWORDS = (
    "scores", "parts", "responses", "response_ids", "ended", "data_source", "ground_truth", "extra_info",
)  # fmt: skip
_NAMES_OF_THE_SCORE = ("score", "reward", "seq_reward", "seq_final_reward")


def metric_varies(scores: Sequence[float], parts: Sequence[dict[str, Any]], metric: str) -> bool:
    """DAPO's dynamic sampling (Yu et al. 2025). A group of one has nothing to equal, and stays."""
    values = []
    for score, components in zip(scores, parts, strict=True):
        if metric not in components and metric not in _NAMES_OF_THE_SCORE:
            raise UserError(
                f"algorithm.filter_groups.metric={metric}, but the reward did not record that. "
                f"Choose from: {', '.join(dict.fromkeys(['seq_reward', *components]))}."
            )
        values.append(components.get(metric, score))
    return len(values) == 1 or any(value != values[0] for value in values)
