"""A learner's weights on their way out: checkpoints, transformers folders, and the rollout engine's copy.

Every rank must make each call, since whole weights are gathered from their shards.
"""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from workers.errors import WorkerError
from workers.model import lora
from workers.model.files.checkpoint_reader import SafeReader
from workers.model.files.layout import layout_of
from workers.model.files.mapping import saved_buffers
from workers.model.files.state import (
    DESCRIPTION,
    as_in_a_file,
    blank_model,
    read_tensors,
    text_only_names,
    transfer,
    write_description,
    write_pretrained,
    write_tensors,
)
from workers.model.parts import tower_names
from workers.model.rounding import rounded
from workers.model.value_model import ValueModel
from workers.ranks import Weights, gathered, in_buckets
from workers.training.learner import Learner


class LearnerWeights:
    def __init__(self, learner: Learner, bucket_bytes: int = 2**29) -> None:
        self._policy, self._model, self._optimizer = learner.policy, learner.policy.model, learner.optimizer
        self._bucket_bytes, self._writes = bucket_bytes, learner.policy.ranks.rank == 0

    def merged(self, dtype: torch.dtype) -> Weights:
        """Yield the whole weights in `dtype`, by their transformers names, for a rollout engine.

        Tied ones come once, and an adapter merged. Those that need no change are the learner's memory.
        """
        base = (pair for pair in self._model.named_parameters() if not lora.is_adapter_weight(pair[0]))
        weights = gathered(base, self._optimizer.compute_dtype, self._bucket_bytes)
        for name, weight in lora.merged(self._model, weights, self.adapter()):
            yield name, rounded(name, weight, dtype)
        yield from saved_buffers(self._model).items()

    def save_checkpoint(self, folder: Path) -> None:
        with self._optimizer.without_offsets():
            write_tensors(self._state(), folder)
        self._save_adapter(folder)
        if self._writes and self._optimizer.loss_scale:
            self._optimizer.loss_scale.save(folder)
        # What an export needs besides the weights. A critic is never exported.
        if self._writes and not isinstance(self._policy, ValueModel):
            write_description(self._model, folder / DESCRIPTION)
            layout = layout_of(self._model)
            layout.write_processor(folder / DESCRIPTION)
            # An adapter is exported with its base model, which has its own.
            if not any(map(lora.is_adapter_weight, self._trained())):
                with transfer("write", folder):
                    layout.write(folder)

    def load_checkpoint(self, folder: Path) -> None:
        """The optimizer keeps its settings, and takes only its moments and step counts."""
        with self._optimizer.without_offsets():
            read_tensors(self._as_saved_in(folder, self._state()), folder)
        self._optimizer.publish()
        if self._optimizer.loss_scale:
            self._optimizer.loss_scale.load(folder)

    def save_pretrained(self, folder: Path, dtype: torch.dtype) -> None:
        """Write a transformers folder, with an adapter both merged and by itself."""
        # First, so that no rank waits in a collective while the whole model is written.
        self._save_adapter(folder)
        if self._writes:
            # The model has been loaded, so any remote code is trusted already.
            blank = blank_model(self._model.config, dtype, self._model._auto_class is not None)
            write_pretrained(
                blank, self.merged(dtype), self._model.generation_config, folder, layout_of(self._model)
            )
        else:
            for _ in self.merged(dtype):
                pass  # This rank only sends its shards.

    def write_weights(self, folder: Path, dtype: torch.dtype) -> None:
        """Write the weights alone, as in a model's files, never holding more than a bucket of them."""
        buckets = in_buckets(as_in_a_file(self._model, self.merged(dtype)), self._bucket_bytes)
        for number, bucket in enumerate(buckets):
            if self._writes:
                with transfer("write", folder):
                    tensors = {
                        name: weight.to("cpu", copy=True).contiguous() for name, weight in bucket.items()
                    }
                    save_file(tensors, folder / f"model-{number:05}.safetensors", {"format": "pt"})

    def _masters(self) -> dict[str, nn.Parameter]:
        names = (name for name, _ in self._model.named_parameters())
        return dict(zip(names, self._optimizer.masters, strict=True))

    def _trained(self) -> dict[str, nn.Parameter]:
        return {name: master for name, master in self._masters().items() if master.requires_grad}

    def _state(self) -> dict[str, Any]:
        trained = self._trained()
        saved = self._masters() | saved_buffers(self._model)
        if any(map(lora.is_adapter_weight, trained)):
            saved = dict(trained)
        return {
            "model": {name: tensor.detach() for name, tensor in saved.items()},
            "optimizer": {name: self._optimizer.state_of(master) for name, master in trained.items()},
        }

    def adapter(self) -> dict[str, Tensor]:
        """Return the adapter as the model computes with it, whole and in float32. Empty without LoRA."""
        parts = ((name, master) for name, master in self._trained().items() if lora.is_adapter_weight(name))
        whole = gathered(parts, self._optimizer.compute_dtype, self._bucket_bytes)
        return {name: weight.float() for name, weight in whole}

    def _as_saved_in(self, folder: Path, state: dict[str, Any]) -> dict[str, Any]:
        """Name the state as a checkpoint does. One without a wrapped model's towers leaves them as loaded."""
        keys = SafeReader(folder).read_metadata().state_dict_metadata
        saved = {key.removeprefix("model.") for key in keys if key.startswith("model.")}
        names = text_only_names(self._model)
        if any(name not in saved and names.get(name) in saved for name in state["model"]):
            state = {
                part: {names[name]: value for name, value in tensors.items() if name in names}
                for part, tensors in state.items()
            }
        # An adapter in a tower that never ran has learnt nothing. Any other would be lost.
        towers = tuple(name.rpartition(".")[0] + "." for name in tower_names(self._model))
        for name in sorted(saved - state["model"].keys()):
            if lora.is_adapter_weight(name) and (self._policy.vision or not name.startswith(towers)):
                raise WorkerError(
                    f"{folder} holds {name}, but this run's adapter has no such layer. Set "
                    "actor_rollout_ref.model.target_modules to those in the checkpoint's adapter_config.json."
                )
        return state

    def _save_adapter(self, folder: Path) -> None:
        if (adapter := self.adapter()) and self._writes:
            with transfer("write", folder):
                lora.write_adapter(self._model, adapter, folder / lora.ADAPTER)
