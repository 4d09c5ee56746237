"""Choose tokens from logits, by random numbers that belong to a response and not to its place in a batch."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from workers.requests import Request, SamplingParams

_BLOCK = 128


def random_stream(request: Request) -> Tensor:
    """Return one number in [0, 1) for each token of a turn."""
    return torch.from_numpy(np.random.default_rng(list(request.seed)).random(request.sampling.max_tokens))


def choose_tokens(logits: Tensor, uniforms: Tensor, sampling: SamplingParams) -> tuple[Tensor, Tensor]:
    """[rows, vocabulary], [rows] -> each row's token, and its log-prob before min-p, top-k and top-p."""
    greedy = sampling.temperature == 0
    shares = (logits if greedy or sampling.temperature == 1 else logits / sampling.temperature).softmax(-1)
    kept = shares
    if sampling.min_p and not greedy:
        # First, as in vLLM.
        kept = shares.masked_fill(shares < sampling.min_p * shares.amax(-1, keepdim=True), 0)
    if greedy:
        tokens = logits.argmax(-1, keepdim=True)
    elif sampling.top_k < 1 and sampling.top_p == 1:
        tokens = _invert_by_blocks(kept, uniforms[:, None])
    else:
        vocabulary = shares.shape[-1]
        ranked, order = kept.topk(min(sampling.top_k, vocabulary) if sampling.top_k > 0 else vocabulary)
        cumulative = _cumulative(ranked)
        # The nucleus ends with the first token at which the sum reaches top_p.
        last = torch.searchsorted(cumulative, cumulative[:, -1:] * sampling.top_p)
        mass = cumulative.gather(-1, last.clamp_max_(ranked.shape[-1] - 1))
        tokens = order.gather(-1, _invert(cumulative.clamp_max_(mass), uniforms[:, None]))
    return tokens[:, 0], shares.gather(-1, tokens)[:, 0].log()


def _cumulative(shares: Tensor) -> Tensor:
    # In float32, rounding would swamp the probabilities of the many rare tokens.
    return shares.cumsum(-1, dtype=torch.float64)


def _invert(cumulative: Tensor, uniforms: Tensor) -> Tensor:
    index = torch.searchsorted(cumulative, uniforms * cumulative[:, -1:], right=True)
    # Only a NaN can point past the end. The engine reports it later, which here would cost a host sync.
    return index.clamp_max_(cumulative.shape[-1] - 1)


def _invert_by_blocks(shares: Tensor, uniforms: Tensor) -> Tensor:
    """First a block of tokens and then one within it, since a running sum is far slower than a plain one."""
    rows, vocabulary = shares.shape
    blocks = (pad(shares, (0, -vocabulary % _BLOCK)) if vocabulary % _BLOCK else shares).view(
        rows, -1, _BLOCK
    )
    masses = blocks.sum(-1)
    cumulative = _cumulative(masses)
    block = _invert(cumulative, uniforms)
    beyond = cumulative.gather(-1, block) - uniforms * cumulative[:, -1:]
    within = (1 - beyond / masses.gather(-1, block)).clamp_(0, 1 - 2**-40)
    chosen = blocks.gather(1, block[:, :, None].expand(-1, -1, _BLOCK))[:, 0]
    return (block * _BLOCK + _invert(_cumulative(chosen), within)).clamp_max_(vocabulary - 1)
