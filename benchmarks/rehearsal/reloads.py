"""Sync an actor's weights into vLLM's own model classes, built for an H100 but held on the CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.rehearsal.checks import Failure, require
from benchmarks.rehearsal.fake_h100 import without_engine_core
from benchmarks.rehearsal.shapes import Shape, decoder, write_shape
from trainer.config.keys import ROLLOUT
from workers.model.policy import Policy
from workers.packing import TokenBudget
from workers.rollout.vllm_engine import VllmEngine
from workers.settings import EngineSettings, HeadSettings, OptimizerSettings
from workers.training.learner import Learner
from workers.training.optimizer import Optimizer
from workers.training.saving import LearnerWeights

_SMALL: dict[str, Any] = {"layers": 2, "hidden": 256, "inner": 384, "heads": (4, 2, 64), "vocabulary": 512}
MODELS = {
    "dense": decoder("Qwen2ForCausalLM", **_SMALL),
    "tied": decoder("Qwen3ForCausalLM", **_SMALL, tied=True),
    "experts": decoder(
        "Qwen3MoeForCausalLM", **_SMALL, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=128
    ),
}
# By vLLM's name for a part, the parts of transformers' model that it holds end to end.
_SOURCES = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "routed_experts.w13_weight": ("gate_up_proj",),
    "routed_experts.w2_weight": ("down_proj",),
    "w13_weight": ("gate_up_proj",),
    "w2_weight": ("down_proj",),
}
_FP8 = torch.float8_e4m3fn


@dataclass(frozen=True)
class _Pair:
    actor: Learner
    engine: VllmEngine
    # vLLM's own.
    model: nn.Module


def reload_twice(kind: str, quantization: str | None = None) -> str:
    with _started(MODELS[kind], quantization) as pair:
        addresses = _addresses(pair.model)
        for version in (1, 2):
            for master in pair.actor.optimizer.masters:
                master.detach().normal_()
            pair.actor.optimizer.publish()
            for weight in pair.model.parameters():
                weight.data.fill_(torch.nan)
            pair.engine.load_weights(LearnerWeights(pair.actor).merged(torch.bfloat16), version)
            compared = _compare(pair.model, pair.actor.policy.model)
            # CUDA graphs read each tensor at the address that it had when they were captured.
            moved = [
                name for name, address in _addresses(pair.model).items() if addresses.get(name) != address
            ]
            require("the tensors that moved", moved, [])
        quantized = sum(weight.dtype == _FP8 for weight in pair.model.parameters())
        require("whether any weight is in fp8", quantized > 0, quantization is not None)
    rounded = f", {quantized} of them within fp8's rounding" if quantized else ""
    return (
        f"{type(pair.model).__name__} holds the actor's values in {compared} tensors{rounded}, and none moved"
    )


def refuse_incomplete_sync() -> str:
    absent = "model.layers.1.self_attn.k_proj.weight"
    with _started(MODELS["dense"], None) as pair:
        weights = (
            (name, weight)
            for name, weight in LearnerWeights(pair.actor).merged(torch.bfloat16)
            if name != absent
        )
        try:
            pair.engine.load_weights(weights, 1)
        except RuntimeError as error:
            if absent not in str(error):
                raise
            return f"refused with: {error}"
    raise Failure(f"a sync without {absent} was accepted")


def _compare(served: nn.Module, source: nn.Module) -> int:
    """An element that was not written is still NaN, and so differs."""
    weights, originals = dict(served.named_parameters()), dict(source.named_parameters())
    unused, compared = set(originals), 0
    for name, weight in weights.items():
        if name.endswith(".weight_scale"):
            continue
        part = next((part for part in _SOURCES if f".{part}" in name), None)
        names = [name.replace(part, source) for source in _SOURCES[part]] if part else [name]
        expected = torch.cat([originals[name].detach() for name in names]).float()
        if weight.dtype == _FP8:
            # Stored transposed, with three bits of fraction, and in steps of 2^-9 near zero.
            scale = weights[f"{name}_scale"].detach()
            same = torch.allclose(weight.float().T * scale, expected, rtol=2**-4, atol=float(scale) * 2**-9)
        else:
            same = torch.equal(weight.float(), expected)
        if not same:
            raise Failure(f"vLLM's {name} does not hold the actor's {', '.join(names)}")
        unused, compared = unused - set(names), compared + 1
    require("the actor's weights that vLLM does not hold", unused, set())
    return compared


def _addresses(model: nn.Module) -> dict[str, int]:
    return {name: tensor.data_ptr() for name, tensor in (*model.named_parameters(), *model.named_buffers())}


@contextmanager
def _started(shape: Shape, quantization: str | None) -> Iterator[_Pair]:
    options = {"enforce_eager": True, "max_model_len": 256, "quantization": quantization}
    settings = EngineSettings("vllm", ROLLOUT, torch.bfloat16, 8, 256, 0.5, sleeps=True, options=options)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with (
        TemporaryDirectory() as folder,
        without_engine_core() as core,
        patch("vllm._custom_ops.scaled_fp8_quant", _to_fp8),
    ):
        write_shape(shape, Path(folder))
        engine = VllmEngine(folder, False, torch.device("cuda"), settings, frozenset([0]))
        config, model = core.vllm_config, _vllm_model(core.vllm_config)
        worker = SimpleNamespace(
            get_model=lambda: model, vllm_config=config, model_config=config.model_config
        )
        core.collective_rpc.side_effect = lambda method, timeout, args, kwargs: [method(worker, *args)]
        policy = Policy(
            AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32)
        )
        optimizer = Optimizer(policy.model, OptimizerSettings((0.9, 0.999), 1e-8, 0.0, 1.0), torch.bfloat16)
        yield _Pair(Learner(policy, optimizer, TokenBudget(), HeadSettings(1.0, 1)), engine, model)


def _vllm_model(config: Any) -> nn.Module:
    """Through vLLM's own loader, which leaves the weights as its kernels want them."""
    from vllm.config import set_current_vllm_config
    from vllm.distributed import parallel_state
    from vllm.model_executor.model_loader import get_model

    config.load_config.device = "cpu"
    with (
        set_current_vllm_config(config),
        patch("torch.accelerator.empty_cache"),
        patch("torch.accelerator.max_memory_allocated", return_value=0),
    ):
        parallel_state.init_distributed_environment(1, 0, "env://", 0, "gloo")
        parallel_state.initialize_model_parallel(1, 1)
        return get_model(vllm_config=config)


def _to_fp8(weight: Tensor, scale: Tensor | None = None, **_: Any) -> tuple[Tensor, Tensor]:
    """In place of vLLM's CUDA kernel."""
    largest = torch.finfo(_FP8).max
    scale = weight.abs().max().float().reshape(1) / largest if scale is None else scale
    return (weight.float() / scale).clamp(-largest, largest).to(_FP8), scale
