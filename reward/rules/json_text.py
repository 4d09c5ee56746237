"""Find the one JSON object in a response, in time linear in its length."""

import re
from typing import Any

from data_prep.rows.json_objects import measure, parse_object
from reward.think_format import after_first_thought, ends_in_thought, without_draft

_FENCE = "```"
# Braces in prose, as in "{name}", do not start an object.
_OBJECT_START = re.compile(r'\{\s*["}]')


def find_object(response: str) -> dict[str, Any] | None:
    """Return the response's answer, or None unless it has exactly one valid object."""
    text = after_first_thought(response)
    opening = _OBJECT_START.search(text)
    if opening is None:
        return None
    end, _ = measure(text, opening.start())
    # A tag inside the object is part of a string.
    before, after = text[: opening.start()], without_draft(text[end:])
    if ends_in_thought(before) or _OBJECT_START.search(after) or not _stands_as_answer(before, after):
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
