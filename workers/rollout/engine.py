"""What the loop asks of a rollout engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from workers.ranks import Weights
from workers.records import Group


@dataclass(frozen=True)
class Sampling:
    """All that decides sampling. A model's own generation config has no say."""

    n: int
    max_tokens: int
    # 0 is greedy.
    temperature: float = 1.0
    top_p: float = 1.0
    # Below 1, there is no limit.
    top_k: int = -1
    ignore_eos: bool = False


@dataclass(frozen=True)
class Request:
    prompt_ids: list[int]
    # With a response's index in its group, this names the response's random stream.
    seed: tuple[int, ...]


class RolloutEngine(Protocol):
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Group]:
        """One group for each request, in order."""

    def load_weights(self, weights: Weights, version: int) -> None:
        """Replace every weight. Nothing computed under the earlier ones is used again."""

    def sleep(self) -> None:
        """Give back the device's memory, weights included. `load_weights` wakes the engine."""
