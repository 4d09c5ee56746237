"""Find out whether a model can share the prompt, by trying it.

No list of model types decides this. A stand-in for the model scores a few sequences one at a time, as
transformers does, and then as one pack. Only if both agree does the model take the fast path. So a model
whose tokens meet in any way that Cohort does not control takes the unpacked fallback.
"""

import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from transformers import PretrainedConfig, PreTrainedModel

from workers.errors import WorkerError
from workers.model.attention import PackedAttention
from workers.model.families import LogitTransform
from workers.model.layers.attention_kernels import Layer
from workers.model.layers.blocks import blocks_of
from workers.model.layers.head import finish_logits
from workers.model.mixing.context import Mixers, Scan, mixing
from workers.model.mixing.hooks import install_mixers
from workers.model.mixing.recurrent import PackedRecurrence
from workers.model.mixing.scans import install_scans
from workers.model.mixing.stand_in import VOCABULARY, skip_repeated_blocks, stand_in_for
from workers.model.parts import language_model_of
from workers.model.vision import Feed
from workers.packing import Pack

# The lengths of two prompts and of their responses. The stand-in's windows are shorter, and their sum
# is a prime, which no width is likely to be.
_GROUPS = ((7, (3, 6)), (2, (5,)))
# Of the largest logit. Rounding gives about 1e-6, and a token that sees the wrong ones 1e-2 or more.
_TOLERANCE = 1e-4
# transformers' names for the layers that attend to all tokens in reach, or carry a state. The others
# select or compress keys, which begins only at lengths that no quick trial reaches.
_LAYER_TYPES = {
    "full_attention",
    "sliding_attention",
    "chunked_attention",
    "linear_attention",
    "conv",
    "hybrid",
    "moe",
    "mlp",
}


class AttentionShape(NamedTuple):
    heads: int
    kv_heads: int
    head_size: int


@dataclass(frozen=True)
class Anatomy:
    """What the trial showed of a model. The rest is known only if it can share the prompt."""

    # Why it has to run one sequence at a time.
    unpacked_reason: str | None = None
    logit_transform: LogitTransform = field(default_factory=LogitTransform)
    # In the order of a forward pass: each attention, and the state of each convolution and scan.
    attention: tuple[AttentionShape, ...] = ()
    states: tuple[torch.Size, ...] = ()
    # The indices of blocks that text does not pass through, such as those that attend to images.
    unused_blocks: tuple[int, ...] = ()


_known: dict[str, Anatomy] = {}


def anatomy_of(config: PretrainedConfig) -> Anatomy:
    """Run the trial, once for each config in a process."""
    key = repr([type(config), config.to_dict() | {"_name_or_path": None, "dtype": None}])
    if key not in _known:
        with _isolated():
            _known[key] = _decide(config)
    return _known[key]


def unpacked_reason_for(config: PretrainedConfig) -> str | None:
    """Why the model has to run one sequence at a time, or None if it can share the prompt."""
    return anatomy_of(config).unpacked_reason


def _decide(config: PretrainedConfig) -> Anatomy:
    text = config.get_text_config()
    if getattr(text, "use_bidirectional_attention", None) in (True, "all") or not getattr(
        text, "is_causal", True
    ):
        return Anatomy("the model's attention is not causal")
    if others := set(getattr(text, "layer_types", None) or ()) - _LAYER_TYPES:
        return Anatomy(f"it has layers of the kind {min(others)}")
    try:
        # Rounding may tip a router's choice between two experts, but hardly under two sets of weights.
        for seed in (0, 1):
            with stand_in_for(config, seed) as model:
                error, anatomy = _compare(model)
            if error < _TOLERANCE:
                return anatomy
    except WorkerError as refusal:
        return Anatomy(str(refusal))
    except Exception as failure:  # Unknown code fails on a pack in unknown ways.
        cause = str(failure).strip().partition("\n")[0][:120]
        return Anatomy(f"a trial of the shared prompt failed with {type(failure).__name__}: {cause}")
    return Anatomy("in a trial, the shared prompt changed its logits: its tokens meet in a way of their own")


