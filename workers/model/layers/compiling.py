"""Compile a model's layers, or a function of ours, once for packs of every length."""

import warnings
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.fx.experimental import _config as shapes

from workers.errors import WorkerError
from workers.model.layers.experts import expert_modules

# Actor, reference, critic and adapters, each with and without gradients, are variants of one function.
_VARIANTS = 64


def compile_blocks(blocks: Iterable[nn.Module]) -> None:
    """Compile each block, but not its attention or experts, whose work depends on the pack and the router."""
    for block in blocks:
        for module in expert_modules(block):
            module.forward = torch.compiler.disable(module.forward)
        block.forward = partial(_run, torch.compile(block.forward, dynamic=True))


@cache
def as_one_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` with torch.compile, for inputs of any length.

    If compilation fails, warn once and run eagerly. The user did not ask for it, so it must not stop the run.
    """
    chosen = [partial(_for_any_length, torch.compile(function, dynamic=True))]

    def run(*arguments: Any) -> Any:
        try:
            return chosen[0](*arguments)
        except torch._dynamo.exc.ShortenTraceback as error:
            warnings.warn(
                f"The output head runs unfused, and so more slowly. {_explained(error)}", stacklevel=1
            )
            chosen[0] = partial(function)
            return function(*arguments)

    return run


def _run(compiled: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return _for_any_length(compiled, *args, **kwargs)
    except torch._dynamo.exc.ShortenTraceback as error:
        raise WorkerError(f"{_explained(error)} Install them, or set use_torch_compile=false.") from error


def _for_any_length(compiled: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # A first length that happened to equal the number of heads would otherwise be tied to it.
    apart = shapes.patch(use_duck_shape=False)  # type: ignore[attr-defined]
    with apart, torch._dynamo.config.patch(recompile_limit=_VARIANTS):
        return compiled(*args, **kwargs)


def _explained(error: Exception) -> str:
    cause = " ".join(str(error).split())[:300]
    return f"torch cannot compile: {cause}\nIt needs a C++ compiler, and on a GPU Triton."
