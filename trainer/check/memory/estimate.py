"""Add up the tensors that one device holds in each phase of a step."""

import math
from collections import Counter
from dataclasses import dataclass

from trainer.check.memory import passes
from trainer.check.memory.moments import Parts, scoring_moments, update_moments
from trainer.check.memory.workload import GIB, Served, Workload
from workers.packing import TokenBudget
from workers.rollout.torch_engine.decoder import stored_length

RUNTIME = "runtime"
_FLOAT = 4
# As the torch engine reckons: for a row's logits, and the share of a GPU's free memory that it may take.
_SAMPLING_BYTES = 32
_SHARE_OF_FREE = 0.8


@dataclass(frozen=True)
class Estimate:
    capacity: int
    phases: dict[str, Parts]
    # Engines whose share cannot hold their weights and one sequence: the bytes needed and given, by section.
    cramped: dict[str, tuple[int, int]]

    @property
    def peak(self) -> int:
        return max(parts.total() for parts in self.phases.values())

    @property
    def excess(self) -> int:
        """Zero if the run fits."""
        over = sum(max(0, parts.total() - self.capacity) for parts in self.phases.values())
        return over + sum(needed - given for needed, given in self.cramped.values())


def gib(size: float) -> str:
    return f"{size / GIB:.1f}" if size >= GIB else f"{size / GIB:.2f}"


def describe_parts(parts: Parts, limit: float) -> str:
    """The sum in GiB, and the parts that make up more than a hundredth of it."""
    total = parts.total()
    named = ", ".join(f"{name} {gib(size)}" for name, size in parts.most_common() if size > total / 100)
    return f"{gib(total)}{' TOO MUCH' * (total > limit)} ({named})"


def estimate(work: Workload) -> Estimate:
    device = _Device(work)
    phases = device.phases()
    runtime = Counter({RUNTIME: work.runtime})
    return Estimate(work.capacity, {name: parts + runtime for name, parts in phases.items()}, device.cramped)


def _largest(*moments: Parts) -> Parts:
    return max(moments, key=Counter.total)


