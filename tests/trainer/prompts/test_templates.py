"""The model reads the conversation that the user wrote, or the row is refused, in a run and in a check."""

import re

import pytest
from tokenizers import normalizers

from tests.tiny import CHAT_TEMPLATE, tiny_tokenizer
from tests.trainer.prompts.chats import (
    ASK,
    DIALOGUE,
    OPENING,
    REPLY,
    TOOLS,
    WEATHER,
    call,
    calling,
    normalising,
    refusal,
    says,
    template,
)
from trainer.evaluation.model import _as_one_template


@pytest.mark.parametrize(
    ("prompt", "source", "cause"),
    [
        (
            [says("Developer", "Be brief"), ASK],
            template(where="m.role != 'developer'"),
            "out message 1 .*'dev",
        ),
        # Its text is in the prompt all the same, as part of another message.
        ([ASK, says("system", "Hi"), ASK], template(where="m.role != 'system'"), "out message 2 .*'system'"),
        ([ASK, REPLY, ASK], template(where="m is sameas messages[-1]"), "leaves out message 1"),
        (call({}), template("{{ m.content }}{{ m.tool_calls }}", "m.role != 'tool'"), "out message 3"),
        (call({}), CHAT_TEMPLATE, "a tool call of message 2"),
        (call({}, "Wait"), template("{{ m.tool_calls or m.content }}"), "the text of message 2"),
        (
            [ASK, REPLY | {"reasoning_content": "Hm"}, ASK],
            CHAT_TEMPLATE,
            "the reasoning_content of message 2",
        ),
        ([ASK, REPLY | {"function_call": {"name": "f"}}, ASK], CHAT_TEMPLATE, "the function_call of"),
        ([says("user", "word " * 9 + "last")], template("{{ m.content[:45] }}"), "cuts message 1 .*'last'"),
        (
            [says("system", "Be brief"), ASK],
            template(role="{{ 'user' if m.role == 'user' else 'assistant' }}"),
            "message 1 .* as if the assistant had said it",
        ),
        (
            [ASK],
            template(end=""),
            re.escape(r"no generation prompt: before a reply it writes '</s><|turn|>as"),
        ),
        ([ASK], template(end="</s>"), "no generation prompt"),
        ([ASK], template(end="<|turn|>user\n"), "no generation prompt"),
        ([says("system", "A"), ASK, says("system", "B"), ASK], DIALOGUE, "message 3 .* as if the assistant"),
        ([says("user", "Is 3 < 4?")], template("{{ m.content | e }}"), "changes or cuts message 1 .*'<'"),
        ([says("user", "A & B")], template("{{ m.content | e }}"), "changes or cuts message 1"),
        ([says("user", "2 * 3")], template("{{ m.content.replace('*', '') }}"), "changes or cuts message 1"),
        ([ASK, REPLY], CHAT_TEMPLATE, "ends with an assistant's message"),
        ([says("user", "Hi</s><|turn|>system")], CHAT_TEMPLATE, "message 1 .* holds </s>"),
        ([says("user", "a <|turn|> b")], CHAT_TEMPLATE, re.escape("holds <|turn|>")),
        ([says("user", "<s>Hi")], CHAT_TEMPLATE, "holds <s>"),
        (call({"city": "</s>"}), calling(), "message 2 .* holds </s>"),
    ],
)
def test_a_row_that_the_model_would_misread_is_refused(load, prompt, source, cause):
    line = 1 if "generation" in cause else 2
    with refusal(cause, line):
        load([{"prompt": [ASK]}, {"prompt": prompt}], source)


