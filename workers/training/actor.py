"""The policy under training."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from workers.model import lora
from workers.model.files.state import (
    DESCRIPTION,
    as_in_a_file,
    blank_model,
    saved_buffers,
    transfer,
    write_description,
    write_pretrained,
)
from workers.model.images import copy_processor
from workers.model.layers.head import HeadSettings
from workers.model.policy import Policy
from workers.packing import TokenBudget
from workers.ranks import Weights, gathered, in_buckets
from workers.records import LossInputs, TrainingGroup
from workers.training.learner import Learner
from workers.training.optimizer import Optimizer
from workers.training.rounding import rounded


class Actor(Learner[TrainingGroup, LossInputs]):
    def __init__(
        self,
        policy: Policy,
        optimizer: Optimizer,
        budget: TokenBudget,
        head: HeadSettings,
        bucket_bytes: int = 2**29,
    ) -> None:
        super().__init__(policy, optimizer, budget, head)
        self._bucket_bytes = bucket_bytes

    def weights(self, dtype: torch.dtype) -> Weights:
        """The policy for an engine in `dtype`, as whole weights by their transformers names.

        Tied ones come once, and an adapter merged. Those that need no change are the actor's own memory.
        """
        model = self.policy.model
        base = (pair for pair in model.named_parameters() if not lora.is_adapter_weight(pair[0]))
        weights = gathered(base, self.optimizer.compute_dtype, self._bucket_bytes)
        for name, weight in lora.merged(model, weights, self._adapter()):
            yield name, rounded(name, weight, dtype)
        yield from saved_buffers(model).items()

    def save_checkpoint(self, folder: Path) -> None:
        super().save_checkpoint(folder)
        self._save_adapter(folder)
        if self.policy.ranks.rank == 0:
            write_description(self.policy.model, folder / DESCRIPTION)
            self._save_processor(folder / DESCRIPTION)

    def save_pretrained(self, folder: Path, dtype: torch.dtype) -> None:
        """Write `weights` as a transformers folder, with an adapter both merged and by itself."""
        model = self.policy.model
        # First, so that no rank waits in a collective while the whole model is written.
        self._save_adapter(folder)
        if self.policy.ranks.rank == 0:
            # The model has been loaded, so any code of its own is trusted already.
            blank = blank_model(model.config, dtype, model._auto_class is not None)
            write_pretrained(blank, self.weights(dtype), model.generation_config, folder)
            self._save_processor(folder)
        else:
            for _ in self.weights(dtype):
                pass  # This rank only gives its shards.

    def write_weights(self, folder: Path, dtype: torch.dtype) -> None:
        """The weights alone, as in a model's files, and without ever holding more than a bucket of them."""
        for number, bucket in enumerate(
            in_buckets(as_in_a_file(self.policy.model, self.weights(dtype)), self._bucket_bytes)
        ):
            if self.policy.ranks.rank == 0:
                with transfer("write", folder):
                    tensors = {
                        name: weight.to("cpu", copy=True).contiguous() for name, weight in bucket.items()
                    }
                    save_file(tensors, folder / f"model-{number:05}.safetensors", {"format": "pt"})

    def _adapter(self) -> dict[str, Tensor]:
        """As the actor computes with it, whole and in float32. Empty without LoRA."""
        parts = ((name, master) for name, master in self._trained().items() if lora.is_adapter_weight(name))
        whole = gathered(parts, self.optimizer.compute_dtype, self._bucket_bytes)
        return {name: weight.float() for name, weight in whole}

    def _save_processor(self, folder: Path) -> None:
        if self.policy.vision:
            copy_processor(self.policy.vision.settings.model_path, folder)

    def _save_adapter(self, folder: Path) -> None:
        if (adapter := self._adapter()) and self.policy.ranks.rank == 0:
            with transfer("write", folder):
                lora.write_adapter(self.policy.model, adapter, folder / lora.ADAPTER)

    def _inputs(
        self, rows: list[tuple[TrainingGroup, int]], outputs: Sequence[Tensor], entropy: Sequence[Tensor]
    ) -> LossInputs:
        current = self._matrix(outputs)
        # Either all groups of a mini-batch have old or reference log-probs, or none has.
        old = [item.old_logprobs[i] for item, i in rows if item.old_logprobs is not None]
        reference = [item.ref_logprobs[i] for item, i in rows if item.ref_logprobs is not None]
        return LossInputs(
            logprobs=current,
            entropy=self._matrix(entropy),
            old_logprobs=self._matrix(old) if old else current.detach(),
            ref_logprobs=self._matrix(reference) if reference else None,
            advantages=self._matrix([item.advantages[i] for item, i in rows]),
            mask=self._mask(rows),
            sampler_logprobs=self._matrix(
                [torch.tensor(item.group.responses[i].logprobs) for item, i in rows]
            ),
        )
