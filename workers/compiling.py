"""Compile a model's layers once, for packs of every length."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.fx.experimental import _config as shapes

from workers.errors import WorkerError
from workers.experts import expert_modules

# Actor, reference, critic and adapters, each with and without gradients, are variants of one function.
_VARIANTS = 64


def compile_blocks(blocks: Iterable[nn.Module]) -> None:
    """Attention and experts stay outside, since their work depends on the pack and on the router."""
    for block in blocks:
        for module in expert_modules(block):
            module.forward = torch.compiler.disable(module.forward)
        block.forward = partial(_run, torch.compile(block.forward, dynamic=True))


def _run(compiled: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # A first length that happened to equal the number of heads would otherwise be tied to it.
    apart = shapes.patch(use_duck_shape=False)  # type: ignore[attr-defined]
    with apart, torch._dynamo.config.patch(recompile_limit=_VARIANTS):
        try:
            return compiled(*args, **kwargs)
        except torch._dynamo.exc.BackendCompilerFailed as error:
            cause = " ".join(str(error).split())[:300]
            raise WorkerError(
                f"torch cannot compile the model: {cause}\nIt needs a C++ compiler, and on a GPU Triton. "
                "Install them, or set use_torch_compile=false."
            ) from error
