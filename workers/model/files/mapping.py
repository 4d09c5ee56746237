"""Load a mixture of experts without reading its experts.

Files hold a tensor for each expert, which transformers joins in memory as it loads. Every rank would
then hold the whole model before it is cut. Here a layer's experts are joined only when asked for.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.initialization import no_init_weights
from transformers.utils import GENERATION_CONFIG_NAME, cached_file

from workers.model.families import family_of, is_builtin
from workers.model.files.loading import SavedModel, load_config, reading
from workers.model.files.weight_files import require_finite, values
from workers.model.layers.experts import expert_modules


def load_mapped(
    auto_class: Any, path: str, trust_remote_code: bool, uses_head: bool = True
) -> PreTrainedModel | None:
    """None where the files are not in the model's usual layout, which transformers then has to sort out."""
    config = load_config(path, trust_remote_code)
    if family_of(config).expert_layout != "separate" or not is_builtin(config):
        return None
    saved = SavedModel(path, trust_remote_code, auto_class, download=True, uses_head=uses_head)
    if not saved.stored or saved.problem():
        return None
    with reading("weights", path) as source, values() as read:
        stored = {name: read(own) for name, own in saved.stored.items()}
        with no_init_weights():
            model = auto_class.from_config(saved.config, dtype=saved.main_dtype())
        if cached_file(source, GENERATION_CONFIG_NAME, _raise_exceptions_for_missing_entries=False):
            model.generation_config = GenerationConfig.from_pretrained(source)
    if any(name in stored for name in model.all_tied_weights_keys):
        return None
    model.tie_weights()
    experts, unused = expert_modules(model), set(stored)
    for name, weight in model.named_parameters():
        owner, _, own_name = name.rpartition(".")
        module = model.get_submodule(owner)
        count = len(weight) * (2 if own_name == "gate_up_proj" else 1) if module in experts else 1
        # Converting the parts' numbers in place of their values tells where each part is in the files.
        numbers = torch.arange(count).view(len(weight) if module in experts else 1, -1, 1)
        places = revert_weight_conversion(model, {name: numbers})
        if len(places) != count or not places.keys() <= stored.keys():
            return None
        unused -= places.keys()
        parts = [stored[key] for key in sorted(places, key=lambda key: int(places[key]))]
        if (sum(map(len, parts)), *parts[0].shape[1:]) != (
            weight.flatten(0, 1) if module in experts else weight
        ).shape:
            return None
        if module in experts:
            module.unread = getattr(module, "unread", {}) | {own_name: _reader(parts, weight.shape)}
        else:
            weight.data = parts[0]
    if unused:
        return None
    with reading("weights", path):
        require_finite(stored)
    return model.eval()


def named_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """As `named_parameters`, with each unread one read in its turn."""
    for name, weight in model.named_parameters():
        owner, _, own_name = name.rpartition(".")
        read = getattr(model.get_submodule(owner), "unread", {}).get(own_name)
        yield name, read() if read else weight


def read_weights(module: nn.Module) -> None:
    for name, read in vars(module).pop("unread", {}).items():
        module.get_parameter(name).data = read()


def _reader(parts: list[Tensor], shape: torch.Size) -> Any:
    # A closure, which a copy of the model shares. It would copy the arguments of a `partial`.
    return lambda: torch.cat(parts).view(shape)
