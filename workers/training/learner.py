"""One role's model on one rank: its forward and backward passes, and its optimizer."""

import math
from dataclasses import dataclass, field, replace

from torch import Tensor

from workers.interfaces import LossFn, UpdateResult, add_shares
from workers.model.layers.experts import expert_modules, experts_here
from workers.model.policy import Policy
from workers.packing import MicroBatch, Pack, TokenBudget
from workers.records import Batch, TokenOutputs
from workers.settings import HeadSettings, Sharding
from workers.training.optimizer import Optimizer
from workers.training.sharding import choose_reductions


@dataclass(frozen=True)
class Learner:
    """A model under training. The actor and the critic differ only in their head and in the loss."""

    policy: Policy
    optimizer: Optimizer
    budget: TokenBudget
    head: HeadSettings
    sharding: Sharding = field(default_factory=Sharding)

    def update(
        self,
        batch: Batch,
        loss: LossFn,
        lr: float,
        returns_outputs: bool = True,
        planned: list[MicroBatch] | None = None,
    ) -> UpdateResult:
        """Take one optimizer step on this rank's part of a mini-batch."""
        metrics, outputs, micro_batches = self.backward(batch, loss, planned)
        norm, scale = self.optimizer.step(lr), self.optimizer.loss_scale
        overflowed = scale.adapt(is_finite=math.isfinite(norm)) if scale else False
        return UpdateResult(
            metrics,
            outputs if returns_outputs else None,
            grad_norm=norm,
            micro_batches=len(micro_batches),
            input_tokens=[sum(map(self.policy.input_tokens, micro_batches))],
            experts_per_rank=max(map(experts_here, expert_modules(self.policy)), default=0),
            loss_scale=scale.value if scale else None,
            overflowed=overflowed,
        )

    def backward(
        self, batch: Batch, loss: LossFn, planned: list[MicroBatch] | None = None
    ) -> tuple[dict[str, float], TokenOutputs, list[MicroBatch]]:
        """Accumulate the gradient of `loss`. Returns its metrics, the model's outputs and the passes made.

        Ranks with different parts of a mini-batch need equally many passes, so theirs must be `planned`.
        """
        micro_batches = planned or self.policy.micro_batches(dict(enumerate(batch.groups)), self.budget)
        has_copies = self.sharding.group_size not in (None, self.policy.ranks.size)
        fsdp_sums_them = self.sharding.defers_reduce or has_copies
        if len(micro_batches) > 1 and self.policy.device.type == "cpu" and not fsdp_sums_them:
            # Made during a pass, they would lie among its activations and leave the heap full of holes.
            self.optimizer.allocate_gradients()
        passes: list[tuple[MicroBatch, TokenOutputs, dict[str, Tensor]]] = []
        for micro_batch in micro_batches:
            choose_reductions(self.policy, self.sharding, is_last_pass=len(passes) == len(micro_batches) - 1)
            passes.append((micro_batch, *self._run(batch, micro_batch, loss)))
        self.policy.release_gathered_weights()
        self.optimizer.unscale_gradients()

        # Read only now, so that the host never waits for the device between passes.
        outputs, totals = TokenOutputs.zeros(len(batch.loss_mask)), dict[str, float]()
        for micro_batch, part, metrics in passes:
            if rows := micro_batch.rows_in(batch):
                outputs.put(batch.tokens_of(rows), part)
            add_shares(totals, {name: share.item() for name, share in metrics.items()})
        return totals, outputs, micro_batches

    def _run(
        self, batch: Batch, micro_batch: MicroBatch, loss: LossFn
    ) -> tuple[TokenOutputs, dict[str, Tensor]]:
        """Run one micro-batch. Its graph ends here, or it would fragment the heap for the next one."""
        pack, rows = Pack.of(batch.groups, micro_batch), micro_batch.rows_in(batch)
        part = batch.select(rows)
        if rows and part.needs_comparison:
            outputs, compared = self.policy.compare(pack, self.head, part)
            part = replace(part, compared=compared, teacher_hidden=None)
        else:
            outputs = self.policy(pack, self.head)
        if rows:
            share, metrics = loss(outputs, part.to(self.policy.device))
        else:
            share, metrics = outputs.logprobs.sum() * 0, {}
        # FSDP averages gradients over the ranks, and shares must add up.
        self.optimizer.scaled(share * self.policy.ranks.size).backward()
        detached = TokenOutputs(outputs.logprobs.detach(), outputs.entropy.detach())
        return detached, {name: value.detach() for name, value in metrics.items()}
