"""What the loop asks of a rollout engine, and the part of that which is the same for all."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from workers.ranks import Weights
from workers.records import Group, Image, Response
from workers.rollout.stop_strings import StopStrings


@dataclass(frozen=True)
class SamplingParams:
    """All that decides sampling. A model's own generation config has no say."""

    n: int
    max_tokens: int
    # 0 is greedy.
    temperature: float = 1.0
    top_p: float = 1.0
    # Below 1, there is no limit.
    top_k: int = -1
    ignore_eos: bool = False
    # Whether the rollout may be cut short. Some engines are slower if they must be ready for that.
    may_be_cut: bool = False
    # A token needs this share of the likeliest one's probability.
    min_p: float = 0.0
    # These two end a response even with `ignore_eos`, and are part of it.
    stop_token_ids: tuple[int, ...] = ()
    stop: StopStrings | None = None

    def end_ids(self, of_model: frozenset[int]) -> frozenset[int]:
        return (frozenset() if self.ignore_eos else of_model).union(self.stop_token_ids)

    def length_at_stop(self, prefix: list[int], token_ids: list[int]) -> int | None:
        """How many of the tokens that follow `prefix` it takes to complete a stop string, if they do."""
        end = self.stop.find(prefix + token_ids, len(prefix)) if self.stop else None
        return end and end - len(prefix)

    def is_complete(self, response: Response) -> bool:
        return response.ended or len(response.token_ids) >= self.max_tokens


@dataclass(frozen=True)
class Request:
    prompt_ids: list[int]
    # With a response's index in its group, this names the response's random stream.
    seed: tuple[int, ...]
    # From a rollout that was cut short: each response as far as it got.
    begun: Sequence[Response] = ()
    images: Sequence[Image] = ()

    def prefix(self, sample: int) -> list[int]:
        return self.begun[sample].token_ids if self.begun else []


# A request's index, and the index of one of its responses.
Place = tuple[int, int]


def joined(partial: Response, rest: Response) -> Response:
    if not partial.token_ids:
        return rest
    token_ids, logprobs = partial.token_ids + rest.token_ids, partial.logprobs + rest.logprobs
    return Response.of(token_ids, logprobs, rest.finish_reason, partial.policy_version)


class Decoding(Protocol):
    """An engine at work on some places. Its responses hold only the tokens that follow the prefix."""

    # The tokens that a running response gains in one `step`.
    stride: int

    def step(self) -> dict[Place, Response]:
        """One pass. Gives the responses that it completed."""

    def close(self) -> dict[Place, Response]:
        """Free the cache. Gives the responses that were running, as far as they got."""


class Decodes(Protocol):
    # Of the weights last loaded.
    version: int

    def decode(
        self, requests: Sequence[Request], places: Sequence[Place], sampling: SamplingParams
    ) -> Decoding: ...


class Rollout:
    """Gathers an engine's responses into groups."""

    def __init__(self, engine: Decodes, requests: Sequence[Request], sampling: SamplingParams) -> None:
        self._prompts = [request.prompt_ids for request in requests]
        empty = [Response.of([], [], None, engine.version)] * sampling.n
        self._responses = {index: list(request.begun or empty) for index, request in enumerate(requests)}
        self._sampling = sampling
        places = [
            (index, sample)
            for index, responses in self._responses.items()
            for sample, response in enumerate(responses)
            if not sampling.is_complete(response)
        ]
        self._decoding = engine.decode(requests, places, sampling) if places else None
        self._complete = self._responses.keys() - {index for index, _ in places}

    def advance(self, tokens: int | None) -> dict[int, Group]:
        """Go on for about so many tokens, or with None to the end. Gives the groups that became complete."""
        drawn = 0
        while (
            self._decoding
            and len(self._complete) < len(self._responses)
            and (tokens is None or drawn < tokens)
        ):
            for index in self._extend(self._decoding.step()):
                if all(map(self._sampling.is_complete, self._responses[index])):
                    self._complete.add(index)
            drawn += self._decoding.stride
        complete, self._complete = sorted(self._complete), set()
        return {index: Group(self._prompts[index], self._responses.pop(index)) for index in complete}

    def close(self) -> dict[int, Group]:
        """Gives the other groups, as far as they got."""
        if self._decoding:
            self._extend(self._decoding.close())
        return {index: Group(self._prompts[index], responses) for index, responses in self._responses.items()}

    def _extend(self, found: dict[Place, Response]) -> set[int]:
        for (index, sample), new in found.items():
            response = joined(self._responses[index][sample], new)
            if not response.ended and self._sampling.is_complete(response):
                response = replace(response, finish_reason="length")
            self._responses[index][sample] = response
        return {index for index, _ in found}


class RolloutEngine(ABC):
    version: int

    @abstractmethod
    def load_weights(self, weights: Weights, version: int) -> None:
        """Replace every weight. Nothing computed under the earlier ones is used again."""

    @abstractmethod
    def sleep(self) -> None:
        """Give back the device's memory, weights included. `load_weights` wakes the engine."""

    @abstractmethod
    def decode(
        self, requests: Sequence[Request], places: Sequence[Place], sampling: SamplingParams
    ) -> Decoding: ...

    def generate(self, requests: Sequence[Request], sampling: SamplingParams) -> list[Group]:
        """One whole group for each request, in order."""
        rollout = Rollout(self, requests, sampling)
        groups = rollout.advance(None)
        rollout.close()
        return list(groups.values())
