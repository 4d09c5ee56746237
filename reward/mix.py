"""The reward of a run: a weighted sum of sources, less the penalties, under one failure policy."""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from reward.errors import RewardError, quote
from reward.functions.source import FunctionReward
from reward.models.classifier import ModelReward
from reward.penalties import Overlong, penalise
from reward.records import DataRow, Failure, Sample, Score, Source


@dataclass(frozen=True)
class Term:
    """A source in the mix. The only source of the short form has no name."""

    source: Source
    name: str | None = None
    weight: float = 1.0
    data_sources: Collection[str] | None = None  # None covers every row.

    def covers(self, data_row: DataRow) -> bool:
        return self.data_sources is None or data_row.data_source in self.data_sources


class Scored(NamedTuple):
    scores: list[Score | None]  # None for an answer that is left out
    failures: list[Failure]  # one for each None, in order


class Mix:
    def __init__(
        self,
        terms: Sequence[Term],
        *,
        on_failure: Literal["stop", "skip"],
        max_failure_ratio: float,
        overlong: Overlong | None,
        missing_eos_penalty: float,
    ) -> None:
        _check_terms(terms)
        if on_failure not in ("stop", "skip"):
            raise RewardError(f"reward.on_failure={on_failure} is not a policy. Choose stop or skip.")
        if overlong is not None and overlong.buffer < 1:
            raise RewardError(
                f"reward.reward_kwargs.overlong_buffer_cfg.len={overlong.buffer} leaves the penalty no "
                "tokens to grow over. Set it to 1 or more."
            )
        self._terms = terms
        self._stops = on_failure == "stop"
        self._max_failure_ratio = max_failure_ratio
        self._overlong, self._missing_eos_penalty = overlong, missing_eos_penalty
        self.name = " + ".join(map(_describe, terms))

    def check(self, data_rows: Iterable[DataRow]) -> list[str]:
        """Refuse rows that cannot be scored, and probe servers. Gives notes for the user."""
        # Rows that can be gone through again are not copied, since there may be millions.
        data_rows = list(data_rows) if isinstance(data_rows, Iterator) else data_rows
        examples: dict[str, DataRow] = {}
        for data_row in data_rows:
            examples.setdefault(data_row.data_source, data_row)
        for data_row in examples.values():
            self.require_covered(data_row)
        for term in self._terms:
            term.source.check(filter(term.covers, data_rows))
        models = (term.source for term in self._terms if isinstance(term.source, ModelReward))
        return self.coverage_notes(examples) + [note for model in models for note in model.notes()]

    def imported_texts(self) -> dict[str, bytes]:
        """Of the modules that users' functions brought with them."""
        functions = (term.source for term in self._terms if isinstance(term.source, FunctionReward))
        return {name: text for function in functions for name, text in function.imported_texts().items()}

    def coverage_notes(self, examples: Mapping[str, DataRow]) -> list[str]:
        """`examples` has a row of each data source."""
        notes = []
        for term in self._terms:
            covered = any(map(term.covers, examples.values()))
            absent = sorted(set(term.data_sources or ()) - examples.keys())
            if term.name is not None and (absent or not covered):
                effect = (
                    "matches no row, so it scores nothing"
                    if not covered
                    else f"has no rows of {quote(absent)}"
                )
                notes.append(
                    f"reward.sources.{term.name}.data_sources {effect}. "
                    f"The data has {quote(sorted(examples))}."
                )
        return notes

    def require_keywords(self, lacking: Mapping[str, str]) -> None:
        """Refuse a function that names a keyword which has no value here. `lacking` has the reasons."""
        for term in self._terms:
            if isinstance(term.source, FunctionReward):
                term.source.require_keywords(lacking)

    def check_loaded(self) -> None:
        for term in self._terms:
            term.source.check_loaded()

    def score(self, answers: Sequence[Sample]) -> Scored:
        """Under the stop policy, a failure is raised as RewardError."""
        for answer in answers:
            self.require_covered(answer.data_row)
        results: list[list[tuple[Term, Score | Failure]]] = [[] for _ in answers]
        for term in self._terms:
            indices = [index for index, answer in enumerate(answers) if term.covers(answer.data_row)]
            if indices:
                own = self._score_with(term, [answers[index] for index in indices])
                for index, result in zip(indices, own, strict=True):
                    results[index].append((term, result))
        totals = list(map(self._total, answers, results))
        return Scored(
            [total if isinstance(total, Score) else None for total in totals],
            [total for total in totals if isinstance(total, Failure)],
        )

    def check_failures(self, failures: Sequence[Failure], total: int) -> None:
        """The cap. Call it once a step or validation, with all its failures and its number of answers."""
        if failures and len(failures) / total > self._max_failure_ratio:
            raise RewardError(
                f"{len(failures)} of {total} responses got no score, which is more than "
                f"reward.max_failure_ratio={self._max_failure_ratio:g} allows. Remove the cause or raise the "
                f"ratio. The first failure: {failures[0].message}"
            )

    def close(self) -> None:
        with ExitStack() as closers:
            for term in self._terms:
                closers.callback(term.source.close)

    def require_covered(self, data_row: DataRow) -> None:
        if not any(term.covers(data_row) for term in self._terms):
            keys = " or ".join(f"reward.sources.{term.name}.data_sources" for term in self._terms)
            raise RewardError(
                f"{data_row.where}: no reward source covers data_source {quote(data_row.data_source)}. "
                f"Add it to {keys}, or remove its rows."
            )

    def _score_with(self, term: Term, answers: list[Sample]) -> list[Score | Failure]:
        try:
            return term.source.score(answers, fail_fast=self._stops)
        except RewardError as error:
            raise RewardError(_attribute(term, str(error))) from error

    def _total(self, answer: Sample, results: list[tuple[Term, Score | Failure]]) -> Score | Failure:
        scores = []
        for term, result in results:
            if isinstance(result, Failure):
                return Failure(_attribute(term, result.message))
            scores.append((term, result))
        value = sum(term.weight * score.value for term, score in scores)
        total = penalise(Score(value, _parts(scores)), answer, self._overlong, self._missing_eos_penalty)
        if not math.isfinite(total.value):
            raise RewardError(
                f"The weighted reward of a response to {answer.data_row.where} is {total.value}. "
                "Lower the weights, the penalties or the scale of the scores."
            )
        return total


