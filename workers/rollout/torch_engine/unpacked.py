"""Sampling for a model that cannot share the prompt: transformers' `generate`, with our choice of tokens."""

from collections import deque
from collections.abc import Collection, Sequence
from operator import attrgetter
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

from workers.model.families import family_of
from workers.requests import Request, SamplingParams, StopRule
from workers.rollout.sampling import choose_tokens, random_stream
from workers.rollout.torch_engine.decoder import Generated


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
    def __init__(self, stop: StopRule, prompt_length: int) -> None:
        self._stop, self._prompt_length = stop, prompt_length

    def __call__(self, input_ids: Tensor, scores: Any, **_: Any) -> Any:
        responses = input_ids[:, self._prompt_length :].cpu().numpy()
        stopped = [self._stop.find(tokens, len(tokens) - 1) is not None for tokens in responses]
        return torch.tensor(stopped, device=input_ids.device)


class UnpackedBatch:
    """A step generates some responses to one prompt whole, so the batch needs no padding."""

    def __init__(self, model: PreTrainedModel, end_ids: frozenset[int], max_rows: int) -> None:
        self._model, self._end_ids, self._waiting = model, end_ids, deque[Request]()
        self._max_rows = 1 if family_of(model.config).generate_mixes_rows else max_rows

    @property
    def is_empty(self) -> bool:
        return not self._waiting

    def take(self, requests: Sequence[Request]) -> list[Request]:
        self._waiting += requests
        return []

    def step(self) -> tuple[list[Generated], int]:
        requests = [self._waiting.popleft()]
        inputs = attrgetter("prompt", "generated_ids", "turn_start", "limit", "sampling")
        while (
            self._waiting
            and len(requests) < self._max_rows
            and inputs(self._waiting[0]) == inputs(requests[0])
        ):
            requests.append(self._waiting.popleft())
        return _generate(self._model, requests, self._end_ids), requests[0].sampling.max_tokens

    def remove(self, ids: Collection[int]) -> list[Generated]:
        self._waiting = deque(request for request in self._waiting if request.id not in ids)
        return []


def _generate(
    model: PreTrainedModel, requests: list[Request], model_end_ids: frozenset[int]
) -> list[Generated]:
    prompt_ids, prefix, sampling = (
        requests[0].prompt.token_ids,
        requests[0].generated_ids,
        requests[0].sampling,
    )
    end_ids, streams = sampling.end_ids(model_end_ids), list(map(random_stream, requests))
    uniforms = torch.stack(streams)[:, len(prefix) :]
    chooser = _Chooser(uniforms.to(model.device), sampling)
    prompts = torch.tensor([prompt_ids + prefix] * len(requests), device=model.device)
    # `generate` fills unset options from the model's own config, which may hold a repetition penalty.
    model.generation_config = GenerationConfig(
        do_sample=False,
        use_cache=True,
        max_new_tokens=requests[0].limit - len(prefix),
        eos_token_id=sorted(end_ids) or None,
        pad_token_id=min(end_ids, default=None),
    )
    stoppers = [_Stopper(sampling.stop, len(prompt_ids) + requests[0].turn_start)] if sampling.stop else []
    model.generate(  # type: ignore[operator]
        prompts,
        attention_mask=torch.ones_like(prompts),
        logits_processor=LogitsProcessorList([chooser]),
        stopping_criteria=StoppingCriteriaList(stoppers),
    )
    all_tokens, all_logprobs = (
        torch.stack(steps, dim=1).tolist() for steps in zip(*chooser.drawn, strict=True)
    )
    generated = []
    for request, tokens, logprobs in zip(requests, all_tokens, all_logprobs, strict=True):
        end = next((index + 1 for index, token in enumerate(tokens) if token in end_ids), None)
        end = request.length_at_stop(prefix, tokens[:end]) or end
        generated.append(Generated(request, tokens[:end], logprobs[:end], end is not None))
    return generated
