"""Attention over a whole pack in one call, with the shapes of workers/model/layers/attention_kernels.py."""

import math
from collections.abc import Sequence
from ctypes import Structure, addressof, c_float, c_long, c_void_p
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from workers.model.layers.attention_kernels import Layer
from workers.native.library import NO_WINDOW, address, call, fields, serves, takes_tiles
from workers.packing import Segment

# Each split of the backward pass holds its own gradient of the keys and values.
_MOST_SPLITS = 8


class _Attention(Structure):
    _fields_ = (
        *fields(c_void_p, "segments query key value output log_sums"),
        *fields(c_long, "segment_count heads key_heads keys size window"),
        ("scale", c_float),
    )


def has_native_kernel(layer: Layer, query: Tensor) -> bool:
    return layer.softcap is None and serves(query)


def segment_table(segments: Sequence[Segment]) -> Tensor:
    starts = accumulate((len(segment.tokens) for segment in segments), initial=0)
    return torch.tensor(
        [
            (start, own.tokens.start, len(own.tokens), own.prefix.start, len(own.prefix))
            for own, start in zip(segments, starts, strict=False)
        ]
    )


def _described(layer: Layer, table: Tensor, tensors: Sequence[Tensor]) -> _Attention:
    query, key = tensors[:2]
    sizes = (len(table), query.shape[1], *key.shape, min(layer.window or NO_WINDOW, NO_WINDOW))
    return _Attention(*map(address, (table, *tensors)), *sizes, layer.scale)


def _check(query: Tensor, key: Tensor, value: Tensor, table: Tensor) -> None:
    """A kernel would read past a tensor's end without a word."""
    _, first_key, length, prefix_key, prefix_length = table.numpy().T
    if (
        not serves(query, key, value)
        or value.shape != key.shape
        or query.shape[1] % key.shape[1]
        or (query.shape[0], query.shape[2]) != (length.sum(), key.shape[2])
        or max((first_key + length).max(), (prefix_key + prefix_length).max()) > len(key)
    ):
        raise ValueError(f"The pack does not fit {query.shape}, {key.shape} and {value.shape}")


def _kernels_for(dtype: torch.dtype) -> tuple[str, torch.dtype]:
    """How their names begin, and the precision that they read and write."""
    return ("tile_attention", dtype) if takes_tiles(dtype) else ("attention", torch.float32)


class NativeAttention(torch.autograd.Function):
    """It sums in float32, and keeps what the backward pass needs in the model's precision."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, table: Tensor, layer: Layer) -> Tensor:
        _check(query, key, value, table)
        states = (query.contiguous(), *(own.transpose(0, 1).contiguous() for own in (key, value)))
        name, working = _kernels_for(query.dtype)
        output = query.new_empty(query.shape, dtype=working)
        log_sums = query.new_empty(query.shape[:2], dtype=torch.float32)
        tensors = [*(own.to(working) for own in states), output, log_sums]
        described = _described(layer, table, tensors)
        call(f"{name}_forward", addressof(described), torch.get_num_threads())
        output = output.to(query.dtype)
        ctx.save_for_backward(*states, output, log_sums)
        ctx.layer, ctx.table = layer, table
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (*states, log_sums), (name, working) = ctx.saved_tensors, _kernels_for(grad.dtype)
        tensors, threads = [*(own.to(working) for own in states), log_sums], torch.get_num_threads()
        dtype, grad = grad.dtype, grad.to(working).contiguous()
        described, (key_heads, keys, size) = _described(ctx.layer, ctx.table, tensors), tensors[1].shape
        splits = min(threads // math.gcd(threads, key_heads), _MOST_SPLITS)
        of_query = torch.empty_like(grad)
        of_keys = log_sums.new_zeros(splits, 2, key_heads, keys, call("padded_head_size", size))
        buffers = map(address, (grad, of_query, of_keys))
        call(f"{name}_backward", addressof(described), *buffers, splits, threads)
        of_key, of_value = of_keys[..., :size].transpose(2, 3).sum(0).to(dtype)
        return of_query.to(dtype), of_key, of_value, None, None
