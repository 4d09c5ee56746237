"""How one model writes a conversation: from messages to token ids, and from sampled ids to a reply."""

import json
import re
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from typing import Any
from uuid import uuid4

from data_prep.rows.messages import Message
from data_prep.rows.tools import Tool, with_function
from reward.think_format import OPEN, TAG
from trainer.base.errors import UserError
from trainer.config.keys import MODEL, ROLLOUT
from trainer.data.chat_template import AS_FINISHED, REASONING_KEYS
from trainer.data.images.column import PLACEHOLDER
from trainer.data.rendering import Renderer
from trainer.episodes.messages import BadMessages
from trainer.episodes.parsing import PARSERS, Call, Parsed

# Random, so that no text holds them. Neither reaches the tokenizer.
# `_REPLY` stands for a sampled reply. `_BREAK` is put inside a control token's spelling, and text is
# tokenised in pieces between such marks.
_REPLY, _BREAK = f"Reply{uuid4().hex}", f"Break{uuid4().hex}"
_QUESTION: Message = {"role": "user", "content": "Hi"}
_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string", "description": "What to say."}}}
_FUNCTION = {"name": "say_aloud", "description": "Says it.", "parameters": _PARAMETERS}
_TOOLS: list[Tool] = [{"type": "function", "function": _FUNCTION}]
_CALL = {"id": "call00000", "type": "function", "function": {"name": "say_aloud", "arguments": {}}}


