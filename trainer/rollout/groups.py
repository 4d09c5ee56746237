"""Split groups into one request for each response, and gather the engines' completions into groups again."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from reward.records import DataRow
from trainer.data.prompts import Prompt
from trainer.rollout.episodes.records import EpisodeRequest, PartialEpisode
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
    # Set if an agent runs its episodes.
    agent_row: DataRow | None = None

    @classmethod
    def of(cls, prompt: Prompt, seed: tuple[int, ...], responses: Sequence[Response] = ()) -> "GroupRequest":
        row = prompt.data_row if prompt.data_row.agent else None
        return cls(list(prompt.token_ids), seed, responses, prompt.images(), row)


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
                fields = len(self.requests), prompt, (*group.seed, sample), sampling
                if row := group.agent_row:
                    if response.finish_reason:
                        continue
                    replies = response.replies if isinstance(response, PartialEpisode) else {}
                    self.requests.append(EpisodeRequest(*fields, row=row, replies=replies))
                elif response.ended or len(response.token_ids) >= sampling.max_tokens:
                    continue
                else:
                    self.requests.append(Request(*fields, list(response.token_ids)))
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
