"""The rollout engine on vLLM."""

import hashlib
import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch

from workers.errors import WorkerError
from workers.model.families import has_known_files, is_builtin, is_wrapped
from workers.model.files.loading import SavedModel
from workers.model.files.model_folder import local_folder
from workers.model.files.overrides import Overrides
from workers.model.files.state import as_in_a_file
from workers.model.images import decode
from workers.model.layers.rotary_scaling import for_vllm
from workers.ranks import Weights
from workers.requests import Completion, Request, TokenPrompt, by_prompt
from workers.rollout.engine import RolloutEngine
from workers.runtime.vllm_library import Vllm
from workers.settings import EngineSettings, ImageSettings

_GENERATING_CLASS = r"(?!FSDP)\w+(ForCausalLM|ForConditionalGeneration|LMHeadModel)$"


class VllmEngine(RolloutEngine):
    """It starts without weights, and gets them from the actor. vLLM's prefix cache shares the prompts."""

    _load_format = "dummy"

    def __init__(
        self,
        path: str,
        trust_remote_code: bool,
        device: torch.device,
        settings: EngineSettings,
        end_ids: frozenset[int],
        images: ImageSettings | None = None,
        overrides: Overrides | None = None,
    ) -> None:
        super().__init__()
        role: dict[str, Any] = {"load_format": self._load_format, "logprobs_mode": "processed_logprobs"}
        if images:
            role |= {
                # Its processor needs the tokenizer.
                "skip_tokenizer_init": False,
                "mm_processor_kwargs": dict(images.options),
                # The tower would keep the pixels' mean and deviation in buffers that no weight sync restores.
                "mm_device_do_normalize": False,
                # With a limit of 0, vLLM would leave the tower out.
                "limit_mm_per_prompt": {"image": max(1, images.max_per_prompt), "video": 0},
            }
        saved = SavedModel(path, trust_remote_code, download=True, overrides=overrides)
        if is_wrapped(saved.config) and not images:
            # vLLM then builds no towers and no processor, and passes over the towers' weights.
            role["language_model_only"] = True
        self._meta_model, self._end_ids = saved.meta_model(), end_ids
        if changes := _config_changes(saved, type(self._meta_model).__name__, settings.longest):
            role["hf_overrides"] = changes | settings.options.get("hf_overrides", {})
        self._vllm = Vllm(str(local_folder(path) or path), trust_remote_code, device, settings, **role)
        self._asleep: set[str] = set()
        self._has_weights = self._needs_drain = False
        # The new tokens and log-probs of each unfinished request.
        self._outputs: dict[int, tuple[list[int], list[float]]] = {}
        if settings.sleeps:
            self.sleep()

    def sleep(self) -> list[Completion]:
        aborted = self.abort()
        self._vllm.sleep(keep_weights=False)
        self._asleep, self._has_weights = {"weights", "kv_cache"}, False
        return aborted

    def _load(self, weights: Weights) -> None:
        # The cache wakes later, so that its memory is free while the training workers gather weights.
        self._wake("weights")
        self._has_weights = False
        self._vllm.load_weights(as_in_a_file(self._meta_model, self._require_all(weights)))
        self._has_weights = True

    def _add(self, requests: Sequence[Request]) -> None:
        if not self._has_weights:
            raise RuntimeError("The engine has no weights")
        self._wake("kv_cache")
        for prompt, group in by_prompt(requests).items():
            token_ids, images = _inputs(prompt, getattr(self._meta_model.config, "image_token_id", 0))
            for request in group:
                prefix, sampling = request.generated_ids, request.sampling
                options = sampling_options(request, len(prefix), self._end_ids) | {"detokenize": False}
                streamed = sampling.may_be_cut or bool(sampling.stop)
                self._vllm.submit(str(request.id), token_ids + prefix, images, options, streamed=streamed)
                self._outputs[request.id] = [], []

    def _advance(self) -> tuple[list[Completion], int]:
        finished, to_abort = [], []
        for name, (prompt_ids, output) in self._vllm.step().items():
            request = self._unfinished[int(name)]
            prompt, prefix, stop = request.prompt, request.generated_ids, request.sampling.stop
            token_ids, logprobs = self._outputs[request.id]
            if prompt.images and not token_ids and prompt_ids != prompt.token_ids + prefix:
                raise WorkerError(
                    "vLLM gave an image other tokens than the model's processor did. Check "
                    "data.mm_processor_kwargs, or set actor_rollout_ref.rollout.name=torch."
                )
            token_ids += output.token_ids
            logprobs += (
                top[token].logprob for token, top in zip(output.token_ids, output.logprobs, strict=True)
            )
            # vLLM would miss a stop string that began in the prefix.
            prefix = prefix[request.turn_start :] if stop else prefix
            whole = prefix + token_ids if stop and prefix else token_ids
            if end := stop and stop.find(whole, len(whole) - len(output.token_ids)):
                del token_ids[end - len(prefix) :], logprobs[end - len(prefix) :]
                to_abort += [] if output.finish_reason else [request.id]
            if end or output.finish_reason:
                stopped = bool(end) or not request.sampling.end_ids(self._end_ids).isdisjoint(token_ids[-1:])
                finished.append(self._completion(request, *self._outputs.pop(request.id), stopped))
                if output.finish_reason not in (None, "stop", "length") or not finished[-1].finish_reason:
                    raise WorkerError(
                        f"vLLM gave up a response ({output.finish_reason}). Its log may say why."
                    )
        self._abort_in_vllm(to_abort)
        return finished, 1

    def _remove(self, ids: Collection[int]) -> list[Completion]:
        outputs = {id: self._outputs.pop(id) for id in ids if id in self._outputs}
        self._abort_in_vllm(list(outputs))
        return [self._completion(self._unfinished[id], *output, False) for id, output in outputs.items()]

    def _abort_in_vllm(self, ids: list[int]) -> None:
        self._vllm.abort(list(map(str, sorted(ids))))
        self._needs_drain |= bool(ids)
        if self._needs_drain and not self._outputs:
            self._vllm.drain()
            self._needs_drain = False

    def _require_all(self, weights: Weights) -> Weights:
        """Pass the weights on, and fail if any is absent. To vLLM, one part of a fused layer is enough."""
        missing = {name for name, _ in self._meta_model.named_parameters()}
        for name, weight in weights:
            missing.discard(name)
            yield name, weight
        if missing:
            raise RuntimeError(f"The weight sync left out {len(missing)} tensors, such as {min(missing)}")

    def _wake(self, part: str) -> None:
        if part in self._asleep:
            self._vllm.wake(part)
            self._asleep.remove(part)


