"""Add up the tensors that one device holds in each phase of a step."""

import math
from collections import Counter
from dataclasses import dataclass

from trainer.setup.memory import passes
from trainer.setup.memory.moments import Parts, scoring_moments, update_moments
from trainer.setup.memory.workload import GIB, Engine, Workload
from workers.packing import TokenBudget
from workers.rollout.torch_engine.cache import state_bytes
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
    undersized: dict[str, tuple[int, int]]

    @property
    def excess(self) -> int:
        """Zero if the run fits."""
        over = sum(max(0, parts.total() - self.capacity) for parts in self.phases.values())
        return over + sum(needed - given for needed, given in self.undersized.values())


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
    return Estimate(
        work.capacity, {name: parts + runtime for name, parts in phases.items()}, device.undersized
    )


def _largest(*moments: Parts) -> Parts:
    return max(moments, key=Counter.total)


class _Device:
    """One training worker's device, which its colocated engines share."""

    def __init__(self, work: Workload) -> None:
        self._work, self._policy = work, work.actor.footprint
        self._on_gpu = work.on_gpu
        self._engines = [*filter(None, [work.rollout_engine]), *work.reward_models]
        self._colocated = [engine for engine in self._engines if engine.is_colocated]
        self.undersized: dict[str, tuple[int, int]] = {}

    def phases(self) -> dict[str, Parts]:
        work = self._work
        phases = {"Start, weight sync": _largest(self._start(), self._sync())}
        for engine in self._engines:
            name = engine.settings.section.removesuffix(".reward_model.rollout").removeprefix(
                "reward.sources."
            )
            label = "Reward model" if name == "reward" else f"Reward model {name}"
            label = "Sampling" if engine is work.rollout_engine else label
            if engine.is_colocated:
                rest = self._held(but=engine)
                phases[label] = rest + self._awake(engine, rest.total())
            else:
                phases[f"{label}, on its own devices"] = self._awake(engine, 0)
        for name, teacher in work.teachers.items():
            in_pass = _largest(*scoring_moments(teacher, teacher.actor.spec.score_budget))
            label = "Teacher" + name.removeprefix("teacher")
            if name in work.teachers_beside:
                phases[label] = self._held(name) + in_pass
            else:
                phases[f"{label}, on its own devices"] = (
                    Counter({name: self._teacher_bytes(teacher)}) + in_pass
                )
        if not work.trains:
            return phases
        if work.reference:
            user = "actor" if self._policy.adapter else "reference"
            phases["Reference"] = self._held(user) + self._scoring(work.reference.score_budget)
        old = self._held("actor") + self._scoring(work.actor.spec.score_budget)
        phases["Update"] = _largest(self._update("actor"), old)
        return phases | ({"Critic": self._update("critic")} if "critic" in work.trained else {})

    # What stays.

    def _trained_bytes(self, role: str) -> int:
        trained = self._work.trained[role]
        return (
            0
            if trained.spec.sharding.on_host and self._on_gpu
            else self._work.trained_bytes(trained.footprint.weights)
        )

    def _weight_bytes(self, role: str) -> int:
        trained = self._work.trained[role]
        return (
            0
            if trained.spec.sharding.on_host and self._on_gpu
            else self._work.weight_bytes(trained.footprint.weights)
        )

    def _held(self, *in_use: str, but: Engine | None = None) -> Parts:
        """All that is on the device between passes. On a CPU, the host's memory is the device's."""
        work, parts = self._work, Parts()

        def add(name: str, size: int, is_offloaded: bool) -> None:
            if name in in_use or not (is_offloaded and self._on_gpu):
                parts[name] = size

        for role, trained in self._work.trained.items():
            add(role, self._weight_bytes(role), trained.spec.offloads_weights)
            add(
                f"{role}'s AdamW",
                2 * self._trained_bytes(role) * work.trains,
                trained.spec.offloads_optimizer,
            )
        if work.reference and work.reference_bytes and not (work.reference.sharding.on_host and work.on_gpu):
            add("reference", work.reference_bytes, work.reference.offloads_weights)
        for name, teacher in work.teachers_beside.items():
            add(name, self._teacher_bytes(teacher), teacher.is_offloaded)
        for name, teacher in work.teachers.items() if work.teacher_width else ():
            # The exact KL reads a teacher's head where it lies, if that is here, whole and never offloaded.
            if name not in work.teachers_beside or teacher.is_sharded or teacher.is_offloaded:
                widths = teacher.actor.footprint.widths
                parts["teachers' heads"] += widths.vocabulary * widths.hidden * work.compute_bytes
        for engine in self._colocated:
            if engine is not but:
                parts += self._at_rest(engine)
        return parts

    def _teacher_bytes(self, teacher: Workload) -> int:
        return 0 if teacher.sharding.on_host and self._on_gpu else teacher.frozen_bytes

    # The phases of the trainer.

    def _start(self) -> Parts:
        """All is loaded before anything is offloaded, but AdamW has no state yet."""
        parts, engine = self._held("actor", "reference"), self._work.rollout_engine
        if engine in self._colocated and engine and engine.settings.name == "torch":
            parts["rollout engine"] = self._engine_weights(engine)
        return Counter({name: size for name, size in parts.items() if "AdamW" not in name})

    def _sync(self) -> Parts:
        work, model, engine = self._work, self._policy, self._work.rollout_engine
        parts = self._held("actor")
        if engine in self._colocated and engine:
            parts["rollout engine"] = max(parts["rollout engine"], self._engine_weights(engine))
        if work.is_sharded or not engine or not engine.is_colocated:
            # A bucket as it is gathered, and as it is put in order.
            bucket = max(work.settings.bucket_bytes, model.largest_weight * work.compute_bytes)
            parts["weights in transit"] = 2 * min(bucket, model.weights.total * work.compute_bytes)
        if model.adapter:
            # A layer is merged in float32, from a float32 copy.
            parts["weights in transit"] += 2 * _FLOAT * model.widths.hidden * model.widths.inner
        return parts

    def _scoring(self, budget: TokenBudget) -> Parts:
        return _largest(*scoring_moments(self._work, budget))

    def _update(self, role: str) -> Parts:
        moments = update_moments(self._work, self._work.trained[role], self._trained_bytes(role))
        return self._held(role, f"{role}'s AdamW") + _largest(*moments)

    # The engines.

    def _name(self, engine: Engine) -> str:
        return "rollout engine" if engine is self._work.rollout_engine else "reward model"

    def _engine_weights(self, engine: Engine) -> int:
        work, settings = self._work, engine.settings
        reads_the_actors = (
            engine is work.rollout_engine
            and engine in self._colocated
            and settings.name == "torch"
            and not (work.is_sharded or work.actor.spec.offloads_weights)
            and settings.dtype.itemsize == work.compute_bytes
        )
        count = self._policy.adapted if reads_the_actors else engine.parameters
        return count * settings.dtype.itemsize // settings.tensor_parallel

    def _at_rest(self, engine: Engine) -> Parts:
        """On a CPU, vLLM does not sleep, and a sleeping reward model is in the same memory."""
        on_vllm = engine.settings.name == "vllm"
        if engine.settings.sleeps and (self._on_gpu or (engine is self._work.rollout_engine and not on_vllm)):
            return Parts()
        size = int(engine.share * self._work.capacity) if on_vllm else self._engine_weights(engine)
        return Counter({self._name(engine): size})

    def _awake(self, engine: Engine, taken: int) -> Parts:
        work, settings, weights = self._work, engine.settings, self._engine_weights(engine)
        size, share, generates = (
            settings.dtype.itemsize,
            int(engine.share * work.capacity),
            engine is work.rollout_engine,
        )
        tokens = max(settings.max_tokens, 0 if settings.name == "vllm" else work.longest_sequence)
        if settings.name == "vllm":
            length = settings.options.get("max_model_len") or work.longest_sequence
            sequence = length * self._token_bytes(engine) + state_bytes(self._policy.anatomy) * generates
            room = passes.working_room(engine.widths, tokens, size)
            self._require(engine, weights + (sequence + room) // settings.tensor_parallel, share)
            return Counter({self._name(engine): share})
        free = int(_SHARE_OF_FREE * (work.capacity - work.runtime - taken - weights))
        if engine.is_judge:
            sequence = (settings.longest or 0) * self._token_bytes(engine)
            self._require(engine, sequence, share)
            cache = max(sequence, min(settings.max_sequences * sequence, share, free))
            room = passes.working_room(engine.widths, tokens, size)
            return Counter({"reward model": weights, "KV cache": cache, "activations": room})
        if not generates:
            inputs = math.ceil(work.batch * work.n / work.workers) * work.longest_sequence
            room = passes.working_room(engine.widths, min(tokens, inputs), size)
            return Counter({"reward model": weights, "activations": room})
        if self._on_gpu:
            share = min(share, free)
        rollouts = (self._torch_rollout(engine, prompts, n, share) for prompts, n in work.rollouts)
        return Counter({"rollout engine": weights}) + _largest(Parts(), *rollouts)

    def _torch_rollout(self, engine: Engine, prompts: int, n: int, limit: int) -> Parts:
        work, widths, settings = self._work, engine.widths, engine.settings
        prompt, token = work.longest_sequence - work.response, self._token_bytes(engine)
        for_logits = widths.vocabulary * _SAMPLING_BYTES
        if not self._policy.shares_prompt:
            # `generate` takes one group at a time, with its prompt in each row.
            rows = min(n, settings.max_sequences)
            cache, prefill = rows * (work.longest_sequence * token + for_logits), rows * prompt
        else:
            rows = min(prompts * n, settings.max_sequences)
            scores = widths.heads * work.longest_sequence * _FLOAT
            row = stored_length(work.response, work.settings.device) * token + for_logits + 4 * scores
            slot = (
                stored_length(prompt, work.settings.device) * token + min(n, settings.max_sequences) * scores
            )
            row, slot = (size + state_bytes(self._policy.anatomy) for size in (row, slot))
            self._require(engine, row + slot, int(engine.share * work.capacity))
            cache = max(row + slot, min(rows * row + min(rows, prompts) * slot, limit))
            prefill = max(prompt, min(settings.max_tokens, math.ceil(rows / n) * prompt))
        return Counter(cache=cache, activations=passes.working_room(widths, prefill, settings.dtype.itemsize))

    def _token_bytes(self, engine: Engine) -> int:
        model = self._policy if engine is self._work.rollout_engine else engine.widths
        return model.token_bytes(engine.settings.dtype)

    def _require(self, engine: Engine, needed: int, given: int) -> None:
        if needed > given:
            self.undersized[engine.settings.section] = needed, given
