"""Turn what Hydra composed into a `Config`, accounting for every key that was given."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from data_prep.errors import DataError
from data_prep.paths import local_path
from reward.functions.path import without_scheme
from trainer.base.errors import UserError
from trainer.base.secrets import REDACTED
from trainer.config import checks, judge_checks, sources
from trainer.config.distillation_checks import distillation_conflicts, distillation_warnings
from trainer.config.distillation_schema import LISTED_TEACHER, as_listed, keys_of_teachers
from trainer.config.fields import as_list
from trainer.config.keys import (
    ACTOR,
    MODEL,
    OVERRIDES,
    Flat,
    covering,
    defaults,
    flatten,
    flatten_config,
    nearest,
    nest,
    shown,
)
from trainer.config.schema import Config
from trainer.config.text_keys import text_key
from trainer.config.unused import unused_keys
from trainer.config.verl_keys import (
    NO_EFFECT,
    OVER_ALL_WORKERS,
    RENAMED,
    UNSUPPORTED,
    current_name,
    keys_in_overrides,
)

_USAGE = f"""\
A run needs at least:
  data.train_files=FILE                 prompts: a file, a folder or a hub name
  {MODEL}.path=MODEL    a transformers folder or a hub name
To see one work first, run the quickstart: cohort train --config-name quickstart"""


@dataclass(frozen=True)
class Loaded:
    config: Config
    # Warnings: translated keys, unused keys, and settings that are unlikely to learn.
    warnings: list[str]


def _refuse(*problems: str) -> None:
    raise UserError(*problems)


def load(
    composed: DictConfig,
    typed_keys: Collection[str] = (),
    find_unused: Callable[[Config], Mapping[str, str]] = unused_keys,
    report: Callable[..., None] = _refuse,
) -> Loaded:
    """Validate a composed config, and collect the warnings about its keys.

    `typed_keys` are those on the command line, which count as given even at their default value.
    If `report` takes problems without raising, loading goes on without the unknown or invalid keys.
    """
    warnings: list[str] = []
    given = {
        key: value
        for key, value in flatten_config(composed, resolve=False).items()
        if key in typed_keys or key not in defaults() or value != defaults()[key]
    }
    given = _translate(given, warnings)
    # A null in place of a section leaves the section as it is.
    given = {key: value for key, value in given.items() if value is not None or not _keys_inside(key)}
    if unknown := {key: problem for key in given if (problem := _unknown(key))}:
        report(*unknown.values())
        given = _without(given, unknown)

    values = _with_defaults(given)
    reads_only_val_files = values["trainer.val_only"] and not values["data.val_fraction"]
    rows = "data.val_files" if reads_only_val_files else "data.train_files"
    if missing := [key for key in (rows, f"{MODEL}.path") if values[key] in (None, [])]:
        raise UserError(f"{' and '.join(missing)} must be set.\n{_USAGE}")
    refused = dict(_refusals(values | keys_in_overrides(values))) | dict(_unusable_paths(values))
    source_keys = sources.keys_of(values[sources.KEY])
    try:
        sources.with_defaults(values[sources.KEY])
    except UserError as error:
        report(str(error))
        given = _without(given, [key for key in source_keys if sources.key_at(key) != key])
        values = _with_defaults(given)
    try:
        config = _validated(values)
    except ValidationError as error:
        invalid = _invalid(error)
        report(*(invalid | refused).values())
        try:
            config = _validated(_with_defaults(_without(given, invalid)))
        except ValidationError:
            raise UserError(*invalid.values()) from None
    conflicts = [*checks.conflicts(config), *distillation_conflicts(config)]
    if refused or conflicts:
        report(*refused.values(), *conflicts)
    if conflicts:
        return Loaded(config, warnings)

    # Setting a key to null takes it back, and asks for no effect.
    given = _without(given, OVERRIDES) | keys_in_overrides(given)
    # A saved config lists all of a named teacher's keys, which have their defaults under another name.
    of_teachers = (key for key in given if as_listed(key) != key and key not in typed_keys)
    given = _without(given, [key for key in of_teachers if given[key] == defaults().get(as_listed(key))])
    keys = [*(key for key in given if given[key] is not None), *source_keys]
    warnings += _without_effect(keys, find_unused(config))
    return Loaded(config, [*warnings, *checks.algorithm_warnings(config), *distillation_warnings(config)])


def _validated(values: Flat) -> Config:
    values = values | {sources.KEY: sources.with_defaults(values[sources.KEY])}
    return Config.model_validate(nest({key: values[key] for key in defaults()} | keys_of_teachers(values)))


def _without(given: Flat, keys: Collection[str]) -> Flat:
    kept = {key: value for key, value in given.items() if key not in keys}
    if any(key.startswith(f"{sources.KEY}.") for key in keys):
        kept[sources.KEY] = {
            name: nest({k: v for k, v in flatten(source).items() if f"{sources.KEY}.{name}.{k}" not in keys})
            for name, source in kept[sources.KEY].items()
            if isinstance(source, Mapping)
        }
    return kept


def _translate(given: Flat, warnings: list[str]) -> Flat:
    """Put verl's older keys under their current names."""
    translated = {key: value for key, value in given.items() if current_name(key) == key}
    for key, value in given.items():
        # verl's files list their older keys as null.
        if (new := current_name(key)) != key and value is not None:
            if key in OVER_ALL_WORKERS:
                value = _for_one_worker(key, value, given)
            if translated.setdefault(new, value) != value:
                raise UserError(f"{key} is an older name of {new}, and the two differ. Remove {key}.")
            warnings.append(f"{key} is an older name, read as {new}.")
    return translated


