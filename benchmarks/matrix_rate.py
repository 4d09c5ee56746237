"""The best rate at which this CPU multiplies matrices."""

import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from workers.native.library import serves
from workers.native.matmul import linear
from workers.native.products import few_rows_linear

# Rows, inputs and outputs: a small model's layers and head over a pack, a square, and a head over few rows.
_SHAPES = ((768, 576, 1536), (1536, 1536, 576), (512, 576, 8192), (1024, 1024, 1024), (128, 576, 6144))


def _kernels(inputs: Tensor, weight: Tensor) -> list[Callable[[], Tensor]]:
    kernels: list[Callable[[], Tensor]] = [
        partial(linear, inputs, weight),
        partial(torch.nn.functional.linear, inputs, weight),
        partial(torch.mm, inputs, weight.T.contiguous()),
    ]
    onednn = torch.ops.mkldnn
    if hasattr(onednn, "_reorder_linear_weight") and (
        weight.dtype == torch.float32 or onednn._is_mkldnn_bf16_supported()
    ):
        packed = onednn._reorder_linear_weight(weight, len(inputs))
        kernels += [
            partial(onednn._linear_pointwise, inputs, form, None, "none", [], "") for form in (weight, packed)
        ]
    if serves(inputs, weight):
        kernels.append(partial(few_rows_linear, inputs, weight))
    return kernels


def matrix_rate(dtype: torch.dtype, seconds: float = 1.0) -> float:
    """Operations a second in the fastest product, of every kernel on every shape, on torch's threads."""
    best = 0.0
    for rows, inputs, outputs in _SHAPES:
        kernels = _kernels(torch.randn(rows, inputs).to(dtype), torch.randn(outputs, inputs).to(dtype))
        for kernel in kernels:
            end = time.perf_counter() + seconds / len(_SHAPES) / len(kernels)
            while (start := time.perf_counter()) < end:
                kernel()
                best = max(best, 2 * rows * inputs * outputs / (time.perf_counter() - start))
    return best
