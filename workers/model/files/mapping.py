"""Load a model for training, and a mixture of experts without reading its experts.

Files hold a tensor for each expert, which transformers joins in memory as it loads. Every rank would
then hold the whole model before it is cut. Here a layer's experts are joined only when asked for.
"""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.initialization import no_init_weights
from transformers.utils import GENERATION_CONFIG_NAME, cached_file

from workers.model.families import is_builtin, model_class
from workers.model.files.loading import SavedModel, load_config, load_model, reading
from workers.model.files.overrides import Overrides
from workers.model.files.weight_files import require_finite, values
from workers.model.layers.experts import expert_modules
from workers.model.parts import freeze_unused


def load_for_training(
    path: str,
    dtype: torch.dtype | Literal["auto"],
    device: torch.device,
    trust_remote_code: bool,
    auto_class: Any = None,
    uses_head: bool = True,
    overrides: Overrides | None = None,
) -> PreTrainedModel:
    """As `load_model`, by default as a policy. With "auto", the weights stay a mapping of their files."""
    config = load_config(path, trust_remote_code, overrides)
    auto_class = auto_class or model_class(config)
    options: dict[str, Any] = {"uses_head": uses_head, "overrides": overrides}
    if dtype == "auto" and is_builtin(config):
        saved = SavedModel(path, trust_remote_code, auto_class, download=True, **options)
        is_mixture = saved.stored and not saved.problem() and saved.fit.joins_experts
        if is_mixture and (model := _load_mapped(auto_class, saved)):
            return model
    # transformers' default kernel leaves out the cap on attention scores without saying so.
    capped = getattr(config.get_text_config(), "attn_logit_softcapping", None) is not None
    options["attn_implementation"] = "eager" if capped else None
    return load_model(
        auto_class, path, dtype=dtype, device=device, trust_remote_code=trust_remote_code, **options
    )


def _load_mapped(auto_class: Any, saved: SavedModel) -> PreTrainedModel | None:
    """None where the files are not in the model's usual layout, which transformers then has to sort out."""
    with reading("weights", saved.path) as source, values() as read:
        stored = {name: read(header) for name, header in saved.stored.items()}
        with no_init_weights():
            model = auto_class.from_config(saved.config, dtype=saved.main_dtype())
        if cached_file(source, GENERATION_CONFIG_NAME, _raise_exceptions_for_missing_entries=False):
            model.generation_config = GenerationConfig.from_pretrained(source)
    if any(name in stored for name in model.all_tied_weights_keys):
        return None
    model.tie_weights()
    model.file_layout = layout = saved.layout()
    model._weight_conversions = layout.conversions(model)
    experts, unused = expert_modules(model), stored.keys() - layout.carried.keys()
    for name, weight in (*model.named_parameters(), *saved_buffers(model).items()):
        owner, _, leaf = name.rpartition(".")
        module = model.get_submodule(owner)
        if placed := saved.fit.placed.get(name):
            unused.discard(placed.name)
            weight.data = stored[placed.name]
        elif module in experts and (keys := _keys_of_experts(model, name, weight, stored)):
            unused -= set(keys)
            reader = _reader([stored[key] for key in keys], weight.shape)
            module.unread = getattr(module, "unread", {}) | {leaf: reader}
        else:
            return None
    if unused:
        return None
    with reading("weights", saved.path):
        require_finite(stored)
    return freeze_unused(model).eval()


def _keys_of_experts(
    model: PreTrainedModel, name: str, weight: Tensor, stored: Mapping[str, Tensor]
) -> list[str] | None:
    """The stored tensors that make up a stack of experts when laid end to end, if there are such."""
    count = len(weight) * (2 if name.endswith("gate_up_proj") else 1)
    # Converting the parts' numbers in place of their values tells where each part is in the files.
    places = revert_weight_conversion(model, {name: torch.arange(count).view(len(weight), -1, 1)})
    if len(places) != count or not places.keys() <= stored.keys():
        return None
    keys = sorted(places, key=lambda key: int(places[key]))
    shape = (sum(len(stored[key]) for key in keys), *stored[keys[0]].shape[1:])
    return keys if shape == weight.flatten(0, 1).shape else None


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The buffers that belong to a model's weights, as opposed to those that it computes when built."""
    saved = model.state_dict().keys()
    return {name: buffer for name, buffer in model.named_buffers() if name in saved}


def named_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """As `named_parameters`, with each unread one read in its turn."""
    for name, weight in model.named_parameters():
        owner, _, leaf = name.rpartition(".")
        read = getattr(model.get_submodule(owner), "unread", {}).get(leaf)
        yield name, read() if read else weight


def read_weights(module: nn.Module) -> None:
    for name, read in vars(module).pop("unread", {}).items():
        module.get_parameter(name).data = read()


def _reader(parts: list[Tensor], shape: torch.Size) -> Any:
    # A closure, which a copy of the model shares. It would copy the arguments of a `partial`.
    return lambda: torch.cat(parts).view(shape)
