"""A rank's memory under sequence and expert parallelism, and its growth with the length of a sequence.

    python -m benchmarks.parallel_memory

It runs random models on CPU ranks, on Linux. A pass's memory is the rise of the process's resident
peak during one forward and backward pass, so it includes what kernels and collectives take.
"""

import os
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor
from torch.multiprocessing.spawn import spawn

from benchmarks.support.batches import random_batch
from workers.model.layers.experts import expert_modules, experts_here
from workers.packing import TokenBudget
from workers.records import Batch, TokenOutputs
from workers.settings import HeadSettings, OptimizerSettings, Sharding
from workers.training.learner import Learner
from workers.training.optimizer import Optimizer
from workers.training.sharding import load_unconverted, shard

_SHAPE = {
    "vocab_size": 1024,
    "hidden_size": 128,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 16384,
}
_MODELS: dict[str, dict[str, Any]] = {
    "qwen3": {},
    # Capped scores and a window, which no fused kernel on a CPU serves.
    "gemma2": {"sliding_window": 1024, "num_attention_heads": 2},
    "qwen3_moe": {
        "hidden_size": 512,
        "num_experts": 16,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 768,
    },
}
_LENGTHS = (1600, 4000, 8000, 16000)


@dataclass(frozen=True)
class Case:
    model: str
    tokens: int
    sharding: Sharding = Sharding()  # noqa: RUF009
    checkpointing: bool = False


def _status(name: str) -> float:
    match = re.search(rf"{name}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert match is not None
    return int(match[1]) / 1024


def _loss(outputs: TokenOutputs, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
    return outputs.logprobs.mean(), {}


def _batch(tokens: int) -> Batch:
    """One sequence, of which a quarter is prompt."""
    return random_batch(_SHAPE["vocab_size"], [(tokens // 4, [tokens - tokens // 4])])


def _measure(case: Case, folder: Path) -> str:
    policy = load_unconverted(str(folder / case.model), torch.float32, False)
    shard(policy, torch.device("cpu"), case.sharding, torch.float32, torch.float32)
    if case.checkpointing:
        policy.enable_gradient_checkpointing()
    optimizer = Optimizer(policy, OptimizerSettings((0.9, 0.999), 1e-8, 0, 1), None)
    actor = Learner(policy, optimizer, TokenBudget(), HeadSettings(1.0, 128))
    # So that gradients and AdamW's state exist already.
    actor.backward(_batch(64), _loss)
    optimizer.step(0)
    actor.backward(_batch(64), _loss)
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    actor.backward(_batch(case.tokens), _loss)
    rise = torch.tensor(_status("VmHWM") - before)
    dist.all_reduce(rise, dist.ReduceOp.MAX)
    text = f"a pass {rise:6.1f} MiB, {1024 * rise / case.tokens:5.1f} KiB a token"
    if modules := expert_modules(policy):
        weights = [weight for module in modules for weight in module.parameters()]
        states = (optimizer.state_of(weight) for weight in weights)
        held: list[Any] = [
            *weights,
            *(w.grad for w in weights),
            *(s[k] for s in states for k in ("exp_avg", "exp_avg_sq")),
        ]
        stored = sum(tensor.to_local().nbytes for tensor in held) / 2**20
        text += (
            f"; experts' weights, gradients and AdamW {stored:.0f} MiB; {experts_here(modules[0])} computed"
        )
    return text


def _rank(rank: int, size: int, cases: Sequence[Case], folder: Path) -> None:
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(max(1, torch.get_num_threads() // size))
    dist.init_process_group(
        "gloo", store=dist.FileStore(str(folder / f"store{size}"), size), rank=rank, world_size=size
    )
    for case in cases:
        text, sharding = _measure(case, folder), case.sharding
        if rank == 0:
            layout = (
                f"{size} ranks, sequence {sharding.sequence_parallel}, experts {sharding.expert_parallel}"
            )
            layout += ", checkpointing" * case.checkpointing
            print(f"{case.model:9} {case.tokens:6,} tokens, {layout}: {text}", flush=True)
    dist.destroy_process_group()


def main() -> None:
    # glibc then hands freed tensors back at once, so the resident size follows what is alive.
    os.environ.update(MALLOC_MMAP_THRESHOLD_="16384", MALLOC_TRIM_THRESHOLD_="0", GLOO_SOCKET_IFNAME="lo")
    transformers.logging.disable_progress_bar()
    alone = [Case(model, tokens) for model in ("qwen3", "gemma2") for tokens in _LENGTHS] + [
        Case("qwen3_moe", 256)
    ]
    two = [
        Case("qwen3", 8000, Sharding(sequence_parallel=size), on) for on in (False, True) for size in (1, 2)
    ]
    two += [Case("qwen3_moe", 256, Sharding(expert_parallel=size)) for size in (1, 2)]
    with tempfile.TemporaryDirectory() as name:
        for model, shape in _MODELS.items():
            config = transformers.AutoConfig.for_model(model, **_SHAPE | shape)
            transformers.AutoModelForCausalLM.from_config(config).save_pretrained(Path(name) / model)
        for size, cases in ((1, alone), (2, two)):
            spawn(_rank, (size, cases, Path(name)), size)


if __name__ == "__main__":
    main()
