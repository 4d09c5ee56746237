"""Old scores against new, for the console."""

import heapq
from array import array
from collections import Counter
from collections.abc import Sequence

import numpy as np

from trainer.base.console import Console
from trainer.store.dumps import Line

_MOVERS = 3


class Comparison:
    def __init__(self) -> None:
        self._old, self._new = array("d"), array("d")
        # By whether their old scores vary, and whether their new ones do.
        self._groups, self._reranked = Counter[tuple[bool, bool]](), 0
        self._movers: list[Line] = []

    def add(self, group: Sequence[Line]) -> None:
        old, new = (np.array([line[name] for line in group], float) for name in ("old_score", "score"))
        self._old.extend(old)
        self._new.extend(new)
        self._movers = heapq.nlargest(_MOVERS, [*self._movers, *filter(_move, group)], key=_move)
        if len(group) > 1:
            ranks = [np.unique(scores, return_inverse=True)[1] for scores in (old, new)]
            varied, varies = (bool(rank.any()) for rank in ranks)
            self._groups[varied, varies] += 1
            self._reranked += int((ranks[0] != ranks[1]).any())

    def show(self, kind: str, console: Console) -> None:
        old, new, groups = np.array(self._old), np.array(self._new), self._groups
        console.say(f"Old against new on {len(old):,} {kind} responses")
        if not len(old):
            return
        varies = np.ptp(old) and np.ptp(new)
        rows = {
            "Changed": f"{(old != new).sum():,} scores: {(new > old).sum():,} up, {(new < old).sum():,} down",
            "Mean": f"{old.mean():.4g} -> {new.mean():.4g}",
            "Deviation": f"{old.std():.4g} -> {new.std():.4g}",
            "Correlation": f"{np.corrcoef(old, new)[0, 1]:.3f}" if varies else "none, as one is constant",
        }
        if groups:
            rows["Ranking"] = f"changed in {self._reranked:,} of {groups.total():,} groups"
            stayed, became, ceased = groups[False, False], groups[True, False], groups[False, True]
            rows["Zero variance"] = (
                f"{stayed + ceased:,} -> {stayed + became:,} groups: {became:,} more, {ceased:,} fewer"
            )
        console.table(rows)
        for line in self._movers:
            console.say(f"Among the largest changes: {line['old_score']:.4g} -> {line['score']:.4g}")
            where = {"Group": str(line["uid"])} if line.get("uid") else {}
            console.table(where | {"Prompt": line["input"], "Response": line["output"]})


def _move(line: Line) -> float:
    return float(abs(line["score"] - line["old_score"]))
