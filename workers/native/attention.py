"""Attention over a whole pack in one call. Queries, keys and values are [tokens, heads, size]."""

import math
from collections.abc import Sequence
from ctypes import Structure, addressof, c_float, c_long, c_void_p
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from workers.native.library import NO_WINDOW, address, call, fields, serves, takes_tiles

# Each split of the backward pass holds its own gradient of the keys and values.
_MOST_SPLITS = 8


class _Attention(Structure):
    _fields_ = (
        *fields(c_void_p, "segments query key value output log_sums"),
        *fields(c_long, "segment_count heads kv_heads keys size window"),
        ("scale", c_float),
    )


def segment_table(segments: Sequence[tuple[range, range]]) -> Tensor:
    """[segments, 5]: the first query, then the start and length of the segment's keys and of its prefix."""
    starts = accumulate((len(tokens) for tokens, _ in segments), initial=0)
    rows = zip(segments, starts, strict=False)
    return torch.tensor([(at, own.start, len(own), prefix.start, len(prefix)) for (own, prefix), at in rows])


def _described(tensors: Sequence[Tensor], table: Tensor, scale: float, window: int | None) -> _Attention:
    query, key = tensors[:2]
    sizes = (len(table), query.shape[1], *key.shape, min(window or NO_WINDOW, NO_WINDOW))
    return _Attention(*map(address, (table, *tensors)), *sizes, scale)


def _check(query: Tensor, key: Tensor, value: Tensor, table: Tensor) -> None:
    """Check the shapes, since a kernel would silently read past a tensor's end."""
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
    """Return the prefix of the kernels' names, and the precision that they read and write."""
    return ("tile_attention", dtype) if takes_tiles(dtype) else ("attention", torch.float32)


class NativeAttention(torch.autograd.Function):
    """It sums in float32, and keeps what the backward pass needs in the model's precision."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        table: Tensor,
        scale: float,
        window: int | None,
    ) -> Tensor:
        _check(query, key, value, table)
        states = (query.contiguous(), *(tensor.transpose(0, 1).contiguous() for tensor in (key, value)))
        name, working = _kernels_for(query.dtype)
        output = query.new_empty(query.shape, dtype=working)
        log_sums = query.new_empty(query.shape[:2], dtype=torch.float32)
        tensors = [*(tensor.to(working) for tensor in states), output, log_sums]
        described = _described(tensors, table, scale, window)
        call(f"{name}_forward", addressof(described), torch.get_num_threads())
        if sinks is not None:
            # Given the output and the sums with the sink in them, the backward kernel is exact as it is.
            output = output * (log_sums - sinks).sigmoid_().unsqueeze(-1)
            log_sums = log_sums.logaddexp(sinks.float())
        output = output.to(query.dtype)
        ctx.save_for_backward(*states, output, log_sums, sinks)
        ctx.layout = table, scale, window
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (*states, log_sums, sinks), (name, working) = ctx.saved_tensors, _kernels_for(grad.dtype)
        tensors, threads = [*(tensor.to(working) for tensor in states), log_sums], torch.get_num_threads()
        dtype, grad = grad.dtype, grad.to(working).contiguous()
        described, (kv_heads, keys, size) = _described(tensors, *ctx.layout), tensors[1].shape
        splits = min(threads // math.gcd(threads, kv_heads), _MOST_SPLITS)
        of_query = torch.empty_like(grad)
        of_keys = log_sums.new_zeros(splits, 2, kv_heads, keys, call("padded_head_size", size))
        buffers = map(address, (grad, of_query, of_keys))
        call(f"{name}_backward", addressof(described), *buffers, splits, threads)
        of_key, of_value = of_keys[..., :size].transpose(2, 3).sum(0).to(dtype)
        of_sinks = None
        if sinks is not None:
            along_output = (grad.float() * states[-1]).sum(-1)
            of_sinks = -((sinks - log_sums).exp_() * along_output).sum(0).to(sinks.dtype)
        return of_query.to(dtype), of_key, of_value, of_sinks, None, None, None
