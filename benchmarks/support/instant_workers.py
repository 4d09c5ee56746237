"""Workers that answer with random numbers instead of running a model, so that a large step is short."""

from collections.abc import Collection, Sequence
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from workers.interfaces import LossFn, Role, UpdateResult
from workers.placement.worker import ModelWorker
from workers.ranks import Ranks, Weights
from workers.records import Batch, TokenOutputs
from workers.requests import Completion, Request
from workers.rollout.engine import RolloutEngine
from workers.settings import WorkerSettings

VOCABULARY = 2**15
MEAN_LENGTH = 1200
# Of the lengths' logarithm. The median is then 1,000 tokens.
_SPREAD = 0.6
_TOKENS_PER_PASS = 128


class InstantEngine(RolloutEngine):
    """Responses have log-normal lengths, and finish in the order of those."""

    def __init__(self) -> None:
        super().__init__()
        self._random = np.random.default_rng(0)
        # Each unfinished request's length, and the tokens that it still lacks.
        self._lengths: dict[int, int] = {}
        self._left: dict[int, int] = {}

    def _load(self, weights: Weights) -> None:
        """It has no use for them."""

    def _add(self, requests: Sequence[Request]) -> None:
        for request in requests:
            factor = np.random.default_rng(request.seed).lognormal(-(_SPREAD**2) / 2, _SPREAD)
            length = min(1 + int(MEAN_LENGTH * factor), request.sampling.max_tokens)
            self._lengths[request.id] = self._left[request.id] = length

    def _advance(self) -> tuple[list[Completion], int]:
        self._left = {id: left - _TOKENS_PER_PASS for id, left in self._left.items()}
        return self._remove([id for id, left in self._left.items() if left <= 0]), _TOKENS_PER_PASS

    def _remove(self, ids: Collection[int]) -> list[Completion]:
        completions = []
        for id in ids:
            left, length = max(0, self._left.pop(id)), self._lengths.pop(id)
            token_ids = self._random.integers(1, VOCABULARY, length - left).tolist()
            logprobs = (-self._random.random(length - left, np.float32)).tolist()
            completions.append(Completion(id, token_ids, logprobs, None if left else "stop", self.version))
        return completions


class InstantWorker(ModelWorker):
    def __init__(self, settings: WorkerSettings, ranks: Ranks) -> None:
        with patch("workers.placement.worker.start_torch", return_value=InstantEngine()):
            super().__init__(settings, ranks)

    def score(self, role: Role, batch: Batch, planned: Any = None) -> TokenOutputs:
        return TokenOutputs(-torch.rand(len(batch.loss_mask)), torch.rand(len(batch.loss_mask)))

    def update(
        self,
        role: Role,
        batch: Batch,
        loss: LossFn,
        lr: float,
        returns_outputs: bool = True,
        planned: Any = None,
    ) -> UpdateResult:
        outputs: Any = self.score(role, batch) if returns_outputs else None
        return UpdateResult({"loss": 0.0}, outputs, 1.0, 1, [sum(batch.lengths)], 0)
