"""The moments at which a pass can reach its peak, and what it then holds beyond weights and AdamW.

Which of them is the highest depends on the run: the head with a large vocabulary, a block with long
sequences, and FSDP's buffers with many workers.
"""

from collections import Counter
from collections.abc import Iterator

from trainer.setup.memory import passes
from trainer.setup.memory.footprint import Footprint, Weights
from trainer.setup.memory.workload import TrainedModel, Workload
from workers.packing import TokenBudget

# Bytes, by what takes them.
Parts = Counter[str]
_FLOAT = 4


def scoring_moments(work: Workload, budget: TokenBudget) -> Iterator[Parts]:
    """Yield the moments of a forward pass through the policy without gradients."""
    model = work.actor.footprint
    shape, fsdp = passes.largest_pass(work, model, budget, work.batch), _Fsdp(work, model)
    hidden = shape.tokens * model.widths.hidden * work.compute_bytes
    yield fsdp.gathering_first_block() + Counter(activations=hidden)
    yield fsdp.gathering_last_block() + Counter(activations=2 * hidden)
    yield fsdp.gathered(blocks=1, buffers=1) + Counter(activations=passes.forward_room(work, model, shape))
    logits = passes.logits(work, model, shape, 1)
    yield fsdp.gathered(blocks=0, buffers=1) + Counter(activations=hidden, logits=logits)


def update_moments(work: Workload, trained: TrainedModel, gradients: int) -> Iterator[Parts]:
    """Yield the moments of a forward and backward pass. `gradients` is this worker's bytes of those."""
    model, size = trained.footprint, work.compute_bytes
    shape, fsdp = (
        passes.largest_pass(work, model, trained.spec.update_budget, trained.mini_batch),
        _Fsdp(work, model),
    )
    on_cpu, has_head = not work.on_gpu, trained is work.actor
    blocks, room = passes.kept_by_blocks(work, trained, shape), passes.backward_room(work, trained, shape)
    kept = sum(blocks) + passes.kept_by_ending(work, model, shape)
    kept += shape.targets * work.teacher_width * size * has_head
    if trained.spec.sharding.defers_reduce and not shape.is_the_only_one:
        gradients = fsdp.trained_in_all * _FLOAT
    # Earlier micro-batches have left theirs.
    earlier = 0 if shape.is_the_only_one else gradients
    embedding = model.widths.vocabulary * model.widths.hidden * (model.outside_blocks.trained > 0)
    if on_cpu and size == _FLOAT and model.shares_prompt and not (work.is_sharded or shape.is_the_only_one):
        # The head and the embedding add to the gradient that is there.
        embedding = 0

    yield fsdp.gathering_first_block() + Counter(activations=blocks[0], gradients=earlier)
    yield fsdp.gathering_last_block() + Counter(activations=sum(blocks), gradients=earlier)

    # The backward pass begins, with the logits of the forward pass's last chunk.
    last_chunk = passes.logits(work, model, shape, 1) * has_head
    yield fsdp.gathering_root() + Counter(activations=kept, logits=last_chunk, gradients=earlier)

    if has_head:
        # From the second chunk on, the head's gradient is summed in float32, beside that of two chunks.
        is_summed = model.shares_prompt and shape.targets > work.settings.head.chunk_size
        head_bytes = size + (_FLOAT + size * (size != _FLOAT)) * is_summed
        by_hidden = shape.targets * model.widths.hidden * size
        yield fsdp.gathered(blocks=1) + Counter(
            # A CPU's heap keeps the room of an earlier block, in pieces too small for the logits.
            activations=kept + by_hidden + room * on_cpu,
            # The exact KL has a chunk of the teacher's too.
            logits=passes.logits(work, model, shape, 2) + last_chunk * bool(work.teacher_width),
            gradients=earlier + embedding * head_bytes,
        )

    # The head's gradient waits for the embedding's, if it is tied to it or in one FSDP unit with it.
    waiting = embedding * size * (has_head and (model.is_tied or work.is_sharded))
    under_way = waiting + fsdp.trained_in_block * _FLOAT
    last_block = Counter(activations=sum(blocks), gradients=earlier + under_way)
    first_block = Counter(activations=blocks[0], gradients=gradients + under_way)
    for held, is_early in ((last_block, True), (first_block, False)):
        held += fsdp.gathered(blocks=2, is_early=is_early)
        yield held + Counter(activations=room)
        yield held + Counter(gradients=fsdp.trained_in_block * size)

    # The embedding's gradient is made. Autograd sums it and a tied head's into a third tensor.
    made = embedding * size * (2 if has_head and model.is_tied else 1)
    yield fsdp.gathered(blocks=0, is_early=False) + Counter(gradients=gradients + under_way + made)
    # FSDP copies the root's gradients to float32, to reduce them.
    yield Counter(gradients=gradients + fsdp.trained_in_root * (size + _FLOAT))


class _Fsdp:
    """What FSDP holds whole: the root, which has the embedding and the head, and some blocks."""

    def __init__(self, work: Workload, model: Footprint) -> None:
        self._work = work
        root, block, whole = (
            part.padded(work.fsdp_size) for part in (model.outside_blocks, model.largest_block, model.weights)
        )
        self._root, self._block, self._all = map(self._gathered, (root, block, whole))
        self.trained_in_all = min(whole.trained, self._all)
        self.trained_in_root = min(root.trained, self._root)
        self.trained_in_block = min(block.trained, self._block)

    def gathered(self, blocks: int, buffers: int = 0, is_early: bool = True) -> Parts:
        """A block that is on its way counts. Blocks that are not resharded go as the backward pass ends."""
        holds_all = is_early and not self._work.sharding.reshard_after_forward
        held = self._all if holds_all else self._root + blocks * self._block
        return self._parts(held + buffers * self._block)

    def gathering_root(self) -> Parts:
        """Weights arrive in one buffer and are copied out of it, so the root is there twice."""
        return self._parts(2 * self._root if self._work.sharding.reshard_after_forward else self._all)

    def gathering_first_block(self) -> Parts:
        """A forward pass frees a buffer only once the next has been copied out. This follows the root's."""
        return self._parts(2 * self._root + 2 * self._block)

    def gathering_last_block(self) -> Parts:
        return self.gathered(blocks=1, buffers=2)

    def _gathered(self, weights: Weights) -> int:
        """In parameters. Experts that are split among the ranks stay so."""
        whole = weights.total - weights.experts + weights.experts // self._work.sharding.expert_parallel
        return whole if self._work.is_sharded else 0

    def _parts(self, parameters: int) -> Parts:
        return Counter({"gathered weights": parameters * self._work.compute_bytes})
