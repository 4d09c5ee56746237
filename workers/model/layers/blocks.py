"""A model's transformer blocks, which are the units of gradient checkpointing, sharding and compiling."""

from collections.abc import Callable, Iterable
from contextvars import copy_context
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from workers.errors import WorkerError
from workers.model.parts import language_model_of, tower_of


def blocks_of(model: PreTrainedModel) -> list[nn.Module]:
    """Return the language model's blocks, without those of a vision tower."""
    names, modules = model._no_split_modules or (), list(language_model_of(model).modules())
    return _layers(modules) or [m for m in modules if type(m).__name__.removeprefix("FSDP") in names]


def checkpoint_blocks(model: PreTrainedModel) -> None:
    """Recompute each block in the backward pass. transformers' own switch would also turn dropout on."""
    if not (blocks := blocks_of(model)):
        raise WorkerError(
            f"{type(model).__name__} names no layers to checkpoint. "
            "Set actor_rollout_ref.model.enable_gradient_checkpointing=false."
        )
    for block in blocks + _layers(m for part in tower_of(model) for m in part.modules()):
        block.forward = partial(_checkpointed, block.forward)


def _layers(modules: Iterable[nn.Module]) -> list[nn.Module]:
    return [module for module in modules if isinstance(module, GradientCheckpointingLayer)]


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # The backward pass runs the block again after the forward pass has ended, and on a GPU in another thread.
    in_this_pass = partial(copy_context().run, forward, **kwargs)
    return checkpoint(in_this_pass, *args, use_reentrant=False, preserve_rng_state=False)
