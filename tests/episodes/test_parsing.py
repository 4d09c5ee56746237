import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.episodes.templates import TOOLS
from trainer.episodes.parsing import PARSERS

CALLS = {
    "hermes": '<tool_call>\n{"name": "join", "arguments": {"a": 1, "b": "2"}}\n</tool_call>',
    "qwen3_coder": "<tool_call>\n<function=join>\n<parameter=a>\n1\n</parameter>\n"
    "<parameter=b>\n2\n</parameter>\n</function>\n</tool_call>",
    "glm": "<tool_call>join\n<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n<arg_key>b</arg_key>"
    "<arg_value>2</arg_value></tool_call>",
    "gpt-oss": "<|channel|>commentary to=functions.join <|constrain|>json<|message|>"
    '{"a": 1, "b": "2"}<|call|>',
}


def parse(name, text, tools=TOOLS):
    return PARSERS[name](text, tools, True)


def hermes(arguments):
    return f'<tool_call>{{"name": "join", "arguments": {arguments}}}</tool_call>'


@pytest.mark.parametrize("name", PARSERS)
def test_calls_are_read_with_the_types_of_the_schema(name):
    parsed = parse(name, CALLS[name] * 2)
    assert (parsed.calls, parsed.content) == ([("join", '{"a": 1, "b": "2"}')] * 2, "")


@pytest.mark.parametrize("name", PARSERS)
def test_without_tools_a_call_is_text(name):
    parsed = parse(name, CALLS[name], [])
    assert (parsed.calls, parsed.malformed_calls, "1" in parsed.content) == ([], 0, True)


@pytest.mark.parametrize("form", ["<think>{}</think>A", "[THINK]{}[/THINK]A", "A<think>{}"])
@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "glm"])
def test_a_call_inside_thinking_is_no_call(name, form):
    parsed = parse(name, form.format(CALLS[name]))
    assert (parsed.calls, parsed.content, parsed.reasoning) == ([], "A", CALLS[name])


def test_gpt_oss_may_speak_of_a_call_in_its_analysis():
    thought = 'I could write to=functions.join {"a": 1}'
    text = f"<|channel|>analysis<|message|>{thought}<|end|><|start|>assistant<|channel|>final<|message|>A"
    parsed = parse("gpt-oss", text)
    assert (parsed.calls, parsed.content, parsed.reasoning) == ([], "A", thought)


def test_an_argument_may_hold_think_tags_or_be_json_text():
    arguments = {"b": "<think>"}
    for written in (json.dumps(arguments), json.dumps(json.dumps(arguments))):
        assert parse("hermes", hermes(written)).calls == [("join", json.dumps(arguments))]


MALFORMED = ["[1]", "{'a': 1}", '{"a": NaN}', '{"a": 1e999}', r'{"b": "\ud800"}', "[" * 99999, "9" * 9999]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(("hermes", hermes(arguments)) for arguments in MALFORMED),
        ("hermes", '<tool_call>{"name": 3, "arguments": {}}</tool_call>'),
        ("hermes", "<tool_call>[]</tool_call>"),
        ("hermes", CALLS["hermes"].removesuffix("</tool_call>")),
        ("qwen3_coder", CALLS["qwen3_coder"].replace("</parameter>", "", 1)),
        ("qwen3_coder", CALLS["hermes"]),
        ("glm", CALLS["glm"].replace("<arg_value>2", "2")),
        ("gpt-oss", CALLS["gpt-oss"].replace("}", "")),
    ],
    ids=lambda value: value[-40:],
)
def test_a_malformed_call_is_counted_and_spares_the_one_before(name, text):
    parsed = parse(name, CALLS[name] + text)
    assert (len(parsed.calls), parsed.malformed_calls) == (1, 1)


def test_a_value_is_never_evaluated():
    code = "__import__('os').getpid()"
    (call,) = parse("qwen3_coder", CALLS["qwen3_coder"].replace("1", code)).calls
    assert json.loads(call.arguments)["a"] == code


PIECES = sorted(
    {piece for call in CALLS.values() for piece in call.replace("<", "\0<").split("\0")} | {"<think>"}
)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=12))
def test_any_text_gives_calls_whose_arguments_are_objects(pieces):
    for name in PARSERS:
        assert all(
            isinstance(json.loads(call.arguments), dict) for call in parse(name, "".join(pieces)).calls
        )
