"""Load a model for training, and a mixture of experts without reading its experts.

Files hold a tensor for each expert, which transformers joins in memory as it loads. Every rank would
then hold the whole model before it is cut. Here a layer's experts are joined only when asked for.
"""

from collections.abc import Iterator
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.initialization import no_init_weights
from transformers.utils import GENERATION_CONFIG_NAME, cached_file

from workers.model.families import family_of, is_builtin, model_class
from workers.model.files.loading import SavedModel, load_config, load_model, reading
from workers.model.files.weight_files import require_finite, values
from workers.model.layers.experts import expert_modules


def load_for_training(
    path: str,
    dtype: torch.dtype | Literal["auto"],
    device: torch.device,
    trust_remote_code: bool,
    auto_class: Any = None,
    uses_head: bool = True,
) -> PreTrainedModel:
    """As `load_model`, by default as a policy. With "auto", the weights stay a mapping of their files."""
    config = load_config(path, trust_remote_code)
    auto_class = auto_class or model_class(config)
    if dtype == "auto" and family_of(config).expert_layout == "separate" and is_builtin(config):
        saved = SavedModel(path, trust_remote_code, auto_class, download=True, uses_head=uses_head)
        if saved.stored and not saved.problem() and (model := _load_mapped(auto_class, saved)):
            return model
    # transformers' default kernel leaves out the cap on attention scores without saying so.
    capped = getattr(config.get_text_config(), "attn_logit_softcapping", None) is not None
    options: Any = {"uses_head": uses_head, "attn_implementation": "eager" if capped else None}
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
    experts, unused = expert_modules(model), set(stored)
    for name, weight in model.named_parameters():
        owner, _, leaf = name.rpartition(".")
        module = model.get_submodule(owner)
        count = len(weight) * (2 if leaf == "gate_up_proj" else 1) if module in experts else 1
        # Converting the parts' numbers in place of their values tells where each part is in the files.
        numbers = torch.arange(count).view(len(weight) if module in experts else 1, -1, 1)
        places = revert_weight_conversion(model, {name: numbers})
        if len(places) != count or not places.keys() <= stored.keys():
            return None
        unused -= places.keys()
        parts = [stored[key] for key in sorted(places, key=lambda key: int(places[key]))]
        joined = weight.flatten(0, 1) if module in experts else weight
        if (sum(map(len, parts)), *parts[0].shape[1:]) != joined.shape:
            return None
        if module in experts:
            module.unread = getattr(module, "unread", {}) | {leaf: _reader(parts, weight.shape)}
        else:
            weight.data = parts[0]
    if unused:
        return None
    with reading("weights", saved.path):
        require_finite(stored)
    return model.eval()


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