def _for_one_worker(key: str, total: Any, given: Flat) -> int:
    nodes, gpus_per_node = given.get("trainer.nnodes", 1), given.get("trainer.n_gpus_per_node")
    are_counts = all(isinstance(number, int) and number > 0 for number in (total, nodes, gpus_per_node))
    if not are_counts or total % (nodes * gpus_per_node):
        raise UserError(
            f"{key}={shown(total)} counts over all workers, so it needs trainer.n_gpus_per_node set and "
            f"must be a multiple of their number. Set {key}_per_gpu instead."
        )
    return total // (nodes * gpus_per_node)


def _keys_inside(section: str) -> list[str]:
    listed = as_listed(section)
    inside = (key for key in (*defaults(), *NO_EFFECT, *UNSUPPORTED) if key.startswith(f"{listed}."))
    return [section + key.removeprefix(listed) for key in inside]


def _unknown(key: str) -> str | None:
    listed = as_listed(key)
    if listed in defaults() or covering(listed, NO_EFFECT) or covering(listed, UNSUPPORTED):
        return None
    if inside := _keys_inside(key):
        return f"{key} is a section and takes no value. Set a key in it, such as {inside[0]}."
    closest, is_close = nearest(listed, [*defaults(), *NO_EFFECT, *UNSUPPORTED, *RENAMED])
    if listed != key:
        closest = closest.replace(LISTED_TEACHER, ".".join(key.split(".")[:3]))
    if is_close:
        return f"Unknown key {key}. Did you mean {closest}?"
    return f"Unknown key {key}. Remove it: nothing like it exists, and the nearest name is {closest}."


def _with_defaults(given: Flat) -> Flat:
    given = judge_checks.default_timeout({**defaults(), **given}) | given
    values, mini_batch = _resolve({**defaults(), **given}), f"{ACTOR}.ppo_mini_batch_size"
    batch = values["data.train_batch_size"]
    # verl refuses its default beside a smaller batch, so no script that runs there changes.
    if mini_batch not in given and isinstance(batch, int) and 0 < batch < values[mini_batch]:
        return _resolve({**defaults(), **given, mini_batch: batch})
    return values


def _resolve(values: Flat) -> Flat:
    try:
        return flatten_config(OmegaConf.create(nest(values)), resolve=True)
    except OmegaConfBaseException as error:
        raise UserError(f"Cannot work out {error.full_key}: {str(error).splitlines()[0]}") from None


def _refusals(values: Flat) -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if REDACTED in str(value):
            yield key, f"{key} holds {REDACTED} in place of a secret. Give the secret again."
        if value is None:
            continue
        if (name := covering(as_listed(key), UNSUPPORTED)) and value not in (entry := UNSUPPORTED[name]).off:
            setting = f"{key}={shown(value)}" if entry.off else key
            remedy = f"Set {key}={shown(entry.off[0])}." if entry.off else "Remove the key."
            yield key, f"{setting}: {entry.feature} is not supported yet. {remedy}"


def _unusable_paths(values: Flat) -> Iterator[tuple[str, str]]:
    named = values[sources.KEY] if isinstance(values[sources.KEY], Mapping) else {}
    for key, value in (values | flatten(named, f"{sources.KEY}.")).items():
        for path in as_list(value) if (kind := text_key(key)) and kind.is_path else ():
            try:
                is_function = key.endswith("custom_reward_function.path")
                local_path(without_scheme(str(path)) if is_function else str(path))
            except DataError as error:
                yield key, f"{key}: {error}"


def _invalid(error: ValidationError) -> dict[str, str]:
    """Map each invalid key to its first problem."""
    problems: dict[str, str] = {}
    for problem in error.errors():
        # Past the key, a location goes on with a list index or a branch of a union.
        location = ".".join(map(str, problem["loc"]))
        key = sources.key_at(location) or covering(location, defaults()) or _teacher_key_at(location)
        assert key is not None
        reason = problem["msg"].removeprefix("Value error, ")
        reason = re.sub(r"^\w+ should", "it should", reason).replace(" after validation", "")
        problems.setdefault(key, f"{key}={shown(problem['input'])}: {reason}.")
    return problems


def _teacher_key_at(location: str) -> str | None:
    return covering(location, keys_of_teachers({location: None}))


def _without_effect(given: Sequence[str], unused: Mapping[str, str]) -> list[str]:
    reasons = {**NO_EFFECT, **unused}
    keys_by_reason: dict[str, list[str]] = {}
    for key in given:
        name = covering(key, reasons) or covering(as_listed(key), NO_EFFECT)
        if name and not covering(as_listed(key), UNSUPPORTED):
            keys_by_reason.setdefault(reasons[name], []).append(key)
    return [f"No effect, as {reason}: {', '.join(keys)}" for reason, keys in keys_by_reason.items()]
