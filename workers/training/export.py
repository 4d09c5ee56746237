"""Write a checkpoint's policy as a transformers folder, in one process and on the CPU."""

from pathlib import Path
from typing import Any, cast

import torch
from transformers import GenerationConfig, PreTrainedModel

from workers.model import lora
from workers.model.files.checkpoint_reader import SafeReader
from workers.model.files.layout import FileLayout, layout_of
from workers.model.files.loading import load_config, reading
from workers.model.files.mapping import saved_buffers
from workers.model.files.state import DESCRIPTION, blank_model, read_tensors, write_pretrained
from workers.model.rounding import rounded
from workers.ranks import Weights


def export_checkpoint(
    role: Path, folder: Path, compute_dtype: torch.dtype, dtype: torch.dtype, trust_remote_code: bool
) -> None:
    """Round the masters in a checkpoint's role folder as the actor does, and write them in `dtype`."""
    config = load_config(str(role / DESCRIPTION), trust_remote_code)
    model = blank_model(config, torch.float32, trust_remote_code)
    # The config in an earlier version's checkpoint may say that a head of its own is tied.
    saved = SafeReader(role).read_metadata().state_dict_metadata
    if any(f"model.{name}" in saved for name in model.state_dict().keys() - _names(model)):
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        model = blank_model(config, torch.float32, trust_remote_code)
    masters = {name: weight.detach() for name, weight in model.named_parameters()}
    read_tensors({"model": masters | saved_buffers(model)}, role)
    del masters
    with reading("tensor layout", str(role)):
        cast(Any, model).file_layout = FileLayout.read(role)
    weights = ((name, rounded(name, weight, compute_dtype)) for name, weight in _taken(model))
    _write(model, weights, GenerationConfig.from_pretrained(role / DESCRIPTION), folder, dtype)


def export_merged(role: Path, base: PreTrainedModel, folder: Path, dtype: torch.dtype) -> None:
    """The same for a checkpoint that holds only an adapter. `base` is in the actor's precision."""
    path = str(role / lora.ADAPTER)
    lora.add_adapter(base, lora.Lora(lora.read_config(path), path, 0), torch.float32, for_reference=False)
    adapter = {name: weight.detach() for name, weight in base.named_parameters() if weight.requires_grad}
    weights = lora.merged(base, (pair for pair in _taken(base) if pair[0] not in adapter), adapter)
    _write(base, weights, GenerationConfig.from_pretrained(role / DESCRIPTION), folder, dtype)


def export_model(model: PreTrainedModel, folder: Path, dtype: torch.dtype) -> None:
    """Write a loaded model in another precision."""
    _write(model, _taken(model), model.generation_config, folder, dtype)


def _names(model: PreTrainedModel) -> set[str]:
    """A tied weight has only its first."""
    return {name for name, _ in (*model.named_parameters(), *model.named_buffers())}


def _taken(model: PreTrainedModel) -> Weights:
    """The model lets go of each weight in turn, so that there is never a second copy of all."""
    for name, weight in model.named_parameters():
        values, weight.data = weight.data, weight.data.new_empty(0)
        yield name, values


def _write(
    model: PreTrainedModel, weights: Weights, generation: GenerationConfig, folder: Path, dtype: torch.dtype
) -> None:
    blank = blank_model(model.config, dtype, model._auto_class is not None)
    tensors = {name: rounded(name, weight, dtype) for name, weight in weights} | saved_buffers(model)
    write_pretrained(blank, tensors.items(), generation, folder, layout_of(model))
