"""Cohort in bfloat16, against plain transformers in float32.

What bfloat16 itself costs is measured on plain transformers, and Cohort may be off by twice that.
"""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks.gpu.models import Bench, Cohort, DoesNotApply
from benchmarks.gpu.syncs import host_syncs
from benchmarks.support.batches import generate, random_batch, without_sharing
from benchmarks.support.measuring import replaced
from workers.model.layers.experts import expert_modules
from workers.model.policy import Policy
from workers.packing import TokenBudget
from workers.records import Batch, Response
from workers.requests import SamplingParams
from workers.rollout.torch_engine.decoder import Decoder

_LAYERS = 2
_ALLOWANCE = 2
_ENTROPY_COEFF = 0.1
# Ragged on purpose, with responses of one token, which feed none.
_LENGTHS = [(701, [200, 1, 77, 130]), (259, [64, 300, 2]), (5, [129, 33])]
_TINY_LENGTHS = [(23, [20, 1, 7, 13]), (9, [6, 30, 2]), (2, [12, 3])]
_SAMPLES = 4
# Fewer than there are responses, so that some wait for others to end.
_RUNNING = 9


@dataclass(frozen=True)
class Outputs:
    logprobs: Tensor
    entropy: Tensor
    gradient: list[Tensor]


def _distance(actual: Tensor, expected: Tensor) -> float:
    return (actual.cpu().double() - expected.cpu().double()).square().mean().sqrt().item()


