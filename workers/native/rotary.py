"""Rotary positions in one trip through memory, where transformers takes five, and more for their gradient."""

from collections.abc import Callable
from functools import cache, partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from workers.native.library import serves
from workers.native.rows import rotated

_FUNCTION = "apply_rotary_pos_emb"


def use_fused_rotation(attention: nn.Module) -> None:
    if _FUNCTION in type(attention).forward.__code__.co_names:
        attention.forward = MethodType(_attention, attention)


def _attention(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    forward = type(module).forward
    if not torch.compiler.is_compiling():
        forward = _with_our_rotation(forward)
    return forward(module, *args, **kwargs)


@cache
def _with_our_rotation(forward: FunctionType) -> Callable[..., Any]:
    """Copy `forward` with the kernel in it, so that the other models in this process keep transformers'."""
    names = forward.__globals__ | {_FUNCTION: partial(_rotate, forward.__globals__[_FUNCTION])}
    copy = FunctionType(forward.__code__, names, None, forward.__defaults__, forward.__closure__)
    copy.__kwdefaults__ = forward.__kwdefaults__
    return copy


def _rotate(
    theirs: Callable[..., tuple[Tensor, Tensor]], query: Tensor, key: Tensor, cosines: Tensor, sines: Tensor
) -> tuple[Tensor, Tensor]:
    """Twice [1, heads, tokens, size], and twice [1, tokens, size]."""
    if not serves(query, key, cosines, sines):
        return theirs(query, key, cosines, sines)
    return _Rotation.apply(query, cosines, sines), _Rotation.apply(key, cosines, sines)


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
        ctx.save_for_backward(cosines, sines)
        return rotated(states.transpose(1, 2), cosines, sines, backward=False).transpose(1, 2)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cosines, sines = ctx.saved_tensors
        return rotated(grad.transpose(1, 2), cosines, sines, backward=True).transpose(1, 2), None, None
