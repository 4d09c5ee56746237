"""How fast a step ran, as tokens and as a share of the hardware's peak, and the memory that it took."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from trainer.base.timing import Timings
from trainer.setup.adapters import adapted_meta_model
from trainer.setup.plan import Plan
from workers.errors import WorkerError
from workers.interfaces import Usage
from workers.model import flops
from workers.model.files.loading import load_meta_model
from workers.model.flops import Costs, Lengths
from workers.records import Batch
from workers.settings import WorkerSettings

_GIB = 2**30


class Meter:
    def __init__(self, plan: Plan, warn: Callable[[str, int | None], None]) -> None:
        """`warn` takes a text and its step."""
        self._plan, self._warn = plan, warn
        self._costs: dict[str, Costs] = {}
        try:
            self._costs = _costs_by_role(plan.workers)
        except WorkerError as error:
            warn(f"There is no perf/mfu, as the model's arithmetic cannot be counted. {error}", None)

    def metrics(
        self,
        step: int,
        tokens: float,
        trained: dict[str, list[Batch]],
        timings: Timings,
        usage: Sequence[Usage],
    ) -> dict[str, float]:
        """`trained` has the mini-batches of each role's updates."""
        seconds = timings.seconds
        metrics = {
            "perf/time_per_step": seconds["step"],
            "perf/throughput": tokens / seconds["step"] / self._plan.cluster.policy_devices,
        }
        if timings.sampled_tokens:
            metrics["perf/sampled_tokens_per_second"] = timings.sampled_tokens / seconds["gen"]
        if self._costs and (peak := self._peak_rate(step, usage)):
            for role, batches in trained.items():
                if batches:
                    groups = [
                        (Lengths.of(g), b.needs_gradient(i)) for b in batches for i, g in enumerate(b.groups)
                    ]
                    needed = flops.forward(self._costs[role], (shape for shape, _ in groups))
                    needed += flops.backward(
                        self._costs[role], (shape for shape, backward in groups if backward)
                    )
                    metrics[f"perf/mfu/{role}"] = needed / seconds[f"update_{role}"] / peak
        most = {
            "perf/max_memory_allocated_gb": max(own.allocated for own in usage),
            "perf/max_memory_reserved_gb": max(own.reserved for own in usage),
            "perf/cpu_memory_used_gb": max(own.resident for own in usage),
        }
        return metrics | {name: size / _GIB for name, size in most.items() if size}

    def _peak_rate(self, step: int, usage: Sequence[Usage]) -> float | None:
        """Of all trainers together."""
        if given := self._plan.config.trainer.peak_tflops:
            return given * 1e12 * len(usage)
        if unknown := next((own for own in usage if not own.peak_rates), None):
            self._costs = {}
            self._warn(
                f"There is no perf/mfu, as the peak rate of the {unknown.device_name} is not known. Set "
                "trainer.peak_tflops to its dense rate in the actor's precision.",
                step,
            )
            return None
        return sum(own.peak_rates[self._plan.workers.compute_dtype] for own in usage)


def _costs_by_role(settings: WorkerSettings) -> dict[str, Costs]:
    actor = adapted_meta_model(settings.actor.path, settings.actor.trust_remote_code, settings.actor.lora)
    costs = {"actor": flops.costs_of(actor)}
    if spec := settings.roles.get("critic"):
        critic = load_meta_model(spec.path, spec.trust_remote_code)
        # Its head gives one value.
        costs["critic"] = replace(
            flops.costs_of(critic), head=critic.get_output_embeddings().weight.shape[-1]
        )
    return costs
