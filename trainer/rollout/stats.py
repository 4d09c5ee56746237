"""Account for every response that is started: it is trained on, filtered, unscored, discarded or kept."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from reward.records import Failure
from workers.records import Response


@dataclass
class CollectionStats:
    """What collecting the next batch has taken so far. Counts are of responses, unless named otherwise."""

    is_complete: bool = False
    rounds: int = 0
    started: int = 0
    discarded: int = 0
    filtered_groups: int = 0
    filtered: int = 0
    unscored: int = 0
    scored: int = 0
    failures: list[Failure] = field(default_factory=list)

    def plus(self, later: "CollectionStats") -> "CollectionStats":
        totals = {name: value + getattr(later, name) for name, value in vars(self).items()}
        return replace(CollectionStats(**totals), is_complete=later.is_complete)

    def metrics(
        self, staleness: Sequence[int], kept: Sequence[Response], is_filtered: bool
    ) -> dict[str, float]:
        """`staleness` is that of each response in the batch, and `kept` are those left in the buffer."""
        metrics = {
            "rollout/started_responses": self.started,
            "rollout/discarded_responses": self.discarded,
            "rollout/carried_responses": sum(response.finish_reason is None for response in kept),
            "rollout/spare_responses": sum(response.finish_reason is not None for response in kept),
            "rollout/unscored_responses": self.unscored,
            "rollout/staleness/mean": statistics.fmean(staleness),
            "rollout/staleness/max": max(staleness),
        }
        if is_filtered:
            metrics["train/num_gen_batches"] = self.rounds
            metrics["rollout/filtered_groups"] = self.filtered_groups
            metrics["rollout/filtered_responses"] = self.filtered
        return metrics
