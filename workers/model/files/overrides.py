"""Apply `override_config`: fields of a model's config that a run sets in place of those in config.json."""

import copy
import difflib
from collections.abc import Collection, Mapping
from typing import Any

from transformers import PretrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, RopeParameters

from workers.errors import WorkerError

Overrides = Mapping[str, Any]

_ROPE_FIELDS = {*RopeParameters.__annotations__, "mscale", "mscale_all_dim", "truncate"}
# Other keys decide these, or they say which class reads the config.
_FIXED = ("model_type", "architectures", "auto_map", "dtype", "torch_dtype", "quantization_config")


def apply_overrides(config: PretrainedConfig, overrides: Overrides, path: str) -> dict[str, Any]:
    """Set the fields in place, and return their new values, nested and named as in a config.json.

    As in verl, a mapping changes only the fields that it names. Unlike there, an unknown field is refused.
    """
    try:
        changed = _apply(config, overrides, "")
        if changed:
            # The saved config must load again.
            type(config).from_dict(config.to_dict())
    except Exception as error:  # A config's validators raise many kinds.
        cause = " ".join(str(error).split())[:400]
        raise WorkerError(f"override_config does not fit {path}: {cause}") from None
    return changed


def _apply(config: PretrainedConfig, overrides: Overrides, prefix: str) -> dict[str, Any]:
    changed: dict[str, Any] = {}
    for given, value in overrides.items():
        name = config.attribute_map.get(given, given)
        if name in _FIXED:
            raise ValueError(f"{prefix}{name} cannot be overridden. Remove it.")
        if name in ("rope_scaling", "rope_theta", "rope_parameters") and hasattr(config, "rope_parameters"):
            name, value = "rope_parameters", _rope(config.rope_parameters or {}, name, value, prefix)
        else:
            _require_known(name, _fields(config), prefix)
            if isinstance(part := getattr(config, name), PretrainedConfig):
                if not isinstance(value, Mapping):
                    raise ValueError(f"{prefix}{name} is a section and takes no value. Set a field in it.")
                changed[name] = _apply(part, value, f"{prefix}{name}.")
                continue
            if isinstance(part, dict) and isinstance(value, Mapping):
                value = part | dict(value)
        setattr(config, name, copy.deepcopy(value))
        if name == "rope_parameters":
            config.standardize_rope_params()
        changed[name] = getattr(config, name)
    return changed


def _fields(config: PretrainedConfig) -> list[str]:
    """With those of its text config, which a user of a wrapped model most likely meant."""
    text = config.get_text_config()
    inner = () if text is config else (f"text_config.{name}" for name in text.to_dict())
    return [*config.to_dict(), *inner]


def _rope(rope: Mapping[str, Any], name: str, value: Any, prefix: str) -> dict[str, Any]:
    """The new `rope_parameters`. `rope_scaling` and `rope_theta` are its parts under their older names."""
    if name == "rope_theta":
        value = {name: value}
    elif value is None:
        value = {"rope_type": "default"}
    elif not isinstance(value, Mapping):
        raise ValueError(f"{prefix}{name} is a section and takes no value. Set a field in it.")
    value = {"rope_type" if field == "type" else field: entry for field, entry in value.items()}
    if kinds := [kind for kind, entry in rope.items() if isinstance(entry, Mapping)]:
        if not value.keys() <= set(kinds):
            places = " or ".join(f"{prefix}rope_parameters.{kind}" for kind in kinds)
            raise ValueError(f"its kinds of layer have their own positions. Set the field under {places}.")
        return {**rope, **{kind: _rope(rope[kind], name, value[kind], prefix) for kind in value}}
    for field in value:
        _require_known(field, _ROPE_FIELDS | rope.keys(), f"{prefix}{name}.")
    merged = {field: entry for field, entry in rope.items() if field != "type"} | value
    kind = merged.get("rope_type", "default")
    if "rope_type" in value and kind not in (types := ["default", *ROPE_INIT_FUNCTIONS]):
        raise ValueError(f"{prefix}{name} has the type {kind}. Choose from {', '.join(types)}.")
    if kind == "default":
        scaling = _ROPE_FIELDS - {"rope_type", "rope_theta", "partial_rotary_factor"}
        if unread := sorted(scaling & value.keys()):
            raise ValueError(f"{prefix}{name}.{unread[0]} has no effect without a type, such as yarn.")
        return {field: entry for field, entry in merged.items() if field not in scaling}
    return merged


def _require_known(name: str, known: Collection[str], prefix: str) -> None:
    if name not in known:
        close = [field for field in known if field.endswith(f".{name}")]
        close += difflib.get_close_matches(name, known, 1)
        remedy = f"Did you mean {prefix}{close[0]}?" if close else "Remove it."
        raise ValueError(f"its config has no field {prefix}{name}. {remedy}")
