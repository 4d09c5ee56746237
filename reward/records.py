"""What a reward reads (`Sample`), what it returns (`Score` or `Failure`), and its interface (`Source`)."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from reward.errors import RewardError


@dataclass(frozen=True)
class DataRow:
    """One row of the dataset, with the values that the user wrote."""

    data_source: str
    prompt: list[dict[str, Any]] | str
    ground_truth: Any
    extra_info: dict[str, Any]
    where: str  # file and row number, for messages
    tools: list[dict[str, Any]] | None = None  # schemas of the functions that the prompt offers
    # Every column but the prompt's and the images', as written. Empty unless a source `reads_columns`.
    columns: dict[str, Any] = field(default_factory=dict)
    agent: str | None = None  # which runs its episodes; None for a single reply


@dataclass(frozen=True)
class Transcript:
    """A whole episode, with what tools and the agent wrote. Only users' functions read its texts."""

    text: str  # all turns and tool results, without special tokens
    raw_text: str
    messages: list[dict[str, Any]]  # those after the prompt
    extra_info: dict[str, Any]  # added to the row's
    reward: "Score | None" = None  # the agent's, which replaces the sources' scores
    reward_is_added: bool = False  # whether it is added to them instead
    failure: str | None = None  # why the episode must get no score

    @property
    def needs_sources(self) -> bool:
        return not self.failure and (self.reward is None or self.reward_is_added)


@dataclass(frozen=True)
class Sample:
    """One response of the policy, decoded, with the row that it responds to.

    Of an episode, the texts are its last turn's. So a rule or a model never credits what a tool wrote.
    """

    data_row: DataRow
    text: str  # without special tokens
    raw_text: str  # with special tokens, except EOS
    tokens: int = 0  # the response's length, EOS included
    ended: bool = True  # False if it was truncated at the length limit
    seed: int = 0  # for a reward that draws random numbers
    in_thought: bool = False  # whether the prompt opened a think block, before any prefill
    token_ids: Sequence[int] = ()  # EOS included
    prefill: str = ""  # the start of the assistant's message, if the prompt supplied one
    group: int = 0  # tells apart the groups that are scored together
    steps_done: int = 0  # the training steps that were finished when its group was started
    transcript: Transcript | None = None  # of an episode
    is_for_training: bool = False  # if so, only its score against the rest of its group matters

    @property
    def whole(self) -> "Sample | Transcript":
        """What has the texts that a user's function gets."""
        return self.transcript or self


@dataclass(frozen=True)
class Score:
    """A sample's finite reward, and the components to log with it."""

    value: float
    parts: dict[str, Any]  # the reward components, such as `acc`, as values that JSON can hold
    # A function that returns a bare number has it logged as `acc`, though it may not be an accuracy.
    acc_is_implied: bool = field(default=False, compare=False)
    before_penalties: float | None = field(default=None, compare=False)
    seed: int = field(default=0, compare=False)  # the sample's, so that rescoring can repeat random draws


@dataclass(frozen=True)
class Failure:
    """Why a sample has no score. A failed reward is missing, never zero."""

    message: str  # names the source, the row and the cause
    # A function for TRL returned None. That is no error, and the sample's other sources still score it.
    not_applicable: bool = False


# Each sample's index with its result, in any order.
Results = Generator[tuple[int, Score | Failure], None, None]


class Source(ABC):
    """Scores samples with a built-in rule, a user's function, a reward model or a judge.

    A subclass sets `name` and implements `stream`; the other methods are optional hooks. It reports one
    sample's problem as a `Failure`, and raises RewardError for a problem that must stop the run.
    """

    name: str
    # Whether it reads `DataRow.columns`. Only then are they kept, dumped, and compared on resuming.
    reads_columns = False
    # If not, a row may have several columns that could each be its ground truth.
    reads_truth = True

    @abstractmethod
    def stream(self, samples: Sequence[Sample]) -> Results:
        """Yield each sample's result when it is ready. Closing the generator cancels the remaining work."""

    def score(self, samples: Sequence[Sample], *, fail_fast: bool = False) -> list[Score | Failure]:
        """Return one result for each sample, in order. With `fail_fast`, raise the first failure at once."""
        by_index = {}
        with closing(self.stream(samples)) as results:
            for index, result in results:
                if fail_fast and isinstance(result, Failure) and not result.not_applicable:
                    raise RewardError(result.message)
                by_index[index] = result
        return [by_index[index] for index in range(len(samples))]

    def check(self, data_rows: Iterable[DataRow]) -> None:  # noqa: B027
        """Refuse rows that cannot be scored, and probe servers. This runs before any weights load."""

    def warnings(self) -> list[str]:
        """Return what is doubtful about the rows checked so far."""
        return []

    def check_loaded(self) -> None:  # noqa: B027
        """Run the checks that need a local model's weights."""

    def close(self) -> None:  # noqa: B027
        """End the source's processes and connections. Another thread may still be in `score`."""


def numeric_parts(scores: Sequence[Score]) -> dict[str, list[float]]:
    """Collect each reward component's values, from the scores that have it as a number or a boolean."""
    values: dict[str, list[float]] = {}
    for score in scores:
        for name, value in score.parts.items():
            if isinstance(value, int | float) and abs(value) <= sys.float_info.max:
                values.setdefault(name, []).append(float(value))
    return dict(sorted(values.items()))
