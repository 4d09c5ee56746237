"""Rotary positions that depend on a sequence's length: LongRoPE and dynamic NTK.

transformers picks their frequencies by the longest sequence of each pass. A token's log-prob then depends on
the tokens after it and beside it, and cached keys go stale. As in vLLM, one length decides for a whole run.
"""

import copy
import json
from collections.abc import Iterator, Mapping
from types import MethodType
from typing import Any

from transformers import GenerationMixin, PretrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from workers.model.families import family_of, is_builtin


def switching_length(config: PretrainedConfig) -> int | None:
    """The most tokens with which a sequence keeps the first frequencies. None if they never change."""
    text = config.get_text_config()
    lengths = [
        rope["original_max_position_embeddings"] if _is_longrope(rope) else text.max_position_embeddings
        for _, rope in _scaled(text)
    ]
    return min(lengths, default=None)


def uses_longrope(config: PretrainedConfig) -> bool:
    return any(_is_longrope(rope) for _, rope in _scaled(config.get_text_config()))


def scaled_embeddings(model: Any) -> list[Any]:
    """Those of transformers' own. A model that brings its code may compute positions in any way."""
    return [
        module
        for module in model.modules()
        if hasattr(module, "rope_type") and is_builtin(module) and any(_scaled(module.config))
    ]


def fix_frequencies(model: Any, length: int) -> None:
    """Give every sequence those of one of `length` tokens. The model's config stays as it is."""
    for module in scaled_embeddings(model):
        config = vars(module).setdefault("unfixed_config", module.config)
        # PhiMoE reads its factors from here in every pass.
        module.config = copy.deepcopy(config)
        for layer_type, rope in _scaled(module.config):
            name = f"{layer_type}_inv_freq" if layer_type else "inv_freq"
            if _is_longrope(rope):
                rope.update(_one_side(rope, length))
            # With `alpha`, Hunyuan stretches its frequencies once and for all.
            if "alpha" not in rope and hasattr(module, name):
                compute = ROPE_INIT_FUNCTIONS[rope["rope_type"]]
                frequencies, _ = compute(module.config, seq_len=length, layer_type=layer_type)
                setattr(module, name, frequencies.to(getattr(module, name).device))
            # A kind that transformers does not update, for which it would also wait for the device.
            module.rope_type = module.rope_type | {layer_type: "default"} if layer_type else "default"
        if family_of(model.config).generate_drops_cache:
            model.prepare_inputs_for_generation = MethodType(
                GenerationMixin.prepare_inputs_for_generation, model
            )


def for_vllm(config: PretrainedConfig, length: int) -> dict[str, Any]:
    """Changes to the config with which vLLM computes as `fix_frequencies` does, whatever its own limit is.

    Its dynamic NTK is right as it is: it holds no sequence that is long enough for that to change.
    """
    rope = getattr(config, "rope_parameters", None) or {}
    if not _is_longrope(rope):
        return {}
    rope = rope | _one_side(rope, length)
    if not family_of(config).reads_longrope_mscale:
        # vLLM reads only these, and transformers only `factor` and `attention_factor`.
        _, scale = ROPE_INIT_FUNCTIONS["longrope"](config)
        rope |= {"short_mscale": scale, "long_mscale": scale}
    return {"rope_parameters": rope}


def conflicting_spellings(written: Mapping[str, Any]) -> str | None:
    """A setting that a config.json gives in both the old and the new way, of which transformers drops one."""
    for part in (written, written.get("text_config") or {}):
        new, old = part.get("rope_parameters") or {}, part.get("rope_scaling") or {}
        if (theta := new.get("rope_theta")) is None:
            continue
        if part.get("rope_theta") not in (None, theta):
            return f"rope_theta={part['rope_theta']}, but {theta} in rope_parameters"
        # The old spelling replaces the new whole.
        kept = {"rope_theta": part.get("rope_theta"), "rope_type": old.get("type")} | old
        lost = [
            name
            for name, value in new.items()
            if name != "type" and value != "default" and kept.get(name, part.get(name)) != value
        ]
        if old and lost:
            return f"rope_scaling, which would undo {lost[0]}={json.dumps(new[lost[0]])} in rope_parameters"
    return None


def _scaled(config: PretrainedConfig) -> Iterator[tuple[str | None, dict[str, Any]]]:
    rope = getattr(config, "rope_parameters", None) or {}
    # Models with several kinds of layer hold one set of parameters for each kind.
    for layer_type, parameters in ((None, rope), *rope.items()):
        if isinstance(parameters, dict) and parameters.get("rope_type") in ("dynamic", "longrope"):
            yield layer_type, parameters


def _is_longrope(parameters: Mapping[str, Any]) -> bool:
    return parameters.get("rope_type") == "longrope"


def _one_side(parameters: Mapping[str, Any], length: int) -> dict[str, Any]:
    chosen = "long" if length > parameters["original_max_position_embeddings"] else "short"
    return {
        f"{side}_{name}": parameters[f"{chosen}_{name}"]
        for name in ("factor", "mscale")
        for side in ("short", "long")
        if f"{chosen}_{name}" in parameters
    }
