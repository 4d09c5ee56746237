"""What the cluster model assumes about lengths and hardware. None of it was measured."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from workers.packing import GroupShape

# The standard deviation of a length's logarithm. Half of a response's variance is shared within its group.
SIGMA = 0.6


@dataclass(frozen=True)
class Lengths:
    """Prompts are drawn from `prompts`. Responses are log-normal, and cut at the length limit."""

    prompts: Sequence[int]
    median_response: int
    # The share of groups whose scores are all equal.
    zero_variance: float = 0.0

    def draw(self, groups: int, n: int, limit: int, rng: np.random.Generator) -> list[GroupShape]:
        spread = (rng.normal(size=(groups, 1)) + rng.normal(size=(groups, n))) * SIGMA / np.sqrt(2)
        responses = (self.median_response * np.exp(spread)).round().clip(1, limit).astype(int)
        return list(
            map(GroupShape, rng.choice(np.asarray(self.prompts), groups).tolist(), responses.tolist())
        )


@dataclass(frozen=True)
class Hardware:
    """The sustained rates of one GPU. The defaults are an H100 with NVLink and a 400 Gb/s network card."""

    flops: float = 400e12
    # Bytes a second: from its own memory, to the other GPUs of its node, and to other nodes.
    memory: float = 2500e9
    within_node: float = 300e9
    between_nodes: float = 40e9
    # Seconds for each step of a collective, which takes about one for each of its ranks.
    latency: float = 5e-6

    def describe(self) -> str:
        return (
            f"{self.flops / 1e12:g} TFLOP/s and {self.memory / 1e9:,g} GB/s of memory a GPU, "
            f"{self.within_node / 1e9:g} GB/s within a node, {self.between_nodes / 1e9:g} GB/s a GPU between "
            "nodes"
        )
