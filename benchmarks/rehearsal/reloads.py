"""Sync an actor's weights into vLLM's own model classes, built for an H100 but held on the CPU."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock, patch

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import AutoConfig

from benchmarks.rehearsal.checks import Failure, require
from benchmarks.rehearsal.fake_h100 import without_engine_core
from benchmarks.rehearsal.shapes import Shape, decoder, write_shape
from trainer.config.keys import ROLLOUT
from workers.model.families import model_class
from workers.model.files.mapping import saved_buffers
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
_TEXT = decoder("", **_SMALL) | {"pad_token_id": 0, "bos_token_id": 0}
del _TEXT["model_type"], _TEXT["architectures"]
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_DELTA_NET = _TEXT | _HYBRID | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
_QWEN_EXPERTS = _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 128}
_BIASED_ROUTER = _EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1}
_TOWER = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = {"hidden_size": 64, "intermediate_size": 64, "depth": 1, "num_heads": 2, "out_hidden_size": 256}
# vLLM reorders, joins or transforms these models' tensors in too many ways to list. By their types.
CONVERTED_MODELS: dict[str, Shape] = {
    "qwen3_5": {"text_config": _DELTA_NET, "vision_config": _QWEN_TOWER},
    "qwen3_5_moe": {"text_config": _DELTA_NET | _QWEN_EXPERTS, "vision_config": _QWEN_TOWER},
    "qwen3_next": _DELTA_NET | _QWEN_EXPERTS,
    "granitemoehybrid": _TEXT | _HYBRID | {"mamba_n_heads": 8, "num_local_experts": 4},
    "nemotron_h": {name: size for name, size in _TEXT.items() if name != "num_hidden_layers"}
    | _BIASED_ROUTER
    | {"layers_block_type": ["linear_attention", "moe", "full_attention"], "mamba_num_heads": 8}
    | {"moe_shared_expert_intermediate_size": 128},
    "mistral3": {
        "text_config": _TEXT | {"model_type": "mistral", "sliding_window": None},
        "vision_config": _TOWER | {"model_type": "pixtral", "head_dim": 32},
        "tie_word_embeddings": False,
    },
    "gemma3": {"text_config": _TEXT | {"tie_word_embeddings": True}, "vision_config": _TOWER},
    "gemma4": {
        "text_config": _TEXT
        | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
        | {"num_kv_shared_layers": 2, "vocab_size_per_layer_input": 512, "tie_word_embeddings": True},
        "vision_config": _TOWER | {"num_key_value_heads": 2, "position_embedding_size": 16},
    },
    "llama4": {
        "text_config": _TEXT | {"intermediate_size_mlp": 384, "num_local_experts": 4},
        "vision_config": _TOWER | {"projector_input_dim": 64, "projector_output_dim": 64},
    },
    "gpt_oss": _TEXT | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "glm4_moe": _TEXT | _BIASED_ROUTER,
    "deepseek_v3": _TEXT
    | _BIASED_ROUTER
    | {"first_k_dense_replace": 1, "num_key_value_heads": 4, "q_lora_rank": 128}
    | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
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
    # vLLM's own, and the mock of its engine core.
    model: nn.Module
    config: Any
    core: Any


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


def reload_as_loaded(model_type: str) -> str:
    """Compare the model after each sync with one that vLLM's own loader reads from the actor's export."""
    with _started({"model_type": model_type, **CONVERTED_MODELS[model_type]}, None) as pair:
        addresses, weights = _addresses(pair.model), LearnerWeights(pair.actor)
        for version in (1, 2):
            for tensor in (*pair.actor.optimizer.masters, *saved_buffers(pair.actor.policy.model).values()):
                tensor.detach().normal_()
            pair.actor.optimizer.publish()
            for weight in pair.model.parameters():
                weight.data.fill_(torch.nan)
            pair.engine.load_weights(weights.merged(torch.bfloat16), version)
            with TemporaryDirectory() as export:
                weights.save_pretrained(Path(export), torch.bfloat16)
                expected = _tensors(_load_from(export, pair.config))
            synced = _tensors(pair.model)
            require("the tensors' names", synced.keys(), expected.keys())
            stale = [name for name, tensor in synced.items() if not torch.equal(tensor, expected[name])]
            require("the tensors that differ from the export's", stale, [])
            require("the tensors' addresses", _addresses(pair.model), addresses)
        require("the resets of the prefix cache", pair.core.reset_prefix_cache.call_count, 2)
    return f"{type(pair.model).__name__} equals its export in {len(synced)} tensors, and none moved"


def _load_from(folder: str, config: Any) -> nn.Module:
    config = copy.copy(config)
    config.model_config, config.load_config = copy.copy(config.model_config), copy.copy(config.load_config)
    config.model_config.model, config.load_config.load_format = folder, "safetensors"
    # Layers register here by name, and a second model has the same names.
    config.compilation_config = copy.copy(config.compilation_config)
    config.compilation_config.static_forward_context = {}
    return _vllm_model(config)


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    """With those that vLLM derives from the weights and keeps as plain attributes, which could go stale."""
    derived = {
        f"{owner}.{name}": value
        for owner, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, Tensor) and not value.is_meta
    }
    return dict(model.named_parameters()) | dict(model.named_buffers()) | derived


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
        # Some layers make these as they are built, for their forward pass.
        patch.multiple("torch.cuda", Stream=MagicMock(), Event=MagicMock()),
        patch("vllm.platforms.cuda.NonNvmlCudaPlatform.current_device", lambda _: "cpu", create=True),
    ):
        write_shape(shape, Path(folder))
        source = AutoConfig.from_pretrained(folder)
        policy = Policy(model_class(source).from_config(source, dtype=torch.float32))
        engine = VllmEngine(folder, False, torch.device("cuda"), settings, frozenset([0]))
        _start_groups(config := core.vllm_config)
        model = _vllm_model(config)
        worker = SimpleNamespace(
            get_model=lambda: model, vllm_config=config, model_config=config.model_config
        )
        core.collective_rpc.side_effect = lambda method, timeout, args, kwargs: [method(worker, *args)]
        optimizer = Optimizer(policy.model, OptimizerSettings((0.9, 0.999), 1e-8, 0.0, 1.0), torch.bfloat16)
        yield _Pair(
            Learner(policy, optimizer, TokenBudget(), HeadSettings(1.0, 1)), engine, model, config, core
        )


def _start_groups(config: Any) -> None:
    from vllm.config import set_current_vllm_config
    from vllm.distributed import parallel_state

    with set_current_vllm_config(config):
        parallel_state.init_distributed_environment(1, 0, "env://", 0, "gloo")
        parallel_state.initialize_model_parallel(1, 1)


def _vllm_model(config: Any) -> nn.Module:
    """Through vLLM's own loader, which leaves the weights as its kernels want them."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model

    config.load_config.device = "cpu"
    with (
        set_current_vllm_config(config),
        patch("torch.accelerator.empty_cache"),
        patch("torch.accelerator.max_memory_allocated", return_value=0),
    ):
        return get_model(vllm_config=config)


def _to_fp8(weight: Tensor, scale: Tensor | None = None, **_: Any) -> tuple[Tensor, Tensor]:
    """In place of vLLM's CUDA kernel."""
    largest = torch.finfo(_FP8).max
    scale = weight.abs().max().float().reshape(1) / largest if scale is None else scale
    return (weight.float() / scale).clamp(-largest, largest).to(_FP8), scale
