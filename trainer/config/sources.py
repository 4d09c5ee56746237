"""`reward.sources`: under each name, the keys of a single source, with the same defaults."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from trainer.base.errors import UserError
from trainer.config.keys import Flat, defaults, flatten, is_under, nearest, nest
from trainer.config.reward_schema import Source

KEY = "reward.sources"


@cache
def _defaults() -> Flat:
    own = {key.removeprefix("reward."): value for key, value in defaults().items() if is_under(key, "reward")}
    shared = {key: value for key, value in own.items() if key.partition(".")[0] in Source.model_fields}
    return {"weight": 1.0, "data_sources": None} | shared


def _given(sources: Any) -> dict[str, Flat]:
    """A source that is set to null is left out, which takes it from a recipe's list."""
    if not isinstance(sources or {}, Mapping):
        raise UserError(f"{KEY} maps names to sources. Set a key of one, such as {KEY}.format.rule.")
    found = {}
    for name, source in (sources or {}).items():
        if not isinstance(source, Mapping | None):
            raise UserError(
                f"{KEY}.{name} is a section and takes no value. Set a key in it, such as its rule."
            )
        if source is not None:
            found[str(name)] = flatten(source)
    return found


def keys_of(sources: Any) -> list[str]:
    return [f"{KEY}.{name}.{key}" for name, given in _given(sources).items() for key in given]


def with_defaults(sources: Any) -> dict[str, Any]:
    found = _given(sources)
    unknown = [
        f"Unknown key {KEY}.{name}.{key}. The nearest is {KEY}.{name}.{nearest(key, _defaults())[0]}."
        for name, given in found.items()
        for key in given.keys() - _defaults().keys()
    ]
    if unknown:
        raise UserError(*sorted(unknown))
    return {name: nest(_defaults() | given) for name, given in found.items()}


def key_at(location: str) -> str | None:
    """The source's key that a place in the config lies in, if any."""
    if not location.startswith(f"{KEY}."):
        return None
    name, _, rest = location.removeprefix(f"{KEY}.").partition(".")
    return next((f"{KEY}.{name}.{key}" for key in _defaults() if is_under(rest, key)), None)
