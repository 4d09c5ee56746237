"""Kernels that go through memory once: RMSNorm, the SiLU gate, rotary positions and adding gradients."""

from ctypes import addressof, c_float
from typing import Any

import torch
from torch import Tensor

from workers.native.library import address, call_for, serves


def _alike(*tensors: Tensor) -> list[Tensor]:
    if len({(tensor.shape, tensor.dtype) for tensor in tensors}) > 1:
        raise ValueError(f"The tensors differ: {[(tuple(t.shape), t.dtype) for t in tensors]}")
    return [tensor.contiguous() for tensor in tensors]


def normed(hidden: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    if weight.shape != hidden.shape[-1:] or weight.dtype != hidden.dtype:
        raise ValueError(f"A norm of {tuple(weight.shape)} cannot take {tuple(hidden.shape)}")
    hidden, small = hidden.contiguous(), c_float(epsilon)
    output, factor = torch.empty_like(hidden), hidden.new_empty(*hidden.shape[:-1], 1, dtype=torch.float32)
    addresses = (address(hidden), address(weight), addressof(small), address(output), address(factor))
    call_for(weight.dtype, "norm_forward", *addresses, factor.numel(), len(weight), torch.get_num_threads())
    return output, factor


def norm_gradients(grad: Tensor, hidden: Tensor, weight: Tensor, factor: Tensor) -> tuple[Tensor, Tensor]:
    (grad, hidden), threads = _alike(grad, hidden), torch.get_num_threads()
    of_hidden, of_weight = torch.empty_like(hidden), factor.new_zeros(threads, len(weight))
    tensors = (grad, hidden, weight, factor, of_hidden, of_weight)
    call_for(weight.dtype, "norm_backward", *map(address, tensors), factor.numel(), len(weight), threads)
    return of_hidden, of_weight.sum(0).to(weight.dtype)


def cpu_rms_norm(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """RMSNorm that keeps only its input and each row's factor. It also works without the C++ kernels."""
    if torch.is_grad_enabled():
        return _Norm.apply(hidden, weight, epsilon)
    return _norm(hidden, weight, epsilon)[0]


def _norm(hidden: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    if serves(hidden, weight):
        return normed(hidden, weight, epsilon)
    length = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True, dtype=torch.float32)
    factor = length.square_().div_(len(weight)).add_(epsilon).rsqrt_()
    return (hidden * factor).mul_(weight).to(hidden.dtype), factor


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        output, factor = _norm(hidden, weight, epsilon)
        ctx.save_for_backward(hidden, weight, factor)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        hidden, weight, factor = ctx.saved_tensors
        if serves(hidden, weight):
            return *norm_gradients(grad, hidden, weight, factor), None
        unit, scale = hidden * factor, weight.float()
        along = unit * grad
        grad_weight = along.flatten(0, -2).sum(0).to(weight.dtype) if ctx.needs_input_grad[1] else None
        mean = (along @ (scale / len(weight))).unsqueeze(-1)
        grad_hidden = torch.mul(grad, scale, out=along).addcmul_(unit, mean, value=-1).mul_(factor)
        return grad_hidden.to(hidden.dtype), grad_weight, None


def gated(gate: Tensor, up: Tensor) -> Tensor:
    gate, up = _alike(gate, up)
    output, threads = torch.empty_like(gate), torch.get_num_threads()
    call_for(gate.dtype, "gate_forward", *map(address, (gate, up, output)), gate.numel(), threads)
    return output


def gate_gradients(
    grad: Tensor, gate: Tensor, up: Tensor, again: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    inputs = _alike(grad, gate, up)
    of_gate, of_up = gate.new_empty(gate.shape), gate.new_empty(gate.shape)
    output = gate.new_empty(gate.shape) if again else None
    tensors = (*inputs, of_gate, of_up, output)
    call_for(gate.dtype, "gate_backward", *map(address, tensors), gate.numel(), torch.get_num_threads())
    return of_gate, of_up, output


def rotated(states: Tensor, cosines: Tensor, sines: Tensor, *, backward: bool) -> Tensor:
    """[..., heads, size] by angles of [..., size], which pair each half of a head with the other."""
    (*tokens, heads, size), (cosines, sines) = states.shape, _alike(cosines, sines)
    if cosines.shape != (*tokens, size) or cosines.dtype != states.dtype or size % 2:
        raise ValueError(f"Angles of {tuple(cosines.shape)} cannot rotate {tuple(states.shape)}")
    states, output = states.contiguous(), states.new_empty(states.shape)
    sizes = (cosines.shape[:-1].numel(), heads, size, backward, torch.get_num_threads())
    call_for(states.dtype, "rotate", *map(address, (states, cosines, sines, output)), *sizes)
    return output


def add_to_floats(total: Tensor, terms: Tensor) -> None:
    """`total += terms`, without the float32 copy of the terms that torch would make."""
    if total.shape != terms.shape or total.dtype != torch.float32:
        raise ValueError(f"Cannot add {tuple(terms.shape)} to {tuple(total.shape)} in {total.dtype}")
    terms, threads = terms.contiguous(), torch.get_num_threads()
    call_for(terms.dtype, "add_to_floats", address(total), address(terms), terms.numel(), threads)
