"""What a model's files hold beyond the model that transformers builds, so that it is saved as it came.

transformers renames and joins tensors as it loads, drops those that it has no use for, and knows nothing
of the processor beside them.
"""

import copy
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)
from transformers.utils import cached_file

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
# Within a checkpoint's role folder.
_SHAPES, _CARRIED = "tensor_shapes.json", "carried_tensors.safetensors"


@dataclass(frozen=True)
class FileLayout:
    """It holds all that it needs, so a run can save even after the model's own folder is gone."""

    # Of every tensor, by its name in the files. Empty for transformers' usual layout.
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    # Published tensors that the model has no place for, such as layers for multi-token prediction.
    # They are memory-mapped, and saved unchanged.
    carried: Mapping[str, Tensor] = field(default_factory=dict)
    # The content of the processor's files, by their names.
    processor: Mapping[str, bytes] = field(default_factory=dict)

    def __deepcopy__(self, _memo: dict[int, Any]) -> Self:
        return self

    def conversions(self, model: PreTrainedModel) -> list[Any] | None:
        """Those of transformers' conversions that lead from the files to the model. None if unknown."""
        if not self.shapes:
            return None
        rules, wanted = get_model_conversion_mapping(model), model.state_dict()
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        is_transposed = False
        for key in self.shapes.keys() - self.carried.keys():
            name, _ = rename_source_key(key, renamings, converters, model.base_model_prefix, wanted)
            is_transposed |= name == key and name in wanted and self.shapes[key] != wanted[name].shape
        used = [rule for rule in rules if rule.was_used()]
        return _transposing(used) if is_transposed else used

    def write_processor(self, folder: Path) -> None:
        for name, content in self.processor.items():
            (folder / name).write_bytes(content)

    def write(self, role: Path) -> None:
        """Write what an export of a checkpoint needs of it, besides the processor."""
        (role / _SHAPES).write_text(json.dumps(self.shapes))
        if self.carried:
            save_file(dict(self.carried), role / _CARRIED)

    @classmethod
    def read(cls, role: Path) -> Self:
        """A checkpoint without these files is exported in transformers' usual layout."""
        shapes = json.loads((role / _SHAPES).read_bytes()) if (role / _SHAPES).exists() else {}
        carried = load_file(role / _CARRIED) if (role / _CARRIED).exists() else {}
        return cls({name: tuple(shape) for name, shape in shapes.items()}, carried)


def layout_of(model: PreTrainedModel) -> FileLayout:
    """That of the files which the model was loaded from."""
    return getattr(model, "file_layout", None) or FileLayout()


def read_processor(source: str) -> dict[str, bytes]:
    files = (cached_file(source, n, _raise_exceptions_for_missing_entries=False) for n in _PROCESSOR_FILES)
    return {Path(file).name: Path(file).read_bytes() for file in files if file}


def conversions_for_vllm(model: PreTrainedModel) -> list[Any]:
    """A loaded model's own conversions, or else those that lead from published files."""
    if (rules := getattr(model, "_weight_conversions", None)) is None:
        usual = get_model_conversion_mapping(model, add_legacy=False)
        rules = [rule for rule in usual if not isinstance(rule, PrefixChange)]
    return _transposing(rules)


def _transposing(rules: Iterable[Any]) -> list[Any]:
    """Some conversions transpose only a tensor that does not fit the model, and so never on the way out."""
    rules = copy.deepcopy(list(rules))
    for operation in (step for rule in rules for step in getattr(rule, "operations", ())):
        if getattr(operation, "check_dims", False):
            operation.check_dims = False
    return rules
