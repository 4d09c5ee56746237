"""A hybrid model's convolutions and scans on the torch engine's cache. Each object serves one pass."""

from collections.abc import Sequence

import torch
from torch import Tensor

from workers.model.mixing.context import Scan
from workers.rollout.torch_engine.cache import Cache


class SpanRecurrence:
    """Runs over spans of tokens that lie end to end, and stores the state after each one in its slot.

    With `continues`, a span starts from the state that its slot holds.
    """

    def __init__(self, cache: Cache, slots: list[int], lengths: list[int], *, continues: bool) -> None:
        self._states, self._slots, self._lengths, self._continues = (
            iter(cache.states),
            slots,
            lengths,
            continues,
        )

    def __call__(self, scan: Scan, inputs: Sequence[Tensor]) -> Tensor:
        states, outputs = next(self._states), []
        for slot, *span in zip(self._slots, *(tensor.split(self._lengths) for tensor in inputs), strict=True):
            state = states[slot : slot + 1]
            output, after = scan.run([tensor[None] for tensor in span], state if self._continues else None)
            state.copy_(after)
            outputs.append(output[0])
        return torch.cat(outputs)


class DecodeRecurrence:
    """One new token for each running response, which advances the state in its row."""

    def __init__(self, responses: Cache) -> None:
        self._states = iter(responses.states)

    def __call__(self, scan: Scan, inputs: Sequence[Tensor]) -> Tensor:
        states = next(self._states)
        output, after = scan.step([tensor[:, None] for tensor in inputs], states)
        states.copy_(after)
        return output[:, 0]
