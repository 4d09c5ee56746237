"""Tools and tool calls reach the model as they were written, whatever the file and the template."""

import json

import pytest

from tests.tiny import CHAT_TEMPLATE
from tests.trainer.prompts.chats import (
    ADD,
    ASK,
    OPENING,
    TOOLS,
    WEATHER,
    call,
    calling,
    refusal,
    says,
    template,
    tool,
)


@pytest.mark.parametrize("parquet", [False, True])
@pytest.mark.parametrize("save", [list, json.dumps, lambda tools: list(map(json.dumps, tools))])
def test_each_row_has_its_own_tools_in_any_format(load, parquet, save):
    tools = [[WEATHER], [ADD, tool("now")], []]
    result, _, texts = load(
        [{"prompt": [ASK], "tools": save(listed)} for listed in tools], calling(), parquet
    )
    for listed, text in zip(tools, texts, strict=True):
        shown = "".join(json.dumps(one) + "\n" for one in listed)
        assert text == f"<s>{shown}<|turn|>user\nHi there</s>{OPENING}"
    assert [data_row.tools for data_row in result.prompts.data_rows()] == [*tools[:2], None]


def test_tools_that_cannot_be_shown_are_refused(read):
    with refusal("does not show the tool 'weather'"):
        read([says("user", "weather?")], tools=[WEATHER])
    with refusal("does not show the tool 'weather'"):
        read([ASK], variables={"tools": [WEATHER]})
    with refusal("does not show the tool 'add'"):
        read([ASK], template(start="{{ tools[0] | tojson }}"), [WEATHER, ADD])
    with refusal("plain text.*the column tools"):
        read("Hi", tools=[WEATHER])
    with refusal("other tools than"):
        read([ASK], calling(), [ADD], variables={"tools": [WEATHER]})
    assert read([ASK], tools=["hammer"], tools_key=None) == read([ASK])


def test_rows_with_tools_get_the_template_that_is_named_for_them(read):
    named = {"default": CHAT_TEMPLATE, "tool_use": template(start="Tools: " + TOOLS)}
    assert read([ASK], named, [WEATHER]).startswith(f"<s>Tools: {json.dumps(WEATHER)}")
    assert read([ASK], named, []) == read([ASK])


def test_parquets_nulls_stay_out_of_calls_and_written_ones_stay_in(load, read):
    rows = [{"prompt": call(arguments)} for arguments in ({"city": "Oslo"}, {"days": 2, "step": 0.5})]
    assert load(rows, calling(), parquet=True)[2] == load(rows, calling())[2]
    assert '{"city": null}' in read(call({"city": None}), calling())
    assert '{"city": null}' in read(json.dumps(call({"city": None})), calling(), parquet=True)
    exported = tool("f", a={"default": None, "enum": None, "description": None}, default=None)
    assert json.dumps(tool("f", a={"default": None})) in read([ASK], calling(), [exported])


def test_a_number_that_parquet_may_have_changed_is_refused(load):
    with refusal(r"arguments.days is 2.0, which parquet may have made of 2"):
        load([{"prompt": call({"days": days})} for days in (2, 0.5)], calling(), parquet=True)


@pytest.mark.parametrize("save", [dict, json.dumps])
@pytest.mark.parametrize(
    "way", ["c.function.arguments | tojson", "c.function.arguments", "'' + c.function.arguments"]
)
def test_a_calls_arguments_are_json_whichever_form_the_template_takes(read, save, way):
    assert '[weather {"city": "Oslo"}]' in read(call(save({"city": "Oslo"})), calling("{{ " + way + " }}"))
