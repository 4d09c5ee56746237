"""LoRA through PEFT: adapters in a model's own layers, merged weights, and adapter folders."""

from __future__ import annotations

import copy
import math
import re
import warnings
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import MethodType
from typing import TYPE_CHECKING, Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from workers.errors import WorkerError
from workers.model.families import has_text_only_class
from workers.model.files.loading import reading
from workers.model.files.weight_files import require_finite
from workers.model.layers.experts import has_experts
from workers.model.parts import text_only_name, tower_of
from workers.native.matmul import FastLinear, add_low_rank
from workers.ranks import Weights
from workers.settings import Lora

# PEFT takes seconds to import, which a run without LoRA should not have to wait for.
if TYPE_CHECKING:
    from peft import LoraConfig

# Within a checkpoint's role folder or a final model: the adapter alone, as PEFT saves it.
ADAPTER = "lora_adapter"
_TRAINED, _FROZEN = "default", "reference"
_KEYS = "actor_rollout_ref.model"
# PEFT refuses an adapter on their `out_proj`, which Mamba's fused kernel would pass by.
_MAMBA_TYPES = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
# An adapter with one of these is more than a low-rank term on a linear layer.
_OTHER_METHODS = (
    "use_dora lora_bias modules_to_save trainable_token_indices target_parameters layer_replication "
    "alora_invocation_tokens use_qalora use_bdlora arrow_config kasa_config velora_config monteclora_config"
)


def default_targets(model: PreTrainedModel, has_frozen_tower: bool) -> str | list[str]:
    """What `all-linear` means for this model. PEFT's own reading would take in experts and routers."""
    is_mamba = model.config.model_type in _MAMBA_TYPES
    if not (is_mamba or has_experts(model)):
        return "all-linear"
    left_out = {model.get_output_embeddings()}
    if has_frozen_tower:
        left_out |= {part for whole in tower_of(model) for part in whole.modules()}
    # With its parent's name, or PEFT would take a shared expert's `gate_proj` for the fused experts' too.
    names = {
        ".".join(name.split(".")[-2:])
        for name, part in model.named_modules()
        if type(part) in (nn.Linear, FastLinear) and part not in left_out
    }
    # LongCat reads this layer's weight directly, which would leave its adapter out.
    names.discard("router.classifier")
    if model.config.model_type == "laguna":
        # PEFT renames these twice, and would load the adapter without them.
        names = {name for name in names if not name.startswith("shared_experts.")}
    return sorted(name for name in names if not (is_mamba and name.endswith(".out_proj")))


def new_config(rank: int, alpha: float, targets: Any, excluded: Any) -> LoraConfig:
    from peft import LoraConfig

    return LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=int(alpha) if alpha == int(alpha) else alpha,  # type: ignore[arg-type]
        target_modules=targets,
        exclude_modules=excluded,
    )


def read_config(path: str) -> LoraConfig:
    from peft import LoraConfig, PeftConfig

    with reading("adapter", path) as source:
        config = PeftConfig.from_pretrained(source)
    if not isinstance(config, LoraConfig):
        raise WorkerError(f"{path} is a {type(config).__name__} adapter. Only LoRA adapters are supported.")
    other = [name for name in _OTHER_METHODS.split() if getattr(config, name, None)]
    other += ["bias"] if config.bias != "none" else []
    # These take their adapter out of the base weights, so it fits only a base that has been changed.
    if str(config.init_lora_weights).startswith(("pissa", "olora", "corda", "loftq", "lora_ga")):
        other.append("init_lora_weights")
    if other:
        raise WorkerError(f"The adapter {path} uses {other[0]}. Only plain LoRA adapters are supported.")
    if not config.lora_alpha:
        raise WorkerError(
            f"The adapter {path} has lora_alpha=0, as verl's merger writes it, and so would change nothing. "
            "Put the value that it was trained with into its adapter_config.json."
        )
    config.inference_mode, config.init_lora_weights = False, True
    return config