class FrozenVllmEngine(VllmEngine):
    """It reads its weights from their files, and keeps them."""

    _load_format = "hf"

    def __init__(
        self,
        path: str,
        trust_remote_code: bool,
        device: torch.device,
        settings: EngineSettings,
        end_ids: frozenset[int],
    ) -> None:
        super().__init__(path, trust_remote_code, device, settings, end_ids)
        self._has_weights = True

    def sleep(self) -> list[Completion]:
        return self.abort()

    def offload(self) -> None:
        self._vllm.sleep(keep_weights=True)

    def onload(self) -> None:
        self._vllm.wake()


def _config_changes(saved: SavedModel, class_name: str, longest: int | None) -> dict[str, Any]:
    """vLLM reads the config's file for itself, and must build the model that the actor has."""
    config = saved.config
    changes = saved.overridden | saved.changes | for_vllm(config, longest or 0)
    # A base model's name would make it an embedder, and one that FSDP has changed is unknown to it.
    # For some other families, vLLM knows only the published name.
    is_generating = re.match(_GENERATING_CLASS, "".join(config.architectures or ()))
    keeps_name = is_generating and not has_known_files(config)
    if is_builtin(config) and not keeps_name and config.architectures != [class_name]:
        changes["architectures"] = [class_name]
    if saved.changes and hasattr(config, "text_config"):
        changes["text_config"] = changes.get("text_config", {}) | saved.changes
    return changes


def sampling_options(request: Request, drawn: int, model_end_ids: frozenset[int]) -> dict[str, Any]:
    """For a turn that has `drawn` tokens so far. vLLM's library and its server take the same names."""
    sampling = request.sampling
    return {
        # A seed starts its stream from the beginning, so a continued response needs a new one.
        "seed": int(np.random.default_rng([*request.seed, drawn]).integers(2**63)),
        "max_tokens": request.limit - drawn,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": max(sampling.top_k, 0),
        "min_p": sampling.min_p,
        # Our list of end tokens alone decides.
        "ignore_eos": True,
        "stop_token_ids": sorted(sampling.end_ids(model_end_ids)),
        "logprobs": 0,
    }


def _inputs(prompt: TokenPrompt, image_token: int) -> tuple[list[int], list[tuple[str, Any]]]:
    """vLLM wants one placeholder for an image, and encodes images of the same name only once."""
    token_ids = list(prompt.token_ids)
    for image in reversed(prompt.images):
        token_ids[image.span.start : image.span.stop] = [image_token]
    return token_ids, [
        (hashlib.sha256(image.data).hexdigest(), decode(image.data)) for image in prompt.images
    ]
