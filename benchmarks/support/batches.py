"""Random batches, and generation on any engine. The GPU check uses these with only torch and transformers."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import torch

from workers.interfaces import RolloutEngines
from workers.records import Batch, Group, Response
from workers.requests import Request, SamplingParams, TokenPrompt
from workers.rollout.engine import BaseEngine


def random_batch(vocabulary: int, shapes: Iterable[tuple[int, Sequence[int]]]) -> Batch:
    """Draw tokens and advantages. `shapes` has each group's prompt length and response lengths."""
    rng, groups, advantages = random.Random(0), [], []
    draw = partial(rng.choices, range(1, vocabulary))
    for prompt, lengths in shapes:
        responses = [Response.of(draw(k=length)) for length in lengths]
        advantages += [rng.gauss(0, 1) for _ in lengths]
        groups.append(Group(draw(k=prompt), responses))
    batch = Batch.of(groups)
    return replace(batch, advantages=batch.to_tokens(torch.tensor(advantages)))


def without_sharing(batch: Batch) -> Batch:
    """Make each response a group, so that its prompt is computed for it alone."""
    groups = [replace(group, responses=[response]) for group in batch.groups for response in group.responses]
    return replace(batch, groups=groups)


def requests_for(prompts: Iterable[list[int]], sampling: SamplingParams) -> list[Request]:
    return [
        Request(index * sampling.n + sample, TokenPrompt(index, prompt), (0, index, sample), sampling)
        for index, prompt in enumerate(prompts)
        for sample in range(sampling.n)
    ]


def generate(engine: RolloutEngines | BaseEngine, batch: Batch, sampling: SamplingParams) -> Batch:
    """Generate new responses to the batch's prompts."""
    requests = requests_for((group.prompt_ids for group in batch.groups), sampling)
    engine.submit(requests)
    completions = {completion.id: completion for completion in engine.step(None)}
    groups = [replace(group, responses=[]) for group in batch.groups]
    for request in requests:
        groups[request.prompt.id].responses.append(completions[request.id].appended_to(Response.of([])))
    return Batch.of(groups)
