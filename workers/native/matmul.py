"""Choose the fastest matrix multiplication for this CPU.

Cohort's kernels take few rows, bfloat16, and all of float32 on AMD, where torch's MKL is slow. The choice
follows from the processor and not from a timing, so that runs repeat.
"""

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from workers.native.gradients import gradient_in_place
from workers.native.library import serves
from workers.native.products import few_rows_linear, fits_few_rows_kernel, gemm

# Up to here, reading a weight where it lies is faster than laying it out for `gemm`.
_FEW_ROWS, _FEW_ROWS_BESIDE_MKL = 128, 64
# That kernel keeps one running sum, which over a vocabulary would lose the small terms.
_LONGEST_SUM = 2**14


@cache
def mkl_is_slow() -> bool:
    description = Path("/proc/cpuinfo")
    return description.exists() and "AuthenticAMD" in description.read_text()


def _has_kernels(left: Tensor, right: Tensor) -> bool:
    is_plain = not torch.compiler.is_compiling() and not torch.is_autocast_enabled("cpu")
    return is_plain and serves(left, right)


def _takes_gemm(left: Tensor, right: Tensor) -> bool:
    return _has_kernels(left, right) and (right.dtype == torch.bfloat16 or mkl_is_slow())


def _takes_few_rows(inputs: Tensor, weight: Tensor) -> bool:
    fits = _has_kernels(inputs, weight) and inputs.shape[-1] <= _LONGEST_SUM and fits_few_rows_kernel(weight)
    return fits and inputs.shape[:-1].numel() <= (_FEW_ROWS if mkl_is_slow() else _FEW_ROWS_BESIDE_MKL)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`inputs @ weight.T + bias`, for use outside autograd."""
    if _takes_few_rows(inputs, weight):
        return few_rows_linear(inputs, weight, bias).to(inputs.dtype)
    if not _takes_gemm(inputs, weight):
        return nn.functional.linear(inputs, weight, bias).detach()
    rows = inputs.reshape(-1, inputs.shape[-1])
    output = gemm(rows, weight.T, into=None if bias is None else bias.float().repeat(len(rows), 1))
    # Detached, since autograd lets nobody add in place to a view that a function of ours has made.
    return output.to(inputs.dtype).view(*inputs.shape[:-1], len(weight)).detach()


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for two matrices, for use outside autograd."""
    return gemm(left, right) if _takes_gemm(left, right) else left @ right


def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Add `left @ right` to `total`, in float32, with no copy of that size where the kernel allows."""
    if _takes_gemm(left, right):
        return gemm(left, right, into=total)
    return total.addmm_(left, right) if right.dtype == total.dtype else total.add_(left @ right)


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
    if down.dtype == torch.float32 and _takes_gemm(inputs, down):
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
        return gemm(narrow.T, up.T, into=output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, down, up, narrow = ctx.saved_tensors
        _, for_inputs, for_down, for_up, _ = ctx.needs_input_grad
        of_narrow = few_rows_linear(up.T, grad).mul_(ctx.scale)
        return (
            grad,
            gemm(of_narrow.T, down) if for_inputs else None,
            gemm(of_narrow, inputs) if for_down else None,
            gemm(narrow, grad).T.contiguous() if for_up else None,
            None,
        )


class FastLinear(nn.Linear):
    """An `nn.Linear` with the same parameters and results, on the kernel that suits them."""

    def forward(self, input: Tensor) -> Tensor:
        # The same kernel with and without gradients, or a ratio would differ from 1 before any update.
        weight = self.weight
        is_ours = _takes_gemm(input, weight) or _takes_few_rows(input, weight)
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
