"""What the layers of the running forward pass use in place of their own attention and recurrences."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from workers.model.layers.attention_kernels import Layer

# Takes inputs of [sequences, tokens, ...] and the state before them, which is [sequences, ...] or None at a
# sequence's start. Returns the outputs, [sequences, tokens, ...], and the state after the last token.
ScanFn = Callable[[Sequence[Tensor], Tensor | None], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Scan:
    """An operation that carries a state from token to token, with one layer's weights."""

    run: ScanFn
    # The same for a single token, and faster. It may overwrite the state that it is given.
    step: ScanFn


class Attention(Protocol):
    """How the tokens of one forward pass see each other: as a pack, or through a rollout engine's cache."""

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """The query and the result are [tokens, heads, size], and key and value [tokens, KV heads, size]."""


class Recurrence(Protocol):
    """Which state each token of one forward pass continues."""

    def __call__(self, scan: Scan, inputs: Sequence[Tensor]) -> Tensor:
        """Each input, and the result, is [tokens, ...]."""


@dataclass(frozen=True)
class Mixers:
    attention: Attention
    recurrence: Recurrence


# Not an argument of the pass, since many models do not hand their keyword arguments down to every layer.
# It holds the mixers and the tokens' positions.
running = ContextVar[tuple[Mixers, Tensor] | None]("running", default=None)


@contextmanager
def mixing(mixers: Mixers, positions: Tensor) -> Iterator[None]:
    token = running.set((mixers, positions))
    try:
        yield
    finally:
        running.reset(token)
