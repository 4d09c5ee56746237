"""A model's chat template, given each conversation in the form that it reads."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from transformers import PreTrainedTokenizerBase

from data_prep.rows.messages import Message
from data_prep.rows.tools import Tool, function_of, with_function

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
# Renders a conversation with every turn closed, and no place to go on.
AS_FINISHED = {"add_generation_prompt": False, "continue_final_message": False}
_ARGUMENTS = {"first": "one", "second": "two"}


def generation_options(messages: list[Message], variables: dict[str, Any]) -> dict[str, bool]:
    """Where the model starts to write. Only an assistant's message is continued, unless both keys are set."""
    continues = variables.get("continue_final_message", False)
    if "add_generation_prompt" in variables:
        return {
            "add_generation_prompt": variables["add_generation_prompt"],
            "continue_final_message": continues,
        }
    continues = messages[-1]["role"] == "assistant" and continues
    return {"add_generation_prompt": not continues, "continue_final_message": continues}


def with_arguments(message: Message, as_text: bool) -> Message:
    """With each tool call's arguments as JSON text, or as an object."""

    def converted(call: dict[str, Any]) -> dict[str, Any]:
        arguments = function_of(call).get("arguments")
        if as_text and isinstance(arguments, dict):
            return with_function(call, arguments=json.dumps(arguments, ensure_ascii=False, default=str))
        if not as_text and isinstance(arguments, str):
            # What a model once wrote need not be JSON.
            with suppress(ValueError):
                return with_function(call, arguments=json.loads(arguments or "{}"))
        return call

    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(converted, calls))} if calls else message


class ChatTemplate:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, variables: dict[str, Any], tell_time: Callable[[str], str]
    ) -> None:
        self._tokenizer, self.variables, self._tell_time = tokenizer, variables, tell_time
        # By a template's text, since a model may have another for rows with tools.
        self._argument_forms: dict[str, list[bool]] = {}
        self._reasoning_keys: dict[str, list[str]] = {}

    def source(self, tools: list[Tool] | None) -> str:
        tools = tools or self.variables.get("tools")
        return self._tokenizer.get_chat_template(self.variables.get("chat_template"), tools)

    def reasoning_keys(self, tools: list[Tool] | None) -> list[str]:
        """Those that the template looks for in a message."""
        if (source := self.source(tools)) not in self._reasoning_keys:
            self._reasoning_keys[source] = [
                key for key in REASONING_KEYS if re.search(rf"""\w\.{key}\b|["']{key}["']""", source)
            ]
        return self._reasoning_keys[source]

    def render(self, messages: list[Message], tools: list[Tool] | None = None, **options: Any) -> str:
        """A template is a program, and may raise anything."""
        fitted = [self._fitted(message, tools) if len(message) > 2 else message for message in messages]
        return self._apply(fitted, tools, options)

    def attempt(self, messages: list[Message], tools: list[Tool] | None = None, **options: Any) -> str | None:
        """For a conversation of our own making, which a template is free to refuse."""
        with suppress(Exception):
            return self.render(messages, tools, **options)
        return None

    def _apply(self, messages: list[Message], tools: list[Tool] | None, options: dict[str, Any]) -> str:
        given = {"strftime_now": self._tell_time, **self.variables}
        given |= generation_options(messages, self.variables) | options | ({"tools": tools} if tools else {})
        return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **given))

    def _fitted(self, message: Message, tools: list[Tool] | None) -> Message:
        """Templates differ in their name for reasoning, and in the form of a call's arguments."""
        if thoughts := [message[key] for key in REASONING_KEYS if message.get(key)]:
            read = self.reasoning_keys(tools)
            if not any(message.get(key) for key in read):
                message = message | dict.fromkeys(read, thoughts[0])
        if message.get("tool_calls"):
            if (source := self.source(tools)) not in self._argument_forms:
                call = message["tool_calls"][0]
                forms = [as_text for as_text in (False, True) if self._writes_arguments(call, tools, as_text)]
                self._argument_forms[source] = forms
            if len(forms := self._argument_forms[source]) == 1:
                message = with_arguments(message, forms[0])
        return message

    def _writes_arguments(self, call: dict[str, Any], tools: list[Tool] | None, as_text: bool) -> bool:
        """In the wrong form they fail, vanish, are quoted twice, or are printed as Python prints them."""
        calls = [with_function(call, arguments=json.dumps(_ARGUMENTS) if as_text else _ARGUMENTS)]
        reply: Message = {"role": "assistant", "content": "", "tool_calls": calls}
        chat = [{"role": "user", "content": "Hi"}, reply]
        try:
            text = self._apply(chat, tools, AS_FINISHED)
        except Exception:
            return False
        end = text.rpartition("first")[2]
        return "two" in end and "second" in end and not end.startswith(('\\"', "': 'one'"))
