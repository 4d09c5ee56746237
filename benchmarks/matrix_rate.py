"""The best rate at which this CPU multiplies matrices."""

import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from workers import matmul
from workers.matmul import linear, prefers_convolution

# Rows, inputs and outputs: a small model's layers and head over a pack, and a square.
_SHAPES = ((768, 576, 1536), (1536, 1536, 576), (512, 576, 8192), (1024, 1024, 1024))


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
            partial(onednn._linear_pointwise, inputs, own, None, "none", [], "") for own in (weight, packed)
        ]
    if prefers_convolution(weight):
        settings = ([0, 0], [1, 1], [1, 1], 1, [1, weight.shape[1], 1, len(inputs)])
        kernels.append(
            partial(
                matmul.convolve,
                inputs,
                onednn._reorder_convolution_weight(weight[:, :, None, None], *settings),
            )
        )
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
