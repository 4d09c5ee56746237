"""Linear layers as oneDNN decodes fastest: few rows, and the same weights at every step."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from workers.native import matmul

# Layers of one module that read the same input.
_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


class _Joint:
    """Some layers as one product, on a copy of their weights in oneDNN's own layout."""

    def __init__(self, layers: Sequence[nn.Linear], rows: int) -> None:
        self._sizes = [layer.out_features for layer in layers]
        weight = (
            torch.cat([layer.weight.detach() for layer in layers])
            if len(layers) > 1
            else layers[0].weight.detach()
        )
        biases = [layer.bias.detach() for layer in layers if layer.bias is not None]
        self._bias = torch.cat(biases) if biases else None
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
        self._input: Tensor | None = None
        self._waiting: dict[int, Tensor] = {}

    def part(self, index: int, inputs: Tensor) -> Tensor:
        if len(self._sizes) == 1:
            return matmul.onednn_linear(inputs, self._weight, self._bias)
        if inputs is not self._input or index not in self._waiting:
            self._input = inputs
            self._waiting = dict(
                enumerate(
                    matmul.onednn_linear(inputs, self._weight, self._bias).split_with_sizes(self._sizes, -1)
                )
            )
        output = self._waiting.pop(index)
        if not self._waiting:
            self._input = None
        return output


def _sets_of_layers(parent: nn.Module) -> Iterator[list[nn.Linear]]:
    layers = {
        name: layer
        for name, layer in parent.named_children()
        if isinstance(layer, nn.Linear)
        and layer.weight.is_cpu
        and matmul.packs_for_decoding(layer.weight.dtype)
    }
    for names in _SIBLINGS:
        if layers.keys() >= set(names) and len({layers[name].bias is None for name in names}) == 1:
            yield [layers.pop(name) for name in names]
    yield from ([layer] for layer in layers.values())


@contextmanager
def prepared_for_decoding(parents: Sequence[nn.Module], rows: int) -> Iterator[None]:
    """For these modules' own layers. The copies last only for the block, so they never outlive an update."""
    changed = []
    try:
        for layers in (layers for parent in parents for layers in _sets_of_layers(parent)):
            joint = _Joint(layers, rows)
            for index, layer in enumerate(layers):
                layer.forward = partial(joint.part, index)  # type: ignore[method-assign]
                changed.append(layer)
        yield
    finally:
        for layer in changed:
            del layer.forward
