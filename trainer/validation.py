"""Validation metrics: statistics for each prompt, averaged over the prompts of each data source."""

import statistics
from collections.abc import Iterator, Sequence

import numpy as np

from trainer.metrics import numeric_parts
from trainer.scoring import ScoredGroup
from trainer.seeds import Stream, generator

_DRAWS = 1000


def validation_metrics(batch: Sequence[ScoredGroup]) -> dict[str, float]:
    """`val-core|val-aux/<data source>/<variable>/<statistic>`."""
    n = len(batch[0].scores)
    found: dict[tuple[str, str, str], list[float]] = {}
    for item in batch:
        variables = numeric_parts(item.scores) | {"reward": [score.value for score in item.scores]}
        votes = [str(score.parts["pred"]) for score in item.scores if "pred" in score.parts]
        for variable, values in variables.items():
            own_votes = votes if len(votes) == len(values) == n else None
            for statistic, value in _statistics(np.array(values), own_votes, n):
                found.setdefault((item.prompt.question.data_source, variable, statistic), []).append(value)

    metrics = {}
    for (source, variable, statistic), values in sorted(found.items()):
        headline = "acc" if (source, "acc", f"mean@{n}") in found else "reward"
        core = variable == headline and statistic.partition("/")[0] in (f"mean@{n}", f"best@{n}", f"maj@{n}")
        metrics[f"val-{'core' if core else 'aux'}/{source}/{variable}/{statistic}"] = statistics.fmean(values)
    return metrics


def _statistics(values: np.ndarray, votes: list[str] | None, n: int) -> Iterator[tuple[str, float]]:
    yield f"mean@{n}", float(values.mean())
    if n == 1:
        return
    yield f"std@{n}", float(values.std())
    for k in [*(2**power for power in range(1, (n - 1).bit_length())), n]:
        # The same draws for every prompt and step, so that a change in a curve is the model's.
        drawn = generator(0, Stream.BOOTSTRAP, k).integers(len(values), size=(_DRAWS, k))
        picks = {"best": values[drawn].max(axis=1), "worst": values[drawn].min(axis=1)}
        if votes is not None:
            picks["maj"] = values[_majority(np.unique(votes, return_inverse=True)[1], drawn)]
        for name, picked in picks.items():
            yield f"{name}@{k}/mean", float(picked.mean())
            yield f"{name}@{k}/std", float(picked.std())


def _majority(votes: np.ndarray, drawn: np.ndarray) -> np.ndarray:
    """For each draw, its first response with the commonest vote."""
    draws = np.arange(len(drawn))
    counts = np.zeros((len(drawn), votes.max() + 1), dtype=int)
    np.add.at(counts, (draws[:, None], votes[drawn]), 1)
    return drawn[draws, counts[draws[:, None], votes[drawn]].argmax(axis=1)]
