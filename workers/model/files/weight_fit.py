"""Whether the tensors in a model's files are those that its config describes, by their names and shapes.

transformers drops a tensor that it has no place for, and draws one that it does not find.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

from workers.model.families import has_known_files
from workers.model.files.weight_files import Stored, is_copy, values

# What compiling, checkpointing, FSDP, DDP, PEFT and TRL's value head add to a name, in the order of removal.
_WRAPPERS = (
    *(r"_orig_mod\.", r"_checkpoint_wrapped_module\.", r"_fsdp_wrapped_module\."),
    *(r"^module\.", r"^pretrained_model\.", r"^base_model\.model\."),
)
_ADAPTER = r"\.(lora_(embedding_)?[AB]|base_layer|modules_to_save|original_module)(\.|$)"
_QUANTISED = r"\.(qweight|qzeros|scales|weight_packed|weight_scale\w*|absmax|quant_state\..*|SCB)$"
# Earlier versions of transformers saved these, which a model computes.
_COMPUTED = (
    r"(inv_freq|(cos|sin)_cached|position_ids|causal_mask|masked_bias|\.(attn|attention)\.bias|_extra_state)$"
)
# Layers that predict further tokens, for speculative decoding. Some models number them on from the last.
_DRAFTING = r"(^|[._])mtp|\.(eh_proj|enorm|hnorm|shared_head)\."
_DRAFT_LAYER_KEYS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


def unwrapping(names: Iterable[str]) -> dict[str, str]:
    """As `key_mapping`, for transformers."""
    names, mapping = list(names), {}
    for pattern in _WRAPPERS:
        if (bare := [re.sub(pattern, "", name, count=1) for name in names]) != names:
            names, mapping[pattern] = bare, ""
    return mapping


def config_changes(
    meta_model: PreTrainedModel, stored: Mapping[str, Stored], uses_head: bool
) -> dict[str, Any]:
    """Where the embedding and the head leave no doubt that the config is out of date."""
    names = {module: f"{name}.weight" for name, module in meta_model.named_modules()}
    outside_layers = {name: tensor for name, tensor in stored.items() if not re.search(r"\.\d+\.", name)}
    placed = Fit(meta_model, outside_layers).placed
    table, head_layer = _embedding(meta_model), meta_model.get_output_embeddings()
    embedding, head = (placed.get(names.get(module, "")) for module in (table, head_layer))
    changes: dict[str, Any] = {}
    if names.get(head_layer) in _ties(meta_model):
        if embedding and head and not is_copy(head, embedding):
            changes["tie_word_embeddings"] = False
    elif head_layer is not None and not head and not uses_head:
        changes["tie_word_embeddings"] = True
    rows = {tensor.shape[0] for tensor in (embedding, head) if tensor and tensor.shape}
    vocabulary = getattr(meta_model.config.get_text_config(), "vocab_size", None)
    if table is not None and len(rows) == 1 and len(table.weight) == vocabulary not in rows:
        changes["vocab_size"] = rows.pop()
    return changes


class Fit:
    """Each stored tensor, in the place that transformers would give it."""

    def __init__(self, meta_model: PreTrainedModel, stored: Mapping[str, Stored]) -> None:
        self._meta_model, self._stored, self._wanted = meta_model, stored, meta_model.state_dict()
        # By their names in the model: those that are taken as they are, and those that have no place.
        self.placed: dict[str, Stored] = {}
        self._spare: dict[str, Stored] = {}
        # The parts of each stack of experts, and the weights that come about in any other way.
        self._stacked: dict[str, list[Stored]] = defaultdict(list)
        self._converted: set[str] = set()
        rules = get_model_conversion_mapping(meta_model, unwrapping(stored))
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        for key, tensor in sorted(stored.items()):
            name, pattern = rename_source_key(
                key, renamings, converters, meta_model.base_model_prefix, self._wanted
            )
            if name not in self._wanted and key in self._wanted:
                name, pattern = key, None
            if name not in self._wanted:
                self._spare[name] = tensor
            elif pattern is None:
                self.placed[name] = tensor
            else:
                targets, steps = by_pattern[pattern].target_patterns, by_pattern[pattern].operations
                self._converted.update(name.replace(targets[0], target) for target in targets)
                if len(targets) == 1 and any(isinstance(step, MergeModulelist) for step in steps):
                    self._stacked[name].append(tensor)

    @property
    def joins_experts(self) -> bool:
        """Whether the files hold a tensor for each expert, which the model stacks."""
        return bool(self._stacked)

    def problem(self) -> str | None:
        """The rest of a sentence that begins with the model's path."""
        return self._other_kind() or self._missing() or self._misshapen() or self._dropped()

    def unused(self) -> list[str]:
        """Tensors that the model's results do not depend on, such as a value head or a vision tower."""
        return [name for name in self._spare_weights() if not self._is_expected(name)]

    def carried(self) -> list[Stored]:
        """Tensors that transformers expects in published files and drops, such as Qwen3.5's `mtp.*`."""
        return [self._spare[name] for name in self._spare_weights() if self._is_expected(name)]

    def _spare_weights(self) -> list[str]:
        buffers = {name for name, _ in self._meta_model.named_buffers()}
        return [name for name in self._spare if name not in buffers and not re.search(_COMPUTED, name)]

    def _is_expected(self, name: str) -> bool:
        return _matches(getattr(self._meta_model, "_keys_to_ignore_on_load_unexpected", None) or (), name)

    def tie_head(self, model: PreTrainedModel) -> None:
        """transformers leaves a head untied if the files have it as a rounded copy of the embedding."""
        head = model.get_output_embeddings()
        for name, source in _ties(self._meta_model).items():
            is_untied = name not in _ties(model) and model.get_submodule(name.rpartition(".")[0]) is head
            copy, original = self.placed.get(name), self.placed.get(source)
            if is_untied and copy and original and is_copy(copy, original):
                head.weight = model.get_parameter(source)
                model.all_tied_weights_keys[name] = source

    def _other_kind(self) -> str | None:
        if name := next((name for name in self._spare if re.search(_ADAPTER, name)), None):
            return (
                f"was saved with PEFT's layers still in it, such as {self._spare[name].name}. Save the "
                "result of merge_and_unload(), or give the base model and its adapter apart."
            )
        parameters = dict(self._meta_model.named_parameters())
        weights = [tensor for name, tensor in self.placed.items() if name in parameters]
        weights += [tensor for parts in self._stacked.values() for tensor in parts]
        quantised = [tensor for name, tensor in self._spare.items() if re.search(_QUANTISED, name)]
        quantised += [tensor for tensor in weights if not (tensor.dtype and tensor.dtype.is_floating_point)]
        quantised += [tensor for tensor in weights if tensor.dtype and tensor.dtype.itemsize == 1]
        if quantised:
            return f"is quantised, as its tensor {quantised[0].name} shows. Give the model's full weights."
        return None

    def _missing(self) -> str | None:
        meta_model, ties = self._meta_model, _ties(self._meta_model)
        # Any one of the names of a tied weight will do.
        present = {ties.get(name, name) for name in (*self.placed, *self._converted)}
        optional = getattr(meta_model, "_keys_to_ignore_on_load_missing", None) or ()
        missing = sorted(
            n for n in self._wanted if ties.get(n, n) not in present and not _matches(optional, n)
        )
        if not missing:
            return None
        lack = f"lacks {len(missing)} of the weights of a {type(meta_model).__name__}, such as {missing[0]}"
        owners = {meta_model.get_submodule(name.rpartition(".")[0]) for name in missing}
        if owners == {meta_model.get_output_embeddings()}:
            return (
                f"{lack}. It was saved without its output head. If the head is the embedding, set "
                "tie_word_embeddings to true in its config.json. If not, give the model with its head."
            )
        unused = self.unused()
        hint = f", and holds {len(unused)} others, such as {self._spare[unused[0]].name}" if unused else ""
        return f"{lack}{hint}. Give a checkpoint that was trained as that kind of model."

    def _misshapen(self) -> str | None:
        advice = "Give the config.json that was saved with these weights."
        for name, tensor in self.placed.items():
            if tensor.shape != (shape := tuple(self._wanted[name].shape)):
                if tensor.shape == (0,):
                    return (
                        f"holds no values for {tensor.name}, as when a model is saved under ZeRO-3 or FSDP "
                        "without gathering its weights. Save it again."
                    )
                held = f"holds {tensor.name} as {list(tensor.shape)}"
                return f"{held}, but its config makes it {list(shape)}. {advice}"
        for name, parts in self._stacked.items():
            if sum(math.prod(tensor.shape) for tensor in parts) != self._wanted[name].numel():
                shape = tuple(self._wanted[name].shape)
                return f"holds experts that do not make up {name}, of {list(shape)} by its config. {advice}"
        return None

    def _dropped(self) -> str | None:
        inside = {name: self._spare[name] for name in self.unused() if self._is_inside(name)}
        drafts = {_layer_of(name) for name in inside if re.search(_DRAFTING, name)} - {""}
        drafts = {layer for layer in drafts if self._nearest(layer)[1]}
        with values() as read:
            for name, tensor in inside.items():
                if _layer_of(name) not in drafts and not (name.endswith(".bias") and not read(tensor).any()):
                    return (
                        f"holds {tensor.name}, for which its config has no place, so the model would run "
                        "without it. Correct its config.json (the model type, the number of layers or a "
                        "bias setting), or save the model without what it does not use."
                    )
        return None

    def _is_inside(self, name: str) -> bool:
        """Whether the tensor took part in the results of the model that was saved."""
        module, rest = self._nearest(name)
        if isinstance(module, nn.ModuleList):
            config = self._meta_model.config.get_text_config()
            drafts = max(getattr(config, key, 0) or 0 for key in _DRAFT_LAYER_KEYS)
            return rest[0].isdigit() and int(rest[0]) >= len(module) + drafts
        if len(rest) == 1 and getattr(module, "weight", None) is not None:
            return True
        # Of other families, published files have parts in their layers that transformers rightly drops.
        is_known = has_known_files(self._meta_model.config)
        return is_known and not self._nearest(_layer_of(name))[1]

    def _nearest(self, name: str) -> tuple[nn.Module, list[str]]:
        """The deepest module on the way to a name, and the rest of the way."""
        module: nn.Module = self._meta_model
        parts, prefix = name.split("."), self._meta_model.base_model_prefix
        if parts[0] not in module._modules:
            # A file may have the names of the base model alone, or the other way round.
            module, parts = self._meta_model.base_model, parts[parts[0] == prefix :]
        while parts and (child := module._modules.get(parts[0])) is not None:
            module, parts = child, parts[1:]
        return module, parts


def _layer_of(name: str) -> str:
    match = re.match(r".*?\.\d+(?=\.)", name)
    return match.group() if match else ""


def _matches(patterns: Iterable[str], name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)


def _ties(meta_model: PreTrainedModel) -> dict[str, str]:
    return getattr(meta_model, "all_tied_weights_keys", {})


def _embedding(meta_model: PreTrainedModel) -> Any:
    try:
        table = meta_model.get_input_embeddings()
    except NotImplementedError:
        return None
    return table if isinstance(table, nn.Embedding) else None
