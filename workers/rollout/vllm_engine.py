"""The rollout engine on vLLM."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from workers.loading import load_outline
from workers.ranks import Weights
from workers.records import Group, Response
from workers.rollout.engine import Request, Sampling
from workers.rollout.sampling import finished_response
from workers.settings import EngineSettings
from workers.vllm_library import Vllm


class VllmEngine:
    """It starts without weights, and never reads the model's files for them."""

    def __init__(
        self,
        path: str,
        trust_remote_code: bool,
        device: torch.device,
        settings: EngineSettings,
        end_ids: frozenset[int],
    ) -> None:
        self._vllm = Vllm(
            path, trust_remote_code, device, settings, load_format="dummy", logprobs_mode="processed_logprobs"
        )
        self._outline, self._end_ids = load_outline(path, trust_remote_code), end_ids
        self._version: int | None = None
        self._asleep: set[str] = set()
        if settings.sleeps:
            self.sleep()

    def sleep(self) -> None:
        self._vllm.sleep(keep_weights=False)
        self._asleep, self._version = {"weights", "kv_cache"}, None

    def load_weights(self, weights: Weights, version: int) -> None:
        # The cache wakes later, so that its memory is free while the trainer gathers weights.
        self._wake("weights")
        self._version = None
        self._vllm.load_weights(as_in_a_file(self._outline, weights))
        self._version = version

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Group]:
        if self._version is None:
            raise RuntimeError("The engine has no weights")
        self._wake("kv_cache")
        end_ids = frozenset() if sampling.ignore_eos else self._end_ids
        # A request a response gives each its own seed. The prefix cache shares the prompt among them.
        samples = [(request, sample) for request in requests for sample in range(sampling.n)]
        outputs = self._vllm.sample(
            [request.prompt_ids for request, _ in samples],
            [_options(request, sample, sampling, end_ids) for request, sample in samples],
        )
        responses = (_response(output, end_ids, self._version) for output in outputs)
        return [Group(r.prompt_ids, [next(responses) for _ in range(sampling.n)]) for r in requests]

    def _wake(self, part: str) -> None:
        if part in self._asleep:
            self._vllm.wake(part)
            self._asleep.remove(part)


def as_in_a_file(outline: PreTrainedModel, weights: Weights) -> Weights:
    """vLLM knows the names and layouts of checkpoint files, which transformers changes as it loads some.

    A tied weight comes under each of its names, since vLLM unties a model whose file has both.
    """
    sources, copies = dict(outline.all_tied_weights_keys), dict[str, torch.Tensor]()
    for name, weight in weights:
        copies |= {copy: weight for copy, source in sources.items() if source == name}
        # A model whose file holds two different weights is not tied, whatever its config says.
        sources.pop(name, None)
        yield from revert_weight_conversion(outline, {name: weight}).items()
    yield from revert_weight_conversion(outline, {n: w for n, w in copies.items() if n in sources}).items()


def _options(request: Request, sample: int, sampling: Sampling, end_ids: frozenset[int]) -> dict[str, Any]:
    return {
        "seed": int(np.random.default_rng([*request.seed, sample]).integers(2**63)),
        "max_tokens": sampling.max_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": max(sampling.top_k, 0),
        # Our list of end tokens alone decides.
        "ignore_eos": True,
        "stop_token_ids": sorted(end_ids),
        "logprobs": 0,
        "detokenize": False,
    }


def _response(output: Any, end_ids: frozenset[int], version: int) -> Response:
    token_ids = list(output.token_ids)
    logprobs = [by_token[token].logprob for token, by_token in zip(token_ids, output.logprobs, strict=True)]
    return finished_response(token_ids, logprobs, token_ids[-1] in end_ids, version)
