"""An episode's messages, as the page shows them."""

import json
from collections.abc import Iterator
from typing import Any

from trainer.store.dumps import EPISODE, Line

# The style, the label and the text of one block.
Block = tuple[str, str, str]


def episode_fields(line: Line) -> dict[str, Any]:
    """Return what an episode's card has in place of a text. The row's prompt is shown above it."""
    episode, messages, prompt = line.get(EPISODE), line.get("messages"), line.get("raw_prompt")
    if not (isinstance(episode, dict) and isinstance(messages, list) and messages):
        return {}
    if isinstance(prompt, list) and messages[: len(prompt)] == prompt:
        messages = messages[len(prompt) :]
    sequences = line.get("sequences")
    return {
        "text": "",
        "conversation": list(_blocks(messages)),
        "ending": _text(episode.get("ending")),
        "sequences": len(sequences) if isinstance(sequences, list) else 1,
    }


def _blocks(messages: list[Any]) -> Iterator[Block]:
    names: dict[str, str] = {}
    for message in messages:
        fields = message if isinstance(message, dict) else {"content": message}
        role, content = _text(fields.get("role")), _content(fields.get("content"))
        if role == "tool":
            name = _text(fields.get("name")) or names.get(_text(fields.get("tool_call_id")), "")
            yield "result", f"result {name}".strip(), content
        elif role != "assistant":
            yield "given", role, content
        else:
            calls = fields["tool_calls"] if isinstance(fields.get("tool_calls"), list) else []
            if thinking := fields.get("reasoning_content") or fields.get("reasoning"):
                yield "thinking", "thinking", _text(thinking)
            if content or not calls:
                yield "said", role, content
            for call in calls:
                function = call.get("function") if isinstance(call, dict) else None
                if isinstance(function, dict):
                    names[_text(call.get("id"))] = name = _text(function.get("name"))
                    yield "call", f"call {name}", _text(function.get("arguments"))
                else:
                    yield "call", "call", _text(call)


def _content(content: Any) -> str:
    parts = content if isinstance(content, list) else [content]
    return "".join(_text(part.get("text", part) if isinstance(part, dict) else part) for part in parts)


def _text(value: Any) -> str:
    return value or "" if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False)
