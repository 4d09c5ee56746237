"""The rollout engine on vLLM."""

import hashlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from workers.errors import WorkerError
from workers.model.families import unpacked_reason_for
from workers.model.files.loading import SavedModel
from workers.model.files.model_folder import local_folder
from workers.model.files.state import as_in_a_file
from workers.model.images import decode
from workers.model.layers.rotary_scaling import for_vllm
from workers.ranks import Weights
from workers.records import Response
from workers.rollout.engine import Decoding, Place, Request, RolloutEngine, SamplingParams
from workers.rollout.sampling import finished_response
from workers.runtime.vllm_library import Vllm
from workers.settings import EngineSettings, ImageSettings


class VllmEngine(RolloutEngine):
    """It starts without weights, and gets them all from the actor."""

    def __init__(
        self,
        path: str,
        trust_remote_code: bool,
        device: torch.device,
        settings: EngineSettings,
        end_ids: frozenset[int],
        images: ImageSettings | None = None,
    ) -> None:
        role: dict[str, Any] = {"load_format": "dummy", "logprobs_mode": "processed_logprobs"}
        if images:
            role |= {
                # Its processor needs the tokenizer.
                "skip_tokenizer_init": False,
                "mm_processor_kwargs": dict(images.options),
                # With a limit of 0, vLLM would leave the tower out.
                "limit_mm_per_prompt": {"image": max(1, images.most_a_prompt), "video": 0},
            }
        saved = SavedModel(path, trust_remote_code, download=True)
        self._outline, self._end_ids = saved.outline(), end_ids
        if changes := _config_changes(saved, type(self._outline).__name__, settings.longest):
            role["hf_overrides"] = changes | settings.options.get("hf_overrides", {})
        self._vllm = Vllm(str(local_folder(path) or path), trust_remote_code, device, settings, **role)
        self.version, self._has_weights = 0, False
        self._asleep: set[str] = set()
        if settings.sleeps:
            self.sleep()

    def sleep(self) -> None:
        self._vllm.sleep(keep_weights=False)
        self._asleep, self._has_weights = {"weights", "kv_cache"}, False

    def load_weights(self, weights: Weights, version: int) -> None:
        # The cache wakes later, so that its memory is free while the trainer gathers weights.
        self._wake("weights")
        self._has_weights = False
        self._vllm.load_weights(as_in_a_file(self._outline, self._complete(weights)))
        self.version, self._has_weights = version, True

    def decode(
        self, requests: Sequence[Request], places: Sequence[Place], sampling: SamplingParams
    ) -> Decoding:
        if not self._has_weights:
            raise RuntimeError("The engine has no weights")
        self._wake("kv_cache")
        end_ids = sampling.end_ids(self._end_ids)
        token = getattr(self._outline.config, "image_token_id", 0)
        return _VllmDecoding(self._vllm, requests, places, sampling, end_ids, token, self.version)

    def _complete(self, weights: Weights) -> Weights:
        """Pass the weights on, and fail if any is absent. To vLLM, one part of a fused layer is enough."""
        missing = {name for name, _ in self._outline.named_parameters()}
        for name, weight in weights:
            missing.discard(name)
            yield name, weight
        if missing:
            raise RuntimeError(f"The weight sync left out {len(missing)} tensors, such as {min(missing)}")

    def _wake(self, part: str) -> None:
        if part in self._asleep:
            self._vllm.wake(part)
            self._asleep.remove(part)


def _config_changes(saved: SavedModel, class_name: str, longest: int | None) -> dict[str, Any]:
    """vLLM reads the config's file for itself, and must build the model that the actor has."""
    config = saved.config
    changes = saved.changes | for_vllm(config, longest or 0)
    # A base model's name would make it an embedder, and one that FSDP has changed is unknown to it.
    if unpacked_reason_for(config) is None and config.architectures != [class_name]:
        changes["architectures"] = [class_name]
    if saved.changes and hasattr(config, "text_config"):
        changes["text_config"] = saved.changes
    return changes


