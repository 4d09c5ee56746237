"""Log-probs and entropy from hidden states, a chunk of tokens at a time, so the full logits never exist."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from workers.families import LogitTransform
from workers.matmul import linear, matmul


@dataclass(frozen=True)
class HeadSettings:
    temperature: float
    chunk_size: int


def finish_logits(output: Tensor, transform: LogitTransform, temperature: float = 1.0) -> Tensor:
    """The head's output as float32 logits at a temperature. It may overwrite `output`."""
    logits, factor = output.float(), transform.scale / temperature
    if transform.softcap is not None:
        logits, factor = (
            logits.mul_(transform.scale / transform.softcap).tanh_(),
            transform.softcap / temperature,
        )
    return logits if factor == 1 else logits.mul_(factor)


def score_logits(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """[tokens, vocabulary], [tokens] -> each target's log-prob and each row's entropy, through autograd."""
    # A model may rule a token out with -inf, which would make its share of the entropy NaN.
    logprobs = logits.log_softmax(-1).clamp_min(torch.finfo(logits.dtype).min)
    return logprobs.gather(-1, targets[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(-1)


class _ChunkedHead(torch.autograd.Function):
    """The backward pass computes each chunk's logits again instead of keeping them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        transform: LogitTransform,
        settings: HeadSettings,
    ) -> tuple[Tensor, Tensor]:
        chosen, entropy = (hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(2))
        for start in range(0, len(hidden), settings.chunk_size):
            rows = slice(start, start + settings.chunk_size)
            logits = finish_logits(linear(hidden[rows], weight), transform, settings.temperature)
            logprobs = logits.log_softmax(-1)
            chosen[rows] = logprobs.gather(-1, targets[rows, None])[:, 0]
            entropy[rows] = -torch.exp(logprobs, out=logits).mul_(logprobs).sum(-1)
        ctx.save_for_backward(hidden, weight, targets, entropy)
        ctx.transform, ctx.settings = transform, settings
        ctx.set_materialize_grads(False)
        return chosen, entropy

    @staticmethod
    def backward(
        ctx: Any, grad_chosen: Tensor | None, grad_entropy: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, entropy = ctx.saved_tensors
        transform, settings = ctx.transform, ctx.settings
        # The logits are linear in the head's output but for the cap, so the factor goes in once, here.
        factor = transform.scale / settings.temperature
        by_chosen = (torch.zeros_like(entropy) if grad_chosen is None else grad_chosen * factor)[:, None]
        grad_hidden = torch.empty_like(hidden)
        grad_weight = None
        for start in range(0, len(hidden), settings.chunk_size):
            rows = slice(start, start + settings.chunk_size)
            logits = finish_logits(linear(hidden[rows], weight), transform, settings.temperature)
            # d logprob / d logit = one-hot - p, and d entropy / d logit = -p * (log p + entropy).
            if grad_entropy is None:
                grad = logits.softmax(-1).mul_(-by_chosen[rows])
            else:
                logprobs = logits.log_softmax(-1)
                grad = logprobs.exp()
                logprobs.add_(entropy[rows, None]).mul_(-factor * grad_entropy[rows, None])
                grad.mul_(logprobs.sub_(by_chosen[rows]))
            grad.scatter_add_(-1, targets[rows, None], by_chosen[rows])
            if transform.softcap is not None:
                grad.mul_(logits.mul_(settings.temperature / transform.softcap).square_().neg_().add_(1))
            grad = grad.to(weight.dtype)
            grad_hidden[rows] = matmul(grad, weight)
            if ctx.needs_input_grad[1]:
                share = matmul(grad.T, hidden[rows])
                grad_weight = share.float() if grad_weight is None else grad_weight.add_(share)
        if ctx.needs_input_grad[1] and not len(hidden):
            # FSDP sums the gradients that exist, so all ranks must have the same ones.
            grad_weight = torch.zeros_like(weight)
        return grad_hidden, None if grad_weight is None else grad_weight.to(weight.dtype), None, None, None


def score_hidden(
    hidden: Tensor, weight: Tensor, targets: Tensor, transform: LogitTransform, settings: HeadSettings
) -> tuple[Tensor, Tensor]:
    """[tokens, hidden], [vocabulary, hidden], [tokens] -> the same as `score_logits`."""
    return _ChunkedHead.apply(hidden, weight, targets, transform, settings)
