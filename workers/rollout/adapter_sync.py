"""With LoRA, an engine on another device is sent only the adapter, and merges it into the base itself.

Every sync starts again from the model's files, so no rounding error builds up, and a new engine needs no
earlier sync. The arithmetic is the actor's own, and so are the merged weights.
"""

import platform
from collections.abc import Mapping

import torch
from torch import Tensor

from workers.errors import WorkerError
from workers.model import lora
from workers.model.files.loading import load_meta_model
from workers.model.files.mapping import named_weights
from workers.model.files.state import checksum_with, text_only_names
from workers.model.policy import Policy
from workers.model.rounding import rounded
from workers.ranks import Weights
from workers.settings import WorkerSettings

_FINGERPRINT = "fingerprint of the base"


def adapter_update(
    adapter: Mapping[str, Tensor], buffers: Mapping[str, Tensor], fingerprint: str, settings: WorkerSettings
) -> Weights:
    """Yield what the actor sends. The adapter has been rounded to the compute precision already."""
    yield from ((name, weight.to(settings.compute_dtype)) for name, weight in adapter.items())
    yield from buffers.items()
    yield _FINGERPRINT, torch.tensor(int(fingerprint, 16), device=settings.device)


class FrozenBase:
    """The frozen weights, as a mapping of their files. They take none of the device's memory."""

    def __init__(self, settings: WorkerSettings) -> None:
        self._settings, actor = settings, settings.actor
        assert actor.lora is not None
        self._base = Policy.load(
            actor.path, "auto", torch.device("cpu"), actor.trust_remote_code, actor.overrides
        ).model
        self._adapted = load_meta_model(actor.path, actor.trust_remote_code, actor.overrides)
        lora.add_layers(self._adapted, actor.lora.config)

    def merged_with(self, update: Weights) -> Weights:
        """Receive an `adapter_update`, and yield what `LearnerWeights.merged` yields for the actor."""
        buffers = dict(update)
        fingerprint = int(buffers.pop(_FINGERPRINT))
        adapter = {name: buffers.pop(name) for name in list(buffers) if lora.is_adapter_weight(name)}
        for name, weight in lora.merged(self._adapted, self._weights(fingerprint), adapter):
            yield name, rounded(name, weight, self._settings.engine.dtype)
        yield from buffers.items()

    def _weights(self, fingerprint: int) -> Weights:
        """Bring one weight at a time to the device. Fails unless they are those that the actor has."""
        settings, checksum, names = self._settings, 0, text_only_names(self._base)
        for name, weight in named_weights(self._base):
            checksum = checksum_with(checksum, name, weight, names)
            yield name, weight.detach().to(settings.device).to(settings.compute_dtype)
        if checksum != fingerprint:
            raise WorkerError(
                f"On the node {platform.node()}, {settings.actor.path} holds other weights than the actor "
                "loaded. With LoRA, rollout engines read the base model from there, so "
                "actor_rollout_ref.model.path must be the same on all nodes and stay unchanged during a run."
            )
