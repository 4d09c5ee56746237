"""Matrix products, for use outside autograd."""

import torch
from torch import Tensor

from workers.native.library import address, call, start_of


def product(left: Tensor, right: Tensor, into: Tensor | None = None) -> Tensor:
    """`left @ right`, which is added to `into` if that is given. A transposed operand costs no copy."""
    (rows, depth), columns = left.shape, right.shape[1]
    if len(right) != depth or (into is not None and into.shape != (rows, columns)):
        raise ValueError(f"Cannot multiply {tuple(left.shape)} by {tuple(right.shape)}")
    if not rows * depth * columns:
        return left.new_zeros(rows, columns) if into is None else into
    out = left.new_empty(rows, columns) if into is None else into
    left, right = (own if 1 in own.stride() else own.contiguous() for own in (left, right.T))
    operands = (start_of(left), *left.stride(), start_of(right), *right.stride())
    call("product", *operands, address(out), rows, columns, depth, into is not None, torch.get_num_threads())
    return out


def few_rows_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`inputs @ weight.T + bias`, at about the speed at which the weight can be read."""
    outputs, depth = weight.shape
    if inputs.shape[-1] != depth or (bias is not None and bias.shape != (outputs,)):
        raise ValueError(f"A layer of {tuple(weight.shape)} cannot take {tuple(inputs.shape)}")
    inputs, weight, out = (
        inputs.contiguous(),
        weight.contiguous(),
        inputs.new_empty(*inputs.shape[:-1], outputs),
    )
    sizes = (inputs.shape[:-1].numel(), depth, outputs)
    call("few_rows_linear", *map(address, (inputs, weight, bias, out)), *sizes, torch.get_num_threads())
    return out
