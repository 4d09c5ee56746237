"""Convolutions and scans over a pack, in which responses start from their prompt's final state.

The state is not detached, so the responses' gradients add up in it and flow on into the prompt.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from workers.model.mixing.context import Scan
from workers.packing import Segment

# Responses run side by side, padded to the longest, if they have at least this share of its tokens.
_LEAST_FILL = 0.75


class _Stretch(NamedTuple):
    """Tokens with no fork among them, and the index of the token before them."""

    tokens: range
    parent: int | None


class PackedRecurrence:
    """Each segment continues the state at the end of its prefix. One serves all layers of a pass."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self._segments, self._device = segments, device

    def __call__(self, scan: Scan, inputs: Sequence[Tensor]) -> Tensor:
        to_batches, to_pack = self._indices
        sizes = [len(batch) * len(batch[0].tokens) for batch in self._batches]
        arranged = [tensor.index_select(0, to_batches).split(sizes) for tensor in inputs]
        outputs, states_after = [], dict[int | None, Tensor]()
        for batch, *parts in zip(self._batches, *arranged, strict=True):
            is_root = batch[0].parent is None
            state = None if is_root else torch.cat([states_after[stretch.parent] for stretch in batch])
            output, state = scan.run([part.unflatten(0, (len(batch), -1)) for part in parts], state)
            outputs.append(output.flatten(0, 1))
            if batch[0].tokens[-1] in self._forks:
                states_after[batch[0].tokens[-1]] = state
        return torch.cat(outputs).index_select(0, to_pack)

    @cached_property
    def _forks(self) -> set[int]:
        """The tokens whose state another segment continues."""
        return {segment.prefix[-1] for segment in self._segments if segment.prefix}

    @cached_property
    def _batches(self) -> list[list[_Stretch]]:
        """The stretches of each call. One that is continued runs alone, since padding changes the state."""
        ends = sorted(fork + 1 for fork in self._forks)
        alone, leaves = list[_Stretch](), list[_Stretch]()
        for segment in self._segments:
            run, parent = segment.tokens, segment.prefix[-1] if segment.prefix else None
            cuts = ends[bisect_right(ends, run.start) : bisect_left(ends, run.stop)]
            for start, stop in pairwise([run.start, *cuts, run.stop]):
                is_leaf = parent is not None and stop - 1 not in self._forks
                (leaves if is_leaf else alone).append(_Stretch(range(start, stop), parent))
                parent = stop - 1
        batches: list[list[_Stretch]] = []
        for stretch in sorted(leaves, key=lambda stretch: -len(stretch.tokens)):
            if not batches or len(stretch.tokens) < _LEAST_FILL * len(batches[-1][0].tokens):
                batches.append([])
            batches[-1].append(stretch)
        return [[stretch] for stretch in alone] + batches

    @cached_property
    def _indices(self) -> tuple[Tensor, Tensor]:
        """The pack's token at each place of the padded batches, and each of those tokens' places."""
        tokens, places = [], torch.empty(self._segments[-1].tokens.stop, dtype=torch.long)
        filled = 0
        for batch in self._batches:
            steps = torch.arange(len(batch[0].tokens))
            for run in (stretch.tokens for stretch in batch):
                # Padding repeats the last token. It comes after, so it changes no output that is read.
                tokens.append((steps + run.start).clamp_max(run[-1]))
                places[run.start : run.stop] = steps[: len(run)] + filled
                filled += len(steps)
        return torch.cat(tokens).to(self._device, non_blocking=True), places.to(
            self._device, non_blocking=True
        )
