"""The bytes that a pass through a model holds besides weights and gradients."""

import math
from dataclasses import dataclass

from trainer.check.footprint import Footprint, Widths
from trainer.check.workload import Learned, Workload
from workers.packing import Budget, GroupShape, plan_micro_batches

_FLOAT = 4


@dataclass(frozen=True)
class Pass:
    """One worker's share of its largest micro-batch, with every prompt and response at its longest."""

    tokens: int
    # The tokens that attention reads: a prompt's count again for each response.
    keys: int
    targets: int
    # Pairs of a query and a key.
    pairs: int
    is_the_only_one: bool


def largest_pass(work: Workload, model: Footprint, budget: Budget, prompts: int) -> Pass:
    ranks, prompt, response = work.sequence_parallel, work.prompt, work.response
    budget = budget.over(ranks)
    groups = math.ceil(prompts / (work.workers // ranks))
    if not model.shares_prompt:
        length = prompt + response
        return Pass(
            length // ranks, length // ranks, response // ranks, length**2 // ranks, groups * work.n == 1
        )
    # More groups than fill two micro-batches change nothing, and would take long to place.
    filling = budget.tokens // (prompt + response) if budget.tokens else budget.sequences or groups
    shapes = dict.fromkeys(range(min(groups, filling + 2)), GroupShape(prompt, [response] * work.n))
    batches = plan_micro_batches(shapes, budget)
    batch = max(batches, key=lambda batch: batch.tokens)
    return Pass(
        tokens=batch.tokens // ranks,
        keys=(batch.tokens + batch.sequences * prompt) // ranks,
        targets=batch.sequences * response // ranks,
        pairs=(len(batch.pieces) * prompt**2 + batch.sequences * response * (prompt + response)) // ranks,
        is_the_only_one=len(batches) == 1,
    )


def activations(work: Workload, learned: Learned, shape: Pass) -> int:
    """What a forward pass keeps for the backward pass, and the room in which that works on one block."""
    model, size = learned.model, work.compute_bytes
    attention = _kept_by_attention(work, model, shape)
    blocks = [shape.tokens * saved + attention for saved in model.saved]
    if learned.checkpointing:
        blocks = [max(blocks), len(blocks) * shape.tokens * model.widths.hidden * size]
    # The last norm's input and result, and the rows of it that the head reads.
    ending = (shape.tokens * (_FLOAT + size) + shape.targets * size) * model.widths.hidden
    return sum(blocks) + ending + working_room(model.widths, shape.tokens, size)


def working_room(widths: Widths, tokens: int, size: int) -> int:
    """At a block's widest point: the gate, the other branch and their product, beside the residual stream."""
    return tokens * (3 * widths.inner + 3 * widths.hidden) * size


def scoring(work: Workload, model: Footprint, shape: Pass, *, has_head: bool = True) -> int:
    """A pass without gradients holds one block's tensors, and then the head's."""
    block = working_room(model.widths, shape.tokens, work.compute_bytes) + _kept_by_attention(
        work, model, shape
    )
    return max(block, logits(work, model, shape) if has_head else 0)


def logits(work: Workload, model: Footprint, shape: Pass) -> int:
    """The chunked head holds the last chunk's logits, and one more. Autograd holds all, several times."""
    if not model.shares_prompt:
        return shape.targets * model.widths.vocabulary * _FLOAT * 6
    return min(2 * work.head_chunk, shape.targets) * model.widths.vocabulary * work.compute_bytes


def _kept_by_attention(work: Workload, model: Footprint, shape: Pass) -> int:
    """In one block. On the plain path, the trace has counted all that grows only with the length."""
    widths, size = model.widths, work.compute_bytes
    if not model.shares_prompt:
        return shape.pairs * widths.heads * (2 * _FLOAT + size) if model.holds_scores else 0
    # All kernels but a CPU's usual one take a prompt's keys and values again for each response.
    keys = shape.keys if work.device.type == "cuda" or model.holds_scores else shape.tokens
    own = shape.tokens * widths.heads
    return (own + 2 * keys * widths.key_heads) * widths.head_size * size
