"""Choose tokens from logits, by random numbers that belong to a response and not to its place in a batch."""

import math

import numpy as np
import torch
from torch import Tensor

from workers.errors import WorkerError
from workers.records import Response
from workers.rollout.engine import Request, Sampling


def random_stream(request: Request, sample: int, length: int) -> Tensor:
    """One number in [0, 1) for each token of a response."""
    return torch.from_numpy(np.random.default_rng([*request.seed, sample]).random(length))


def choose_tokens(logits: Tensor, uniforms: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """[rows, vocabulary], [rows] -> each row's token, and its log-prob before top-k and top-p."""
    greedy = sampling.temperature == 0
    logprobs = (logits if greedy or sampling.temperature == 1 else logits / sampling.temperature).log_softmax(
        -1
    )
    if greedy:
        tokens = logits.argmax(-1, keepdim=True)
    elif sampling.top_k < 1 and sampling.top_p == 1:
        tokens = _invert(_cumulative(logprobs), uniforms)
    else:
        vocabulary = logprobs.shape[-1]
        ranked, order = logprobs.topk(min(sampling.top_k, vocabulary) if sampling.top_k > 0 else vocabulary)
        cumulative = _cumulative(ranked)
        # The nucleus ends with the first token at which the sum reaches top_p.
        last = torch.searchsorted(cumulative, cumulative[:, -1:] * sampling.top_p)
        mass = cumulative.gather(-1, last.clamp_max_(ranked.shape[-1] - 1))
        tokens = order.gather(-1, _invert(cumulative.clamp_max_(mass), uniforms))
    return tokens[:, 0], logprobs.gather(-1, tokens)[:, 0]


def _cumulative(logprobs: Tensor) -> Tensor:
    # In float32, rounding would swamp the probabilities of the many rare tokens.
    return logprobs.exp().cumsum(-1, dtype=torch.float64)


def _invert(cumulative: Tensor, uniforms: Tensor) -> Tensor:
    index = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
    # Only a NaN can point past the end. `finished_response` reports it, which here would cost a host sync.
    return index.clamp_max_(cumulative.shape[-1] - 1)


def finished_response(token_ids: list[int], logprobs: list[float], ended: bool, version: int) -> Response:
    if not all(map(math.isfinite, logprobs)):
        raise WorkerError(
            "The model's logits are not finite, so it cannot be sampled from. If training led to this, lower "
            "actor_rollout_ref.actor.optim.lr. Otherwise check the model's weights."
        )
    return Response(token_ids, logprobs, [True] * len(token_ids), ended, version)
