"""Convolutions and scans over a pack, in which responses start from their prompt's final state.

The state is not detached, so the responses' gradients add up in it and flow on into the prompt.
"""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from workers.model.mixing.context import Scan
from workers.packing import Segment

# Responses run side by side, padded to the longest, if they have at least this share of its tokens.
_LEAST_FILL = 0.75


class PackedRecurrence:
    """Each segment continues the state at the end of its prefix. One serves all layers of a pass."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self._segments, self._device = segments, device

    def __call__(self, scan: Scan, inputs: Sequence[Tensor]) -> Tensor:
        to_batches, to_pack = self._indices
        sizes = [len(batch) * len(batch[0].tokens) for batch in self._batches]
        arranged = [tensor.index_select(0, to_batches).split(sizes) for tensor in inputs]
        outputs, final_states = [], dict[range, Tensor]()
        for batch, *parts in zip(self._batches, *arranged, strict=True):
            state = (
                torch.cat([final_states[segment.prefix] for segment in batch]) if batch[0].prefix else None
            )
            output, state = scan.run([part.unflatten(0, (len(batch), -1)) for part in parts], state)
            outputs.append(output.flatten(0, 1))
            if not batch[0].prefix:
                final_states[batch[0].tokens] = state
        return torch.cat(outputs).index_select(0, to_pack)

    @cached_property
    def _batches(self) -> list[list[Segment]]:
        """The segments of each call, longest first. A prompt runs alone, since padding changes the state."""
        prompts = [[segment] for segment in self._segments if not segment.prefix]
        batches: list[list[Segment]] = []
        for segment in sorted((s for s in self._segments if s.prefix), key=lambda s: -len(s.tokens)):
            if not batches or len(segment.tokens) < _LEAST_FILL * len(batches[-1][0].tokens):
                batches.append([])
            batches[-1].append(segment)
        return prompts + batches

    @cached_property
    def _indices(self) -> tuple[Tensor, Tensor]:
        """The pack's token at each place of the padded batches, and each of those tokens' places."""
        tokens, places = [], torch.empty(self._segments[-1].tokens.stop, dtype=torch.long)
        filled = 0
        for batch in self._batches:
            steps = torch.arange(len(batch[0].tokens))
            for run in (segment.tokens for segment in batch):
                # Padding repeats the last token. It comes after, so it changes no output that is read.
                tokens.append((steps + run.start).clamp_max(run[-1]))
                places[run.start : run.stop] = steps[: len(run)] + filled
                filled += len(steps)
        return torch.cat(tokens).to(self._device, non_blocking=True), places.to(
            self._device, non_blocking=True
        )
