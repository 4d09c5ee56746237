"""What every reward reads and returns."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True)
class Question:
    """One row of the data, with the values that the user wrote."""

    data_source: str
    prompt: list[dict[str, Any]] | str
    ground_truth: Any
    extra_info: dict[str, Any]
    where: str  # file and row, for messages


@dataclass(frozen=True)
class Answer:
    """One response of the policy to a question."""

    question: Question
    text: str  # without special tokens
    raw_text: str  # with special tokens, but not the policy's end tokens


@dataclass(frozen=True)
class Score:
    """A finite reward, and whatever else is recorded with it, as values that JSON can hold."""

    value: float
    parts: dict[str, Any]


class Reward(Protocol):
    """A source of scores. Both methods raise RewardError: a failure never becomes a score."""

    name: str

    def check(self, questions: Iterable[Question]) -> None:
        """Refuse rows that cannot be scored. Sees every row, before any weights load."""

    def score(self, answers: Sequence[Answer]) -> list[Score]:
        """One score for each answer, in order."""