def add_layers(model: PreTrainedModel, config: LoraConfig, adapter: str = _TRAINED) -> None:
    """Wrap the target layers. It also works on the meta device, as a check."""
    from peft import inject_adapter_in_model
    from peft.tuners.lora import Linear

    targets = config.target_modules
    shown = targets if isinstance(targets, str) else f"[{','.join(sorted(targets or ()))}]"
    advice = f"Set {_KEYS}.target_modules to a list from: {', '.join(_linear_layer_names(model))}."
    inside = {
        id(module) for module in model.base_model.modules() if module is not model.get_output_embeddings()
    }
    linear = [
        f".{name}".removesuffix(".base_layer") for name, part in model.named_modules() if _is_linear(part)
    ]
    config = copy.deepcopy(config)
    config.fan_in_fan_out = any(type(module).__name__ == "Conv1D" for module in model.modules())
    try:
        # PEFT draws first values from the global generator.
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Already found a `peft_config`")
            inject_adapter_in_model(config, model, adapter)
    except (ValueError, re.error) as error:
        cause = str(error).partition("\n")[0][:200]
        raise WorkerError(f"LoRA cannot be put on {shown}: {cause} {advice}") from None
    layers = _layers(model.eval())
    for name, layer in layers.items():
        # The output head's weight is read directly, which would leave its adapter out.
        if not isinstance(layer, Linear) or id(layer.get_base_layer()) not in inside:
            raise WorkerError(f"LoRA goes only on linear layers in a model's blocks, not on {name}. {advice}")
        if isinstance(layer.base_layer, nn.Linear):
            layer.forward = MethodType(_adapted, layer)  # type: ignore[method-assign]
    for target in [] if isinstance(targets, str) else sorted(targets or ()):
        if not any(name.endswith(f".{target}") for name in linear):
            raise WorkerError(f"The LoRA target {target} matches no layer. {advice}")


def add_adapter(model: PreTrainedModel, lora: Lora, dtype: torch.dtype, *, for_reference: bool) -> None:
    """Add an adapter and freeze the rest. With `for_reference`, a starting adapter gets a frozen copy."""
    add_layers(model, lora.config)
    trained = {name: weight for name, weight in model.named_parameters() if _is_part(name, _TRAINED)}
    # PEFT's first values pass through the base's precision, which depends on how the model was loaded.
    values = _read_weights(lora.start, trained) if lora.start else _draw_weights(trained, lora.seed)
    if lora.start and for_reference:
        add_layers(model, lora.config, _FROZEN)
        _activate(model, [_TRAINED])
    for name, weight in model.named_parameters():
        weight.requires_grad_(name in trained)
        if (value := values.get(name.replace(f".{_FROZEN}.", f".{_TRAINED}."))) is not None:
            weight.data = value.to(weight.device, dtype, copy=True)


def _adapted(layer: Any, inputs: Tensor) -> Tensor:
    """PEFT's result in evaluation mode, with the adapter's term added in place."""
    rows = inputs.flatten(0, -2)
    output = layer.base_layer(rows)
    for name in layer.active_adapters:
        if name in layer.lora_A:
            down, up = layer.lora_A[name].weight, layer.lora_B[name].weight
            output = add_low_rank(output, rows, down, up, layer.scaling[name])
    return output.unflatten(0, inputs.shape[:-1])


def describe_adapter(model: PreTrainedModel, lora: Lora) -> str:
    """Fingerprint the adapter's settings and starting weights, for resuming. Call it before any training."""
    # Stored runs hold some wrapped models without their towers, and so under other names.
    checksum, is_renamed = 0, has_text_only_class(model.config)
    for name, layer in _layers(model).items():
        name = text_only_name(name) if is_renamed else name
        settings = f"{name} {layer.r[_TRAINED]} {float(layer.scaling[_TRAINED])}"
        checksum = zlib.crc32(settings.encode(), checksum)
        for part in (layer.lora_A, layer.lora_B) if lora.start else ():
            checksum = zlib.crc32(part[_TRAINED].weight.detach().bfloat16().float().cpu().numpy(), checksum)
    return f"{checksum:08x}"


