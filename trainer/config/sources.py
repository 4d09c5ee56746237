"""`reward.sources`: under each name, the keys of a single source, with the same defaults."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from trainer.base.errors import UserError
from trainer.config.keys import Flat, covering, defaults, flatten, is_under, nearest, nest
from trainer.config.reward_schema import Source

KEY = "reward.sources"


@cache
def _defaults() -> Flat:
    sections = [f"reward.{name}" for name in Source.model_fields]
    shared = {key.removeprefix("reward."): defaults()[key] for key in defaults() if covering(key, sections)}
    return {"weight": 1.0, "data_sources": None} | shared


def _given(sources: Any) -> dict[str, Flat]:
    """Return each source's keys. One that is set to null is left out, which removes it from a recipe."""
    if not isinstance(sources := sources or {}, Mapping):
        raise UserError(f"{KEY} maps names to sources. Set a key of one, such as {KEY}.format.rule.")
    for key in (f"{KEY}.{name}" for name in sources if not isinstance(sources[name], Mapping | None)):
        raise UserError(f"{key} is a section and takes no value. Set a key in it, such as its rule.")
    return {str(name): flatten(source) for name, source in sources.items() if source is not None}


def keys_of(sources: Any) -> list[str]:
    return [f"{KEY}.{name}.{key}" for name, given in _given(sources).items() for key in given]


def with_defaults(sources: Any) -> dict[str, Any]:
    by_name = _given(sources)
    unknown = [
        f"Unknown key {KEY}.{name}.{key}. The nearest is {KEY}.{name}.{nearest(key, _defaults())[0]}."
        for name, given in by_name.items()
        for key in given.keys() - _defaults().keys()
    ]
    if unknown:
        raise UserError(*sorted(unknown))
    return {name: nest(_defaults() | given) for name, given in by_name.items()}


def key_at(location: str) -> str | None:
    """The source's key that a place in the config lies in, if any."""
    if not location.startswith(f"{KEY}."):
        return None
    name, _, rest = location.removeprefix(f"{KEY}.").partition(".")
    return next((f"{KEY}.{name}.{key}" for key in _defaults() if is_under(rest, key)), None)
