"""The prompt of a row that a rule will score: reading it, and adding the request for an answer's format."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from data_prep.rows.fields import first_filled, require_any_column
from data_prep.rows.messages import Message
from data_prep.rows.reader import Record
from data_prep.rows.schema import parse_prompt


def read_prompt(record: Record, columns: Sequence[str], dropped: Counter[str]) -> list[Message] | None:
    """Read the first filled column as a chat that ends on a user turn. Returns None for a dropped row."""
    require_any_column(record, columns, "Put the prompt in one of these.")
    column, prompt = first_filled(record, columns)
    return as_chat(prompt, record.where, column, dropped)


def as_chat(prompt: Any, where: str, field: str, dropped: Counter[str]) -> list[Message] | None:
    parsed = "" if prompt in (None, []) else parse_prompt(prompt, where, field)
    chat = [{"role": "user", "content": parsed}] if isinstance(parsed, str) else parsed
    if chat[-1]["role"] != "user":
        dropped["rows whose prompt does not end on a user turn"] += 1
    elif not chat[-1]["content"].strip():
        dropped["rows with an empty prompt"] += 1
    elif any(message.get("tool_calls") for message in chat):
        dropped["rows with tool calls in the prompt"] += 1
    else:
        return [{"role": message["role"], "content": message["content"]} for message in chat]
    return None


def contents(chat: list[Message]) -> list[str]:
    return [message["content"] for message in chat]


def with_request(chat: list[Message], request: str) -> list[Message]:
    return [*chat[:-1], {"role": "user", "content": f"{chat[-1]['content']}\n\n{request}"}]
