"""Causal attention over a shared prefix, in memory that grows with the tokens and not with their square.

Queries are [tokens, heads, size], and keys and values [tokens, KV heads, size].
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.varlen import AuxRequest, varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from workers.errors import WorkerError

# Queries that meet their keys at one time, where a mask or the scores have to exist.
_MASKED_QUERIES = 256
# True from torch 2.12 on. Delete it once that is the oldest version that Cohort supports.
_TAKES_GROUPED_QUERIES = "enable_gqa" in inspect.signature(varlen_attn).parameters


@dataclass(frozen=True)
class Layer:
    """How one layer attends."""

    scale: float
    # A token sees itself and the `window - 1` before it.
    window: int | None = None
    softcap: float | None = None
    # [heads]: the score of a further key that every token sees, and whose value is zero.
    sinks: Tensor | None = None
    # A token sees only those whose positions lie in the same run of so many.
    chunk: int | None = None


def cap_scores(scores: Tensor, softcap: float | None) -> Tensor:
    return scores if softcap is None else torch.tanh(scores / softcap) * softcap


def attention_weights(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """The softmax of [..., keys]. `sinks` is like one more column of it, and is left out of the result."""
    if sinks is None:
        return scores.softmax(-1)
    column = sinks.to(scores.dtype).expand(*scores.shape[:-1], 1)
    return torch.cat([scores, column], dim=-1).softmax(-1)[..., :-1]


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


def _as_batch(states: Tensor) -> Tensor:
    return states.transpose(0, 1).unsqueeze(0)


def _as_tokens(states: Tensor) -> Tensor:
    return states.squeeze(0).transpose(0, 1)


class Part(NamedTuple):
    """Some queries and some of the keys that they see: their own causally, or a prefix wholly."""

    queries: slice
    keys: slice
    is_causal: bool


def parts_of(segments: Sequence[tuple[range, range]]) -> list[Part]:
    """Split segments' tokens and prefixes into parts. Neighbouring responses read their prompt in one."""
    causal, shared = list[Part](), list[Part]()
    for (tokens, before), end in zip(segments, accumulate(len(run) for run, _ in segments), strict=True):
        start, prefix = end - len(tokens), slice(before.start, before.stop)
        causal.append(Part(slice(start, end), slice(tokens.start, tokens.stop), True))
        if before:
            if shared and shared[-1].keys == prefix and shared[-1].queries.stop == start:
                start = shared.pop().queries.start
            shared.append(Part(slice(start, end), prefix, False))
    return causal + shared


def has_merging_kernel(layer: Layer, query: Tensor, longest: int) -> bool:
    """The operators that also return a row's log-sum-exp are private, so their presence is checked."""
    return (
        query.is_cpu
        and layer.softcap is None
        and layer.sinks is None
        and (layer.window is None or layer.window >= longest)
        and hasattr(torch.ops.aten, "_scaled_dot_product_flash_attention_for_cpu_backward")
    )


class MergedParts(torch.autograd.Function):
    """Softmax over several parts is the parts' results, weighted by their sums. Causal parts come first."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, parts: Sequence[Part], scale: float
    ) -> Tensor:
        output, sums = query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=torch.float32)
        for rows, keys, is_causal in parts:
            states = map(_as_batch, (query[rows], key[keys], value[keys]))
            kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
            part, part_sums = map(_as_tokens, kernel(*states, 0.0, is_causal, scale=scale))
            if not is_causal:
                share = (part_sums - sums[rows]).sigmoid_().unsqueeze(-1)
                part = output[rows].float().lerp_(part.float(), share)
                part_sums = part_sums.logaddexp(sums[rows])
            output[rows], sums[rows] = part, part_sums
        ctx.save_for_backward(query, key, value, output, sums)
        ctx.parts, ctx.scale = parts, scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Given the merged output and sums, the kernel returns each part's exact share of the gradient."""
        query, key, value, output, sums = ctx.saved_tensors
        totals = [states.new_zeros(states.shape, dtype=torch.float32) for states in (query, key, value)]
        for rows, keys, is_causal in ctx.parts:
            states = (grad[rows], query[rows], key[keys], value[keys], output[rows], sums[rows])
            kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
            shares = kernel(*map(_as_batch, states), 0.0, is_causal, scale=ctx.scale)
            for total, place, share in zip(totals, (rows, keys, keys), shares, strict=True):
                total[place].add_(_as_tokens(share))
        return *(total.to(query.dtype) for total in totals), None, None