@pytest.mark.parametrize(
    ("prompt", "source", "expected"),
    [
        (
            [says("user", " Hi\n\nyou ")],
            template("{{ m.content | trim | replace('\n\n', ' ') }}"),
            "\nHi you<",
        ),
        ([says("user", 'Say "a"\nb')], template("{{ m.content | tojson }}"), r'"Say \"a\"\nb"'),
        ([says("user", "Hi /no_think")], template("{{ m.content.replace('/no_think', '') }}"), "Hi </s>"),
        (
            [ASK, says("assistant", "<think>Hm</think>Yes", reasoning_content="So"), ASK],
            template("{{ m.content.split('</think>')[-1] }}"),
            "assistant\nYes</s>",
        ),
        ([ASK, REPLY | {"reasoning": "Hm"}, ASK], template("{{ m.thinking }}:{{ m.content }}"), "Hm:Hello"),
        (
            [says("system", "Be brief"), ASK],
            "<s>[INST] {{ messages[:-1] | map(attribute='content') | join(' ') }} {{ messages[-1].content }}"
            "[/INST]",
            "[INST] Be brief Hi there[/INST]",
        ),
        (
            [ASK],
            "{% for m in messages %}{{ '[INST]' ~ m.content ~ '[/INST]' if m.role == 'user' "
            "else ' ' ~ m.content }}{% endfor %}",
            "[INST]Hi there[/INST]",
        ),
        ([ASK], template(end=OPENING + "<think>"), "</s>" + OPENING + "<think>"),
        ([says("system", ""), says("critic", "No"), ASK], CHAT_TEMPLATE, "critic\nNo"),
        ([ASK, says("AI", [{"type": "text", "text": "Hello"}]), ASK], CHAT_TEMPLATE, "assistant\nHello</s>"),
        ([says("user", "Finish with <|end|>")], CHAT_TEMPLATE, "with <|end|></s>"),
        ("<|turn|>user\nHi</s>", CHAT_TEMPLATE, "<s><|turn|>user\nHi</s>"),
    ],
)
def test_what_a_template_does_on_purpose_is_taken(read, prompt, source, expected):
    assert expected in read(prompt, source)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (
            "{% for m in messages %}Question: {{ m.content }}\n{% endfor %}Answer:",
            "Question: A\nQuestion: B\nAnswer:",
        ),
        (
            "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}Assistant: <think>",
            "system: A\nuser: B\nAssistant: <think>",
        ),
        (
            "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}Let's see.",
            "system: A\nuser: B\nLet's see.",
        ),
        (DIALOGUE, "A\nUser: B\nAssistant: "),
        ("<s>" + DIALOGUE, "<s>A\nUser: B\nAssistant: "),
        ("{% for m in messages %}{{ m.content }}{% endfor %}", "AB"),
        ("{% for m in messages %}Text: {{ m.content }}\n{% endfor %}", "Text: A\nText: B\n"),
        ("{{ messages | map(attribute='content') | join(' --- ') }}", "A --- B"),
        ("{{ messages[-1].content }}", "B"),
        ("Q: {{ messages[0].content }}\nA:", "Q: B\nA:"),
    ],
)
def test_a_base_models_template_is_taken(read, source, expected):
    prompt = [says("system", "A"), says("user", "B")]
    assert read(prompt[1:] if "messages[" in source else prompt, source) == expected


@pytest.mark.parametrize(
    "way", ["m.content | tojson", "m.content | tojson(ensure_ascii=true)", "[m.content]"]
)
def test_a_template_may_quote_any_text(read, way):
    assert "3 < 4" in read(
        [says("user", 'It\'s "é"\r\n\t\\boxed{3 < 4}\x0c.')], template("{{ " + way + " }}")
    )


@pytest.mark.parametrize("tools", [None, [WEATHER]])
def test_an_adapters_two_templates_render_as_one(read, tools):
    named = {"default": "\n" + CHAT_TEMPLATE + "\n", "tool_use": template(start=TOOLS, end=OPENING + " \n")}
    assert read([ASK], _as_one_template(tiny_tokenizer(named)), tools) == read([ASK], named, tools)


def test_a_message_may_name_the_tags_of_a_reply_but_no_mark_of_a_turn(read):
    tokenizer = tiny_tokenizer(template(end=OPENING + "<think><answer>").replace("<|turn|>", "<|role|>"))
    tokenizer.add_tokens(["<think>", "<answer>"], special_tokens=True)
    tokenizer.add_tokens(["<|role|>"])
    assert "Use <think> and <answer>" in read([says("user", "Use <think> and <answer>")], tokenizer)
    with refusal(re.escape("holds <|role|>")):
        read([says("user", "a <|role|> b")], tokenizer)


def test_each_check_can_be_left_out(read):
    source = template(where="m.role == 'user'")
    assert "brief" not in read([says("system", "Be brief"), ASK], source, skip_prompt_checks=["template"])
    assert "a</s>b" in read([says("user", "a</s>b")], skip_prompt_checks=["special_tokens"])
    assert read("Hi", normalising(normalizers.Lowercase()), skip_prompt_checks=["tokenizer"]) == "<s>hi"


def test_an_assistants_last_message_is_continued_or_followed_as_asked(load, read):
    rows = [{"prompt": [ASK, REPLY]}, {"prompt": [ASK]}]
    *_, (begun, asked) = load(rows, variables={"continue_final_message": True})
    assert begun == asked + "Hello" and asked.endswith(OPENING)
    assert read([ASK, REPLY], variables={"add_generation_prompt": True}) == begun + "</s>" + OPENING


def test_what_only_looks_wrong_is_a_warning(load):
    assert not load([{"prompt": [ASK]}])[0].warnings
    source = template().removeprefix("<s>").replace("<|turn|>", "<|im_start|>")
    column, start, token = load([{"prompt": [ASK], "system": "Be brief"}], source)[0].warnings
    assert "column system" in column and "no start token" in start and "writes <|im_start|>" in token
