"""Time a step's phases on paper. Passes and engines are assigned by the code that assigns them in a run.

Useful work is what the results need: each group's prompt once, and each response. A prompt that is computed
again, an empty pass and a wait are not useful. Gradient checkpointing is, since the settings ask for it.
"""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from trainer.check.cluster_model.assumptions import Hardware, Lengths
from trainer.setup.adapters import adapted_meta_model
from trainer.setup.plan import Planner
from workers.balancing import plan_passes
from workers.model import flops
from workers.packing import GroupShape, MicroBatch
from workers.placement.spreading import spread_groups

_FLOAT = 4


@dataclass(frozen=True)
class Phase:
    """A phase on some GPUs. Times are in seconds."""

    gpus: int
    # Summed over the GPUs.
    useful: float = 0
    # If gathering weights and reducing gradients took no time, and as it is.
    without_traffic: float = 0
    seconds: float = 0

    @property
    def share(self) -> float:
        return self.useful / (self.gpus * self.seconds) if self.seconds else 0

    @property
    def share_without_traffic(self) -> float:
        return self.useful / (self.gpus * self.without_traffic) if self.seconds else 0

    def __add__(self, later: "Phase") -> "Phase":
        return Phase(
            self.gpus,
            self.useful + later.useful,
            self.without_traffic + later.without_traffic,
            self.seconds + later.seconds,
        )


@dataclass(frozen=True)
class Modelled:
    # Some of the actor's updates, and the fewest GPUs that had work in one of them.
    updates: Phase
    training_gpus_used: int
    # One round that waits for all its responses. None where a server generates.
    rollout: Phase | None
    rollout_gpus_used: int


def actor_costs(planner: Planner) -> flops.Costs:
    actor = planner.workers.actor
    return flops.costs_of(
        adapted_meta_model(actor.path, actor.trust_remote_code, actor.lora, actor.overrides)
    )


