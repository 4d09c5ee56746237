"""Validation, and its metrics: statistics for each prompt, averaged over the prompts of each data source."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from reward.records import Failure, numeric_parts
from trainer.base.errors import UserError
from trainer.base.seeds import Stream, generator
from trainer.base.timing import Timings
from trainer.data.prompts import Prompt
from trainer.loop.settings import ValidationSettings
from trainer.rollout.episodes import metrics as episode_metrics
from trainer.rollout.groups import GroupRequest
from trainer.rollout.scheduler import Scheduler
from trainer.rollout.scoring import ScoredGroup, Scorer

_DRAWS = 1000


@dataclass(frozen=True)
class Validated:
    batch: list[ScoredGroup]
    failures: list[Failure]
    metrics: dict[str, float]


def validate(
    settings: ValidationSettings,
    prompts: Sequence[Prompt],
    step: int,
    scheduler: Scheduler,
    scorer: Scorer,
    add_teacher_kl: Callable[[list[ScoredGroup]], list[ScoredGroup]] | None = None,
) -> Validated:
    sampling, seed = settings.sampling, settings.seed
    requests = [GroupRequest.of(p, (seed, Stream.VALIDATION, step, p.index)) for p in prompts]
    sampled = scheduler.run(prompts, requests, sampling, Timings())
    failures = [o for i in range(len(prompts)) for o in sampled.outcomes[i] if isinstance(o, Failure)]
    scorer.check_failures(failures, len(prompts) * sampling.n)
    scored = (
        ScoredGroup.of(prompt, sampled.groups[i], sampled.outcomes[i]) for i, prompt in enumerate(prompts)
    )
    batch = [replace(item, uid=f"{step}-{item.prompt.index}") for item in scored if item.scores]
    if not batch:
        raise UserError(f"No validation response got a score. The first failure: {failures[0].message}")
    batch = add_teacher_kl(batch) if add_teacher_kl else batch
    counted = {"val-aux/unscored_responses": len(failures)} if settings.skips_failures or failures else {}
    episodes = episode_metrics.validation_metrics([r for item in batch for r in item.group.responses])
    return Validated(batch, failures, validation_metrics(batch, sampling.n) | counted | episodes)


def validation_metrics(batch: Sequence[ScoredGroup], n: int) -> dict[str, float]:
    """`val-core|val-aux/<data source>/<variable>/<statistic>`."""
    per_prompt: dict[tuple[str, str, str], list[float]] = {}
    for item in batch:
        variables = numeric_parts(item.scores) | {"reward": [score.value for score in item.scores]}
        votes = [str(score.parts["pred"]) for score in item.scores if "pred" in score.parts]
        for variable, values in variables.items():
            usable_votes = votes if len(votes) == len(values) == len(item.scores) else None
            for statistic, value in _statistics(np.array(values), usable_votes, n):
                per_prompt.setdefault((item.prompt.data_row.data_source, variable, statistic), []).append(
                    value
                )

    metrics = {}
    for (source, variable, statistic), values in sorted(per_prompt.items()):
        headline = "acc" if (source, "acc", f"mean@{n}") in per_prompt else "reward"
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
