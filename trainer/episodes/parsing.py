"""Read a reply's thinking, text and tool calls from what the policy wrote. Nothing in it is evaluated."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from transformers.utils.chat_parsing import parse_response

from data_prep.rows.tools import Tool
from reward.think_format import CLOSE, OPEN


class Call(NamedTuple):
    name: str
    # A JSON object, as text.
    arguments: str


@dataclass
class Parsed:
    # A malformed call stays in it as text.
    content: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    malformed_calls: int = 0


# Takes what stands between a call's tags, and returns the name and the arguments. It may raise ValueError.
_CallReader = Callable[[str, list[Tool]], tuple[Any, Any]]

_BLOCK = re.compile(
    rf"(?:{OPEN.pattern})(?P<thought>.*?)(?:{CLOSE.pattern}|\Z)|<tool_call>(?P<call>.*?)(?P<end></tool_call>|\Z)",
    re.DOTALL,
)
_HARMONY_END = re.compile(r"<\|(?:end|call|return)\|>")
_HARMONY_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")
_HARMONY_ANALYSIS = re.compile(r"<\|channel\|>\s*analysis")


def _checked(read: Callable[[], tuple[Any, Any]]) -> Call | None:
    try:
        name, arguments = read()
        if not (isinstance(name, str) and name and isinstance(arguments, dict)):
            return None
        call = Call(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
        # JSON can spell half a character, which no tokenizer or file takes.
        "".join(call).encode()
    except (ValueError, RecursionError):
        return None
    return call


def _read_hermes(body: str, tools: list[Tool]) -> tuple[Any, Any]:
    call = json.loads(body)
    if not isinstance(call, dict):
        raise ValueError("A call is an object")
    # Some models were trained on arguments that are JSON text, as in OpenAI's messages.
    arguments = call.get("arguments")
    return call.get("name"), json.loads(arguments) if isinstance(arguments, str) else arguments


def _element_reader(name: str, opening: str, argument: str) -> _CallReader:
    """Read arguments that are XML elements. transformers gives the values the types of the tool's schema."""
    calls = {
        "open_pattern": rf"<tool_call>\s*{name}",
        "close": "</tool_call>",
        "repeats": True,
        "content": "xml-inline",
        "content_args": {"tag_pattern": argument},
        "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
    }
    template = {"start_anchor": "assistant", "fields": {"tool_calls": calls}}

    def read(body: str, tools: list[Tool]) -> tuple[Any, Any]:
        message = parse_response(f"<tool_call>{body}</tool_call>", template, prefix="", tools=list(tools))
        function = message.get("tool_calls", [{}])[0].get("function")
        # The library passes over an element that is not closed, and keeps the last of two with one name.
        if not function or len(function["arguments"]) != body.count(opening):
            raise ValueError("The call's elements do not pair up")
        return function["name"], function["arguments"]

    return read


def _parse_tagged(read: _CallReader, text: str, tools: list[Tool], splits_thinking: bool) -> Parsed:
    parsed, thoughts = Parsed(), []

    def take(block: re.Match[str]) -> str:
        if block["call"] is None:
            if not splits_thinking:
                return block[0]
            thoughts.append(block["thought"].strip())
            return ""
        if not tools:
            return block[0]
        if block["end"] and (call := _checked(partial(read, block["call"], tools))):
            parsed.calls.append(call)
            return ""
        parsed.malformed_calls += 1
        return block[0]

    content = _BLOCK.sub(take, text)
    parsed.content = content if content == text else content.strip()
    parsed.reasoning = "\n".join(filter(None, thoughts))
    return parsed


def _parse_harmony(text: str, tools: list[Tool], splits_thinking: bool) -> Parsed:
    """gpt-oss writes several messages in a turn, each with a header. Its library downloads a vocabulary."""
    parsed = Parsed()
    for message in _HARMONY_END.split(text):
        header, has_header, body = message.partition("<|message|>")
        recipient = _HARMONY_RECIPIENT.search(header) if tools else None
        if recipient and has_header and (call := _checked(lambda: (recipient[1], json.loads(body)))):  # noqa: B023
            parsed.calls.append(call)
        elif recipient and (has_header or "<|channel|>" in header):
            parsed.malformed_calls += 1
            parsed.content += body
        elif has_header and _HARMONY_ANALYSIS.search(header):
            parsed.reasoning += body
        else:
            parsed.content += body if has_header else header
    return parsed


_read_qwen3_coder = _element_reader(
    r"<function=(?P<name>[^<>\s]+)>",
    "<parameter=",
    r"<parameter=(?P<key>[^<>\s]+)>\n?(?P<value>.*?)\n?</parameter>",
)
_read_glm = _element_reader(
    r"(?P<name>[\w.-]+)(?=\s*<(?:arg_key|/tool_call)>)",
    "<arg_key>",
    r"<arg_key>(?P<key>[^<>]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
)

# Each takes the text, the tools on offer, and whether thinking is to be taken out of the content.
# With no tools, a call is plain text. Inside thinking it always is.
PARSERS: dict[str, Callable[[str, list[Tool], bool], Parsed]] = {
    "hermes": partial(_parse_tagged, _read_hermes),
    "qwen3_coder": partial(_parse_tagged, _read_qwen3_coder),
    "glm": partial(_parse_tagged, _read_glm),
    "gpt-oss": _parse_harmony,
}
