"""Where a reward model runs: behind a function from token ids to numbers, or on a server."""

import math
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Any, Protocol

from reward.errors import RewardError
from reward.outcomes import Outcomes
from reward.records import Failure, Sample, Score

ScoreIds = Callable[[list[list[int]]], list[float]]


class Backend(Protocol):
    def values(self, inputs: Sequence[Any]) -> Generator[tuple[int, float | str], None, None]:
        """Each input's index and its value, or why it has none, in any order."""

    def close(self) -> None: ...


class Local:
    """`name` is the model's, for messages."""

    def __init__(self, score_ids: ScoreIds, name: str) -> None:
        self._score_ids, self._name = score_ids, name

    def values(self, inputs: Sequence[list[int]]) -> Generator[tuple[int, float | str], None, None]:
        values = self._score_ids(list(inputs))
        if len(values) != len(inputs):
            raise RewardError(f"The {self._name} gave {len(values)} scores for {len(inputs)} responses.")
        yield from enumerate(map(float, values))

    def close(self) -> None:
        """The weights are the caller's."""


def model_outcomes(
    backend: Backend, name: str, answers: Sequence[Sample], inputs: Sequence[Any], truncated: Sequence[bool]
) -> Outcomes:
    with closing(backend.values(inputs)) as values:
        for index, value in values:
            response = f"a response to {answers[index].data_row.where}"
            if isinstance(value, str):
                yield index, Failure(f"The {name} failed on {response}: {value}.")
            elif not math.isfinite(value):
                advice = "Check its weights, and that its precision is not float16, which can overflow."
                yield index, Failure(f"The {name} gave {value} for {response}. {advice}")
            else:
                yield index, Score(value, {"rm_truncated": truncated[index]})
