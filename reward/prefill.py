"""What a templated prompt has already written of the assistant's turn."""

import re
from typing import Any

from reward.think_format import CLOSE, OPEN, TAG

Chat = list[dict[str, Any]] | str

# Templates rewrite white space and drop thoughts, and a long prompt is cut. A message's end survives.
_COMPARED_CHARACTERS = 24
# A tag anywhere else may be a mere mention.
_OPENING_OF_A_TURN = re.compile(rf"(?i:assistant)[\s:|\uff5c>]{{0,8}}(<\|\w+\|>\s*)?({OPEN.pattern})")


def ends_with_assistant(chat: Chat) -> bool:
    return _last_message(chat).get("role") == "assistant"


def prefill_of(prompt_text: str, chat: Chat) -> str:
    """Return the last message's text, if it is the assistant's and the prompt stops at its end."""
    if not ends_with_assistant(chat) or not (content := _last_text(chat)):
        return ""
    end, text = CLOSE.split(content)[-1] or content, prompt_text
    # A dump's text lacks the tags that are special tokens.
    if TAG.sub("", end).strip():
        end, text = TAG.sub("", end), TAG.sub("", text)
    if not "".join(text.split()).endswith("".join(end.split())[-_COMPARED_CHARACTERS:]):
        return ""
    return content + prompt_text[len(prompt_text.rstrip()) :]


def opens_thought(prompt_text: str, chat: Chat = "") -> bool:
    """Whether the template, or a prompt in plain text, leaves a think block open before any prefill."""
    text = prompt_text.removesuffix(prefill_of(prompt_text, chat)).rstrip()
    unclosed = CLOSE.split(text)[-1]
    if any(tag.end() == len(unclosed) for tag in OPEN.finditer(unclosed)):
        return True
    if not isinstance(chat, str):
        end = _last_text(chat)[-_COMPARED_CHARACTERS:]
        unclosed = unclosed.rpartition(end)[2] if end and end in text else ""
    return _OPENING_OF_A_TURN.search(unclosed) is not None


def _last_message(chat: Chat) -> dict[str, Any]:
    # Another trainer's dump may hold anything.
    return chat[-1] if chat and isinstance(chat[-1], dict) else {}


def _last_text(chat: Chat) -> str:
    content = _last_message(chat).get("content")
    return content.rstrip() if isinstance(content, str) else ""