class Repeat(torch.autograd.Function):
    """`states[index]`, summing gradients in float32: bfloat16 would lose bits with each response added."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, index: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        ctx.shape = states.shape
        return states.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        total = grad.new_zeros(ctx.shape, dtype=torch.float32)
        return total.index_add_(0, ctx.saved_tensors[0], grad.float()).to(grad.dtype), None


def has_varlen_kernel(layer: Layer, query: Tensor) -> bool:
    return (
        query.is_cuda
        and query.dtype != torch.float32
        and query.shape[-1] % 8 == 0
        and query.shape[-1] <= 256
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
        and (layer.softcap is None or (layer.sinks is None and flash_attn_kernel() is not None))
    )


@cache
def flash_attn_kernel() -> Callable[..., Tensor] | None:
    # Version 4 has the same package name, and no such function.
    if not find_spec("flash_attn_2_cuda"):
        return None
    try:
        from flash_attn import flash_attn_varlen_func
    except ImportError as error:
        raise WorkerError(
            f"flash-attn is installed but does not load: {error}\nBuild it for this torch, or uninstall it "
            "to use torch's own kernel."
        ) from error
    return flash_attn_varlen_func


def attend_varlen(
    layer: Layer, query: Tensor, key: Tensor, value: Tensor, starts: Tensor, longest: tuple[int, int]
) -> Tensor:
    """`starts` has the sequences' boundaries among queries and among keys. Masks are aligned at the end."""
    if layer.sinks is None:
        return _varlen(layer, query, key, value, starts, longest)
    # A sink only scales a row's output, by the share that the real keys have of its softmax.
    output, log_sums = _varlen(layer, query, key, value, starts, longest, with_log_sums=True)
    log_sums = log_sums.detach().T
    if torch.is_grad_enabled():
        # No kernel passes a gradient through its log-sum-exp. The mean score at fixed weights has the same.
        mean_key = _varlen(layer, query.detach(), key.detach(), key, starts, longest)
        mean_score = (query.float() * mean_key).sum(-1) * layer.scale
        log_sums = log_sums + (mean_score - mean_score.detach())
    return (output * (log_sums - layer.sinks).sigmoid().unsqueeze(-1)).to(output.dtype)


def _varlen(
    layer: Layer,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: Tensor,
    longest: tuple[int, int],
    with_log_sums: bool = False,
) -> Any:
    """Return the output, or with it the rows' log-sum-exp as [heads, tokens]."""
    window = (-1 if layer.window is None else layer.window - 1, 0)
    options: dict[str, Any] = {"window_size": window}
    if kernel := flash_attn_kernel():
        options |= {"softmax_scale": layer.scale, "softcap": layer.softcap or 0.0, "causal": True}
        if with_log_sums:
            return kernel(query, key, value, *starts, *longest, return_attn_probs=True, **options)[:2]
        return kernel(query, key, value, *starts, *longest, **options)
    # The kernel serves grouped heads in every version. Only later ones want to be told.
    options |= {"enable_gqa": True} if _TAKES_GROUPED_QUERIES else {}
    options |= {"return_aux": AuxRequest(lse=True)} if with_log_sums else {}
    return varlen_attn(query, key, value, starts[0], starts[1], *longest, scale=layer.scale, **options)


def attend_masked(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Attend within one sequence, on any device. The queries belong to the last keys."""
    outputs, end = [], len(key) - len(query)
    for chunk in query.split(_MASKED_QUERIES):
        start = 0 if layer.window is None else max(0, end - layer.window + 1)
        end += len(chunk)
        states = (layer, chunk, key[start:end], value[start:end])
        if torch.is_grad_enabled():
            outputs.append(checkpoint(_under_a_mask, *states, use_reentrant=False, preserve_rng_state=False))
        else:
            outputs.append(_under_a_mask(*states))
    return torch.cat(outputs)


def _under_a_mask(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    lead = len(key) - len(query)
    visible = torch.ones(len(query), len(key), dtype=torch.bool, device=query.device).tril_(lead)
    if layer.window is not None:
        visible.triu_(lead - layer.window + 1)
    mask = additive_mask(visible, query.dtype)
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for states in (key, value))
    query, key, value = map(_as_batch, (query, key, value))
    if layer.softcap is None and layer.sinks is None:
        return _as_tokens(scaled_dot_product_attention(query, key, value, attn_mask=mask, scale=layer.scale))
    # No fused kernel in torch caps the scores or has sinks.
    scores = cap_scores((query @ key.transpose(-1, -2)).float() * layer.scale, layer.softcap) + mask
    weights = attention_weights(scores, None if layer.sinks is None else layer.sinks[:, None, None])
    return _as_tokens(weights.to(value.dtype) @ value)
