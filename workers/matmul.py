"""The fastest float32 matrix kernel for this CPU.

On AMD processors torch's default, MKL, runs well below oneDNN. The operators that reach oneDNN are
private, so their presence is checked. The choice follows from the processor and not from a timing,
so that runs repeat.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn


@cache
def cpu_prefers_onednn() -> bool:
    description = Path("/proc/cpuinfo")
    return (
        torch.backends.mkldnn.is_available()
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
        and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")
        and description.exists()
        and "AuthenticAMD" in description.read_text()
    )


@torch.compiler.assume_constant_result
def _onednn_repays_transposing() -> bool:
    """The backward products need transposed copies. Only with AVX-512 is oneDNN far enough ahead for that."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


@torch.compiler.assume_constant_result
def _is_onednn_cpu() -> bool:
    return cpu_prefers_onednn()


def uses_onednn(weight: Tensor) -> bool:
    return weight.device.type == "cpu" and weight.dtype == torch.float32 and _is_onednn_cpu()


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`inputs @ weight.T + bias`, for use outside autograd."""
    if uses_onednn(weight):
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return nn.functional.linear(inputs, weight, bias)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for two matrices, for use outside autograd."""
    if uses_onednn(right) and _onednn_repays_transposing():
        return linear(left.contiguous(), right.T.contiguous())
    return left @ right


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        inputs, weight = ctx.saved_tensors
        for_inputs, for_weight, for_bias = ctx.needs_input_grad
        grad = grad.reshape(-1, grad.shape[-1])
        return (
            matmul(grad, weight).view(inputs.shape) if for_inputs else None,
            matmul(grad.T, inputs.reshape(-1, inputs.shape[-1])) if for_weight else None,
            grad.sum(0) if for_bias else None,
        )


class FastLinear(nn.Linear):
    """An `nn.Linear` with the same parameters and results, on the kernel that suits them."""

    packed_weight: Tensor | None = None

    def forward(self, input: Tensor) -> Tensor:
        if not uses_onednn(self.weight):
            return super().forward(input)
        if torch.is_grad_enabled():
            return _Linear.apply(input, self.weight, self.bias)
        return linear(input, self.weight if self.packed_weight is None else self.packed_weight, self.bias)


def use_fast_linear(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.device.type == "cpu" and cpu_prefers_onednn():
            # Changing the class keeps the parameter objects, and so tied weights and state-dict names.
            module.__class__ = FastLinear


@contextmanager
def packed_weights(model: nn.Module, rows: int) -> Iterator[None]:
    """Keep a copy of the weights in oneDNN's own layout, which doubles the speed of products with few rows.

    The copies last only for the block, so they cannot outlive an update of the weights.
    """
    layers = [
        layer for layer in model.modules() if isinstance(layer, FastLinear) and uses_onednn(layer.weight)
    ]
    try:
        for layer in layers:
            layer.packed_weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), rows)
        yield
    finally:
        for layer in layers:
            layer.packed_weight = None
