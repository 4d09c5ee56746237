"""Check a run's dumps against its metrics, since another run may have written to the same folder."""

import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from trainer.base.json_lines import Line, number
from trainer.store.dumps import TRAINING
from trainer.store.run_folder import Curve

_TRAINING_SCORE = re.compile("critic/score/mean()")
_VALIDATION_SCORE = re.compile(r"val-(?:core|aux)/(.*)/reward/mean@\d+", re.DOTALL)


class MeanScores:
    """A dump's mean scores as a run logs them: over responses in training, else over a source's prompts."""

    def __init__(self, kind: str, groups: Iterable[list[Line]] = ()) -> None:
        self._kind = kind
        self._sums: dict[str, tuple[float, int]] = {}
        for group in groups:
            self.add(group)

    def add(self, group: list[Line]) -> None:
        if not (scores := [score for line in group if (score := number(line.get("score"))) is not None]):
            return
        source, total, count = "", sum(scores), len(scores)
        if self._kind != TRAINING:
            source, total, count = str(group[0].get("data_source")), total / count, 1
        earlier_total, earlier_count = self._sums.get(source, (0, 0))
        self._sums[source] = earlier_total + total, earlier_count + count

    def agree_with(self, logged: Mapping[str, float | None]) -> bool:
        return all(
            source in logged
            and ((mean := logged[source]) is None or math.isclose(total / count, mean, abs_tol=1e-6))
            for source, (total, count) in self._sums.items()
        )


def mismatch(
    kind: str,
    files: Mapping[int, Path],
    dumped: Mapping[int, MeanScores],
    curves: Mapping[str, Curve],
    *,
    all_logged: bool,
) -> str | None:
    """Describe the first dump that contradicts the metrics. Without `all_logged`, a step may lack them."""
    pattern = _TRAINING_SCORE if kind == TRAINING else _VALIDATION_SCORE
    by_source = [(match[1], curve) for name, curve in curves.items() if (match := pattern.fullmatch(name))]
    for step, scores in dumped.items() if by_source else ():
        logged = {source: curve[step] for source, curve in by_source if step in curve}
        if (all_logged or any(step in curve for curve in curves.values())) and not scores.agree_with(logged):
            return f"The scores in {files[step]} are not those logged. It is incomplete, or another run's."
    return None