def _worst_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Weight by weight, or the large ones would hide the others. A NaN comes through."""
    errors = [(a.float() - b).norm() / b.norm() for a, b in zip(actual, expected, strict=True)]
    return torch.stack(errors).max().item()


def _verdict(error: float, plain_error: float) -> dict[str, Any]:
    limit = _ALLOWANCE * plain_error
    return {"passed": math.isfinite(limit) and error <= limit, "error": error, "limit": limit}


def _without_graphs() -> AbstractContextManager[object]:
    def run(_: object, step: Any, shape: object, times: int) -> None:
        for _ in range(times):
            step(shape)

    return patch("workers.rollout.torch_engine.graphs.Replayer.run", run)


class Checks:
    """Those of one family. Each public method is a check."""

    def __init__(self, bench: Bench, family: str) -> None:
        self._bench, self.family = bench, family
        model = bench.model(family, torch.float32, _LAYERS)
        self._vocabulary = model.config.vocab_size
        self._batch = random_batch(self._vocabulary, _TINY_LENGTHS if bench.tiny else _LENGTHS)
        self._cohort = Cohort(model, head_chunk=32 if bench.tiny else 256)

    def logprobs(self) -> dict[str, Any]:
        return _verdict(_distance(self._whole.logprobs, self._truth.logprobs), self._plain_errors["logprobs"])

    def entropy(self) -> dict[str, Any]:
        return _verdict(_distance(self._whole.entropy, self._truth.entropy), self._plain_errors["entropy"])

    def gradient(self) -> dict[str, Any]:
        return _verdict(
            _worst_error(self._whole.gradient, self._truth.gradient), self._plain_errors["gradient"]
        )

    def splitting(self) -> dict[str, Any]:
        """Passes of at most two responses cut the groups apart."""
        whole, plain_error = self._whole, self._plain_errors["gradient"]
        return _verdict(
            _worst_error(self._packed(TokenBudget(sequences=2)).gradient, whole.gradient), plain_error
        )

    def sampler(self) -> dict[str, Any]:
        batch, cohort = self._generate(), self._cohort
        logprobs = cohort.policy.score(batch, TokenBudget(), cohort.head).logprobs
        assert batch.rollout_logprobs is not None
        return _verdict(_distance(batch.rollout_logprobs, logprobs), self._plain_errors["logprobs"])

    def graphs(self) -> dict[str, Any]:
        """A graph replays the very kernels of eager decoding, so nothing may differ."""
        with _without_graphs():
            eager = _responses(self._generate())
        with patch.object(torch.cuda.CUDAGraph, "replay", _counting(replays := list[None]())):
            replayed = _responses(self._generate())
        differing = sum(actual != expected for actual, expected in zip(replayed, eager, strict=True))
        self._require_gpu()
        if not replays and expert_modules(self._cohort.policy):
            raise DoesNotApply("a model with experts decodes without graphs")
        return {
            "passed": bool(replays) and not differing,
            "replays": len(replays),
            "differing_responses": differing,
        }

    def update_syncs(self) -> dict[str, Any]:
        release = Policy.release_gathered_weights
        # Libraries may wait while they set themselves up.
        self._packed(TokenBudget(sequences=2))
        with host_syncs(self._bench.device) as (watch, lines):

            def after_the_passes(policy: Policy) -> None:
                watch(False)
                release(policy)

            with replaced("workers.model.policy.Policy.release_gathered_weights", after_the_passes):
                watch(True)
                self._packed(TokenBudget(sequences=2))
        self._require_gpu()
        return {"passed": not lines, "syncs": lines}

    def decode_syncs(self) -> dict[str, Any]:
        step = Decoder._step
        self._generate()
        with host_syncs(self._bench.device) as (watch, lines):

            def watched(*arguments: Any) -> None:
                watch(True)
                step(*arguments)
                watch(False)

            with _without_graphs(), replaced("workers.rollout.torch_engine.decoder.Decoder._step", watched):
                self._generate()
        self._require_gpu()
        return {"passed": not lines, "syncs": lines}

    def _require_gpu(self) -> None:
        """Asked last, so that a CPU runs as much of a check as it can."""
        if self._bench.device.type != "cuda":
            raise DoesNotApply("it needs a GPU")

    def _generate(self) -> Batch:
        """Responses end at different times, and some outgrow a graph's length."""
        length = 12 if self._bench.tiny else 96
        engine = self._cohort.engine(_RUNNING, frozenset(range(0, self._vocabulary, length)))
        return generate(engine, self._batch, SamplingParams(_SAMPLES, length))

    def _packed(self, budget: TokenBudget) -> Outputs:
        masters = self._cohort.optimizer.masters
        for master in masters:
            master.grad = None
        logprobs, entropy = self._cohort.backward(self._batch, budget, _ENTROPY_COEFF)
        return Outputs(logprobs, entropy, _taken_gradient(masters))

    def _plain(self, dtype: torch.dtype) -> Outputs:
        """One sequence at a time. Only eager attention applies a cap."""
        device, logprobs, entropy = self._bench.device, [], []
        model = self._bench.model(
            self.family, dtype, _LAYERS, attn_implementation="eager", experts_implementation="eager"
        )
        batch, tokens = self._batch, sum(self._batch.lengths)
        assert batch.advantages is not None
        sequences = zip(without_sharing(batch).groups, batch.advantages.split(batch.lengths), strict=True)
        for group, advantages in sequences:
            ids = torch.tensor([[*group.prompt_ids, *group.responses[0].token_ids]], device=device)
            logits = model(ids[:, :-1], use_cache=False, logits_to_keep=len(advantages)).logits[0]
            distributions = logits.float().log_softmax(-1)
            chosen = distributions.gather(-1, ids[0, -len(advantages) :, None])[:, 0]
            entropies = -(distributions.exp() * distributions).sum(-1)
            (-(advantages.to(device) * chosen + _ENTROPY_COEFF * entropies).sum() / tokens).backward()
            logprobs.append(chosen.detach())
            entropy.append(entropies.detach())
        return Outputs(torch.cat(logprobs), torch.cat(entropy), _taken_gradient(list(model.parameters())))

    @cached_property
    def _whole(self) -> Outputs:
        return self._packed(TokenBudget())

    @cached_property
    def _truth(self) -> Outputs:
        return self._plain(torch.float32)

    @cached_property
    def _plain_errors(self) -> dict[str, float]:
        truth, plain = self._truth, self._plain(torch.bfloat16)
        return {
            "logprobs": _distance(plain.logprobs, truth.logprobs),
            "entropy": _distance(plain.entropy, truth.entropy),
            "gradient": _worst_error(plain.gradient, truth.gradient),
        }


def _counting(replays: list[None]) -> Any:
    replay = torch.cuda.CUDAGraph.replay

    def counted(graph: torch.cuda.CUDAGraph) -> None:
        replays.append(None)
        replay(graph)

    return counted


def _responses(batch: Batch) -> list[Response]:
    return [response for group in batch.groups for response in group.responses]


def _taken_gradient(weights: Sequence[Tensor]) -> list[Tensor]:
    gradient = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
    for weight in weights:
        weight.grad = None
    return gradient
