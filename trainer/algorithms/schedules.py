"""Learning-rate schedules, counted in trainer steps and not in optimizer updates."""

import math
from dataclasses import dataclass
from typing import Literal

Kind = Literal["constant", "cosine"]


@dataclass(frozen=True)
class Schedule:
    kind: Kind
    warmup_steps: int
    total_steps: int
    min_ratio: float = 0.0
    cycles: float = 0.5

    def multiplier(self, steps_done: int) -> float:
        """With a warm-up, the first step's is 0."""
        if steps_done < self.warmup_steps:
            return steps_done / self.warmup_steps
        if self.kind == "constant":
            return 1.0
        progress = (steps_done - self.warmup_steps) / max(1, self.total_steps - self.warmup_steps)
        wave = (1 + math.cos(2 * math.pi * self.cycles * progress)) / 2
        return self.min_ratio + (1 - self.min_ratio) * wave
