"""The fastest float32 matrix kernel for this CPU.

On AMD processors torch's default, MKL, runs well below oneDNN. The operators that reach oneDNN are
private, so their presence is checked. The choice follows from the processor and not from a timing,
so that runs repeat.
"""

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

_LEAST_CONVOLVED, _MOST_UNPACKED, _LEAST_ROWS = 100_000, 5_000_000, 128
# Padding, stride, dilation and groups.
_POINTWISE = ([0, 0], [1, 1], [1, 1], 1)


@cache
def _has_onednn() -> bool:
    operators = (
        "_linear_pointwise",
        "_reorder_linear_weight",
        "_is_mkldnn_bf16_supported",
        "_convolution_pointwise",
    )
    return torch.backends.mkldnn.is_available() and all(hasattr(torch.ops.mkldnn, name) for name in operators)


@cache
def cpu_prefers_onednn() -> bool:
    description = Path("/proc/cpuinfo")
    return _has_onednn() and description.exists() and "AuthenticAMD" in description.read_text()


def has_avx512() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


def cpu_has_bfloat16() -> bool:
    """Without it, torch's bfloat16 products are many times slower than float32."""
    return _has_onednn() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


@torch.compiler.assume_constant_result
def _onednn_repays_transposing() -> bool:
    """The backward products need transposed copies. Only with AVX-512 is oneDNN far enough ahead for that."""
    return has_avx512()


@torch.compiler.assume_constant_result
def _is_onednn_cpu() -> bool:
    return cpu_prefers_onednn()


def uses_onednn(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and _is_onednn_cpu()


def packs_for_decoding(weight: Tensor) -> bool:
    """In bfloat16 torch calls oneDNN by itself, but lays the weight out again for every product."""
    return uses_onednn(weight) or (weight.is_cpu and weight.dtype == torch.bfloat16 and cpu_has_bfloat16())


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")


def prefers_convolution(weight: Tensor) -> bool:
    """With AVX2, oneDNN's 1 x 1 convolution is a fifth faster than its product, but slow to set up."""
    return uses_onednn(weight) and not has_avx512() and weight.numel() >= _LEAST_CONVOLVED


def _convolves_as_it_is(inputs: Tensor, weight: Tensor) -> bool:
    """An unpacked weight is laid out anew in each call, which only many rows repay."""
    return (
        not torch.compiler.is_compiling()
        and prefers_convolution(weight)
        and weight.numel() <= _MOST_UNPACKED
        and inputs.shape[:-1].numel() >= _LEAST_ROWS
    )


def _as_image(rows: Tensor) -> Tensor:
    """One line of pixels, with the channels last in memory."""
    size, channels = rows.numel(), rows.shape[-1]
    return rows.contiguous().as_strided((1, channels, 1, size // channels), (size, 1, size, channels))


def _as_rows(image: Tensor, like: Tensor) -> Tensor:
    # Detached, since autograd lets nobody add in place to a view that a function of ours has made.
    return image.permute(0, 2, 3, 1).reshape(*like.shape[:-1], -1).detach()


def convolve(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `linear`, for a weight that is [outputs, inputs, 1, 1]."""
    convolution = torch.ops.mkldnn._convolution_pointwise.default
    return _as_rows(convolution(_as_image(inputs), weight, bias, *_POINTWISE, "none", [], ""), inputs)


def packed(weight: Tensor, rows: int) -> Tensor:
    """A copy for `onednn_linear`. Packed for a convolution, it would be very slow at any other rows."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, rows)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`inputs @ weight.T + bias`, for use outside autograd."""
    if not uses_onednn(weight):
        return nn.functional.linear(inputs, weight, bias)
    if torch.compiler.is_compiling():
        return _opaque_linear(inputs, weight, bias)
    if _convolves_as_it_is(inputs, weight):
        return convolve(inputs, weight[:, :, None, None], bias)
    return onednn_linear(inputs, weight, bias)


@torch.library.custom_op("cohort::linear", mutates_args=())
def _opaque_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """torch's compiler takes oneDNN's operators only with weights that never change."""
    return linear(inputs, weight, bias)


@_opaque_linear.register_fake
def _(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return inputs.new_empty(*inputs.shape[:-1], weight.shape[0])


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for two matrices, for use outside autograd."""
    if uses_onednn(right) and _onednn_repays_transposing():
        return linear(left.contiguous(), right.T.contiguous())
    return left @ right


def _input_gradient(grad: Tensor, weight: Tensor) -> Tensor:
    if not _convolves_as_it_is(grad, weight):
        return matmul(grad, weight)
    shape_of_inputs = _as_image(grad.new_empty(len(grad), weight.shape[1]))
    settings = (None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1, [True, False, False])
    found = torch.ops.aten.convolution_backward(
        _as_image(grad), shape_of_inputs, weight[:, :, None, None], *settings
    )
    return _as_rows(found[0], grad)


def linear_gradients(
    grad: Tensor, inputs: Tensor, weight: Tensor, wanted: Sequence[bool]
) -> tuple[Any, Tensor | None, Tensor | None]:
    """For the inputs, the weight and the bias."""
    for_inputs, for_weight, for_bias = wanted
    grad = grad.reshape(-1, grad.shape[-1])
    return (
        _input_gradient(grad, weight).view(*inputs.shape[:-1], -1) if for_inputs else None,
        matmul(grad.T, inputs.reshape(-1, inputs.shape[-1])) if for_weight else None,
        grad.sum(0) if for_bias else None,
    )


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # A frozen weight's inputs are needed only for their shape.
        ctx.save_for_backward(
            inputs if ctx.needs_input_grad[1] else inputs.new_empty(*inputs.shape[:-1], 0), weight
        )
        return linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        inputs, weight = ctx.saved_tensors
        return linear_gradients(grad, inputs, weight, ctx.needs_input_grad)


class FastLinear(nn.Linear):
    """An `nn.Linear` with the same parameters and results, on the kernel that suits them."""

    def forward(self, input: Tensor) -> Tensor:
        if not uses_onednn(self.weight):
            return super().forward(input)
        if torch.is_grad_enabled():
            return _Linear.apply(input, self.weight, self.bias)
        return linear(input, self.weight, self.bias)


def use_fast_linear(model: nn.Module) -> None:
    # oneDNN keeps a kernel for each of the last 1,024 shapes, and nearly every pass has a new length.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "256")
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.device.type == "cpu" and cpu_prefers_onednn():
            # Changing the class keeps the parameter objects, and so tied weights and state-dict names.
            module.__class__ = FastLinear
