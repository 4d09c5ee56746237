"""Parse a JSON object strictly, in time linear in its length, for preparation and the rules alike."""

import json
import re
from collections import Counter
from typing import Any, NoReturn

from data_prep.errors import excerpt

MAX_DEPTH = 100

# The closing quote is optional, so that an unfinished string is read once and never retried.
_STRING_OR_BRACKET = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?|[\[\]{}]', re.DOTALL)


class Unchecked(str):
    """Why a value could not be checked against its schema, which makes it invalid."""


def parse_object(text: str) -> dict[str, Any]:
    """Parse one non-empty object. Raises ValueError, also for repeated keys, NaN and deep nesting."""
    # Checked first because the parser recurses.
    if measure(text, 0)[1] > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
    value = json.loads(text, object_pairs_hook=refuse_repeated_keys, parse_constant=_refuse_constant)
    if not isinstance(value, dict):
        raise ValueError("it is not an object")
    if not value:
        raise ValueError("it has no fields")
    return value


def measure(text: str, start: int) -> tuple[int, int]:
    """Return where the first bracket from `start` closes (else the text's end), and the depth reached."""
    depth = deepest = 0
    for token in _STRING_OR_BRACKET.finditer(text, start):
        if token[0] in ("{", "["):
            depth += 1
            deepest = max(deepest, depth)
        elif token[0] in ("}", "]"):
            depth -= 1
            if depth <= 0:
                return token.end(), deepest
    return len(text), deepest


def refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {excerpt(key)} appears more than once")
    return fields


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")
