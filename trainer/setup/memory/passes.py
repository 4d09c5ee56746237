"""The bytes that a pass through a model holds besides weights and gradients."""

import math
from dataclasses import dataclass
from functools import cache

from trainer.setup.memory.footprint import Footprint, Widths
from trainer.setup.memory.workload import TrainedModel, Workload
from workers.balancing import plan_passes
from workers.packing import GroupShape, TokenBudget

_FLOAT = 4


@dataclass(frozen=True)
class Pass:
    """One worker's share of its largest micro-batch."""

    tokens: int
    # The tokens that attention reads: a prompt's count again for each response.
    keys: int
    targets: int
    # Pairs of a query and a key.
    pairs: int
    is_the_only_one: bool


def largest_pass(work: Workload, model: Footprint, budget: TokenBudget, prompts: int) -> Pass:
    ranks = work.sharding.sequence_parallel
    pieces, is_the_only_one = fullest_micro_batch(work, budget, prompts)
    lengths = [length for piece in pieces for length in piece.responses]
    tokens = len(pieces) * work.prompt + sum(lengths) - len(lengths)
    if not model.shares_prompt:
        return Pass(tokens + 1, tokens + 1, sum(lengths), (tokens + 1) ** 2, is_the_only_one)
    pairs = len(pieces) * work.prompt**2 + sum(length * (work.prompt + length) for length in lengths)
    return Pass(
        tokens=tokens // ranks,
        keys=(tokens + len(lengths) * work.prompt) // ranks,
        targets=sum(lengths) // ranks,
        pairs=pairs // ranks,
        is_the_only_one=is_the_only_one,
    )


def fullest_micro_batch(work: Workload, budget: TokenBudget, prompts: int) -> tuple[list[GroupShape], bool]:
    """Return the most that one micro-batch of so many groups can hold, and whether a worker has no other.

    That is a worker's whole share at full length, or as much of it as fills the budget. Its last response is
    then a shorter one, since real lengths can fill the budget to the last token.
    """
    ranks = work.sharding.sequence_parallel
    share = _largest_share(work.prompt, work.response, work.n, prompts, work.workers // ranks)
    # Shorter responses can need more passes: to even out ranks, or as they lower a micro-batch size's tokens.
    stays_single = work.workers == ranks and (budget.unshared_sequences or math.inf) >= prompts * work.n
    budget = budget.over(ranks).for_groups([GroupShape(work.prompt, [work.response] * work.n)] * prompts)
    room, places = budget.tokens or math.inf, budget.sequences or math.inf
    pieces = []
    for count in share:
        room -= work.prompt
        lengths: list[int] = []
        while len(lengths) < count and room >= 0 and places > 0:
            lengths.append(int(min(work.response, room + 1)))
            room, places = room - (work.response - 1), places - 1
        if lengths:
            pieces.append(GroupShape(work.prompt, lengths))
    holds_all = room >= 0 and sum(len(piece.responses) for piece in pieces) == sum(share)
    return pieces, holds_all and stays_single


@cache
def _largest_share(prompt: int, response: int, n: int, groups: int, ranks: int) -> list[int]:
    """Return the responses in each piece of the busiest rank, if no budget limits a pass."""
    planned = plan_passes([GroupShape(prompt, [response] * n)] * groups, TokenBudget(), ranks)
    fullest = max((batch for passes in planned for batch in passes), key=lambda batch: batch.tokens)
    return sorted((len(responses) for _, responses in fullest.pieces), reverse=True)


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
    # A hybrid attends in only some blocks. Which they are changes the sum little.
    attending = len(model.anatomy.attention) if model.shares_prompt else len(model.saved)
    return [shape.tokens * saved + attention * (i < attending) for i, saved in enumerate(model.saved)]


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
    sizes = ((shape.tokens * a.heads + 2 * keys * a.kv_heads) * a.head_size for a in model.anatomy.attention)
    return max(sizes, default=0) * size
