"""The parts of a transformers model: its language model, and a wrapped model's towers."""

import re
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from workers.model.families import always_reads_images, is_wrapped

# What a wrapped model calls its language model.
_LANGUAGE_MODELS = ("language_model", "text_model")


def body_of(model: PreTrainedModel) -> Any:
    """The model without its output head. Llama 4's `base_model` does not find that."""
    inner = model._modules.get("model")
    return inner if model.base_model is model and isinstance(inner, PreTrainedModel) else model.base_model


def language_model_of(model: PreTrainedModel) -> nn.Module:
    """The embedding and the blocks, without an output head or a tower."""
    part = _wrapped_part(model)
    return body_of(model if part is None else part)


def tower_of(model: PreTrainedModel) -> list[nn.Module]:
    """The encoders of images or audio, with their projections. Empty for a text model."""
    if (language_model := _wrapped_part(model)) is None:
        return []
    others = (language_model, model.get_output_embeddings(), getattr(model, "value_head", None))
    return [part for part in body_of(model).children() if part not in others]


def tower_names(model: PreTrainedModel) -> set[str]:
    """The names of the towers' weights and buffers, with any that the wrapper itself holds for them."""
    if _wrapped_part(model) is None:
        return set()
    modules = {body_of(model), *(module for part in tower_of(model) for module in part.modules())}
    owners = {name for name, module in model.named_modules() if module in modules}
    names = (name for name, _ in (*model.named_parameters(), *model.named_buffers()))
    return {name for name in names if name.rpartition(".")[0] in owners}


def freeze_unused(model: PreTrainedModel) -> PreTrainedModel:
    """Freeze towers that may get no input, which weight decay would shrink. `Vision` thaws its own."""
    if not always_reads_images(model.config):
        unused = tower_names(model)
        for name, weight in model.named_parameters():
            if name in unused:
                weight.requires_grad_(False)
    return model


def text_only_name(name: str) -> str:
    """What a wrapped model's weight is called in the class for its language model alone."""
    return re.sub(rf"\b({'|'.join(_LANGUAGE_MODELS)})\.", "", name, count=1)


def _wrapped_part(model: PreTrainedModel) -> Any:
    """The child that holds a wrapped model's language model, or None for a text model."""
    if not is_wrapped(model.config):
        return None
    children = body_of(model)._modules
    return next((children[name] for name in _LANGUAGE_MODELS if name in children), None)
