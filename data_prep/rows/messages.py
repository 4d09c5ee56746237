"""Chat messages: the names that roles go by, and content given as typed parts."""

import re
from typing import Any

from data_prep.errors import DataError, excerpt
from data_prep.rows.fields import structure, wrong_value

Message = dict[str, Any]

_ROLES = {"system": "system", "developer": "developer", "user": "user", "human": "user", "tool": "tool"}
_ROLES |= dict.fromkeys(("assistant", "ai", "gpt", "chatgpt", "bing", "bard", "bot", "model"), "assistant")
# Narrow enough to leave alone a text that happens to open with a bracket or with other JSON.
_OPENS_OBJECT_LIST = re.compile(r"\s*\[\s*\{")
_OPENS_OBJECT = re.compile(r"\s*\{")
_ROLE_FIELD = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(_ROLES)})["']""", re.IGNORECASE)


def decoded_messages(value: Any, where: str, field: str) -> Any:
    """Decode a list of messages that was saved as JSON text. Anything else is returned as it is."""
    saved = isinstance(value, str) and _OPENS_OBJECT_LIST.match(value) and _ROLE_FIELD.search(value)
    return structure(value, where, field) if saved else value


def decoded_message(value: Any, where: str, field: str) -> Any:
    """Decode one message that was saved as JSON text. Anything else is returned as it is."""
    saved = isinstance(value, str) and _OPENS_OBJECT.match(value) and _ROLE_FIELD.search(value)
    return structure(value, where, field) if saved else value


def standard_role(role: Any, where: str, field: str) -> str:
    """Return the name that chat templates use for a role. Many silently skip a "human" turn."""
    if not isinstance(role, str) or not role.strip():
        raise wrong_value(where, field, role, 'a role such as "user"')
    return _ROLES.get(role.strip().lower(), role)


def content_text(content: Any, where: str, field: str) -> str:
    """Return a message's content as one string. Text parts are joined as chat templates join them."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise wrong_value(where, field, content, "text or a list of text parts")
    return "".join(_part_text(part, where, f"{field}[{index}]") for index, part in enumerate(content))


def _part_text(part: Any, where: str, field: str) -> str:
    if isinstance(part, str):
        return part
    if isinstance(part, dict):
        if part.get("type") not in ("text", None):
            raise DataError(
                f"{where}: {field} is a part of type {excerpt(part['type'])}. "
                "Only text is supported: remove the part or the row."
            )
        for key in ("text", "value"):
            if isinstance(part.get(key), str):
                return part[key]
    raise wrong_value(where, field, part, 'a part like {"type": "text", "text": "..."}')
