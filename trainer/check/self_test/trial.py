"""Ask started workers for the samples, scores and gradients that the self-test compares."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from trainer.base.seeds import Stream
from trainer.loop.updates import totals_of
from trainer.setup.plan import Plan
from workers.model.files.loading import load_config
from workers.placement.launch import ModelWorkers, RolloutEngines
from workers.records import Group, Response, TrainingGroup
from workers.rollout.engine import SamplingParams

GROUPS_A_WORKER = 2
RESPONSES = 4
_TOKENS = 16
# It feeds no token, and its one target is masked, so it only takes up a place in a micro-batch.
_FILLER = Response([0], [0.0], [False], ended=False, policy_version=0)


def apart(groups: Sequence[Group]) -> list[Group]:
    """Each response with a prompt of its own, so that a fault in sharing shows in only one comparison."""
    return [replace(group, responses=[response]) for group in groups for response in group.responses]


def sampled_logprobs(groups: Sequence[Group]) -> Tensor:
    return torch.tensor([value for group in groups for own in group.responses for value in own.logprobs])


def advantages_of(groups: Sequence[Group]) -> list[Tensor]:
    """Made up, for each response's tokens."""
    lengths = [len(own.token_ids) for group in groups for own in group.responses]
    return [torch.full((length,), (-1.0, 0.5, 1.5)[number % 3]) for number, length in enumerate(lengths)]


class Trial:
    def __init__(self, plan: Plan, trainers: ModelWorkers, samplers: RolloutEngines) -> None:
        self._plan, self._trainers, self._samplers = plan, trainers, samplers
        prompts = plan.training.prompts or plan.validation.prompts
        # The longest is among them, since some faults show only beyond a sliding window.
        places = range(GROUPS_A_WORKER * plan.cluster.trainers.count - 1)
        chosen = [prompts.extremes[0], *(prompts[place % len(prompts)] for place in places)]
        self._requests = [
            prompt.request((plan.config.trainer.seed, Stream.START, number))
            for number, prompt in enumerate(chosen)
        ]

    def sample(self, version: int) -> list[Group]:
        """Always from the same seeds. Responses are cut to unequal lengths, as they would end in a run."""
        tokens = min(_TOKENS, self._plan.config.data.max_response_length)
        sampling = SamplingParams(RESPONSES, tokens, self._plan.workers.head.temperature, ignore_eos=True)
        self._samplers.sync_weights(version)
        self._samplers.begin_rollout(self._requests, sampling)
        groups = self._samplers.advance_rollout(None)
        self._samplers.end_rollout()

        model = self._plan.config.actor_rollout_ref.model
        image_token = self._plan.workers.images and load_config(model.path, False).image_token_id

        def cut(own: Response, place: int) -> Response:
            end = max(1, tokens * (RESPONSES - place) // RESPONSES)
            if image_token in own.token_ids:
                # Plain transformers would take it for an image's place.
                end = min(end, own.token_ids.index(image_token) + 1)
            return replace(
                own, token_ids=own.token_ids[:end], logprobs=own.logprobs[:end], loss_mask=own.loss_mask[:end]
            )

        return [
            replace(
                group,
                responses=[cut(own, place) for place, own in enumerate(group.responses)],
                images=self._requests[index].images,
            )
            for index, group in sorted(groups.items())
        ]

    def score(self, groups: Sequence[Group]) -> Tensor:
        """The actor's log-probs of all response tokens, end to end."""
        return torch.cat([own.logprobs for group in self._trainers.score_with_actor(groups) for own in group])

    def update(self, groups: Sequence[Group], logprobs: Tensor, lr: float = 0, *, fillers: int = 0) -> float:
        """The gradient's norm under the run's own loss. At a rate of 0, the weights stay as they are."""
        lengths = [len(own.token_ids) for group in groups for own in group.responses]
        rows = zip(advantages_of(groups), logprobs.split(lengths), strict=True)
        batch = []
        for group in groups:
            own = [next(rows) for _ in group.responses]
            # The actor's log-probs stand for the sampler's, whose faults have their own comparison.
            responses = [
                replace(r, logprobs=row.tolist()) for r, (_, row) in zip(group.responses, own, strict=True)
            ]
            padding = [torch.zeros(1)] * fillers
            advantages = [advantage for advantage, _ in own]
            batch.append(
                TrainingGroup(
                    replace(group, responses=responses + [_FILLER] * fillers),
                    advantages + padding,
                    old_logprobs=None,
                    ref_logprobs=[row for _, row in own] + padding
                    if self._plan.config.has_reference
                    else None,
                )
            )
        loss = partial(self._plan.algorithm.objective, totals_of(groups, self._plan.config))
        return self._trainers.update(batch, loss, lr)[1]
