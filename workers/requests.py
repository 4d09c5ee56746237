"""The records that pass between the scheduler and a rollout engine: a `Request` in, a `Completion` out."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from workers.flat import float32, int32
from workers.records import FinishReason, Image, Response


class StopRule(Protocol):
    """Finds stop strings in token ids. `workers.rollout.stop_strings` implements it."""

    @property
    def strings(self) -> tuple[str, ...]: ...

    def find(self, token_ids: Any, start: int) -> int | None: ...


@dataclass(frozen=True)
class SamplingParams:
    """All that decides sampling. A model's generation config has no say."""

    # Responses to a prompt. Each is a request, so an engine reads this only to size its cache.
    n: int
    # For all that follows the prompt, including a request's `generated_ids`.
    max_tokens: int
    # 0 is greedy.
    temperature: float = 1.0
    top_p: float = 1.0
    # Below 1, there is no limit.
    top_k: int = -1
    ignore_eos: bool = False
    # Whether an abort must return the tokens so far. Some engines are slower if they must be ready for that.
    may_be_cut: bool = False
    # A token needs this share of the likeliest one's probability.
    min_p: float = 0.0
    # These two end a response even with `ignore_eos`, and are part of it.
    stop_token_ids: tuple[int, ...] = ()
    stop: StopRule | None = None
    # Set if further requests keep arriving, to the length of the longest prompt that they can have. An engine
    # then sizes its cache by its limits and not by the first requests, and starts requests in their order.
    longest_prompt: int | None = None

    @property
    def is_continuous(self) -> bool:
        """Whether further requests keep arriving."""
        return self.longest_prompt is not None

    def end_ids(self, of_model: frozenset[int]) -> frozenset[int]:
        return (frozenset() if self.ignore_eos else of_model).union(self.stop_token_ids)


@dataclass(frozen=True)
class TokenPrompt:
    """On one engine, requests with an equal prompt share its prefill and KV cache.

    Give them the same object: it is then also pickled once, with its images, on the way to a worker.
    """

    id: int
    token_ids: list[int] = field(hash=False)
    images: Sequence[Image] = field(default=(), hash=False)


@dataclass(frozen=True)
class Request:
    """One turn of one response."""

    # Unique among the unfinished requests.
    id: int
    prompt: TokenPrompt
    # Names the turn's random stream, so that its tokens depend on neither the batch nor the worker.
    seed: tuple[int, ...]
    sampling: SamplingParams
    # What follows the prompt so far: an episode's earlier turns and their results, and from `turn_start`
    # on this turn's first tokens, if it was aborted.
    generated_ids: list[int] = field(default_factory=list)
    turn_start: int = 0
    # A lower limit than the sampling parameters'. Requests that differ only in it can share a batch.
    max_tokens: int | None = None

    @property
    def limit(self) -> int:
        """The most tokens that may follow the prompt."""
        return self.max_tokens or self.sampling.max_tokens

    def length_at_stop(self, prefix: list[int], token_ids: list[int]) -> int | None:
        """Return how many tokens it takes to complete a stop string, if they do. They follow `prefix`."""
        stop, prefix = self.sampling.stop, prefix[self.turn_start :]
        end = stop.find(prefix + token_ids, len(prefix)) if stop else None
        return end and end - len(prefix)


@dataclass(frozen=True)
class Completion:
    """The tokens that an engine added to the request with this id."""

    id: int
    # As in a `Turn`, both are kept as a `FlatList`.
    token_ids: Sequence[int]
    logprobs: Sequence[float]
    # None for an aborted request.
    finish_reason: FinishReason | None
    policy_version: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "token_ids", int32(self.token_ids))
        object.__setattr__(self, "logprobs", float32(self.logprobs))

    def appended_to(self, partial: Response) -> Response:
        if not partial.token_ids:
            return Response.of(self.token_ids, self.logprobs, self.finish_reason, self.policy_version)
        token_ids = int32(partial.token_ids) + self.token_ids
        logprobs = float32(partial.logprobs) + self.logprobs
        return Response.of(token_ids, logprobs, self.finish_reason, partial.policy_version)


def by_prompt(requests: Iterable[Request]) -> dict[TokenPrompt, list[Request]]:
    grouped: dict[TokenPrompt, list[Request]] = {}
    for request in requests:
        grouped.setdefault(request.prompt, []).append(request)
    return grouped
