"""Find the tokens with which a chat template ends a turn, which a model's configs often fail to list."""

import time
from collections.abc import Iterator, Mapping
from typing import Any

from transformers import PreTrainedTokenizerBase

from data_prep.rows.messages import Message
from data_prep.rows.tools import Tool
from trainer.data.chat_template import AS_FINISHED, ChatTemplate
from trainer.data.images.column import as_parts

_ANSWER, _FOLLOW_UP = "The first answer", "The second question"
_CHAT: list[Message] = [
    {"role": "user", "content": "The first question"},
    {"role": "assistant", "content": _ANSWER},
    {"role": "user", "content": _FOLLOW_UP},
]
_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string", "description": "What to say."}}}
_TOOL: Tool = {
    "type": "function",
    "function": {"name": "say", "description": "Says it.", "parameters": _PARAMETERS},
}
_CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [
        {"id": "call00001", "type": "function", "function": {"name": "say", "arguments": {"text": _ANSWER}}}
    ],
}


def turn_ends(
    tokenizer: PreTrainedTokenizerBase, variables: Mapping[str, Any], listed: frozenset[int]
) -> set[int]:
    """The added tokens with which the template closes an answer and a tool call, where no listed one does."""
    template, added = ChatTemplate(tokenizer, dict(variables), time.strftime), tokenizer.added_tokens_decoder

    def after_answer(messages: list[Message], tools: list[Tool] | None = None) -> list[int]:
        texts = (template.attempt(form, tools, **AS_FINISHED) or "" for form in _forms(messages))
        text = next((text for text in texts if _ANSWER in text), "")
        tail = text.rpartition(_ANSWER)[2].partition(_FOLLOW_UP)[0]
        token_ids = tokenizer.encode(tail, add_special_tokens=False, split_special_tokens=False)
        return [
            token
            for token in token_ids
            if token in listed or (token in added and added[token].content.strip())
        ]

    def special(token_ids: list[int]) -> list[int]:
        return [token for token in token_ids if token in listed or added[token].special]

    ends: set[int] = set()
    # Some templates close the last turn with another token than earlier ones, and some only open turns.
    last, between = after_answer(_CHAT[:2]), after_answer(_CHAT)
    if listed.isdisjoint(between):
        # A tag such as </answer> may come first, and is no special token.
        ends.update((special(last or between) or last or between)[:1])
    # A call's own closing tag comes before the end of its turn.
    call = special(after_answer([_CHAT[0], _CALL], [_TOOL]))
    if last and ends.union(listed).isdisjoint(call):
        ends.update(call[-1:])
    return ends


def _forms(messages: list[Message]) -> Iterator[list[Message]]:
    """A template may need a system message, or read contents only as lists of parts."""
    for chat in (messages, [{"role": "system", "content": "Be brief."}, *messages]):
        yield chat
        yield [message | {"content": as_parts(message["content"])} for message in chat]
