"""A CPU's decode step as one compiled call, without the overhead of transformers' small operations."""

from ctypes import Structure, addressof, c_float, c_long, c_void_p
from typing import Any

import torch
from torch import Tensor, nn

from workers.model.families import family_of
from workers.model.policy import Policy
from workers.model.vision import Feed
from workers.native.library import NO_WINDOW, address, call_for, fields, serves
from workers.native.matmul import FastLinear
from workers.native.products import few_rows_linear, fits_few_rows_kernel
from workers.rollout.torch_engine.cache import Cache

_HEAD_SIZE_UNIT = 8


class _Projection(Structure):
    _fields_ = (*fields(c_void_p, "weight bias"), *fields(c_long, "inputs outputs"))


class _Block(Structure):
    _fields_ = (
        *fields(c_void_p, "attention_norm mlp_norm query_norm key_norm"),
        *fields(_Projection, "query key value output gate up down"),
        *fields(c_long, "window rotates"),
        ("scale", c_float),
    )


class _Step(Structure):
    _fields_ = (
        *fields(c_void_p, "blocks hidden cosines sines prompts responses slot prompt_length offset"),
        *fields(c_long, "layers rows head_size prompt_slots prompt_room response_slots response_room"),
        ("epsilon", c_float),
    )


def _projections(block: Any) -> list[nn.Linear]:
    attention, mlp = block.self_attn, block.mlp
    inner = [attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj]
    return [*inner, mlp.gate_proj, mlp.up_proj, mlp.down_proj]


def has_native_step(policy: Policy) -> bool:
    body: Any = policy.language_model
    return (
        family_of(body.config).native_decode
        and body.config.hidden_act in ("silu", "swish")
        and body.layers[0].self_attn.head_dim % _HEAD_SIZE_UNIT == 0
        and all(
            type(linear) in (nn.Linear, FastLinear) for block in body.layers for linear in _projections(block)
        )
        and serves(*body.parameters())
        and all(fits_few_rows_kernel(linear.weight) for linear in _projections(body.layers[0]))
    )


def _described(block: Any) -> _Block:
    attention = block.self_attn
    window_in_config = family_of(attention.config).window_in_config
    norms = [block.input_layernorm, block.post_attention_layernorm]
    norms += [getattr(attention, name, None) for name in ("q_norm", "k_norm")]
    window = getattr(attention.config if window_in_config else attention, "sliding_window", None)
    return _Block(
        *(address(None if norm is None else norm.weight) for norm in norms),
        *(
            _Projection(address(linear.weight), address(linear.bias), linear.in_features, linear.out_features)
            for linear in _projections(block)
        ),
        window or NO_WINDOW,
        bool(getattr(attention, "use_rope", True)),
        attention.scaling,
    )


class NativeStep:
    """For one batch. `prompts` and `responses` are whole caches, which the kernel reads from their start."""

    def __init__(self, policy: Policy, prompts: Cache, responses: Cache) -> None:
        self._body: Any = policy.language_model
        self._head: Any = policy.model.get_output_embeddings()
        self._prompts, self._responses = prompts.layers[0], responses.layers[0]
        self._weights = [weight for block in policy.blocks() for weight in block.parameters()]
        self._addresses: list[int] = []

    def logits(self, feed: Feed, slot: Tensor, prompt_length: Tensor, offset: Tensor) -> Tensor:
        """Feed each row's token, and store its keys and values at `offset`. All arguments are [rows]."""
        body, prompts, responses = self._body, self._prompts, self._responses
        self._follow_weights()
        hidden = body.embed_tokens(feed.tokens).float()
        angles = [part[0].contiguous() for part in body.rotary_emb(hidden, feed.positions[None])]
        step = _Step(
            addressof(self._blocks),
            *map(address, (hidden, *angles, prompts, responses, slot, prompt_length, offset)),
            *(len(self._blocks), len(hidden), prompts.shape[4]),
            *(cache.shape[dimension] for cache in (prompts, responses) for dimension in (1, 3)),
            body.norm.variance_epsilon,
        )
        call_for(prompts.dtype, "decode_step", addressof(step), torch.get_num_threads())
        normed = body.norm(hidden[None].to(prompts.dtype))[0]
        return few_rows_linear(normed, self._head.weight, self._head.bias)

    def _follow_weights(self) -> None:
        """Sleeping and offloading free a weight's memory, and give it other memory later."""
        addresses = [weight.data_ptr() for weight in self._weights]
        if addresses != self._addresses:
            self._blocks = (_Block * len(self._body.layers))(*map(_described, self._body.layers))
            self._addresses = addresses
