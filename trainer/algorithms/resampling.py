"""Policy filtration (PF-PPO, Shen et al. 2024): train more on responses with clear scores."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

Method = Literal["pow", "max_min", "max_random"]


@dataclass(frozen=True)
class Resampling:
    method: Method
    power: float

    def weights(self, scores: Tensor) -> Tensor:
        """[responses] -> [responses]. All are above 0, so that even a batch of zeros can be drawn from."""
        match self.method:
            case "pow":
                weights = scores.abs() ** self.power
            case "max_min":
                weights = (scores == scores.max()) | (scores == scores.min())
            case "max_random":
                weights = torch.where(scores == scores.max(), 0.4, 0.1)
        return weights.double() + 1e-8

    def draw(self, scores: Tensor, random: np.random.Generator) -> list[int]:
        """Draw as many responses as there are, with replacement."""
        weights = self.weights(scores).numpy()
        return random.choice(len(weights), len(weights), p=weights / weights.sum()).tolist()