class _Device:
    def __init__(self, work: Workload) -> None:
        self._work, self._policy = work, work.actor.model
        self._on_gpu = work.device.type == "cuda"
        self._learners = work.learners
        served = [*filter(None, [work.sampler]), *work.reward_models]
        self._beside = [own for own in served if not own.has_own_devices]
        self.cramped: dict[str, tuple[int, int]] = {}

    def phases(self) -> dict[str, Parts]:
        work, sampler = self._work, self._work.sampler
        found = {"Start, weight sync": _largest(self._start(), self._sync())}
        if sampler and sampler.has_own_devices:
            found["Sampling, on its own devices"] = self._awake(sampler, 0)
        elif sampler:
            found["Sampling"] = self._beside_the_rest(sampler)
        for own in work.reward_models:
            name = own.engine.section.removesuffix(".reward_model.rollout").removeprefix("reward.sources.")
            label = "Reward model" if name == "reward" else f"Reward model {name}"
            if own.has_own_devices:
                found[f"{label}, on its own devices"] = self._awake(own, 0)
            else:
                found[label] = self._beside_the_rest(own)
        if not work.trains:
            return found
        if work.reference_budget:
            user = "actor" if self._policy.adapter else "reference"
            found["Reference"] = self._held(user) + self._scoring(work.reference_budget)
        old = self._held("actor") + self._scoring(work.old_budget)
        found["Update"] = _largest(self._update("actor"), old)
        return found | ({"Critic": self._update("critic")} if work.critic else {})

    # What stays.

    def _trained_bytes(self, role: str) -> int:
        learned = self._learners[role]
        return 0 if learned.on_host and self._on_gpu else self._work.trained_bytes(learned.model.weights)

    def _weight_bytes(self, role: str) -> int:
        learned = self._learners[role]
        return 0 if learned.on_host and self._on_gpu else self._work.weight_bytes(learned.model.weights)

    def _held(self, *in_use: str, but: Served | None = None) -> Parts:
        """All that is on the device between passes. On a CPU, the host's memory is the device's."""
        work, parts = self._work, Parts()

        def add(name: str, size: int, is_offloaded: bool) -> None:
            if name in in_use or not (is_offloaded and self._on_gpu):
                parts[name] = size

        for role, learned in self._learners.items():
            add(role, self._weight_bytes(role), learned.offloads_weights)
            add(f"{role}'s AdamW", 2 * self._trained_bytes(role) * work.trains, learned.offloads_optimizer)
        if work.reference_bytes and not (work.reference_on_host and self._on_gpu):
            add("reference", work.reference_bytes, work.offloads_reference)
        for own in self._beside:
            if own is not but:
                parts += self._at_rest(own)
        return parts

    # The phases of the trainer.

    def _start(self) -> Parts:
        """All is loaded before anything is offloaded, but AdamW has no state yet."""
        parts, sampler = self._held("actor", "reference"), self._work.sampler
        if sampler in self._beside and sampler and sampler.engine.name == "torch":
            parts["sampler"] = self._engine_weights(sampler)
        return Counter({name: size for name, size in parts.items() if "AdamW" not in name})

    def _sync(self) -> Parts:
        work, model, sampler = self._work, self._policy, self._work.sampler
        parts = self._held("actor")
        if sampler in self._beside and sampler:
            parts["sampler"] = max(parts["sampler"], self._engine_weights(sampler))
        if work.is_sharded or not sampler or sampler.has_own_devices:
            # A bucket as it is gathered, and as it is put in order.
            bucket = max(work.bucket_bytes, model.largest_weight * work.compute_bytes)
            parts["weights under way"] = 2 * min(bucket, model.weights.total * work.compute_bytes)
        if model.adapter:
            # A layer is merged in float32, from a float32 copy.
            parts["weights under way"] += 2 * _FLOAT * model.widths.hidden * model.widths.inner
        return parts

    def _scoring(self, budget: TokenBudget) -> Parts:
        return _largest(*scoring_moments(self._work, budget))

    def _update(self, role: str) -> Parts:
        moments = update_moments(self._work, self._learners[role], self._trained_bytes(role))
        return self._held(role, f"{role}'s AdamW") + _largest(*moments)

    # The engines.

    def _beside_the_rest(self, own: Served) -> Parts:
        rest = self._held(but=own)
        return rest + self._awake(own, rest.total())

    def _name(self, own: Served) -> str:
        return "sampler" if own is self._work.sampler else "reward model"

    def _engine_weights(self, own: Served) -> int:
        work, engine, count = self._work, own.engine, own.parameters
        reads_the_actors = (
            own is work.sampler
            and own in self._beside
            and engine.name == "torch"
            and not (work.is_sharded or work.actor.offloads_weights)
            and engine.dtype.itemsize == work.compute_bytes
        )
        return (
            (self._policy.adapted if reads_the_actors else count)
            * engine.dtype.itemsize
            // engine.tensor_parallel
        )

    def _at_rest(self, own: Served) -> Parts:
        """On a CPU, vLLM does not sleep, and a sleeping reward model is in the same memory."""
        on_vllm = own.engine.name == "vllm"
        if own.engine.sleeps and (self._on_gpu or (own is self._work.sampler and not on_vllm)):
            return Parts()
        size = int(own.share * self._work.capacity) if on_vllm else self._engine_weights(own)
        return Counter({self._name(own): size})

    def _awake(self, own: Served, taken: int) -> Parts:
        work, engine, weights = self._work, own.engine, self._engine_weights(own)
        size, share, is_sampler = engine.dtype.itemsize, int(own.share * work.capacity), own is work.sampler
        tokens = max(engine.max_tokens, 0 if engine.name == "vllm" else work.longest_sequence)
        if engine.name == "vllm":
            sequence = (engine.options.get("max_model_len") or work.longest_sequence) * _token_bytes(own)
            room = passes.working_room(own.widths, tokens, size)
            self._require(own, weights + (sequence + room) // engine.tensor_parallel, share)
            return Counter({self._name(own): share})
        if not is_sampler:
            inputs = math.ceil(work.batch * work.n / work.workers) * work.longest_sequence
            room = passes.working_room(own.widths, min(tokens, inputs), size)
            return Counter({"reward model": weights, "activations": room})
        if self._on_gpu:
            share = min(share, int(_SHARE_OF_FREE * (work.capacity - work.runtime - taken - weights)))
        rollouts = (self._torch_rollout(own, prompts, n, share) for prompts, n in work.rollouts)
        return Counter(sampler=weights) + _largest(Parts(), *rollouts)

    def _torch_rollout(self, own: Served, prompts: int, n: int, limit: int) -> Parts:
        work, widths, engine = self._work, own.widths, own.engine
        prompt, token = work.longest_sequence - work.response, _token_bytes(own)
        for_logits = widths.vocabulary * _SAMPLING_BYTES
        if not self._policy.shares_prompt:
            # `generate` takes one group at a time, with its prompt in each row.
            rows = min(n, engine.max_sequences)
            cache, prefill = rows * (work.longest_sequence * token + for_logits), rows * prompt
        else:
            rows, scores = (
                min(prompts * n, engine.max_sequences),
                widths.heads * work.longest_sequence * _FLOAT,
            )
            row = stored_length(work.response, work.device) * token + for_logits + 4 * scores
            slot = stored_length(prompt, work.device) * token + min(n, engine.max_sequences) * scores
            self._require(own, row + slot, int(own.share * work.capacity))
            cache = max(row + slot, min(rows * row + min(rows, prompts) * slot, limit))
            prefill = max(prompt, min(engine.max_tokens, math.ceil(rows / n) * prompt))
        return Counter(cache=cache, activations=passes.working_room(widths, prefill, engine.dtype.itemsize))

    def _require(self, own: Served, needed: int, given: int) -> None:
        if needed > given:
            self.cramped[own.engine.section] = needed, given


def _token_bytes(own: Served) -> int:
    widths = own.widths
    return widths.layers * 2 * widths.key_heads * widths.head_size * own.engine.dtype.itemsize