def sampling_options(
    request: Request, sample: int, drawn: int, sampling: SamplingParams, end_ids: frozenset[int]
) -> dict[str, Any]:
    """For a response that has `drawn` tokens so far. vLLM's library and its server take the same names."""
    return {
        # A seed starts its stream from the beginning, so a continued response needs a new one.
        "seed": int(np.random.default_rng([*request.seed, sample, drawn]).integers(2**63)),
        "max_tokens": sampling.max_tokens - drawn,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": max(sampling.top_k, 0),
        "min_p": sampling.min_p,
        # Our list of end tokens alone decides.
        "ignore_eos": True,
        "stop_token_ids": sorted(end_ids),
        "logprobs": 0,
    }


def _inputs(request: Request, image_token: int) -> tuple[list[int], list[tuple[str, Any]]]:
    """vLLM wants one placeholder for an image, and encodes images of the same name only once."""
    token_ids = list(request.prompt_ids)
    for image in reversed(request.images):
        token_ids[image.span.start : image.span.stop] = [image_token]
    return token_ids, [
        (hashlib.sha256(image.data).hexdigest(), decode(image.data)) for image in request.images
    ]


class _VllmDecoding:
    """A request a response gives each its own seed. The prefix cache shares the prompt among them."""

    stride = 1

    def __init__(
        self,
        vllm: Vllm,
        requests: Sequence[Request],
        places: Sequence[Place],
        sampling: SamplingParams,
        end_ids: frozenset[int],
        image_token: int,
        version: int,
    ) -> None:
        self._vllm, self._end_ids, self._version = vllm, end_ids, version
        self._requests, self._sampling = requests, sampling
        self._running: dict[str, tuple[Place, list[int], list[float]]] = {}
        # Those that a stop string has ended. vLLM would miss one that began in an earlier rollout.
        self._stopped = set[str]()
        # As the actor will read them, for the responses whose images vLLM has yet to place.
        self._prompts = dict[str, list[int]]()
        inputs = lru_cache(1)(lambda index: _inputs(requests[index], image_token))
        for index, sample in places:
            request, prefix = requests[index], requests[index].prefix(sample)
            options = sampling_options(request, sample, len(prefix), sampling, end_ids) | {
                "detokenize": False
            }
            token_ids, images = inputs(index)
            vllm.submit(
                f"{index}-{sample}",
                token_ids + prefix,
                images,
                options,
                streamed=sampling.may_be_cut or bool(sampling.stop),
            )
            if images:
                self._prompts[f"{index}-{sample}"] = request.prompt_ids + prefix
            self._running[f"{index}-{sample}"] = ((index, sample), [], [])

    def step(self) -> dict[Place, Response]:
        finished, aborted = [], []
        for name, (prompt_ids, output) in self._vllm.step().items():
            if self._prompts.pop(name, prompt_ids) != prompt_ids:
                raise WorkerError(
                    "vLLM gave an image other tokens than the model's processor did. Check "
                    "data.mm_processor_kwargs, or set actor_rollout_ref.rollout.name=torch."
                )
            if output.finish_reason not in (None, "stop", "length"):
                raise WorkerError(f"vLLM gave up a response ({output.finish_reason}). Its log may say why.")
            (index, sample), token_ids, logprobs = self._running[name]
            token_ids += output.token_ids
            logprobs += (
                own[token].logprob for token, own in zip(output.token_ids, output.logprobs, strict=True)
            )
            if stop := self._sampling.stop:
                prefix = self._requests[index].prefix(sample)
                whole = prefix + token_ids if prefix else token_ids
                if end := stop.find(whole, len(whole) - len(output.token_ids)):
                    del token_ids[end - len(prefix) :], logprobs[end - len(prefix) :]
                    self._stopped.add(name)
                    aborted += [] if output.finish_reason else [name]
            if output.finish_reason or name in self._stopped:
                finished.append(name)
        self._vllm.abort(sorted(aborted))
        return self._take(finished)

    def close(self) -> dict[Place, Response]:
        if self._running or self._stopped:
            self._vllm.abort(list(self._running))
            self._vllm.drain()
        return self._take([name for name, (_, token_ids, _) in self._running.items() if token_ids])

    def _take(self, names: list[str]) -> dict[Place, Response]:
        responses = {}
        for name in names:
            place, token_ids, logprobs = self._running.pop(name)
            ended = name in self._stopped or token_ids[-1] in self._end_ids
            responses[place] = finished_response(token_ids, logprobs, ended, self._version)
        return responses
