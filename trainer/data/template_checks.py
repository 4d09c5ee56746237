"""Refuse a row if the chat template would give the model another conversation than the row holds.

A search for each message's text in the prompt is all that most rows cost. That misses a message whose text
also stands elsewhere, so the first row of each shape is rendered again, with a marker for each of its parts.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterator
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase

from data_prep.errors import excerpt
from data_prep.rows.messages import Message
from data_prep.rows.tools import Tool, function_of, with_function
from reward.records import DataRow
from trainer.config.keys import MODEL
from trainer.data.chat_template import AS_FINISHED, REASONING_KEYS, ChatTemplate, generation_options
from trainer.data.images.column import PLACEHOLDER

_OTHER_TEMPLATE = f"set {MODEL}.custom_chat_template"
# Such as </think>, [/THINK] and /no_think: what a template may look for in a message, and take out.
_SWITCH = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}\]|/[a-z_]{1,40}")
_THOUGHT_TAG = re.compile(r"[<\[][^<>\[\]\s]*(think|thought)[^<>\[\]\s]*[>\]]", re.IGNORECASE)
_PART_OF_A_REPLY = re.compile("think|thought|answer", re.IGNORECASE)
_MARK = re.compile(r"MarkOf(Text|Call)[\dx]+Z")
_CUT_AT = re.compile(r"""(?:split|partition|replace)\(\s*(["'])(.+?)\1""")
_REPLY: Message = {"role": "assistant", "content": "MarkOfReply"}


def shape_of(row: DataRow) -> Hashable:
    """What a template's branches depend on, but for the texts."""
    assert not isinstance(row.prompt, str)
    return len(row.tools or ()), *(
        (
            turn["role"],
            bool(turn["content"].strip()),
            len(turn.get("tool_calls", ())),
            *filter(turn.get, turn),
        )
        for turn in row.prompt
    )


def _mark(kind: str, *places: int) -> str:
    return f"MarkOf{kind}{'x'.join(map(str, places))}Z"


class TemplateChecks:
    """Compares rows with their prompts. `form` turns messages into the template's input, as images need."""

    def __init__(
        self,
        template: ChatTemplate,
        tokenizer: PreTrainedTokenizerBase,
        form: Callable[[list[Message]], list[Message]],
    ) -> None:
        self._template, self._tokenizer, self._form = template, tokenizer, form
        self._faults: dict[Hashable, str | None] = {}

    def fault(self, row: DataRow, text: str) -> str | None:
        assert not isinstance(row.prompt, str)
        if (shape := shape_of(row)) not in self._faults:
            self._faults[shape] = next(self._faults_of_shape(row), None)
        if self._faults[shape]:
            return self._faults[shape]
        for index, message in enumerate(row.prompt):
            if message["content"].strip() not in text and (word := self._lost_word(message, row, text)):
                return (
                    f"the chat template changes or cuts {_name(index, message)}, at {excerpt(word)}. "
                    f"Fix the row, or {_OTHER_TEMPLATE}."
                )
        return None

    def special_token_in(self, row: DataRow) -> str | None:
        """Name a token in the row that would end a turn or begin another, in the middle of a message."""
        assert not isinstance(row.prompt, str)
        for index, message in enumerate(row.prompt):
            if match := self.turn_tokens.search(str(message) if len(message) > 2 else message["content"]):
                return f"{_name(index, message)} holds {match[0]}"
        match = self.turn_tokens.search(str(row.tools)) if row.tools else None
        return f"a tool holds {match[0]}" if match else None

    def cut_points_in(self, row: DataRow) -> frozenset[tuple[str, str]]:
        """The texts at which the template splits or replaces, each with the role of a message that has it."""
        assert not isinstance(row.prompt, str)
        points = self._cut_points
        return frozenset(
            (turn["role"], text) for text in points for turn in row.prompt if text in turn["content"]
        )

    def marked_ending(self, row: DataRow) -> str:
        """What follows the last message's text, after a letter that stands for it."""
        marks = list(_MARK.finditer(text := self._attempt(*self._marked(row)) or ""))
        return text[marks[-1].end() - 1 :] if marks else ""

    @cached_property
    def frame(self) -> str:
        """What the template writes round the messages of a dialogue, after any system message of its own."""
        chat = [{"role": "user", "content": _mark("First")}, _REPLY, {"role": "user", "content": "Hi"}]
        return (self._attempt(chat, None) or self._attempt(chat[:1], None) or "").partition(_mark("First"))[2]

    @cached_property
    def _cut_points(self) -> set[str]:
        given = self._template.variables.get("chat_template") or self._tokenizer.chat_template or ""
        source = " ".join(given.values()) if isinstance(given, dict) else given
        return set(filter(str.strip, (match[2].replace("\\n", "\n") for match in _CUT_AT.finditer(source))))

    @cached_property
    def turn_tokens(self) -> re.Pattern[str]:
        """Other special tokens, such as <think> or <answer>, are what a prompt means when it names them."""
        tokenizer = self._tokenizer
        # Not every model flags its marks of a turn as special.
        added = tokenizer.added_tokens_decoder.values()
        marks = [token.content for token in added if token.special or _SWITCH.fullmatch(token.content)]
        tokens = [mark for mark in marks if mark in self.frame and not _PART_OF_A_REPLY.search(mark)]
        tokens += [str(token) for token in (tokenizer.bos_token, tokenizer.eos_token) if token]
        return re.compile("|".join(map(re.escape, filter(str.strip, tokens))) or "(?!)")

    def _attempt(self, messages: list[Message], tools: list[Tool] | None, **options: Any) -> str | None:
        return self._template.attempt(self._form(messages), tools, **options)

    def _marked(self, row: DataRow) -> tuple[list[Message], list[Tool]]:
        assert not isinstance(row.prompt, str)
        messages = []
        for index, message in enumerate(row.prompt):
            marks: Message = {"content": _mark("Text", index)} if message["content"].strip() else {}
            if calls := message.get("tool_calls"):
                marks["tool_calls"] = [
                    with_function(call, name=(mark := _mark("Call", index, place)), arguments={"key": mark})
                    for place, call in enumerate(calls)
                ]
            messages.append(message | marks)
        tools = row.tools or self._template.variables.get("tools") or []
        return messages, [with_function(tool, name=_mark("Tool", place)) for place, tool in enumerate(tools)]

    def _faults_of_shape(self, row: DataRow) -> Iterator[str]:
        assert not isinstance(row.prompt, str)
        messages, tools = self._marked(row)
        if (text := self._attempt(messages, tools)) is None:
            return
        for tool, marked in zip(row.tools or self._template.variables.get("tools") or [], tools, strict=True):
            if function_of(marked)["name"] not in text:
                yield (
                    f"the chat template does not show the tool {excerpt(function_of(tool).get('name'))}. Use "
                    f"a model that takes tools, or {_OTHER_TEMPLATE}. If the messages describe the tools "
                    "already, set data.tools_key=null."
                )
        roles = {"user", "assistant"}
        for index, message in enumerate(messages):
            name = _name(index, message)
            for part in self._lost_parts(messages, tools, index, text):
                yield f"the chat template leaves out {part}{name}. Fix the row, or {_OTHER_TEMPLATE}."
            if message["role"] not in roles and message["content"].strip():
                as_reply = [*messages[:index], message | {"role": "assistant"}, *messages[index + 1 :]]
                as_request = [*messages[:index], message | {"role": "user"}, *messages[index + 1 :]]
                requested = self._attempt(as_request, tools)
                if self._attempt(as_reply, tools) != text or requested == text:
                    roles.add(message["role"])
                elif not self._is_preamble(messages, index, text, requested or ""):
                    yield (
                        f"the chat template writes {name} as if the assistant had said it. Give it another "
                        f"role, or {_OTHER_TEMPLATE}."
                    )
        if opening := self._missing_opening(messages, tools, text):
            yield (
                f"the chat template has no generation prompt: before a reply it writes {opening!r}, but it "
                f"does not end the prompt so. The model would not know that it is to answer. To add that "
                f"under add_generation_prompt, {_OTHER_TEMPLATE}."
            )

    def _is_preamble(self, messages: list[Message], index: int, text: str, requested: str) -> bool:
        """Bare text before the first turn is nobody's. `requested` is the prompt if a user had said it."""
        before, _, after = text.partition(messages[index]["content"])
        end = self._tokenizer.eos_token
        return (
            not any(turn["role"] in ("user", "assistant") for turn in messages[:index])
            and requested.startswith(before.rstrip())
            and not (end and after.lstrip().startswith(str(end)))
        )

    def _lost_parts(self, messages: list[Message], tools: list[Tool], index: int, text: str) -> Iterator[str]:
        message, source = messages[index], self._template.source(tools)
        calls = message.get("tool_calls", ())
        if message["content"].strip() and message["content"] not in text:
            # Some take the text beside a call for thinking, which they show only until the turn is over.
            so_far = self._attempt(messages[: index + 1], tools, **AS_FINISHED) if calls else None
            if message["content"] not in (so_far or ""):
                yield "the text of " if calls else ""
        if any(function_of(call)["name"] not in text for call in calls):
            yield "a tool call of "
        if message.get("function_call") and not re.search(r"function_call\b", source):
            yield "the function_call of "
        # A template that knows of thinking decides which of it the model is to see again.
        if not (self._template.reasoning_keys(tools) or _THOUGHT_TAG.search(source)):
            yield from (f"the {key} of " for key in REASONING_KEYS if message.get(key))

    def _missing_opening(self, messages: list[Message], tools: list[Tool], text: str) -> str | None:
        """A template needs no generation prompt if it always ends with a cue, such as [/INST] or Answer:.

        Nor does one that writes all roles alike.
        """
        options, last = generation_options(messages, self._template.variables), messages[-1]["content"]
        # After a tool's result, the assistant's turn may simply go on.
        if not (options["add_generation_prompt"] and last.strip()) or messages[-1]["role"] == "tool":
            return None
        if text != self._attempt(messages, tools, **AS_FINISHED):
            return None

        def opening_of(role: str) -> str | None:
            longer = self._attempt([*messages, _REPLY | {"role": role}], tools, **AS_FINISHED) or ""
            opening, match, _ = longer.partition(last)[2].partition(_REPLY["content"])
            return opening if match else None

        if not (opening := opening_of("assistant")):
            return None
        ending, of_reply, of_request = (
            _squeezed(_THOUGHT_TAG.sub("", part))
            for part in (text.rpartition(last)[2], opening, opening_of("user") or "")
        )
        if ending.startswith(of_reply) or of_reply == of_request:
            return None
        # What would as well stand before a user's message is no cue, and neither is an end token.
        cue = ending.removesuffix(self._tokenizer.eos_token or "")
        return opening if (of_request or of_reply).startswith(cue) else None

    def _lost_word(self, message: Message, row: DataRow, text: str) -> str | None:
        """A template may change white space, quote a text, obey switches in it and drop earlier thinking."""
        content, source = message["content"].replace(PLACEHOLDER, "\n"), self._template.source(row.tools)
        switches = [match for match in _SWITCH.finditer(content) if match[0] in source]
        if message["role"] == "assistant" and switches:
            content = content[switches[-1].end() :]
        content = _SWITCH.sub(lambda match: "\n" if match[0] in source else match[0], content)
        place, text = 0, _squeezed(text)
        for line in content.replace("\t", "\n").splitlines():
            if (end := _end_of(line, text, place)) is None:
                return _first_lost(line, text, place)
            place = end
        return None


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _end_of(line: str, text: str, start: int) -> int | None:
    """Where it ends in a squeezed text: as written, or quoted as JSON or Python does it."""
    if text.startswith(bare := _squeezed(line), start):
        return start + len(bare)
    quoted = json.dumps(line, ensure_ascii=False)[1:-1], json.dumps(line)[1:-1], repr(f'{line}"')[1:-2]
    forms = {bare, *map(_squeezed, quoted)}
    return min((place + len(form) for form in forms if (place := text.find(form, start)) >= 0), default=None)


def _first_lost(line: str, text: str, start: int) -> str:
    words = list(re.finditer(r"\S+", line))
    place = bisect_left(words, True, key=lambda word: _end_of(line[: word.end()], text, start) is None)
    return words[min(place, len(words) - 1)][0]


def _name(index: int, message: Message) -> str:
    return f"message {index + 1} (role {excerpt(message['role'])})"