def _parts(scores: list[tuple[Term, Score]]) -> dict[str, Any]:
    if scores[0][0].name is None:
        return scores[0][1].parts
    parts = {
        f"{term.name}/{key}": value
        for term, score in scores
        for key, value in (score.parts | {"score": score.value}).items()
    }
    # Validation reads these two by name. From several sources, neither would be the row's.
    for key in ("acc", "pred"):
        reported = [
            score.parts[key] for _, score in scores if key in score.parts and not score.acc_is_implied
        ]
        if len(reported) == 1:
            parts[key] = reported[0]
    return parts


def _check_terms(terms: Sequence[Term]) -> None:
    names = [term.name for term in terms]
    if not terms or len(set(names)) < len(names) or (None in names and len(names) > 1):
        raise RewardError("reward.sources needs at least one source, and a different name for each.")
    for term in terms:
        if term.name is not None and not re.fullmatch(r"[\w-]+", term.name):
            raise RewardError(
                f"reward.sources has the name {quote(term.name)}, which cannot be part of a metric's name. "
                "Use letters, digits, _ and -."
            )
        if not math.isfinite(term.weight):
            raise RewardError(f"reward.sources.{term.name}.weight={term.weight}: set it to a finite number.")


def _attribute(term: Term, message: str) -> str:
    return message if term.name is None else f"reward.sources.{term.name}: {message}"


def _describe(term: Term) -> str:
    if term.name is None:
        return term.source.name
    rows = "" if term.data_sources is None else f", on {', '.join(sorted(term.data_sources))}"
    return f"{term.weight:g} x {term.name} ({term.source.name}{rows})"