@contextmanager
def as_reference(model: PreTrainedModel) -> Iterator[None]:
    """Run the model as the reference: with the frozen copy of its starting adapter, or with none."""
    _activate(model, [_FROZEN])
    try:
        yield
    finally:
        _activate(model, [_TRAINED])


def is_adapter_weight(name: str) -> bool:
    return _is_part(name, _TRAINED) or _is_part(name, _FROZEN)


def merged(model: PreTrainedModel, base: Weights, adapter: Mapping[str, Tensor]) -> Weights:
    """The base weights by their plain names, with the adapter added in float32. The model stays as it is."""
    layers = _layers(model)
    for name, weight in base:
        name = name.replace(".base_layer.", ".")
        if (module := name.removesuffix(".weight")) in layers:
            down, up = (adapter[f"{module}.lora_{part}.{_TRAINED}.weight"].float() for part in "AB")
            factors = (down.T, up.T) if layers[module].fan_in_fan_out else (up, down)
            weight = torch.addmm(weight.float(), *factors, alpha=layers[module].scaling[_TRAINED])
        yield name, weight


def write_adapter(model: PreTrainedModel, adapter: Mapping[str, Tensor], folder: Path) -> None:
    config = copy.deepcopy(model.peft_config[_TRAINED])
    config.base_model_name_or_path, config.inference_mode = model.name_or_path, True
    config.save_pretrained(str(folder))
    tensors = {_saved_name(name): weight.cpu().clone() for name, weight in adapter.items()}
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})


def _linear_layer_names(model: PreTrainedModel) -> list[str]:
    modules = model.base_model.named_modules()
    return sorted({name.rpartition(".")[2] for name, module in modules if _is_linear(module)})


def _layers(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"


def _is_part(name: str, adapter: str) -> bool:
    return name.endswith((f".lora_A.{adapter}.weight", f".lora_B.{adapter}.weight"))


def _activate(model: nn.Module, adapters: list[str]) -> None:
    # PEFT's own switch also changes which weights train, which FSDP reads once and keeps.
    for layer in _layers(model).values():
        layer._active_adapter = adapters


def _saved_name(name: str) -> str:
    return f"base_model.model.{name.replace(f'.{_TRAINED}.', '.')}"


def _draw_weights(wanted: Mapping[str, Tensor], seed: int) -> dict[str, Tensor]:
    """As PEFT does: the first factor like a new linear layer, and the second zero."""
    generator = torch.Generator().manual_seed(seed)
    values = {name: torch.zeros(weight.shape) for name, weight in wanted.items()}
    for name, value in values.items():
        if ".lora_A." in name:
            nn.init.kaiming_uniform_(value, a=math.sqrt(5), generator=generator)
    return values


def _read_weights(path: str, wanted: Mapping[str, Tensor]) -> dict[str, Tensor]:
    from peft import load_peft_weights

    with reading("adapter", path) as source:
        saved = load_peft_weights(source, device="cpu")
    # The adapter may have been made for a wrapped model's language model alone.
    whole = {text_only_name(_saved_name(name)): _saved_name(name) for name in wanted}
    saved = {whole.get(name, name): weight for name, weight in saved.items()}
    shapes = {name: tuple(weight.shape) for name, weight in saved.items()}
    expected = {_saved_name(name): tuple(weight.shape) for name, weight in wanted.items()}
    if differing := sorted(set(shapes.items()) ^ set(expected.items())):
        raise WorkerError(
            f"The adapter {path} does not fit the model, at {differing[0][0]}. "
            f"Set {_KEYS}.path to the model that it was trained on."
        )
    with reading("adapter", path):
        require_finite(saved)
    return {name: saved[_saved_name(name)] for name in wanted}
