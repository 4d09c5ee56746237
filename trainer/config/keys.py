"""A configuration as a flat mapping from dotted keys to values."""

import difflib
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from trainer.base.errors import UserError

# Found by position and not by import, since a user's working folder may also have a `conf`.
CONF = Path(__file__).resolve().parents[2] / "conf"

OVERRIDES = ("actor_rollout_ref.model.override_config", "critic.model.override_config")
FREE_FORM = (
    "data.apply_chat_template_kwargs",
    "data.mm_processor_kwargs",
    *OVERRIDES,
    "reward.custom_reward_function.reward_kwargs",
    "reward.judge.extra_body",
    "actor_rollout_ref.rollout.engine_kwargs.vllm",
    "reward.reward_model.rollout.engine_kwargs.vllm",
    "actor_rollout_ref.rollout.agent.function.kwargs",
    "actor_rollout_ref.rollout.agent.verifiers.args",
    "actor_rollout_ref.actor.policy_loss.kwargs",
    "algorithm.adv_estimator_kwargs",
    "algorithm.filter_groups.kwargs",
    # Its names are free. The keys under each are checked.
    "reward.sources",
    "ray_kwargs.ray_init",
    "eval.endpoint.extra_body",
)
# A reward source has the keys of `reward`, without that prefix.
_KEPT_WHOLE = {*FREE_FORM, *(key.removeprefix("reward.") for key in FREE_FORM)}

MODEL, ACTOR, ROLLOUT, REF = (f"actor_rollout_ref.{name}" for name in ("model", "actor", "rollout", "ref"))
REWARD_MODEL = "reward.reward_model"

Flat = dict[str, Any]


def is_under(key: str, section: str) -> bool:
    return key == section or key.startswith(f"{section}.")


def covering(key: str, names: Iterable[str]) -> str | None:
    """Return the first of `names` that is this key, or a section that holds it."""
    return next((name for name in names if is_under(key, name)), None)


def flatten(tree: Mapping[Any, Any], prefix: str = "") -> Flat:
    """Flatten a config, or one reward source. A free-form section stays one value."""
    flat: Flat = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and key not in _KEPT_WHOLE:
            flat |= flatten(value, f"{key}.")
        else:
            flat[key] = value
    return flat


def nest(flat: Flat) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    # Shorter keys first, so that a value given in place of a section is always met as a parent.
    for key in sorted(flat, key=lambda key: key.count(".")):
        *parents, name = key.split(".")
        section = tree
        for depth, parent in enumerate(parents):
            section = section.setdefault(parent, {})
            if not isinstance(section, dict):
                raise UserError(f"{'.'.join(parents[: depth + 1])} cannot both have a value and hold {key}.")
        section[name] = flat[key]
    return tree


def flatten_config(config: DictConfig, *, resolve: bool) -> Flat:
    tree = OmegaConf.to_container(config, resolve=resolve, throw_on_missing=resolve)
    assert isinstance(tree, dict)
    return flatten(tree)


@cache
def default_tree() -> DictConfig:
    """The groups that conf/ppo_trainer.yaml lists. Callers share the result, and must not change it."""
    groups = [name for entry in OmegaConf.load(CONF / "ppo_trainer.yaml").defaults[:-1] for name in entry]
    return OmegaConf.create({group: OmegaConf.load(CONF / group / "default.yaml") for group in groups})


@cache
def defaults() -> Mapping[str, Any]:
    """Every key that has an effect, with interpolations left as written."""
    return flatten_config(OmegaConf.create(dict(sorted(default_tree().items()))), resolve=False)


def nearest(key: str, candidates: Iterable[str]) -> tuple[str, bool]:
    """Return the likeliest name, and whether it is close enough to have been meant.

    The last part weighs most: a key is misspelt or misplaced far more often than both.
    """

    def likeness(one: str, other: str) -> float:
        return difflib.SequenceMatcher(None, one, other).ratio()

    def of_last_part(candidate: str) -> float:
        return likeness(key.rpartition(".")[2], candidate.rpartition(".")[2])

    def of_whole(candidate: str) -> float:
        # A bare name would favour the shortest key that ends in it, such as a judge's temperature.
        return 0 if candidate.startswith("reward.judge.") and "." not in key else likeness(key, candidate)

    best = max(candidates, key=lambda candidate: of_whole(candidate) + of_last_part(candidate))
    return best, of_last_part(best) >= 0.65


def shown(value: Any) -> str:
    """Format a value as it is typed on the command line."""
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return f"[{','.join(map(shown, value))}]" if isinstance(value, list | tuple) else str(value)
