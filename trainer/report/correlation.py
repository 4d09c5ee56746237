"""How length and score correlate within groups, which is where a policy learns from their differences."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

# A correlation is not stated from fewer groups than this.
_FEWEST_GROUPS = 10


@dataclass
class Covariation:
    """Sums over responses, of score and length less their group's means."""

    product: float = 0.0
    score_square: float = 0.0
    length_square: float = 0.0
    # Those in which both vary.
    groups: int = 0

    def add(self, scores: Sequence[float], lengths: Sequence[float]) -> None:
        """Add one group."""
        # Measured from the first, equal scores leave no rounding error to correlate.
        mean_score = sum(score - scores[0] for score in scores) / len(scores)
        mean_length = sum(lengths) / len(lengths)
        for score, length in zip(scores, lengths, strict=True):
            x, y = score - scores[0] - mean_score, length - mean_length
            self.product += x * y
            self.score_square += x * x
            self.length_square += y * y
        self.groups += len(set(scores)) > 1 and len(set(lengths)) > 1

    @property
    def correlation(self) -> float | None:
        square = self.score_square * self.length_square
        return self.product / math.sqrt(square) if self.groups and 0 < square < math.inf else None


def summary(by_step: Mapping[int, Covariation]) -> dict[str, Any]:
    """Measure the correlation over the earliest and the latest steps that have one.

    Each span takes a tenth of those steps, and more until it has enough groups. Where the two would overlap,
    there is one span of all.
    """
    measured = {step: sums for step, sums in sorted(by_step.items()) if sums.correlation is not None}
    early, late = _leading(measured, measured), _leading(reversed(measured), measured)
    spans = [list(measured)] if set(early) & set(late) else [early, late]
    return {
        "spans": [_span(steps, measured) for steps in spans if steps],
        "isEnough": sum(sums.groups for sums in measured.values()) >= _FEWEST_GROUPS,
        "stepsMeasured": len(measured),
        "stepsRead": len(by_step),
    }


def _leading(steps: Iterable[int], measured: Mapping[int, Covariation]) -> list[int]:
    taken, groups = [], 0
    for step in steps:
        taken.append(step)
        groups += measured[step].groups
        if groups >= _FEWEST_GROUPS and len(taken) >= len(measured) / 10:
            break
    return taken


def _span(steps: Sequence[int], measured: Mapping[int, Covariation]) -> dict[str, Any]:
    parts = [measured[step] for step in steps]
    score_norm = math.sqrt(sum(part.score_square for part in parts))
    length_norm = math.sqrt(sum(part.length_square for part in parts))
    return {
        "first": min(steps),
        "last": max(steps),
        "groups": sum(part.groups for part in parts),
        "correlation": sum(part.product for part in parts) / score_norm / length_norm,
    }
