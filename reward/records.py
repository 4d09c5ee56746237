"""What every reward reads and returns."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

# The part that is 1 where a response used up a built-in rule's time, memory or recursion depth.
EXHAUSTED = "rule_exhausted"


@dataclass(frozen=True)
class DataRow:
    """One row of the data, with the values that the user wrote."""

    data_source: str
    prompt: list[dict[str, Any]] | str
    ground_truth: Any
    extra_info: dict[str, Any]
    where: str  # file and row, for messages
    tools: list[dict[str, Any]] | None = None  # schemas of the functions that the prompt offers


@dataclass(frozen=True)
class Sample:
    """One response of the policy to a question."""

    data_row: DataRow
    text: str  # without special tokens
    raw_text: str  # with special tokens, but not the policy's end tokens
    tokens: int = 0  # how many the policy wrote, its end token included
    ended: bool = True  # False if the length limit cut it off
    seed: int = 0  # for a reward that draws random numbers
    in_thought: bool = False  # whether the prompt has opened a think block, before any prefill
    token_ids: Sequence[int] = ()  # its end token included
    prefill: str = ""  # the text of the assistant's message that it continues


@dataclass(frozen=True)
class Score:
    """A finite reward, and whatever else is recorded with it, as values that JSON can hold."""

    value: float
    parts: dict[str, Any]
    # A function that returns a bare number has it recorded as `acc`, though it may be no accuracy.
    acc_is_implied: bool = field(default=False, compare=False)
    before_penalties: float | None = field(default=None, compare=False)
    # Its answer's, with which a reward that draws random numbers gives this score again.
    seed: int = field(default=0, compare=False)


@dataclass(frozen=True)
class Failure:
    """Why one answer has no score. The message names the source, the row and the cause."""

    message: str


class Source(Protocol):
    """A source of scores. Its methods raise RewardError for what no failure policy may skip."""

    name: str

    def check(self, data_rows: Iterable[DataRow]) -> None:
        """Refuse rows that cannot be scored, and probe servers. Runs before any weights load."""

    def check_loaded(self) -> None:
        """The checks that need a local model's weights."""

    def score(self, answers: Sequence[Sample], *, fail_fast: bool = False) -> list[Score | Failure]:
        """A result for each answer, in order. With `fail_fast`, the first failure is raised at once."""

    def close(self) -> None:
        """End its processes and connections for good. Another thread may be in `score`."""


def numeric_parts(scores: Sequence[Score]) -> dict[str, list[float]]:
    """Collect each reward component's values, from the scores that have it as a number or a boolean."""
    values: dict[str, list[float]] = {}
    for score in scores:
        for name, value in score.parts.items():
            if isinstance(value, int | float) and abs(value) <= sys.float_info.max:
                values.setdefault(name, []).append(float(value))
    return dict(sorted(values.items()))
