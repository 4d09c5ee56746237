"""A model under training: its passes over a mini-batch, and its checkpoint."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from workers.model import lora
from workers.model.files.state import read_tensors, saved_buffers, write_tensors
from workers.model.layers.experts import expert_modules, experts_here
from workers.model.layers.head import HeadSettings
from workers.model.policy import Policy, by_group, pack_of, response_lengths, split_scores
from workers.packing import MicroBatch, TokenBudget
from workers.records import TokenScores, TrainingGroup, ValueGroup
from workers.training.optimizer import Optimizer

Item = TypeVar("Item", TrainingGroup, ValueGroup)
Inputs = TypeVar("Inputs")


@dataclass(frozen=True)
class Backward:
    """What the passes over one mini-batch found."""

    metrics: dict[str, float]
    # For each response of each group, under the weights as they were during the passes.
    scores: list[list[TokenScores]]
    micro_batches: int
    # One count for each rank.
    input_tokens: list[int]
    # Those that a rank computes in a layer.
    experts: int = 0


class Learner(ABC, Generic[Item, Inputs]):
    def __init__(self, policy: Policy, optimizer: Optimizer, budget: TokenBudget, head: HeadSettings) -> None:
        self.policy = policy
        self.optimizer = optimizer
        self._budget = budget
        self._head = head

    def backward(
        self, batch: Sequence[Item], loss: Callable[[Inputs], tuple[Tensor, dict[str, Tensor]]]
    ) -> Backward:
        """Add the gradient of `loss` over one mini-batch. `optimizer.step` then applies it."""
        groups = [item.group for item in batch]
        totals: dict[str, Tensor] = {}
        outputs: list[tuple[MicroBatch, Tensor, Tensor]] = []
        # Groups without a gradient still get a forward pass, as every metric is a mean over all tokens.
        for gradient in (True, False):
            chosen = {
                index: item.group for index, item in enumerate(batch) if item.needs_gradient == gradient
            }
            micro_batches = self.policy.micro_batches(chosen, self._budget)
            if gradient and len(micro_batches) > 1 and self.policy.device.type == "cpu":
                # Made during a pass, they would lie among its activations and leave the heap full of holes.
                self.optimizer.allocate_gradients()
            for micro_batch in micro_batches:
                with torch.set_grad_enabled(gradient):
                    logprobs, entropy, metrics = self._pass(batch, micro_batch, loss)
                for name, value in metrics.items():
                    totals[name] = totals.get(name, 0) + value
                outputs.append((micro_batch, logprobs, entropy))
        self.policy.release_gathered_weights()
        scores = {row: score for output in outputs for row, score in split_scores(groups, *output).items()}
        return Backward(
            metrics={name: total.item() for name, total in totals.items()},
            scores=by_group(groups, scores),
            micro_batches=len(outputs),
            input_tokens=[sum(self.policy.input_tokens(micro_batch) for micro_batch, _, _ in outputs)],
            experts=max(map(experts_here, expert_modules(self.policy)), default=0),
        )

    def save_checkpoint(self, folder: Path) -> None:
        with self.optimizer.without_offsets():
            write_tensors(self._state(), folder)

    def load_checkpoint(self, folder: Path) -> None:
        """The optimizer keeps its settings, and takes only its moments and step counts."""
        with self.optimizer.without_offsets():
            read_tensors(self._state(), folder)
        self.optimizer.publish()

    def _pass(
        self,
        batch: Sequence[Item],
        micro_batch: MicroBatch,
        loss: Callable[[Inputs], tuple[Tensor, dict[str, Tensor]]],
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Its graph ends with it, or the nodes would keep the heap in pieces too small for the next pass."""
        groups = [item.group for item in batch]
        logprobs, entropy = self.policy(pack_of(groups, micro_batch), self._head)
        if micro_batch.pieces:
            lengths = response_lengths(groups, micro_batch)
            rows = [(batch[group], response) for group, response in micro_batch.rows]
            share, metrics = loss(self._inputs(rows, logprobs.split(lengths), entropy.split(lengths)))
        else:
            share, metrics = logprobs.sum() * 0, {}
        if torch.is_grad_enabled():
            # FSDP averages gradients over the ranks, and shares must add up.
            (share * self.policy.ranks.size).backward()
        return logprobs.detach(), entropy.detach(), {name: value.detach() for name, value in metrics.items()}

    @abstractmethod
    def _inputs(
        self, rows: list[tuple[Item, int]], outputs: Sequence[Tensor], entropy: Sequence[Tensor]
    ) -> Inputs:
        """The loss's view of a micro-batch. Each row is a group and the index of one of its responses."""

    def _matrix(self, rows: Sequence[Tensor]) -> Tensor:
        return pad_sequence(list(rows), batch_first=True).to(self.policy.device, non_blocking=True)

    def _mask(self, rows: list[tuple[Item, int]]) -> Tensor:
        return self._matrix(
            [torch.tensor(item.group.responses[i].loss_mask, dtype=torch.bool) for item, i in rows]
        )

    def _masters(self) -> dict[str, nn.Parameter]:
        names = (name for name, _ in self.policy.model.named_parameters())
        return dict(zip(names, self.optimizer.masters, strict=True))

    def _trained(self) -> dict[str, nn.Parameter]:
        return {name: master for name, master in self._masters().items() if master.requires_grad}

    def _state(self) -> dict[str, Any]:
        trained = self._trained()
        saved = self._masters() | saved_buffers(self.policy.model)
        if any(map(lora.is_adapter_weight, trained)):
            saved = dict(trained)
        return {
            "model": {name: tensor.detach() for name, tensor in saved.items()},
            "optimizer": {name: self.optimizer.state_of(master) for name, master in trained.items()},
        }
