"""The norm and the gate of workers/fused.py, with the same arguments and results."""

from ctypes import addressof, c_float

import torch
from torch import Tensor

from workers.native.library import address, call


def _same_shape(*tensors: Tensor) -> list[Tensor]:
    if len({tensor.shape for tensor in tensors}) > 1:
        raise ValueError(f"The shapes differ: {[tuple(tensor.shape) for tensor in tensors]}")
    return [tensor.contiguous() for tensor in tensors]


def normed(hidden: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    if weight.shape != hidden.shape[-1:]:
        raise ValueError(f"A norm of {tuple(weight.shape)} cannot take {tuple(hidden.shape)}")
    hidden, small = hidden.contiguous(), c_float(epsilon)
    output, factor = torch.empty_like(hidden), hidden.new_empty(*hidden.shape[:-1], 1)
    addresses = (address(hidden), address(weight), addressof(small), address(output), address(factor))
    call("norm_forward", *addresses, factor.numel(), len(weight), torch.get_num_threads())
    return output, factor


def norm_gradients(grad: Tensor, hidden: Tensor, weight: Tensor, factor: Tensor) -> tuple[Tensor, Tensor]:
    (grad, hidden), threads = _same_shape(grad, hidden), torch.get_num_threads()
    of_hidden, of_weight = torch.empty_like(hidden), weight.new_zeros(threads, len(weight))
    tensors = (grad, hidden, weight, factor, of_hidden, of_weight)
    call("norm_backward", *map(address, tensors), factor.numel(), len(weight), threads)
    return of_hidden, of_weight.sum(0)


def gated(gate: Tensor, up: Tensor) -> Tensor:
    gate, up = _same_shape(gate, up)
    output = torch.empty_like(gate)
    call("gate_forward", *map(address, (gate, up, output)), gate.numel(), torch.get_num_threads())
    return output


def gate_gradients(
    grad: Tensor, gate: Tensor, up: Tensor, again: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    inputs = _same_shape(grad, gate, up)
    of_gate, of_up = gate.new_empty(gate.shape), gate.new_empty(gate.shape)
    output = gate.new_empty(gate.shape) if again else None
    tensors = (*inputs, of_gate, of_up, output)
    call("gate_backward", *map(address, tensors), gate.numel(), torch.get_num_threads())
    return of_gate, of_up, output
