"""The settings of the rollout engine and of the reward models' engines, checked against their models."""

import importlib.util
from typing import Any

from transformers import PretrainedConfig

from trainer.base.errors import UserError
from trainer.config.fields import Engine
from trainer.config.keys import ROLLOUT
from trainer.config.schema import Config
from trainer.config.unused import changed_but_unused
from trainer.setup.machine import torch_dtype
from workers.placement.layout import Devices
from workers.runtime.vllm_library import RESERVED_OPTIONS
from workers.settings import EngineSettings

_PASSED_TO_VLLM = ("enforce_eager", "enable_chunked_prefill", "enable_prefix_caching")
_ONLY_FOR_VLLM = (*_PASSED_TO_VLLM, "tensor_model_parallel_size", "engine_kwargs.vllm", "max_model_len")
# vLLM raises a lower temperature to this without failing.
_LOWEST_VLLM_TEMPERATURE = 0.01


def engine_settings(
    config: Config,
    section: str,
    engine: Engine,
    devices: Devices | None,
    model: PretrainedConfig,
    longest: int | None,
) -> EngineSettings:
    """Read one engine's section. `longest` bounds a sequence, if that is known. A server has no `devices`."""
    on_vllm = engine.name == "vllm" and devices is not None
    if on_vllm and devices:
        _check_tensor_parallel(section, engine.tensor_model_parallel_size, devices, model)
    return EngineSettings(
        name=engine.name,
        section=section,
        dtype=torch_dtype(engine.dtype),
        max_sequences=engine.max_num_seqs,
        max_tokens=engine.max_num_batched_tokens,
        # CPU workers share their machine's memory.
        memory_share=engine.gpu_memory_utilization
        / (devices.gpus_per_node if devices and config.trainer.device == "cpu" else 1),
        # On devices of its own, an engine is in nobody's way.
        sleeps=engine.free_cache_engine and devices is not None and devices.section == "trainer",
        tensor_parallel=engine.tensor_model_parallel_size if on_vllm else 1,
        options=_vllm_options(section, engine, longest) if on_vllm else {},
        longest=longest,
    )


def check_vllm_sampling(config: Config) -> None:
    rollout = config.actor_rollout_ref.rollout
    sampled = {ROLLOUT: rollout.temperature}
    if config.validates and rollout.val_kwargs.do_sample:
        sampled[f"{ROLLOUT}.val_kwargs"] = rollout.val_kwargs.temperature
    for section, temperature in sampled.items():
        if 0 < temperature < _LOWEST_VLLM_TEMPERATURE:
            raise UserError(
                f"{section}.temperature={temperature} is below vLLM's lowest, {_LOWEST_VLLM_TEMPERATURE}. "
                f"Raise it, or set {ROLLOUT}.name=torch."
            )


def keys_unused_without_vllm(config: Config) -> list[str]:
    return changed_but_unused(config, (f"{ROLLOUT}.{name}" for name in _ONLY_FOR_VLLM), "only vLLM reads it")


def require_vllm(config: Config) -> None:
    rollout = config.actor_rollout_ref.rollout
    local: dict[str, Engine] = {
        f"{key}.rollout": model.rollout for key, model in config.reward_models.items()
    }
    local |= {} if rollout.server_url else {ROLLOUT: rollout}
    for section, engine in local.items():
        # The driver of a run on another cluster needs no vLLM of its own.
        if engine.name == "vllm" and config.ray_address == "local" and not importlib.util.find_spec("vllm"):
            raise UserError(
                f"{section}.name=vllm, but vLLM is not installed. Install Cohort with its gpu extra, or set "
                f"{section}.name=torch."
            )


def _check_tensor_parallel(section: str, size: int, devices: Devices, model: PretrainedConfig) -> None:
    text = model.get_text_config()
    heads = getattr(text, "num_attention_heads", 0)
    kv_heads = getattr(text, "num_key_value_heads", 0) or heads

    def fits(size: int) -> bool:
        # With more ranks than KV heads, vLLM repeats each on several.
        splits = not heads or (heads % size == 0 and max(kv_heads, size) % min(kv_heads, size) == 0)
        # An engine that spans nodes sends every token over the network, so it must fill them.
        aligned = devices.gpus_per_node % size == 0 or size % devices.gpus_per_node == 0
        return splits and aligned and devices.count % size == 0

    if not fits(size):
        sizes = [size for size in range(1, devices.count + 1) if fits(size)]
        raise UserError(
            f"{section}.tensor_model_parallel_size={size} must divide the {devices.count} workers "
            f"({devices.keys}), stay within a node or fill whole nodes, and split the model's {heads} "
            f"attention heads and {kv_heads} KV heads evenly. Choose from {sizes}."
        )


def _vllm_options(section: str, engine: Engine, longest: int | None) -> dict[str, Any]:
    further = {name: value for name, value in engine.engine_kwargs.vllm.items() if value is not None}
    if taken := sorted(further.keys() & {*RESERVED_OPTIONS, "max_model_len"}):
        raise UserError(f"{section}.engine_kwargs.vllm.{taken[0]} follows from other keys. Remove it.")
    length = engine.max_model_len or longest
    if length and longest and length < longest:
        raise UserError(
            f"{section}.max_model_len={length} cannot hold the longest sequence, of {longest} tokens. "
            "Raise it or leave it out."
        )
    options = {name: getattr(engine, name) for name in _PASSED_TO_VLLM} | {"max_model_len": length}
    if engine.enable_chunked_prefill is False and length:
        # A prompt must then fit into one pass.
        options["max_num_batched_tokens"] = max(engine.max_num_batched_tokens, length)
    return {name: value for name, value in options.items() if value is not None} | further
