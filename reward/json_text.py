"""Find and parse the one JSON object in a response, in time linear in its length."""

import json
import re
from typing import Any, NoReturn

from reward.think_format import after_thinking

MAX_DEPTH = 100

_FENCE = "```"
# Braces in prose, as in "{name}", do not start an object.
_OBJECT_START = re.compile(r'\{\s*["}]')
# The closing quote is optional, so that an unfinished string is read once and never retried.
_STRING_OR_BRACKET = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?|[\[\]{}]', re.DOTALL)


class Unchecked(str):
    """Why a value could not be checked against its schema, which makes it invalid."""


def parse_object(text: str) -> dict[str, Any]:
    """Parse one non-empty object. Raises ValueError, also for repeated keys, NaN and deep nesting."""
    # Checked first because the parser recurses.
    if _measure(text, 0)[1] > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
    value = json.loads(text, object_pairs_hook=_refuse_repeated_keys, parse_constant=_refuse_constant)
    if not isinstance(value, dict):
        raise ValueError("it is not an object")
    if not value:
        raise ValueError("it has no fields")
    return value


def find_object(response: str) -> dict[str, Any] | None:
    """The object that a response gives as its answer, or None if it has no single valid one."""
    text = after_thinking(response)
    opening = _OBJECT_START.search(text)
    if opening is None:
        return None
    end, _ = _measure(text, opening.start())
    before, after = text[: opening.start()], text[end:]
    if _OBJECT_START.search(after) or not _stands_as_answer(before, after):
        return None
    try:
        return parse_object(text[opening.start() : end])
    except ValueError:
        return None


def _stands_as_answer(before: str, after: str) -> bool:
    """Whether the object in between fills the last fenced block or, with none, has the last brace."""
    fences_before, fences_after = before.count(_FENCE), after.count(_FENCE)
    blocks = (fences_before + fences_after) // 2
    if blocks == 0:
        return "}" not in after
    language = before.rpartition(_FENCE)[2].strip().lower()
    return fences_before == 2 * blocks - 1 and language in ("", "json") and after.lstrip().startswith(_FENCE)


def _measure(text: str, start: int) -> tuple[int, int]:
    """Where the first bracket from `start` closes (else the end of the text), and the depth reached."""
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


def _refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError("it repeats a key")
    return fields


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")
