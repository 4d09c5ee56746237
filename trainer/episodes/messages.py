"""Bring a client's messages to one form, and tell whether one of them repeats another."""

from collections.abc import Mapping
from typing import Any

from data_prep.errors import DataError, excerpt
from data_prep.rows.messages import Message, content_text, standard_role
from data_prep.rows.tools import function_of
from trainer.data.chat_template import REASONING_KEYS, with_arguments


class BadMessages(ValueError):
    """An agent sent messages that are malformed, or that the chat template refuses."""


def standard_messages(messages: Any) -> list[Message]:
    """Copy the messages, with text as their content, objects as calls' arguments, and no empty fields."""
    if not isinstance(messages, list | tuple) or not messages:
        raise BadMessages(f"The messages must be a list of at least one, but are {excerpt(messages)}.")
    try:
        return [_standard(message, f"Message {index + 1}") for index, message in enumerate(messages)]
    except DataError as error:
        raise BadMessages(str(error)) from error


def _standard(message: Any, where: str) -> Message:
    if not isinstance(message, Mapping):
        raise BadMessages(f"{where} must have a role and a content, but is {excerpt(message)}.")
    content = message.get("content")
    standard = {key: value for key, value in message.items() if value} | {
        "role": standard_role(message.get("role"), where, "role"),
        "content": "" if content is None else content_text(content, where, "content"),
    }
    calls = standard.get("tool_calls", [])
    if not isinstance(calls, list) or not all(map(_is_call, calls)):
        raise BadMessages(f"{where}: each of tool_calls must name a function, but they are {excerpt(calls)}.")
    if calls:
        standard["tool_calls"] = list(map(_standard_call, calls))
    return with_arguments(standard, as_text=False)


def _is_call(call: Any) -> bool:
    return isinstance(call, dict) and isinstance(function_of(call).get("name"), str)


def _standard_call(call: dict[str, Any]) -> dict[str, Any]:
    function = function_of(call)
    named = {"id": call["id"]} if call.get("id") else {}
    arguments = function.get("arguments") or {}
    return named | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def reasoning_of(message: Message) -> str:
    return next((str(message[key]).strip() for key in REASONING_KEYS if message.get(key)), "")


def call_ids(message: Message) -> list[str | None]:
    return [call.get("id") for call in message.get("tool_calls", ())]


def repeats(sent: Message, known: Message) -> bool:
    """Whether a standard message says what a known one does.

    Clients trim an assistant's text, drop its thinking, rename its calls and add fields. None of that is
    a rewrite. Any other message must be the same.
    """
    if sent == known:
        return True
    if not sent["role"] == known["role"] == "assistant":
        return False
    thoughts = {reasoning_of(sent), reasoning_of(known)} - {""}
    return len(thoughts) < 2 and _said(sent) == _said(known)


def _said(message: Message) -> tuple[str, list[dict[str, Any]]]:
    return message["content"].strip(), [call["function"] for call in message.get("tool_calls", ())]
