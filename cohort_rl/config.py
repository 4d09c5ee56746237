"""Settings as a caller gives them, and the validated config that `load_config` returns."""

import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from cohort_rl.errors import ConfigError

Settings = Mapping[str, Any] | Sequence[str]


class Overrides(NamedTuple):
    """Settings in built-in types, which the driver can read without the caller's modules."""

    arguments: list[str]  # as on the command line
    values: dict[str, Any]  # by dotted key


class Config(Mapping[str, Any]):
    """Every key's value, read-only: `config["data.train_batch_size"]` or `config.data.train_batch_size`."""

    def __init__(self, values: Mapping[str, Any], overrides: Overrides | None = None) -> None:
        vars(self).update(_values=values, _overrides=overrides)

    def __getitem__(self, key: str) -> Any:
        if key in self._values:
            return copy.deepcopy(self._values[key])
        prefix = f"{key}."
        section = {name.removeprefix(prefix): self._values[name] for name in self if name.startswith(prefix)}
        if not section:
            raise KeyError(key)
        return Config(section)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self:
            raise AttributeError(f"The config has no key {name}.")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("A config is read-only. Change the settings that it was loaded from.")

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        # Without the values, since a notebook would store the secrets among them.
        return f"<cohort_rl.Config of {len(self)} keys>"


def overrides_of(settings: Settings) -> Overrides:
    if isinstance(settings, Config) and settings._overrides:
        # Its values no longer show which were given, or which follow from other keys.
        return settings._overrides
    if isinstance(settings, Mapping):
        return Overrides([], {str(key): _plain(value, str(key)) for key, value in settings.items()})
    is_list = isinstance(settings, Sequence) and not isinstance(settings, str)
    if not is_list or not all(isinstance(item, str) for item in settings):
        raise ConfigError(
            'Settings are a mapping, such as {"trainer.seed": 1}, or a list of overrides, such as '
            '["trainer.seed=1"].'
        )
    return Overrides(list(settings), {})


def _plain(value: Any, key: str) -> Any:
    if hasattr(value, "tolist"):  # A number or an array from NumPy or torch.
        value = value.tolist()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {str(name): _plain(item, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [_plain(item, key) for item in value]
    raise ConfigError(
        f"{key} is a {type(value).__name__}, but a key takes a number, a text, a path, true or false, None, "
        "or a list or mapping of those."
    )
