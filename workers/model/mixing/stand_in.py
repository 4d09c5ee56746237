"""Build a stand-in for a model from its config: the same code and widths, but quick to run on a CPU.

Its weights are random, and of blocks that are alike only the first runs. So it needs no download, and
takes a few seconds at most.
"""

import copy
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel

from workers.model.families import is_builtin, model_class
from workers.model.layers.blocks import blocks_of
from workers.model.parts import tower_of

VOCABULARY = 64
# The most that each setting keeps. The first two only cost time. Those of the last act only beyond so many
# tokens, and must act on short sequences to be tested at all.
_LIMITS = {
    r"vocab_size(_per_layer_input)?": VOCABULARY,
    r"(\w+_)?intermediate_size(_mlp)?|(expert_)?ffn_(dim|hidden_size)": 16,
    r"(\w+_)?window(_size)?|attention_chunk_size|floor_scale": 4,
}


@contextmanager
def stand_in_for(config: PretrainedConfig, seed: int) -> Iterator[PreTrainedModel]:
    """In float32 and with transformers' plain attention, which is the definition of the model."""
    config = copy.deepcopy(config)
    text = config.get_text_config()
    for name, value in vars(text).copy().items():
        limits = [limit for pattern, limit in _LIMITS.items() if re.fullmatch(pattern, name)]
        if limits and type(value) is int:
            setattr(text, name, min(value, *limits))
    text.pad_token_id = 0
    with torch.device("meta"):
        model = model_class(config).from_config(
            config,
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation="eager",
            # The config's own code was loaded, so the user has trusted it.
            trust_remote_code=not is_builtin(config),
        )
    _fill(model, torch.Generator().manual_seed(seed))
    try:
        yield model.eval()
    finally:
        # Its blocks refer to themselves, so the weights would wait for the garbage collector.
        model.to("meta")


def _fill(model: PreTrainedModel, generator: torch.Generator) -> None:
    @cache
    def random(shape: torch.Size) -> nn.Parameter:
        """Weights of one shape share their memory. A matrix keeps its input's variance."""
        bound = (3 / shape[-1]) ** 0.5 if len(shape) > 1 else 1
        values = torch.empty(shape).uniform_(-bound if len(shape) > 1 else 0.2, bound, generator=generator)
        return nn.Parameter(values, requires_grad=False)

    modules, unused = list(model.modules()), {module for part in tower_of(model) for module in part.modules()}
    for module in modules:
        for name, buffer in module.named_buffers(recurse=False):
            module._buffers[name] = torch.zeros_like(buffer, device="cpu")
    # This computes the buffers, such as rotary frequencies. Weights are still on the meta device.
    model.initialize_weights()
    for module in modules:
        for name, weight in module.named_parameters(recurse=False):
            # A tower does not run, but the model takes its own device from its first weight.
            blank = nn.Parameter(torch.zeros(()).expand(weight.shape), requires_grad=False)
            module._parameters[name] = blank if module in unused else random(weight.shape)


def skip_repeated_blocks(model: PreTrainedModel, log: list[Any]) -> None:
    """Have a block hand its input on if one like it has run. It repeats what that one added to `log`."""
    first_runs: dict[str, tuple[Any, list[Any]]] = {}

    def run(kind: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        start = len(log)
        output = forward(*args, **kwargs)
        first_runs[kind] = output, log[start:]
        return output

    def skip(kind: str, hidden_states: Tensor, *_: Any, **__: Any) -> Any:
        output, entries = first_runs[kind]
        log.extend(entries)
        return hidden_states if isinstance(output, Tensor) else (hidden_states, *output[1:])

    layer_types, seen = getattr(model.config.get_text_config(), "layer_types", None) or (), set()
    for index, block in enumerate(blocks_of(model)):
        kind = repr([layer_types[index : index + 1], *map(_settings, block.modules())])
        block.forward = partial(skip, kind) if kind in seen else partial(run, kind, block.forward)
        seen.add(kind)


def _settings(module: nn.Module) -> tuple[object, ...]:
    plain = {
        name: value for name, value in vars(module).items() if isinstance(value, int | float | str | None)
    }
    shapes = [weight.shape for weight in module.parameters(recurse=False)]
    return type(module), plain | {"layer_idx": None}, shapes
