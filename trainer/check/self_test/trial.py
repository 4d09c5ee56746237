"""Ask started workers for the samples, scores and gradients that the self-test compares."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from trainer.algorithms.aggregation import Totals
from trainer.base.seeds import Stream
from trainer.rollout.groups import GroupAssembler, GroupRequest
from trainer.setup.plan import Plan
from workers.interfaces import ModelWorkers, RolloutEngines
from workers.model.files.loading import load_config
from workers.records import Batch, Group, Response
from workers.requests import SamplingParams

GROUPS_PER_WORKER = 2
RESPONSES = 4
_TOKENS = 16
# It feeds no token, and its one target is masked, so it only takes up a place in a micro-batch.
_FILLER = Response.of([0])


def unshared(groups: Sequence[Group]) -> list[Group]:
    """Give each response its own prompt, so that a fault in sharing shows in only one comparison."""
    return [replace(group, responses=[response]) for group in groups for response in group.responses]


def advantages_of(groups: Sequence[Group]) -> Tensor:
    """Make up an advantage for each response. Returns [tokens]."""
    batch = Batch.of(groups)
    return batch.to_tokens(torch.tensor([(-1.0, 0.5, 1.5)[row % 3] for row in range(len(batch.lengths))]))


class Trial:
    def __init__(self, plan: Plan, workers: ModelWorkers, engines: RolloutEngines) -> None:
        self._plan, self._workers, self._engines = plan, workers, engines
        prompts = plan.training.prompts or plan.validation.prompts
        # The longest is among them, since some faults show only beyond a sliding window.
        places = range(GROUPS_PER_WORKER * plan.cluster.training_pool.count - 1)
        chosen = [prompts.extremes[0], *(prompts[place % len(prompts)] for place in places)]
        self._requests = [
            GroupRequest.of(prompt, (plan.config.trainer.seed, Stream.START, number))
            for number, prompt in enumerate(chosen)
        ]

    def sample(self, version: int) -> list[Group]:
        """Always from the same seeds. Responses are cut to unequal lengths, as they would end in a run."""
        tokens = min(_TOKENS, self._plan.config.data.max_response_length)
        sampling = SamplingParams(RESPONSES, tokens, self._plan.workers.head.temperature, ignore_eos=True)
        self._engines.sync_weights(version)
        assembler = GroupAssembler(self._requests, sampling)
        self._engines.submit(assembler.requests)
        assembler.add(self._engines.step(None))
        self._engines.sleep()

        model = self._plan.config.actor_rollout_ref.model
        image_token = self._plan.workers.actor.images and load_config(model.path, False).image_token_id

        def cut(response: Response, place: int) -> Response:
            end = max(1, tokens * (RESPONSES - place) // RESPONSES)
            if image_token in response.token_ids:
                # Plain transformers would take it for an image's place.
                end = min(end, response.token_ids.index(image_token) + 1)
            return Response.of(response.token_ids[:end], response.logprobs[:end])

        return [
            Group(group.prompt_ids, list(map(cut, group.responses, range(RESPONSES))), request.images)
            for request, group in zip(self._requests, assembler.groups, strict=True)
        ]

    def score(self, groups: Sequence[Group]) -> Tensor:
        """The actor's log-probs of all response tokens, end to end."""
        return self._workers.score("actor", Batch.of(groups)).logprobs

    def update(self, groups: Sequence[Group], logprobs: Tensor, lr: float = 0, *, fillers: int = 0) -> float:
        """The gradient's norm under the run's own loss. At a rate of 0, the weights stay as they are."""
        algorithm = self._plan.algorithm
        batch = Batch.of(
            [replace(group, responses=group.responses + [_FILLER] * fillers) for group in groups]
        )
        responses = (response for group in batch.groups for response in group.responses)
        mask = batch.to_tokens(torch.tensor([response is not _FILLER for response in responses]))
        logprobs, advantages = (
            torch.zeros(len(mask)).masked_scatter(mask, values)
            for values in (logprobs, advantages_of(groups))
        )
        batch = replace(
            batch,
            loss_mask=mask,
            # The actor's log-probs stand for the engine's, whose faults have their own comparison.
            rollout_logprobs=logprobs,
            ref_logprobs=logprobs if algorithm.has_reference else None,
            advantages=advantages,
            chosen=torch.zeros_like(mask),
        )
        # The comparisons are of the actor's passes, which any loss on made-up advantages shows.
        objective = replace(algorithm.objective, distillation=None)
        loss = partial(objective, Totals.of(Batch.of(groups), algorithm.loss_scale_factor))
        while (result := self._workers.update("actor", batch, loss, lr)).overflowed:
            pass
        return result.grad_norm
