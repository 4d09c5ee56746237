"""The fastest matrix kernel for this CPU.

Our own kernels come first for few rows, and in bfloat16. For many rows in float32,
MKL is torch's default and the best on Intel. On AMD with AVX2 it is level with ours and oneDNN in the layers,
and slower in the head's forward pass. The operators that reach oneDNN are private, so their presence is
checked. The choice follows from the processor and not from a timing, so that runs repeat.
"""

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from workers.native import library as native
from workers.native.gradients import gradient_in_place
from workers.native.products import few_rows_linear, fits_in_lanes, product

# Up to here, reading a weight where it lies is faster than laying it out for a product.
_FEW_ROWS, _FEW_ROWS_BESIDE_MKL = 128, 64
# That kernel keeps one running sum, which over a vocabulary would lose the small terms.
_LONGEST_SUM = 2**14


@cache
def _has_onednn() -> bool:
    operators = ("_linear_pointwise", "_reorder_linear_weight", "_is_mkldnn_bf16_supported")
    return torch.backends.mkldnn.is_available() and all(hasattr(torch.ops.mkldnn, name) for name in operators)


@cache
def mkl_is_slow() -> bool:
    description = Path("/proc/cpuinfo")
    return _has_onednn() and description.exists() and "AuthenticAMD" in description.read_text()


@torch.compiler.assume_constant_result
def _has_avx512() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


def cpu_has_bfloat16() -> bool:
    """Without it, torch's bfloat16 products are many times slower than float32."""
    return _has_onednn() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


@torch.compiler.assume_constant_result
def _avoids_mkl_here() -> bool:
    return mkl_is_slow()


