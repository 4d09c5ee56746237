"""The LoRA settings of a run, checked against the model before any weights load."""

import re

from transformers import PreTrainedModel

from trainer.base.errors import UserError
from trainer.base.seeds import Stream, generator
from trainer.config.keys import MODEL, defaults, shown
from trainer.config.schema import Config
from trainer.setup.machine import from_anywhere
from workers.model import lora
from workers.model.files.loading import load_meta_model
from workers.model.files.overrides import Overrides
from workers.model.parts import text_only_name, tower_of
from workers.settings import RoleSpec


def plan_lora(config: Config, trains_tower: bool) -> lora.Lora | None:
    model = config.actor_rollout_ref.model
    if not model.uses_lora:
        return None
    start = model.lora_adapter_path and from_anywhere(model.lora_adapter_path)
    meta_model = load_meta_model(model.path, model.trust_remote_code, model.override_config)
    is_frozen = not trains_tower
    if start:
        settings = lora.read_config(start)
        if not isinstance(settings.target_modules, str):
            # It may name the layers of a wrapped model's language model, loaded alone.
            whole = {
                text_only_name(name): name for name, _ in meta_model.named_modules() if ".layers." in name
            }
            settings.target_modules = [
                whole.get(name, name) for name in sorted(settings.target_modules or ())
            ]
        for name, saved in (("lora_rank", settings.r), ("lora_alpha", settings.lora_alpha)):
            if (given := getattr(model, name)) not in (saved, defaults()[f"{MODEL}.{name}"]):
                raise UserError(
                    f"{MODEL}.{name}={shown(given)}, but the adapter {start} has {saved}. Leave the key out."
                )
    else:
        targets = model.target_modules
        if targets == "all-linear":
            targets = lora.default_targets(meta_model, is_frozen)
        settings = lora.new_config(model.lora_rank, model.lora_alpha, targets, model.exclude_modules)
    tower = [name for name, part in meta_model.named_modules() if part in tower_of(meta_model)]
    if tower and is_frozen and not start:
        settings.exclude_modules = _also_excluding(tower, model.exclude_modules)
    lora.add_layers(meta_model, settings)
    names = (name for part in tower_of(meta_model) for name, _ in part.named_parameters(prefix="tower"))
    if model.freeze_vision_tower and any(map(lora.is_adapter_weight, names)):
        raise UserError(
            f"The adapter {start} also changes the vision tower. Set {MODEL}.freeze_vision_tower=false."
        )
    return lora.Lora(settings, start, int(generator(config.trainer.seed, Stream.ADAPTER).integers(2**63)))


def adapted_meta_model(
    path: str, trust_remote_code: bool, adapter: lora.Lora | None, overrides: Overrides
) -> PreTrainedModel:
    """A model without weights, with the layers of its adapter if it has one."""
    meta_model = load_meta_model(path, trust_remote_code, overrides)
    if adapter:
        lora.add_layers(meta_model, adapter.config)
    return meta_model


def meta_model_of(role: RoleSpec) -> PreTrainedModel:
    """A role's model without weights, in which those that the role would train require gradients."""
    meta_model = load_meta_model(role.path, role.trust_remote_code, role.overrides)
    if role.images:
        for part in tower_of(meta_model):
            part.requires_grad_(not role.images.is_frozen)
    if role.lora:
        lora.add_layers(meta_model, role.lora.config)
    return meta_model


def _also_excluding(modules: list[str], given: str | list[str] | None) -> str:
    """Add modules to `exclude_modules`, which is a pattern for a whole name or a list of names' endings."""
    others = [given] if isinstance(given, str) else [rf"(.*\.)?{re.escape(name)}" for name in given or ()]
    return "|".join([*others, *(rf"{re.escape(name)}\..*" for name in modules)])
