"""The policy under training."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from workers import lora
from workers.head import HeadSettings
from workers.optimizer import Optimizer
from workers.packing import Budget, MicroBatch
from workers.policy import Policy, by_group, pack_of, response_lengths, split_scores
from workers.ranks import Weights, gathered
from workers.records import Loss, LossInputs, TokenScores, TrainingGroup
from workers.state import (
    DESCRIPTION,
    blank_model,
    read_tensors,
    saved_buffers,
    transfer,
    write_description,
    write_pretrained,
    write_tensors,
)


@dataclass(frozen=True)
class Backward:
    """What the passes over one mini-batch found."""

    metrics: dict[str, float]
    # For each response of each group, under the weights as they were during the passes.
    scores: list[list[TokenScores]]
    micro_batches: int
    # One count for each rank.
    fed_tokens: list[int]


class Actor:
    def __init__(
        self,
        policy: Policy,
        optimizer: Optimizer,
        budget: Budget,
        head: HeadSettings,
        bucket_bytes: int = 2**29,
    ) -> None:
        self.policy = policy
        self.optimizer = optimizer
        self._budget = budget
        self._head = head
        self._bucket_bytes = bucket_bytes

    def backward(self, batch: Sequence[TrainingGroup], loss: Loss) -> Backward:
        """Add the gradient of `loss` over one mini-batch. `optimizer.step` then applies it."""
        groups = [item.group for item in batch]
        totals: dict[str, Tensor] = {}
        outputs: list[tuple[MicroBatch, Tensor, Tensor]] = []
        # Groups without a gradient still get a forward pass, as every metric is a mean over all tokens.
        for gradient in (True, False):
            chosen = {
                index: item.group for index, item in enumerate(batch) if item.needs_gradient == gradient
            }
            for micro_batch in self.policy.micro_batches(chosen, self._budget):
                with torch.set_grad_enabled(gradient):
                    logprobs, entropy = self.policy(pack_of(groups, micro_batch), self._head)
                    if micro_batch.pieces:
                        share, metrics = loss(_loss_inputs(batch, micro_batch, logprobs, entropy))
                    else:
                        share, metrics = logprobs.sum() * 0, {}
                if gradient:
                    # FSDP averages gradients over the ranks, and shares must add up.
                    (share * self.policy.ranks.size).backward()
                for name, value in metrics.items():
                    totals[name] = totals.get(name, 0) + value.detach()
                outputs.append((micro_batch, logprobs.detach(), entropy.detach()))
        self.policy.release_gathered_weights()
        scores = {row: score for output in outputs for row, score in split_scores(groups, *output).items()}
        return Backward(
            metrics={name: total.item() for name, total in totals.items()},
            scores=by_group(groups, scores),
            micro_batches=len(outputs),
            fed_tokens=[sum(micro_batch.tokens for micro_batch, _, _ in outputs)],
        )

    def weights(self, dtype: torch.dtype) -> Weights:
        """Whole weights by their transformers names. Tied ones come once, and an adapter merged."""
        masters = self._masters()
        base = ((name, weight) for name, weight in masters.items() if not lora.is_adapter_weight(name))
        if dtype == self._working_dtype:
            # The same values, and perhaps the very memory that the sampler reads.
            base = ((name, self.policy.model.get_parameter(name)) for name, _ in base)
        weights = gathered(base, dtype, self._bucket_bytes)
        yield from lora.merged(self.policy.model, weights, self._adapter())
        yield from saved_buffers(self.policy.model).items()

    def save_checkpoint(self, folder: Path) -> None:
        write_tensors(self._state(), folder)
        self._save_adapter(folder)
        if self.policy.ranks.rank == 0:
            write_description(self.policy.model, folder / DESCRIPTION)

    def load_checkpoint(self, folder: Path) -> None:
        """The optimizer keeps its settings, and takes only its moments and step counts."""
        read_tensors(self._state(), folder)
        self.optimizer.publish()

    def save_pretrained(self, folder: Path) -> None:
        """Write the master weights as a transformers folder, with an adapter both merged and by itself."""
        model, dtype = self.policy.model, next(iter(self._trained().values())).dtype
        if self.policy.ranks.rank == 0:
            # The model has been loaded, so any code of its own is trusted already.
            blank = blank_model(model.config, dtype, model._auto_class is not None)
            write_pretrained(blank, self.weights(dtype), model.generation_config, folder)
        else:
            for _ in self.weights(dtype):
                pass  # This rank only gives its shards.
        self._save_adapter(folder)

    @property
    def _working_dtype(self) -> torch.dtype:
        return next(self.policy.parameters()).dtype

    def _masters(self) -> dict[str, nn.Parameter]:
        names = (name for name, _ in self.policy.model.named_parameters())
        return dict(zip(names, self.optimizer.masters, strict=True))

    def _trained(self) -> dict[str, nn.Parameter]:
        return {name: master for name, master in self._masters().items() if master.requires_grad}

    def _adapter(self) -> dict[str, Tensor]:
        """Whole, and empty without LoRA."""
        parts = ((name, master) for name, master in self._trained().items() if lora.is_adapter_weight(name))
        return dict(gathered(parts, torch.float32, self._bucket_bytes))

    def _save_adapter(self, folder: Path) -> None:
        if (adapter := self._adapter()) and self.policy.ranks.rank == 0:
            with transfer("write", folder):
                lora.write_adapter(self.policy.model, adapter, folder / lora.ADAPTER)

    def _state(self) -> dict[str, Any]:
        trained = self._trained()
        saved = self._masters() | saved_buffers(self.policy.model)
        if any(map(lora.is_adapter_weight, trained)):
            saved = dict(trained)
        return {
            "model": {name: tensor.detach() for name, tensor in saved.items()},
            "optimizer": {name: self.optimizer.state_of(master) for name, master in trained.items()},
        }


def _loss_inputs(
    batch: Sequence[TrainingGroup], micro_batch: MicroBatch, logprobs: Tensor, entropy: Tensor
) -> LossInputs:
    def matrix(rows: Sequence[Tensor]) -> Tensor:
        return pad_sequence(list(rows), batch_first=True).to(logprobs.device, non_blocking=True)

    rows = [(batch[group], response) for group, response in micro_batch.rows]
    lengths = response_lengths([item.group for item in batch], micro_batch)
    current = matrix(logprobs.split(lengths))
    # Either all groups of a mini-batch have old or reference log-probs, or none has.
    old = [item.old_logprobs[i] for item, i in rows if item.old_logprobs is not None]
    reference = [item.ref_logprobs[i] for item, i in rows if item.ref_logprobs is not None]
    return LossInputs(
        logprobs=current,
        entropy=matrix(entropy.split(lengths)),
        old_logprobs=matrix(old) if old else current.detach(),
        ref_logprobs=matrix(reference) if reference else None,
        advantages=matrix([item.advantages[i] for item, i in rows]),
        mask=matrix([torch.tensor(item.group.responses[i].loss_mask, dtype=torch.bool) for item, i in rows]),
    )
