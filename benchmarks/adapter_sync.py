"""A weight sync with LoRA, against sending the merged model: python -m benchmarks.adapter_sync

A training worker sends to a rollout worker in another thread, over gloo on loopback. The engine must end up
with the same weights both ways.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.support.measuring import at_least, parser_for, print_row, replaced
from benchmarks.support.rig import plan_for
from benchmarks.support.workloads import SMOL, Workload
from workers.placement.worker import ModelWorker
from workers.ranks import Ranks, open_store
from workers.rollout.weight_sync import WeightSyncGroup, WeightSyncMember
from workers.rollout.worker import RolloutWorker
from workers.training.saving import LearnerWeights


def together(first: Callable[[], object], second: Callable[[], object]) -> None:
    with ThreadPoolExecutor(1) as other:
        running = other.submit(second)
        first()
        running.result()


def measure(send: Callable[[], object], receive: Callable[[], object]) -> dict[str, float]:
    sizes, send_bytes, seconds = [], WeightSyncGroup._send_bytes, dict[str, float]()

    def counting(group: WeightSyncGroup, data: torch.Tensor) -> None:
        sizes.append(len(data))
        send_bytes(group, data)

    def timed(name: str, call: Callable[[], object]) -> None:
        call()
        seconds[name] = time.perf_counter() - start

    with replaced("workers.rollout.weight_sync.WeightSyncGroup._send_bytes", counting):
        start = time.perf_counter()
        together(lambda: timed("Seconds for the trainer", send), lambda: timed("Seconds in all", receive))
    return {"MB sent": sum(sizes) / 1e6, **seconds}


def best_of(repeats: int, send: Callable[[], object], receive: Callable[[], object]) -> dict[str, float]:
    runs = [measure(send, receive) for _ in range(repeats)]
    return {label: min(run[label] for run in runs) for label in runs[0]}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--model", default=SMOL, help="a folder or a hub name")
    parser.add_argument("--rank", type=at_least(1), default=8, help="of the adapter, on all linear layers")
    parser.add_argument("--repeats", type=at_least(1), default=3, help="of which the fastest counts")
    options = parser.parse_args(arguments)
    work = Workload(1, 2, 4, 4, lora_rank=options.rank, dtype="bfloat16")
    settings = replace(plan_for(options.model, work).workers, colocated=False)
    actor: Any = ModelWorker(settings, Ranks())
    rollout: Any = RolloutWorker(settings, Ranks())
    store = open_store("127.0.0.1")
    sender, receiver = (WeightSyncMember(Ranks(rank, 2), ("127.0.0.1", store.port), 600) for rank in (0, 1))
    with patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        together(lambda: actor.join_weight_sync(sender), lambda: rollout.join_weight_sync(receiver))

    # A new adapter changes nothing.
    learner = actor.roles.learners["actor"]
    for master in (master for master in learner.optimizer.masters if master.requires_grad):
        master.data += 0.001 * torch.randn(master.shape)
    learner.optimizer.publish()

    def send_merged() -> None:
        actor._weight_sync.send(LearnerWeights(learner).merged(settings.engine.dtype), settings.bucket_bytes)

    adapter = best_of(options.repeats, actor.send_weights, lambda: rollout.receive_weights(1))
    engine = rollout.engine._policy.model
    from_adapter = [weight.clone() for weight in engine.parameters()]
    merged = best_of(
        options.repeats, send_merged, lambda: rollout.engine.load_weights(rollout._weight_sync.receive(), 1)
    )
    torch.testing.assert_close(from_adapter, list(engine.parameters()), atol=0, rtol=0)
    print_row("", ["Merged", "Adapter", "Ratio"])
    for label, ours in adapter.items():
        print_row(label, [f"{merged[label]:.2f}", f"{ours:.2f}", f"{merged[label] / ours:.1f}"])
    print(json.dumps({"merged": merged, "adapter": adapter}))
    return 0


if __name__ == "__main__":
    sys.exit(main())
