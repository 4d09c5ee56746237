"""Sampling for a model that cannot share the prompt: transformers' `generate`, with our choice of tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList, PreTrainedModel

from workers.records import Response
from workers.rollout.engine import Request, Sampling
from workers.rollout.sampling import choose_tokens, finished_response, random_stream


class _Chooser(LogitsProcessor):
    """Draws each token, and leaves greedy search nothing else to pick."""

    def __init__(self, uniforms: Tensor, sampling: Sampling) -> None:
        self._uniforms, self._sampling = uniforms, sampling
        self.drawn: list[tuple[Tensor, Tensor]] = []

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        tokens, logprobs = choose_tokens(scores.float(), self._uniforms[:, len(self.drawn)], self._sampling)
        self.drawn.append((tokens, logprobs))
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens[:, None], 0.0)


def generate_plain(
    model: PreTrainedModel,
    request: Request,
    samples: Sequence[int],
    sampling: Sampling,
    end_ids: frozenset[int],
    version: int,
) -> list[Response]:
    """The responses share one prompt, so the batch needs no padding."""
    uniforms = torch.stack([random_stream(request, sample, sampling.max_tokens) for sample in samples])
    chooser = _Chooser(uniforms.to(model.device), sampling)
    prompts = torch.tensor([request.prompt_ids] * len(samples), device=model.device)
    # `generate` fills unset options from the model's own config, which may hold a repetition penalty.
    model.generation_config = GenerationConfig(
        do_sample=False,
        use_cache=True,
        max_new_tokens=sampling.max_tokens,
        eos_token_id=sorted(end_ids) or None,
        pad_token_id=min(end_ids, default=None),
    )
    model.generate(  # type: ignore[operator]
        prompts, attention_mask=torch.ones_like(prompts), logits_processor=LogitsProcessorList([chooser])
    )
    all_tokens, all_logprobs = (
        torch.stack(steps, dim=1).tolist() for steps in zip(*chooser.drawn, strict=True)
    )
    responses = []
    for tokens, logprobs in zip(all_tokens, all_logprobs, strict=True):
        end = next((index + 1 for index, token in enumerate(tokens) if token in end_ids), None)
        responses.append(finished_response(tokens[:end], logprobs[:end], end is not None, version))
    return responses
