"""The reward of a run: the weighted sum of its sources' scores, minus the length penalties."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from reward.errors import RewardError
from reward.penalties import Overlong, penalise
from reward.records import Failure, Sample, Score
from reward.terms import Term, Terms

# The one part of the score of 0 that a row without a reward has, in a run that needs none.
NO_REWARD = "no_reward"


class Scored(NamedTuple):
    scores: list[Score | None]  # one for each sample; None if a source failed on it, or none applies
    failures: list[Failure]  # one for each None, in order


class Mix(Terms):
    """Scores each sample with every source that covers its row, and adds the weighted scores.

    If a source fails on a sample, `on_failure="stop"` raises RewardError. With "skip" the sample gets no
    score at all, since a sum that lacks a term cannot be compared with the rest of its group.

    A source that does not apply to a sample is left out of its sum. If none applies, the sample gets no
    score, under either policy.
    """

    def __init__(
        self,
        terms: Sequence[Term],
        *,
        on_failure: Literal["stop", "skip"],
        max_failure_ratio: float,
        overlong: Overlong | None,
        missing_eos_penalty: float,
    ) -> None:
        super().__init__(terms)
        self._fail_fast, self._max_failure_ratio = on_failure == "stop", max_failure_ratio
        self._overlong, self._missing_eos_penalty = overlong, missing_eos_penalty

    def score(self, samples: Sequence[Sample]) -> Scored:
        """Score the samples, calling each source once with all the samples that it covers."""
        decided = list(map(self._decided_by_agent, samples))
        open_indices = [index for index, outcome in enumerate(decided) if outcome is None]
        for index in open_indices:
            self.require_covered(samples[index].data_row)
        results_by_sample: list[list[tuple[Term, Score | Failure]]] = [[] for _ in samples]
        for term in self._terms:
            indices = [index for index in open_indices if term.covers(samples[index].data_row)]
            if not indices:
                continue
            try:
                results = term.source.score([samples[index] for index in indices], fail_fast=self._fail_fast)
            except RewardError as error:
                raise RewardError(term.prefixed(str(error))) from error
            for index, result in zip(indices, results, strict=True):
                results_by_sample[index].append((term, result))
        totals = [
            outcome or self._total(sample, results)
            for outcome, sample, results in zip(decided, samples, results_by_sample, strict=True)
        ]
        return Scored(
            [total if isinstance(total, Score) else None for total in totals],
            [total for total in totals if isinstance(total, Failure)],
        )

    def check_failures(self, failures: Sequence[Failure], total: int) -> None:
        """Raise if too many of `total` samples were skipped. Call it once for each step or validation."""
        failures = [failure for failure in failures if not failure.not_applicable]
        if failures and len(failures) / total > self._max_failure_ratio:
            raise RewardError(
                f"{len(failures)} of {total} responses got no score, which is more than "
                f"reward.max_failure_ratio={self._max_failure_ratio:g} allows. Remove the cause or raise the "
                f"ratio. The first failure: {failures[0].message}"
            )

    def _decided_by_agent(self, sample: Sample) -> Score | Failure | None:
        """No source sees an episode that failed, or that its agent has scored."""
        if not (transcript := sample.transcript) or transcript.needs_sources:
            return None
        if transcript.failure and self._fail_fast:
            raise RewardError(f"{transcript.failure} reward.on_failure=skip leaves such episodes out.")
        if transcript.failure:
            return Failure(transcript.failure)
        return transcript.reward and penalise(
            transcript.reward, sample, self._overlong, self._missing_eos_penalty
        )

    def _total(self, sample: Sample, results: list[tuple[Term, Score | Failure]]) -> Score | Failure:
        scores = []
        for term, result in results:
            if isinstance(result, Score):
                scores.append((term, result))
            elif not result.not_applicable:
                return Failure(term.prefixed(result.message))
        added = sample.transcript and sample.transcript.reward
        if not (results or added):
            return Score(0.0, {NO_REWARD: True})
        if not (scores or added):
            message = f"Every reward function returned None for a response to {sample.data_row.where}."
            return Failure(message, not_applicable=True)
        value, components = (
            sum(term.weight * score.value for term, score in scores),
            _components(scores) if scores else {},
        )
        if added:
            own = {"score": added.value} | ({} if added.acc_is_implied else added.parts)
            value, components = value + added.value, components | {f"agent/{name}": own[name] for name in own}
        weighted = Score(value, components)
        total = penalise(weighted, sample, self._overlong, self._missing_eos_penalty)
        if not math.isfinite(total.value):
            raise RewardError(
                f"The weighted reward of a response to {sample.data_row.where} is {total.value}. "
                "Lower the weights, the penalties or the scale of the scores."
            )
        return total


def _components(scores: list[tuple[Term, Score]]) -> dict[str, Any]:
    """Merge the sources' reward components as `<source>/<component>`. An unnamed source keeps its names."""
    first_term, first_score = scores[0]
    if first_term.name is None:
        return first_score.parts
    components = {
        f"{term.name}/{key}": value
        for term, score in scores
        for key, value in (score.parts | {"score": score.value}).items()
    }
    # Validation reads these two without a prefix, which is only meaningful if one source reports them.
    for key in ("acc", "pred"):
        values = [score.parts[key] for _, score in scores if key in score.parts and not score.acc_is_implied]
        if len(values) == 1:
            components[key] = values[0]
    return components