class ChatFormat:
    """One object serves all of a run's episodes. Messages are in the form of `standard_messages`."""

    def __init__(self, renderer: Renderer, end_ids: Collection[int], call_format: str = "hermes") -> None:
        self._renderer, self._tokenizer = renderer, renderer.tokenizer
        self._end_ids, self._call_format = frozenset(end_ids), call_format
        self.reads_images = renderer.images is not None
        self._has_checked_tools = False
        self._closing = cache(self._find_closing)

        added = self._tokenizer.added_tokens_decoder
        added = {index: token for index, token in added.items() if token.content.strip()}
        self._spellings = {index: token.content for index, token in added.items()}
        source = f"{self._tokenizer.chat_template} {renderer.template.variables.get('chat_template')}"
        ends = {added[index].content for index in self._end_ids if index in added}
        special = {token.content for token in added.values() if token.special}
        of_turns = ends | {text for text in self._spellings.values() if renderer.turn_tokens.fullmatch(text)}
        of_images = {PLACEHOLDER, renderer.images.text} if renderer.images else set()
        of_template = {text for text in self._spellings.values() if text in source}
        self._end_token, turn_token = _any_of(ends), _any_of(of_turns).pattern
        # Command R closes an answer with a token of its own, and only then ends the turn.
        self._after_answer = re.compile(f"(?:{turn_token})??(?:{self._end_token.pattern})|{turn_token}")
        # A prompt may name <tool_call> or <think>, and means the token. A tool's result never does.
        self._in_messages = _starts_of(of_turns | of_images)
        self._in_results = _starts_of(of_turns | of_images | special | of_template)
        self._unprinted = _any_of(text for text in special if not TAG.match(text) and "tool_call" not in text)
        # Otherwise think tags are the prompt's own convention, and the agent expects them in the content.
        self._splits_thinking = bool(TAG.search(source))
        # Some tokenizers put a space before a text, but not after a token.
        self._anchor = min(ends, default="")

    def encode(self, messages: list[Message], tools: list[Tool]) -> list[int]:
        """Return the ids of a whole conversation, up to where the policy writes."""
        first, *rest = self._render(messages, tools).split(_BREAK)
        token_ids = self._ids(first)
        if token_ids[:2] == [self._tokenizer.bos_token_id] * 2:
            del token_ids[0]
        return token_ids + self._following(rest)

    def encode_after(
        self, messages: list[Message], reply: int, tools: list[Tool], last_id: int
    ) -> list[int] | None:
        """Return the ids that follow `messages[reply]`, which the policy sampled up to the token `last_id`.

        They close its turn, hold the later messages, and open the next turn. The whole conversation is
        rendered, since messages on their own may gain a system prompt. None means that the template does
        not show that reply.
        """
        history = [_without_thinking(message) for message in messages[:reply]]
        if history and history[-1]["role"] == "assistant" and self._renderer.continues(history):
            history.pop()
        calls = messages[reply].get("tool_calls", [])
        text = self._render([*history, _stand_in(calls), *messages[reply + 1 :]], tools)
        _, is_shown, tail = text.rpartition(_REPLY)
        if not is_shown:
            return None
        has_closing_token, end_of_call = self._closing(bool(calls))
        closing = (
            (self._end_token if calls else self._after_answer).search(tail) if has_closing_token else None
        )
        if last_id not in self._end_ids:
            tail = tail[closing.start() :] if closing else tail.removeprefix(end_of_call)
        elif closing:
            # The policy's end token takes the place of the template's, even if it is another one.
            tail = tail[closing.end() :]
        else:
            # GLM has no closing token. It stops on the one that opens the next message.
            tail = tail.removeprefix(end_of_call).removeprefix(self._spellings.get(last_id, ""))
        return self._following(tail.split(_BREAK))

    def decode(self, token_ids: Sequence[int]) -> str:
        """Return a turn's text, with its special tokens but without the one that ended it."""
        kept = token_ids[:-1] if token_ids and token_ids[-1] in self._end_ids else token_ids
        return str(self._tokenizer.decode(list(kept), clean_up_tokenization_spaces=False))

    def opens_thought(self, context_ids: Sequence[int]) -> bool:
        """Whether the template has left a think block open for the policy."""
        ending = self.decode(context_ids[-8:]).rstrip()
        return any(tag.end() == len(ending) for tag in OPEN.finditer(ending))

    def parse(self, text: str, tools: list[Tool], in_thought: bool = False) -> Parsed:
        opening = "<think>" if in_thought and not OPEN.match(text.lstrip()) else ""
        parsed = PARSERS[self._call_format](opening + text, tools, self._splits_thinking or in_thought)
        parsed.content = self._unprinted.sub("", parsed.content)
        return parsed

    def check_tools(self) -> None:
        """Refuse a template that drops tools, calls or results, or that writes calls in another format."""
        if self._has_checked_tools:
            return
        call = [_QUESTION, _stand_in([_CALL])]
        result = {"role": "tool", "tool_call_id": _CALL["id"], "name": "say_aloud", "content": "It is said"}
        remedy = f"Use a model that takes tools, or set {MODEL}.custom_chat_template."
        try:
            prompt, whole = self._render([_QUESTION], _TOOLS), self._render([*call, result], _TOOLS)
            with_call = self._render(call, _TOOLS, **AS_FINISHED)
        except BadMessages as error:
            raise UserError(f"The model cannot be given tools. {error} {remedy}") from error
        shown = {"tools": "say_aloud" in prompt, "calls": _REPLY in whole, "results": "It is said" in whole}
        if dropped := [name for name, is_shown in shown.items() if not is_shown]:
            raise UserError(f"The chat template leaves out the {', '.join(dropped)} of an episode. {remedy}")
        reply = with_call.rpartition(_QUESTION["content"])[2]
        wanted = [Call("say_aloud", json.dumps({"text": _REPLY}))]
        fitting = [name for name, parse in PARSERS.items() if parse(reply, _TOOLS, True).calls == wanted]
        if self._call_format not in fitting:
            key = f"{ROLLOUT}.multi_turn.format"
            raise UserError(
                f"The chat template does not write tool calls as {key}={self._call_format} reads them, so "
                "no call would run. "
                + (f"Set it to {fitting[0]}." if fitting else f"None of {', '.join(PARSERS)} fits. {remedy}")
            )
        self._has_checked_tools = True

    def _find_closing(self, has_calls: bool) -> tuple[bool, str]:
        """Whether a token closes such a reply, and if not, what follows a call's last argument."""
        messages = [_QUESTION, _stand_in([_CALL] if has_calls else [])]
        tail = self._render(messages, _TOOLS if has_calls else [], **AS_FINISHED).rpartition(_REPLY)[2]
        if (self._end_token if has_calls else self._after_answer).search(tail):
            return True, ""
        return False, tail.rstrip() if has_calls else ""

    def _render(self, messages: list[Message], tools: list[Tool], **options: bool) -> str:
        broken = [
            _broken(message, self._in_results if message["role"] == "tool" else self._in_messages)
            for message in messages
        ]
        try:
            return self._renderer.render(broken, _broken(tools, self._in_messages), **options)
        except Exception as error:  # A template is a program, and may raise anything.
            raise BadMessages(f"The chat template cannot render these messages ({error}).") from error

    def _ids(self, text: str) -> list[int]:
        return self._renderer.tokenise([text])[0]

    def _following(self, pieces: list[str]) -> list[int]:
        return [token for piece in pieces for token in self._ids(self._anchor + piece)[bool(self._anchor) :]]


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)")


def _starts_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Matches the first character of each spelling, also where they overlap."""
    return re.compile(f"(?=(?:{_any_of(spellings).pattern})).", re.DOTALL)


def _broken(value: Any, starts: re.Pattern[str]) -> Any:
    """Mark every spelling of a control token in a value's texts, so that it is tokenised as text."""
    if isinstance(value, str):
        # A tokenizer refuses half a character, which a program's output can hold.
        return starts.sub(rf"\g<0>{_BREAK}", value.encode(errors="replace").decode())
    if isinstance(value, dict):
        return {_broken(key, starts): _broken(item, starts) for key, item in value.items()}
    return [_broken(item, starts) for item in value] if isinstance(value, list) else value


def _stand_in(calls: list[dict[str, Any]]) -> Message:
    """A reply that ends with `_REPLY`. Its calls keep their names and ids, which results may repeat."""
    if not calls:
        return {"role": "assistant", "content": _REPLY}
    marked = [with_function(call, arguments={"text": _REPLY}) for call in calls]
    return {"role": "assistant", "content": "", "tool_calls": marked}


def _without_thinking(message: Message) -> Message:
    """gpt-oss's template refuses a call with both thinking and text, though its model writes such."""
    return {key: value for key, value in message.items() if key not in REASONING_KEYS}
