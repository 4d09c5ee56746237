"""Count a model's weights, and the tensors that its blocks keep for a backward pass, without any memory."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import PretrainedConfig, PreTrainedModel

from workers.model import lora
from workers.model.layers.attention_kernels import Layer
from workers.model.mixing.context import Mixers, Scan
from workers.model.policy import Policy
from workers.model.sharing import Anatomy, anatomy_of
from workers.model.vision import Feed
from workers.rollout.torch_engine.cache import token_bytes

_TRACED_TOKENS = 32


@dataclass(frozen=True)
class Widths:
    """The language model's dimensions. A model without attention has no heads."""

    layers: int
    hidden: int
    # Of the feed-forward layers that one token passes through in a block.
    inner: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int

    @classmethod
    def of(cls, config: PretrainedConfig) -> "Widths":
        text = config.get_text_config()

        def first(*names: str) -> int:
            values = (getattr(text, name, None) for name in names)
            return next((max(v) if isinstance(v, list) else v for v in values if v), 0)

        hidden, heads = first("hidden_size", "d_model"), first("num_attention_heads")
        experts = first("num_experts_per_tok")
        dense = first("intermediate_size", "ffn_dim", "n_inner")
        inner = (experts and first("moe_intermediate_size")) or dense
        return cls(
            layers=first("num_hidden_layers", "n_layers"),
            hidden=hidden,
            inner=(inner or 4 * hidden) * (experts or 1),
            heads=heads,
            kv_heads=first("num_key_value_heads") or heads,
            head_size=first("head_dim") or hidden // (heads or 1),
            vocabulary=first("vocab_size"),
        )

    def token_bytes(self, dtype: torch.dtype) -> int:
        """A token's keys and values, if every layer attends."""
        return self.layers * 2 * self.kv_heads * self.head_size * dtype.itemsize


class Weight(NamedTuple):
    # FSDP cuts a weight by rows.
    rows: int
    row_size: int
    is_trained: bool
    # In a mixture of experts.
    is_expert: bool

    @property
    def size(self) -> int:
        return self.rows * self.row_size


@dataclass(frozen=True)
class Weights:
    """Some of a model's weights, a vision tower's among them. Sums are numbers of parameters."""

    each: tuple[Weight, ...] = ()

    @classmethod
    def of(cls, named: Iterable[tuple[str, nn.Parameter]]) -> "Weights":
        return cls(
            tuple(
                Weight(w.shape[:1].numel(), w.shape[1:].numel(), w.requires_grad, ".experts." in f".{name}")
                for name, w in named
            )
        )

    @cached_property
    def total(self) -> int:
        return sum(weight.size for weight in self.each)

    @cached_property
    def trained(self) -> int:
        return sum(weight.size for weight in self.each if weight.is_trained)

    @cached_property
    def experts(self) -> int:
        return sum(weight.size for weight in self.each if weight.is_expert)

    def padded(self, ranks: int) -> "Weights":
        """As FSDP holds them: it adds rows until all ranks have equally many."""
        return Weights(tuple(w._replace(rows=math.ceil(w.rows / ranks) * ranks) for w in self.each))


@dataclass(frozen=True)
class Footprint:
    widths: Widths
    weights: Weights
    largest_block: Weights
    # What lies in no block: the embedding and the head.
    outside_blocks: Weights
    largest_weight: int
    # Parameters of an adapter, and of the layers under it.
    adapter: int
    adapted: int
    is_tied: bool
    shares_prompt: bool
    # Its attention layers and recurrent states, if it shares the prompt.
    anatomy: Anatomy
    # Whether attention holds a score for each pair of tokens.
    holds_scores: bool
    # Bytes a token that each block keeps for the backward pass. With a shared prompt, less attention's own.
    saved: list[int]
    # Why those were worked out from the widths, if they were.
    untraced: str | None
    # Whether the feed-forward layers are Cohort's fused ones, which recompute their activation.
    has_fused_mlp: bool

    def token_bytes(self, dtype: torch.dtype) -> int:
        """What a token takes in a rollout engine's cache."""
        return token_bytes(self.anatomy, dtype) if self.shares_prompt else self.widths.token_bytes(dtype)

    def without_head(self) -> "Footprint":
        """Return the model as a critic holds it. A tied head stays, as the embedding."""
        head = Weight(self.widths.vocabulary, self.widths.hidden, is_trained=True, is_expert=False)
        removed = Counter([] if self.is_tied else [head])
        weights, outside = (
            Weights(tuple((Counter(part.each) - removed).elements()))
            for part in (self.weights, self.outside_blocks)
        )
        return replace(self, weights=weights, outside_blocks=outside)