def _avoids_mkl(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and _avoids_mkl_here()


def _has_own_kernels(left: Tensor, right: Tensor) -> bool:
    is_plain = not torch.compiler.is_compiling() and not torch.is_autocast_enabled("cpu")
    return is_plain and native.serves(left, right)


def _takes_own_product(left: Tensor, right: Tensor) -> bool:
    return _has_own_kernels(left, right) and (right.dtype == torch.bfloat16 or mkl_is_slow())


def _takes_few_rows(inputs: Tensor, weight: Tensor) -> bool:
    if not _has_own_kernels(inputs, weight):
        return False
    fits = inputs.shape[-1] <= _LONGEST_SUM and fits_in_lanes(weight)
    return fits and inputs.shape[:-1].numel() <= (_FEW_ROWS if mkl_is_slow() else _FEW_ROWS_BESIDE_MKL)


def packs_for_decoding(dtype: torch.dtype) -> bool:
    """On a CPU. In bfloat16 torch calls oneDNN by itself, but lays the weight out again for every product."""
    if native.serves_dtype(dtype):
        return False
    return cpu_has_bfloat16() if dtype == torch.bfloat16 else dtype == torch.float32 and mkl_is_slow()


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`inputs @ weight.T + bias`, for use outside autograd."""
    if _takes_few_rows(inputs, weight):
        return few_rows_linear(inputs, weight, bias).to(inputs.dtype)
    if not _takes_own_product(inputs, weight):
        if not _avoids_mkl(weight):
            return nn.functional.linear(inputs, weight, bias).detach()
        return (_opaque_linear if torch.compiler.is_compiling() else onednn_linear)(inputs, weight, bias)
    rows = inputs.reshape(-1, inputs.shape[-1])
    if bias is None:
        output = product(rows, weight.T)
    else:
        output = product(rows, weight.T, into=bias.float().repeat(len(rows), 1)).to(inputs.dtype)
    # Detached, since autograd lets nobody add in place to a view that a function of ours has made.
    return output.view(*inputs.shape[:-1], len(weight)).detach()


@torch.library.custom_op("cohort::linear", mutates_args=())
def _opaque_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """torch's compiler cannot trace our kernels, and takes oneDNN's only with weights that never change."""
    return linear(inputs, weight, bias)


@_opaque_linear.register_fake
def _(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return inputs.new_empty(*inputs.shape[:-1], weight.shape[0])


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for two matrices, for use outside autograd."""
    if _takes_own_product(left, right):
        return product(left, right)
    # oneDNN needs transposed copies, which only AVX-512 repays.
    if _avoids_mkl(right) and _has_avx512():
        return linear(left.contiguous(), right.T.contiguous())
    return left @ right


def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Add `left @ right` to `total`, in float32, with no copy of that size where the kernel allows."""
    if _takes_own_product(left, right):
        return product(left, right, into=total)
    if right.dtype == total.dtype and not (_avoids_mkl(right) and _has_avx512()):
        return total.addmm_(left, right)
    return total.add_(matmul(left, right))


def linear_gradients(
    grad: Tensor, inputs: Tensor, weight: Tensor, wanted: Sequence[bool]
) -> tuple[Any, Tensor | None, Tensor | None]:
    """For the inputs, the weight and the bias. The weight's is None if it was added in place."""
    for_inputs, for_weight, for_bias = wanted
    grad = grad.reshape(-1, grad.shape[-1])
    return (
        matmul(grad, weight).view(*inputs.shape[:-1], weight.shape[1]) if for_inputs else None,
        _weight_gradient(grad, inputs.reshape(-1, inputs.shape[-1]), weight) if for_weight else None,
        grad.sum(0) if for_bias else None,
    )


def _weight_gradient(grad: Tensor, inputs: Tensor, weight: Tensor) -> Tensor | None:
    if (total := gradient_in_place(weight)) is None:
        return matmul(grad.T, inputs)
    add_matmul(total, grad.T, inputs)
    return None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # A frozen weight's inputs are needed only for their shape.
        ctx.save_for_backward(
            inputs if ctx.needs_input_grad[1] else inputs.new_empty(*inputs.shape[:-1], 0), weight
        )
        # Checkpointing gives back another tensor, which does not know the gradient.
        ctx.weight = weight
        return linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        return linear_gradients(grad, ctx.saved_tensors[0], ctx.weight, ctx.needs_input_grad)


def add_low_rank(output: Tensor, inputs: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    """Add `scale * inputs @ down.T @ up.T` to the matrix `output`, in place."""
    if down.dtype == torch.float32 and _takes_own_product(inputs, down):
        return _LowRank.apply(output, inputs, down, up, scale)
    return output.addmm_(nn.functional.linear(inputs, down) * scale, up.T)


class _LowRank(torch.autograd.Function):
    """The factors take the place of the few rows, so that the long matrices are only read through."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, inputs: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
        narrow = few_rows_linear(down, inputs).mul_(scale)
        ctx.save_for_backward(inputs, down, up, narrow)
        ctx.mark_dirty(output)
        ctx.scale = scale
        return product(narrow.T, up.T, into=output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, down, up, narrow = ctx.saved_tensors
        _, for_inputs, for_down, for_up, _ = ctx.needs_input_grad
        of_narrow = few_rows_linear(up.T, grad).mul_(ctx.scale)
        return (
            grad,
            product(of_narrow.T, down) if for_inputs else None,
            product(of_narrow, inputs) if for_down else None,
            product(narrow, grad).T.contiguous() if for_up else None,
            None,
        )


class FastLinear(nn.Linear):
    """An `nn.Linear` with the same parameters and results, on the kernel that suits them."""

    def forward(self, input: Tensor) -> Tensor:
        # The same kernel with and without gradients, or a ratio would differ from 1 before any update.
        weight = self.weight
        is_ours = _avoids_mkl(weight) or _takes_own_product(input, weight) or _takes_few_rows(input, weight)
        if not is_ours and gradient_in_place(weight) is None:
            return super().forward(input)
        return (_Linear.apply if torch.is_grad_enabled() else linear)(input, weight, self.bias)


def use_fast_linear(model: nn.Module) -> None:
    # oneDNN keeps a kernel for each of the last 1,024 shapes, and nearly every pass has a new length.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "256")
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.device.type == "cpu":
            # Changing the class keeps the parameter objects, and so tied weights and state-dict names.
            module.__class__ = FastLinear