def _compare(model: PreTrainedModel) -> tuple[float, Anatomy]:
    """Return how far a pack's logits are from those of single sequences."""
    calls: list[AttentionShape | torch.Size] = []
    skip_repeated_blocks(model, calls)
    install_scans(model)
    pack, expected = Pack(), list[Tensor]()
    token_ids = iter(torch.randperm(VOCABULARY, generator=torch.Generator().manual_seed(0)).tolist())
    embedding: Any = model.get_input_embeddings()
    size = len(embedding.weight)
    for prompt_length, lengths in _GROUPS:
        prompt_ids, *responses = (
            [next(token_ids) % size for _ in range(n)] for n in (prompt_length, *lengths)
        )
        prompt = pack.add(prompt_ids)
        for index, response in enumerate(responses):
            pack.append(response, prompt)
            inputs = torch.tensor([prompt_ids + response])
            logits = model(input_ids=inputs, attention_mask=torch.ones_like(inputs), use_cache=False).logits[
                0
            ]
            expected.append(logits[prompt_length if index else 0 :])

    install_mixers(model)
    blocks, used = blocks_of(model), set[object]()
    for block in blocks:
        block.register_forward_pre_hook(lambda block, _: used.add(block))
    feed = Feed(torch.tensor(pack.token_ids), torch.tensor(pack.positions))
    with mixing(_recording(pack, calls), feed.positions), _FarIntoTheRow(len(pack.token_ids)):
        hidden = language_model_of(model)(**feed.arguments(), use_cache=False).last_hidden_state[0]
    output, logits = model.get_output_embeddings()(hidden), torch.cat(expected)
    errors = {
        transform: float((finish_logits(output, transform) - logits).abs().max() / logits.abs().max())
        for transform in _possible_transforms(model.config.get_text_config())
    }
    best = min(errors, key=errors.__getitem__)
    attention = tuple(call for call in calls if isinstance(call, AttentionShape))
    states = tuple(call for call in calls if isinstance(call, torch.Size))
    unused = tuple(index for index, block in enumerate(blocks) if block not in used)
    return errors[best], Anatomy(None, best, attention, states, unused)


class _FarIntoTheRow(TorchFunctionMode):
    """Shifts the row's indices. A model that takes them for positions then differs, as in a long pack."""

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self._tokens = tokens

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        return result + 2**20 if function is torch.arange and len(result) == self._tokens else result


def _recording(pack: Pack, calls: list[AttentionShape | torch.Size]) -> Mixers:
    """The pack's mixers, which note the shapes that a rollout engine's cache will need."""
    cpu = torch.device("cpu")
    attention, recurrence = (
        PackedAttention(pack.segments, cpu, masked=True),
        PackedRecurrence(pack.segments, cpu),
    )

    def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        calls.append(AttentionShape(query.shape[1], *key.shape[1:]))
        return attention(layer, query, key, value)

    def recur(scan: Scan, inputs: Sequence[Tensor]) -> Tensor:
        _, state = scan.run([tensor[None, :1] for tensor in inputs], None)
        calls.append(state.shape[1:])
        return recurrence(scan, inputs)

    return Mixers(attend, recur)


def _possible_transforms(config: PretrainedConfig) -> list[LogitTransform]:
    """Models name their logits' factor in several ways, and some divide by it. The trial shows which."""
    names = ("logit_scale", "logits_scaling", "lm_head_multiplier", "output_multiplier")
    factors = [value for name in names if (value := getattr(config, name, None)) and math.isfinite(value)]
    scales = [1.0, *factors, *(1 / factor for factor in factors)]
    caps = (getattr(config, "final_logit_softcapping", None), None)
    return [LogitTransform(scale, cap) for scale, cap in product(scales, caps)]


@contextmanager
def _isolated() -> Iterator[None]:
    """The caller may be counting memory on fake tensors. It keeps its random stream and its silence."""
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with (
            _disable_current_modes(),
            torch.no_grad(),
            torch.random.fork_rng(devices=[]),
            warnings.catch_warnings(action="ignore"),
        ):
            yield
    finally:
        logger.setLevel(level)
