"""The groups that the engines are at work on, where groups come and go at any time."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from itertools import count
from typing import Generic, TypeVar

from trainer.rollout.groups import GroupAssembler, GroupRequest
from workers.interfaces import RolloutEngines
from workers.records import Response
from workers.requests import Completion, Request, SamplingParams

Key = TypeVar("Key", bound=Hashable)


class RunningGroups(Generic[Key]):
    """Turns groups into requests, and completions into each group's responses so far. One thread uses it."""

    def __init__(self, engines: RolloutEngines, sampling: SamplingParams) -> None:
        self._engines, self._sampling, self._ids = engines, sampling, count()
        # For each unfinished request: its group's key and assembler, and its id in that assembler.
        self._requests: dict[int, tuple[Key, GroupAssembler, int]] = {}
        # All that the engines have returned.
        self.new_tokens = 0

    @property
    def unfinished_requests(self) -> int:
        return len(self._requests)

    def start(self, groups: Mapping[Key, GroupRequest]) -> None:
        """Submit the unfinished responses of these groups."""
        requests: list[Request] = []
        for key, group in groups.items():
            assembler = GroupAssembler([group], self._sampling)
            prompt = replace(assembler.requests[0].prompt, id=next(self._ids))
            for request in assembler.requests:
                requests.append(replace(request, id=next(self._ids), prompt=prompt))
                self._requests[requests[-1].id] = key, assembler, request.id
        if requests:
            self._engines.submit(requests)

    def poll(self, max_tokens: int) -> dict[Key, list[Response]]:
        """Let the engines decode, and return the responses of each group in which one has finished."""
        return self._add(self._engines.poll(max_tokens))

    def abort(self) -> dict[Key, list[Response]]:
        """Stop every request, and return the responses of their groups as far as they have got."""
        return self._add(self._engines.abort(set(self._requests))) if self._requests else {}

    def _add(self, completions: Iterable[Completion]) -> dict[Key, list[Response]]:
        changed: dict[Key, GroupAssembler] = {}
        for completion in completions:
            key, changed[key], id = self._requests.pop(completion.id)
            changed[key].add([replace(completion, id=id)])
            self.new_tokens += len(completion.token_ids)
        return {key: list(assembler.groups[0].responses) for key, assembler in changed.items()}
