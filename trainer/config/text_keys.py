"""Which keys hold text, and which of those hold paths. Both follow from the schema."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import BaseModel

from trainer.config.distillation_schema import as_listed
from trainer.config.schema import Config
from trainer.config.verl_keys import current_name

_PATH = re.compile(r".*[._](path|dir|files|base_model)")
_SOURCE = re.compile(r"^reward\.sources\.[^.]+")


@dataclass(frozen=True)
class TextKey:
    takes_list: bool
    is_path: bool
    # `rollout_data_dir=false` is an attempt to turn dumps off, and must not make a folder `false`.
    refuses_booleans: bool


def text_key(key: str) -> TextKey | None:
    """Describe a key that holds text, also under an older name, or of a source or teacher, or None."""
    return text_keys().get(_SOURCE.sub("reward.sources.*", as_listed(current_name(key))))


@cache
def text_keys() -> dict[str, TextKey]:
    """`*` stands for the name of a reward source."""
    return dict(_text_keys_of(Config, ""))


def _text_keys_of(section: type[BaseModel], prefix: str) -> Iterator[tuple[str, TextKey]]:
    for name, field in section.model_fields.items():
        key, kind = f"{prefix}{name}", field.annotation
        if get_origin(kind) is dict:
            key, kind = f"{key}.*", get_args(kind)[1]
        if isinstance(kind, type) and issubclass(kind, BaseModel):
            yield from _text_keys_of(kind, f"{key}.")
        elif (types := _types_in(kind)) - {list, NoneType} == {str}:
            can_be_off = NoneType in types and list not in types
            yield key, TextKey(list in types, bool(_PATH.fullmatch(key)), can_be_off)


def _types_in(annotation: Any) -> set[Any]:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _types_in(arguments[0])
    if origin is list:
        return {list} | _types_in(arguments[0])
    if origin in (Union, UnionType):
        return set().union(*map(_types_in, arguments))
    return {origin or annotation}