def footprint_of(meta_model: PreTrainedModel, dtype: torch.dtype) -> Footprint:
    """Count and trace a meta-device model, with any adapter in place. The model is of no use afterwards."""
    widths, named = Widths.of(meta_model.config), dict(meta_model.named_parameters())
    capped = getattr(meta_model.config.get_text_config(), "attn_logit_softcapping", None) is not None
    eager = meta_model.config._attn_implementation == "eager"
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    with mode:
        _to_fake_cpu(meta_model, dtype)
    policy = Policy(meta_model)
    blocks = policy.blocks()
    inside = {id(weight) for block in blocks for weight in block.parameters()}
    outside = Weights.of(pair for pair in meta_model.named_parameters() if id(pair[1]) not in inside)
    each_block = [Weights.of(block.named_parameters()) for block in blocks]
    saved, untraced = [], None
    try:
        with mode, _quiet():
            saved = _trace(policy)
    except Exception as error:  # A model whose shapes depend on its values cannot run on fake tensors.
        untraced = type(error).__name__
    if not saved:
        saved, untraced = [_saved_by_widths(widths, dtype)] * widths.layers, untraced or "it names no blocks"
    return Footprint(
        widths=widths,
        weights=Weights.of(named.items()),
        largest_block=max(each_block, key=lambda block: block.total, default=Weights()),
        outside_blocks=outside,
        largest_weight=max(weight.numel() for weight in named.values()),
        adapter=sum(weight.numel() for name, weight in named.items() if lora.is_adapter_weight(name)),
        adapted=sum(weight.numel() for name, weight in named.items() if ".base_layer." in name),
        is_tied=bool(getattr(meta_model.config, "tie_word_embeddings", False)),
        shares_prompt=policy.shares_prompt,
        anatomy=anatomy_of(meta_model.config),
        holds_scores=capped or (eager and not policy.shares_prompt),
        saved=saved,
        untraced=untraced,
        has_fused_mlp=any(
            hasattr(part, "gate_proj") and "forward" in vars(part) for part in meta_model.modules()
        ),
    )


def _saved_by_widths(widths: Widths, dtype: torch.dtype) -> int:
    """A Llama block's: two norms with a float32 input each, attention, and a gated feed-forward layer."""
    attention = 2 * (widths.heads + widths.kv_heads) * widths.head_size
    return 2 * widths.hidden * 4 + (4 * widths.hidden + attention + 4 * widths.inner) * dtype.itemsize


def _to_fake_cpu(model: nn.Module, dtype: torch.dtype) -> None:
    """On the meta device, torch and Cohort would choose other kernels, which keep other tensors."""
    fakes = {w: nn.Parameter(torch.empty(w.shape, dtype=dtype), w.requires_grad) for w in model.parameters()}
    for module in model.modules():
        module._parameters |= {n: fakes[w] for n, w in module._parameters.items() if w is not None}
        module._buffers |= {
            name: torch.empty(buffer.shape, dtype=buffer.dtype)
            for name, buffer in module._buffers.items()
            if buffer is not None
        }


def _trace(policy: Policy) -> list[int]:
    """Return the bytes a token that each block saves for backward. Of alike blocks, only one is run."""
    known = {StorageWeakRef(weight.untyped_storage()) for weight in policy.parameters()}
    kept: list[Tensor] = []
    traced: dict[str, tuple[Any, int]] = {}
    saved: list[int] = []

    def keep(tensor: Tensor) -> Tensor:
        if (storage := StorageWeakRef(tensor.untyped_storage())) not in known:
            known.add(storage)
            kept.append(tensor)
        return tensor

    def counted(kind: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if kind not in traced:
            before = len(kept)
            output = forward(*args, **kwargs)
            size = sum(tensor.untyped_storage().nbytes() for tensor in kept[before:])
            traced[kind] = output, size // _TRACED_TOKENS
        saved.append(traced[kind][1])
        return traced[kind][0]

    for block in policy.blocks():
        kind = repr([(name, w.shape, w.requires_grad) for name, w in block.named_parameters()])
        block.forward = partial(counted, kind, block.forward)
    # Under an adapter, the first block's input needs no gradient, and every other's does.
    policy.model.get_input_embeddings().requires_grad_()
    ids = torch.zeros(_TRACED_TOKENS, dtype=torch.long)
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        if policy.shares_prompt:
            policy.hidden_states(Feed(ids, torch.arange(_TRACED_TOKENS)), _MIXERS)
        else:
            policy.model(input_ids=ids[None], use_cache=False)
    return saved


def _attention_that_keeps_nothing(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """What the real one keeps depends on the groups' shapes, and is counted with them."""
    return query + key.sum() + value.sum()


def _scan_of_one_sequence(scan: Scan, inputs: Sequence[Tensor]) -> Tensor:
    return scan.run([tensor[None] for tensor in inputs], None)[0][0]


_MIXERS = Mixers(_attention_that_keeps_nothing, _scan_of_one_sequence)


@contextmanager
def _quiet() -> Iterator[None]:
    """Fake tensors log a traceback before they raise, and models say which kernels they miss."""
    earlier = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(earlier)
