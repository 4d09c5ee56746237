"""Sampling for a model that cannot share the prompt: transformers' `generate`, with our choice of tokens."""

from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import (
    GenerationConfig,
    LogitsProcessor,
    LogitsProcessorList,
    PreTrainedModel,
    StoppingCriteria,
    StoppingCriteriaList,
)

from workers.records import Response
from workers.rollout.engine import Place, Request, SamplingParams
from workers.rollout.sampling import choose_tokens, finished_response, random_stream
from workers.rollout.stop_strings import StopStrings


class _Chooser(LogitsProcessor):
    """Draws each token, and leaves greedy search nothing else to pick."""

    def __init__(self, uniforms: Tensor, sampling: SamplingParams) -> None:
        self._uniforms, self._sampling = uniforms, sampling
        self.drawn: list[tuple[Tensor, Tensor]] = []

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        tokens, logprobs = choose_tokens(scores.float(), self._uniforms[:, len(self.drawn)], self._sampling)
        self.drawn.append((tokens, logprobs))
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens[:, None], 0.0)


class _Stopper(StoppingCriteria):
    def __init__(self, stop: StopStrings, prompt_length: int) -> None:
        self._stop, self._prompt_length = stop, prompt_length

    def __call__(self, input_ids: Tensor, scores: Any, **_: Any) -> Any:
        responses = input_ids[:, self._prompt_length :].cpu().numpy()
        found = [self._stop.find(tokens, len(tokens) - 1) is not None for tokens in responses]
        return torch.tensor(found, device=input_ids.device)


class PlainDecoding:
    """A step generates some responses to one prompt whole, so the batch needs no padding."""

    def __init__(
        self,
        model: PreTrainedModel,
        requests: Sequence[Request],
        places: Sequence[Place],
        sampling: SamplingParams,
        end_ids: frozenset[int],
        at_once: int,
        version: int,
    ) -> None:
        self._generate = partial(_generate, model, sampling, end_ids, version)
        self._requests, self._waiting = requests, deque(places)
        # transformers' RWKV mixes up the rows of a batch when it decodes.
        self._at_once = 1 if model.config.model_type == "rwkv" else at_once
        self.stride = sampling.max_tokens

    @torch.inference_mode()
    def step(self) -> dict[Place, Response]:
        places = [self._waiting.popleft()]
        while (
            self._waiting
            and len(places) < self._at_once
            and self._start(self._waiting[0]) == self._start(places[0])
        ):
            places.append(self._waiting.popleft())
        responses = self._generate(self._requests[places[0][0]], [sample for _, sample in places])
        return dict(zip(places, responses, strict=True))

    def close(self) -> dict[Place, Response]:
        return {}

    def _start(self, place: Place) -> tuple[int, list[int]]:
        return place[0], self._requests[place[0]].prefix(place[1])


def _generate(
    model: PreTrainedModel,
    sampling: SamplingParams,
    end_ids: frozenset[int],
    version: int,
    request: Request,
    samples: Sequence[int],
) -> list[Response]:
    prefix = request.prefix(samples[0])
    streams = [random_stream(request, sample, sampling.max_tokens) for sample in samples]
    uniforms = torch.stack(streams)[:, len(prefix) :]
    chooser = _Chooser(uniforms.to(model.device), sampling)
    prompts = torch.tensor([request.prompt_ids + prefix] * len(samples), device=model.device)
    # `generate` fills unset options from the model's own config, which may hold a repetition penalty.
    model.generation_config = GenerationConfig(
        do_sample=False,
        use_cache=True,
        max_new_tokens=sampling.max_tokens - len(prefix),
        eos_token_id=sorted(end_ids) or None,
        pad_token_id=min(end_ids, default=None),
    )
    stoppers = [_Stopper(sampling.stop, len(request.prompt_ids))] if sampling.stop else []
    model.generate(  # type: ignore[operator]
        prompts,
        attention_mask=torch.ones_like(prompts),
        logits_processor=LogitsProcessorList([chooser]),
        stopping_criteria=StoppingCriteriaList(stoppers),
    )
    all_tokens, all_logprobs = (
        torch.stack(steps, dim=1).tolist() for steps in zip(*chooser.drawn, strict=True)
    )
    responses = []
    for tokens, logprobs in zip(all_tokens, all_logprobs, strict=True):
        end = next((index + 1 for index, token in enumerate(tokens) if token in end_ids), None)
        end = sampling.length_at_stop(prefix, tokens[:end]) or end
        responses.append(finished_response(tokens[:end], logprobs[:end], end is not None, version))
    return responses
