"""How fast a step ran, as tokens and as a share of the hardware's peak, and the memory that it took."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from trainer.base.timing import Timings
from workers.interfaces import Usage
from workers.model import flops
from workers.model.flops import Costs
from workers.packing import GroupShape
from workers.records import Group
from workers.sequences import Sequences, shared_length

_GIB = 2**30


@dataclass
class Meter:
    # By role. Without them, there is no MFU.
    costs: dict[str, Costs]
    devices: int
    dtype: torch.dtype
    # Of one device, if the user has given it.
    peak_tflops: float | None
    # Takes a text and its step.
    warn: Callable[[str, int], None]

    def metrics(
        self,
        step: int,
        tokens: float,
        passes: dict[str, list[Group]],
        timings: Timings,
        usage: Sequence[Usage],
    ) -> dict[str, float]:
        """`passes` has the groups that each role's updates ran."""
        seconds = timings.seconds
        metrics = {
            "perf/time_per_step": seconds["step"],
            "perf/throughput": tokens / seconds["step"] / self.devices,
        }
        if timings.sampled_tokens:
            metrics["perf/sampled_tokens_per_second"] = timings.sampled_tokens / seconds["gen"]
        if self.costs and (peak := self._peak_rate(step, usage)):
            for role, groups in passes.items():
                if groups:
                    needed = _flops(self.costs[role], groups)
                    metrics[f"perf/mfu/{role}"] = needed / seconds[f"update_{role}"] / peak
        most = {
            "perf/max_memory_allocated_gb": max(worker.allocated for worker in usage),
            "perf/max_memory_reserved_gb": max(worker.reserved for worker in usage),
            "perf/cpu_memory_used_gb": max(worker.resident for worker in usage),
        }
        return metrics | {name: size / _GIB for name, size in most.items() if size}

    def _peak_rate(self, step: int, usage: Sequence[Usage]) -> float | None:
        """Return the FLOPS of all training workers together."""
        if self.peak_tflops:
            return self.peak_tflops * 1e12 * len(usage)
        if unknown := next((worker for worker in usage if not worker.peak_rates), None):
            self.costs = {}
            self.warn(
                f"There is no perf/mfu, as the peak rate of the {unknown.device_name} is not known. Set "
                "trainer.peak_tflops to its dense rate in the actor's precision.",
                step,
            )
            return None
        dtype = torch.bfloat16 if self.dtype == torch.float16 else self.dtype
        return sum(worker.peak_rates[dtype] for worker in usage)


def _flops(costs: Costs, groups: list[Group]) -> float:
    shapes, shared = list[GroupShape](), list[GroupShape]()
    for group in groups:
        if all(response.is_one_turn for response in group.responses):
            shapes.append(GroupShape.of(group))
            continue
        # A prefix tree is its sequences, less what each shares with the one before it in sorted order.
        inputs = sorted(
            ids[:-1] for r in group.responses for ids in Sequences.of(group.prompt_ids, r).token_ids
        )
        shapes += (GroupShape(len(ids), []) for ids in inputs)
        shared += (GroupShape(length, []) for length in map(shared_length, inputs, inputs[1:]))
        # The head runs on generated tokens alone. A response of one token has no input.
        shapes.append(GroupShape(0, [1] * sum(len(response.token_ids) for response in group.responses)))
    return sum(count(costs, shapes) - count(costs, shared) for count in (flops.forward, flops.backward))