class Simulation:
    def __init__(self, planner: Planner, costs: flops.Costs, lengths: Lengths, hardware: Hardware) -> None:
        self._planner, self._costs, self._lengths, self._hardware = planner, costs, lengths, hardware
        self._work, self._actor = planner.workloads.of(planner), planner.workers.actor
        self._model, self._pool = self._work.actor.footprint, planner.cluster.training_pool

    def run(self, updates: int, rounds: int) -> Modelled:
        """Model so many updates and rollout rounds. The same settings always draw the same lengths."""
        planner, work, together = self._planner, self._work, self._actor.sharding.sequence_parallel
        rng, buffer = np.random.default_rng(0), planner.buffer
        # A filter has dropped the zero-variance groups, and other terms of a loss give them a gradient.
        leaves_out = planner.algorithm.objective.follows_advantages and work.n > 1 and not buffer.round_size
        total, used = Phase(work.workers), work.workers
        for _ in range(updates):
            groups = self._lengths.draw(work.actor.mini_batch, work.n, work.response, rng)
            has_gradient = rng.random(len(groups)) >= self._lengths.zero_variance * leaves_out
            # An empty update takes no time, and would say nothing about the others.
            groups = list(compress(groups, has_gradient)) or groups[:1]
            planned = plan_passes(groups, self._actor.update_budget.over(together), work.workers // together)
            total += self._update(groups, planned)
            used = min(used, together * sum(any(batch.pieces for batch in passes) for passes in planned))
        if planner.config.actor_rollout_ref.rollout.server_url:
            return Modelled(total, used, None, 0)

        gpus = (planner.cluster.rollout_pool or self._pool).count
        rollout, engines_used, rng = Phase(gpus), gpus, np.random.default_rng(1)
        started = buffer.started_for(buffer.round_size or buffer.batch_size)
        for _ in range(rounds):
            phase, busy = self._round(self._lengths.draw(started, work.n, work.response, rng), gpus)
            rollout, engines_used = rollout + phase, min(engines_used, busy)
        return Modelled(total, used, rollout, engines_used)

    # The update.

    def _update(self, groups: list[GroupShape], planned: list[list[MicroBatch]]) -> Phase:
        """A pass lasts as long as on its slowest rank, or as FSDP's traffic, which goes on meanwhile."""
        together, computing, seconds = self._actor.sharding.sequence_parallel, 0.0, 0.0
        for number, batches in enumerate(zip(*planned, strict=True), 1):
            slowest = max(self._training_seconds(_pieces(batch, groups)) for batch in batches) / together
            exchanging = self._exchange_seconds(max(batch.tokens for batch in batches))
            computing += slowest
            seconds += max(slowest + exchanging, self._fsdp_seconds(is_last_pass=number == len(planned[0])))
        return Phase(self._work.workers, self._training_seconds(groups), computing, seconds)

    def _training_seconds(self, groups: Sequence[GroupShape]) -> float:
        forwards = 2 if self._actor.gradient_checkpointing else 1
        needed = forwards * flops.forward(self._costs, groups) + flops.backward(self._costs, groups)
        return needed / self._hardware.flops

    def _fsdp_seconds(self, *, is_last_pass: bool) -> float:
        sharding, weights, size = self._actor.sharding, self._model.weights, self._work.fsdp_size
        # Experts that are split among the ranks are not gathered.
        whole = weights.total - weights.experts + weights.experts // sharding.expert_parallel
        gradients, copies = min(weights.trained, whole) * _FLOAT, self._work.workers // size
        gathers = 2 if sharding.reshard_after_forward else 1
        seconds = gathers * self._collective(whole * self._work.compute_bytes, size)
        if is_last_pass or not sharding.defers_reduce:
            seconds += self._collective(gradients, size)
        if is_last_pass or (sharding.on_host and not sharding.defers_reduce):
            # Each rank sums its shard with those of the other copies, through its own network card.
            rate = self._hardware.between_nodes if self._pool.nodes > 1 else self._hardware.within_node
            seconds += 2 * self._collective(gradients / size, copies, rate)
        return seconds

    def _exchange_seconds(self, tokens: int) -> float:
        """Sequence parallelism trades queries, keys, values and outputs in each pass through a layer."""
        widths, ranks = self._model.widths, self._actor.sharding.sequence_parallel
        width = 2 * (widths.heads + max(widths.kv_heads, ranks)) * widths.head_size
        size = tokens / ranks * width * widths.layers * self._work.compute_bytes
        # Two exchanges a layer, which nothing hides.
        return (3 if self._actor.gradient_checkpointing else 2) * 2 * self._collective(size / 2, ranks)

    def _collective(self, size: float, ranks: int, rate: float | None = None) -> float:
        """Gather or reduce `size` bytes in all, a layer at a time. Neighbours use all of a node's cards."""
        hardware, per_node = self._hardware, self._pool.gpus_per_node
        across = hardware.between_nodes * per_node if ranks > per_node else math.inf
        moving = size * (ranks - 1) / ranks / (rate or min(hardware.within_node, across))
        return moving + self._model.widths.layers * (ranks - 1) * hardware.latency

    # The rollout.

    def _round(self, groups: list[GroupShape], gpus: int) -> tuple[Phase, int]:
        """An engine counts as busy while it has a request. Also returns the GPUs that get any."""
        together = self._planner.engine.tensor_parallel
        prompts, sizes = [group.prompt for group in groups], [len(group.responses) for group in groups]
        assigned = spread_groups(prompts, sizes, self._work.response, [0] * (gpus // together))
        shares: dict[int, list[GroupShape]] = {}
        for group, engines in zip(groups, assigned, strict=True):
            for engine in set(engines):
                here = [length for length, e in zip(group.responses, engines, strict=True) if e == engine]
                shares.setdefault(engine, []).append(GroupShape(group.prompt, here))
        decoding = [self._decoding_seconds(share) for share in shares.values()]
        prefills = [self._prefill_seconds(share) for share in shares.values()]
        seconds = max(map(sum, zip(decoding, prefills, strict=True))) / together
        useful = sum(decoding) + self._prefill_seconds(groups)
        return Phase(gpus, useful, seconds, seconds), len(shares) * together

    def _prefill_seconds(self, groups: Sequence[GroupShape]) -> float:
        return flops.forward(self._costs, (GroupShape(g.prompt, ()) for g in groups)) / self._hardware.flops

    def _decoding_seconds(self, groups: Sequence[GroupShape]) -> float:
        """On one GPU. A step reads the weights and the running rows' caches, or is bound by arithmetic."""
        engine, hardware = self._planner.engine, self._hardware
        reading = self._model.weights.total * engine.dtype.itemsize / hardware.memory
        per_row = 2 * (self._costs.layers + self._costs.head) / hardware.flops
        per_key = self._model.token_bytes(engine.dtype) / hardware.memory
        waiting = [(group.prompt, length) for group in groups for length in group.responses][::-1]
        seconds = per_key * sum(length * (prompt + length / 2) for prompt, length in waiting)
        # The decode step at which each running response ends.
        step, ends = 0, list[int]()
        while waiting or ends:
            while waiting and len(ends) < engine.max_sequences:
                heapq.heappush(ends, step + waiting.pop()[1])
            seconds += (ends[0] - step) * max(reading, len(ends) * per_row)
            step = heapq.heappop(ends)
        return seconds


def _pieces(micro_batch: MicroBatch, groups: Sequence[GroupShape]) -> list[GroupShape]:
    return [
        GroupShape(groups[group].prompt, [groups[group].responses[i] for i in responses])
        for group, responses in micro_batch.pieces
    ]
