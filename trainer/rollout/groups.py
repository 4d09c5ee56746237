"""Split groups into one request for each response, and gather the engines' completions into groups again."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from trainer.data.prompts import Prompt
from workers.records import Group, Image, Response
from workers.requests import Completion, Request, SamplingParams, TokenPrompt


@dataclass(frozen=True)
class GroupRequest:
    """A group to generate, or to continue."""

    prompt_ids: list[int]
    # With a response's index in its group, this names the response's random stream.
    seed: tuple[int, ...]
    # Of a partial rollout: each response as far as it got.
    responses: Sequence[Response] = ()
    images: Sequence[Image] = ()

    @classmethod
    def of(cls, prompt: Prompt, seed: tuple[int, ...], responses: Sequence[Response] = ()) -> "GroupRequest":
        return cls(list(prompt.token_ids), seed, responses, prompt.images())


class GroupAssembler:
    """Submit `requests`, and `add` what comes back. A prompt's id is its group's index."""

    def __init__(self, groups: Sequence[GroupRequest], sampling: SamplingParams) -> None:
        empty = [Response.of([], [], None)] * sampling.n
        self.groups = [Group(group.prompt_ids, list(group.responses or empty)) for group in groups]
        self.requests: list[Request] = []
        self.new_tokens = 0
        # For each request, the index of its group and of its response.
        self._targets: list[tuple[int, int]] = []
        for index, group in enumerate(groups):
            prompt = TokenPrompt(index, group.prompt_ids, group.images)
            for sample, response in enumerate(self.groups[index].responses):
                if not response.ended and len(response.token_ids) < sampling.max_tokens:
                    seed = (*group.seed, sample)
                    self.requests.append(
                        Request(len(self.requests), prompt, seed, sampling, list(response.token_ids))
                    )
                    self._targets.append((index, sample))
        self._unfinished = Counter(index for index, _ in self._targets)
        # The indices of the groups whose responses have all finished.
        self.complete = set(range(len(groups))) - self._unfinished.keys()

    def add(self, completions: Iterable[Completion]) -> None:
        for completion in completions:
            index, sample = self._targets[completion.id]
            responses = self.groups[index].responses
            responses[sample] = completion.appended_to(responses[sample])
            self.new_tokens += len(completion.token_ids)
            self._unfinished[index] -= completion.finish_reason is not None
            if not self._unfinished[index]:
                self.complete.add(index)
