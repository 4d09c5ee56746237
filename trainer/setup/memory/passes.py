"""The bytes that a pass through a model holds besides weights and gradients."""

import math
from dataclasses import dataclass

from trainer.setup.memory.footprint import Footprint, Widths
from trainer.setup.memory.workload import TrainedModel, Workload
from workers.packing import GroupShape, TokenBudget, plan_micro_batches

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


def largest_pass(work: Workload, model: Footprint, budget: TokenBudget, prompts: int) -> Pass:
    ranks, prompt, response = work.sharding.sequence_parallel, work.prompt, work.response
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


def kept_by_blocks(work: Workload, trained: TrainedModel, shape: Pass) -> list[int]:
    """What the forward pass leaves of each block for the backward pass."""
    model = trained.footprint
    if trained.spec.gradient_checkpointing:
        return [shape.tokens * model.widths.hidden * work.compute_bytes] * len(model.saved)
    return _saved_by_blocks(work, model, shape)


def kept_by_ending(work: Workload, model: Footprint, shape: Pass) -> int:
    """The last norm's input, and the rows of its result that the head reads."""
    # transformers' norm keeps a float32 copy too, and in the unpacked fallback the head reads its result.
    copies = 0 if model.has_fused_mlp else _FLOAT
    size = work.compute_bytes
    return (shape.tokens * (copies + size) + shape.targets * size) * model.widths.hidden


def backward_room(work: Workload, trained: TrainedModel, shape: Pass) -> int:
    """What the backward pass through one block holds at its widest point, beyond `kept_by_blocks`."""
    model, widths = trained.footprint, trained.footprint.widths
    recomputed = max(_saved_by_blocks(work, model, shape)) if trained.spec.gradient_checkpointing else 0
    # The gradients of the product and of its two factors.
    inner_tensors = 3
    if model.has_fused_mlp:
        # It computes the activation again, and the product too if the next layer's weight trains.
        inner_tensors += 1 if model.adapter else 2
    # The gradient of the residual stream waits meanwhile.
    return recomputed + shape.tokens * (inner_tensors * widths.inner + widths.hidden) * work.compute_bytes


def _saved_by_blocks(work: Workload, model: Footprint, shape: Pass) -> list[int]:
    attention = _kept_by_attention(work, model, shape)
    return [shape.tokens * saved + attention for saved in model.saved]


def working_room(widths: Widths, tokens: int, size: int) -> int:
    """At a block's widest point: the gate, the other branch and their product, beside the residual stream."""
    return tokens * (3 * widths.inner + 3 * widths.hidden) * size


def logits(work: Workload, model: Footprint, shape: Pass, chunks: int) -> int:
    """The chunked head holds so many chunks. Autograd holds all the logits, several times."""
    if not model.shares_prompt:
        return shape.targets * model.widths.vocabulary * _FLOAT * 6
    return (
        min(chunks * work.settings.head.chunk_size, shape.targets)
        * model.widths.vocabulary
        * work.compute_bytes
    )


def forward_room(work: Workload, model: Footprint, shape: Pass) -> int:
    """A pass without gradients holds one block's tensors."""
    scores = _kept_by_attention(work, model, shape) if model.holds_scores else 0
    # Its callers still hold the embedding's result and the block's input.
    inputs = 2 * shape.tokens * model.widths.hidden * work.compute_bytes
    return working_room(model.widths, shape.tokens, work.compute_bytes) + inputs + scores


def _kept_by_attention(work: Workload, model: Footprint, shape: Pass) -> int:
    """In one block. In the unpacked fallback, the trace has counted all that grows only with the length."""
    widths, size = model.widths, work.compute_bytes
    if not model.shares_prompt:
        return shape.pairs * widths.heads * (2 * _FLOAT + size) if model.holds_scores else 0
    # All kernels but a CPU's usual one take a prompt's keys and values again for each response.
    keys = shape.keys if work.on_gpu or model.holds_scores else shape.tokens
    queries = shape.tokens * widths.heads
    return (queries + 2 * keys * widths.kv_heads) * widths.head_size * size
