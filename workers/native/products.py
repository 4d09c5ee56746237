"""Matrix multiplication, for use outside autograd."""

import torch
from torch import Tensor

from workers.native.library import address, call_for, start_of


def gemm(left: Tensor, right: Tensor, into: Tensor | None = None) -> Tensor:
    """`left @ right`, which is added to a float32 `into` if given. A transposed operand costs no copy."""
    (rows, depth), columns = left.shape, right.shape[1]
    if len(right) != depth or (into is not None and into.shape != (rows, columns)):
        raise ValueError(f"Cannot multiply {tuple(left.shape)} by {tuple(right.shape)}")
    if left.dtype != right.dtype or (into is not None and into.dtype != torch.float32):
        raise ValueError("A multiplication takes operands of one precision, and adds only to float32")
    if not rows * depth * columns:
        return left.new_zeros(rows, columns) if into is None else into
    out = left.new_empty(rows, columns) if into is None else into
    left, right = _readable(left), _readable(right.T)
    operands = (start_of(left), *left.stride(), start_of(right), *right.stride())
    sizes = (rows, columns, depth, torch.get_num_threads())
    call_for(left.dtype, "product", *operands, address(out if into is None else None), address(into), *sizes)
    return out


def _readable(operand: Tensor) -> Tensor:
    """Copy the operand unless one stride is 1. If that is along the sum, bfloat16s must fill whole pairs."""
    across, along = operand.stride()
    depth, unit = operand.shape[1], 4 // operand.itemsize
    has_whole_terms = across % unit == depth % unit == 0
    if has_whole_terms if along == 1 else across == 1:
        return operand
    copy = operand.new_zeros(len(operand), depth + depth % unit)
    copy[:, :depth] = operand
    return copy


def fits_few_rows_kernel(weight: Tensor) -> bool:
    """Whether `few_rows_linear` can read the weight: it takes bfloat16s in pairs."""
    return weight.dtype != torch.bfloat16 or weight.shape[1] % 2 == 0


def few_rows_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`inputs @ weight.T + bias` in float32, at about the speed at which the weight can be read."""
    outputs, depth = weight.shape
    if inputs.shape[-1] != depth or (bias is not None and bias.shape != (outputs,)):
        raise ValueError(f"A layer of {tuple(weight.shape)} cannot take {tuple(inputs.shape)}")
    if inputs.dtype != weight.dtype or (bias is not None and bias.dtype != weight.dtype):
        raise ValueError(f"A layer in {weight.dtype} takes no other precision")
    if not fits_few_rows_kernel(weight):
        raise ValueError("In bfloat16, a layer must have an even number of inputs")
    inputs, weight = inputs.contiguous(), weight.contiguous()
    out = inputs.new_empty(*inputs.shape[:-1], outputs, dtype=torch.float32)
    sizes = (inputs.shape[:-1].numel(), depth, outputs)
    addresses = map(address, (inputs, weight, bias, out))
    call_for(weight.dtype, "few_rows_linear", *addresses, *sizes, torch.get_num_threads())
    return out
