"""The model reads the conversation that the user wrote, or the row is refused, in a run and in a check."""

import json
import re
from contextlib import nullcontext
from functools import cache

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from data_prep.errors import DataError
from tests.runs import chat_row, write_rows
from tests.tiny import BOS, CHAT_TEMPLATE, EOS, SPECIAL_TOKENS, TURN, tiny_config, tiny_tokenizer
from tests.trainer.test_config import loaded
from trainer.base.console import Console
from trainer.base.errors import UserError
from trainer.check import rows as check_rows
from trainer.check.findings import Findings
from trainer.data import tokenizer_check
from trainer.data.prompts import describe_truths, load_prompts
from trainer.data.rendering import Renderer
from trainer.data.rows import truth_readers
from trainer.evaluation.model import _as_one_template
from workers.model.files.loading import load_tokenizer

OPENING = "<|turn|>assistant\n"
GENERATION = "{% if add_generation_prompt %}" + OPENING + "{% endif %}"
TOOLS = "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"


def says(role, content, **fields):
    return {"role": role, "content": content, **fields}


def template(text="{{ m.content }}", where="true", role="{{ m.role }}", start="", end=GENERATION):
    turn = f"<|turn|>{role}\n{text}</s>"
    return "<s>" + start + "{% for m in messages if " + where + " %}" + turn + "{% endfor %}" + end


def calling(arguments="{{ c.function.arguments | tojson }}"):
    calls = "{% for c in m.tool_calls %}[{{ c.function.name }} " + arguments + "]{% endfor %}"
    return template("{{ m.content }}{% if 'tool_calls' in m %}" + calls + "{% endif %}", start=TOOLS)


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def call(arguments, content=None):
    calls = [{"type": "function", "function": {"name": "weather", "arguments": arguments}}]
    return [ASK, says("assistant", content, tool_calls=calls), says("tool", "20 C")]


ASK, REPLY = says("user", "Hi there"), says("assistant", "Hello")
WEATHER = tool("weather", city={"type": "string"})
ADD = tool("add", a={"type": "integer", "description": "A term"})


DIALOGUE = (
    "{% for m in messages %}{% if m.role == 'user' %}User: {{ m.content }}\nAssistant: "
    "{% else %}{{ m.content }}\n{% endif %}{% endfor %}"
)


@cache
def usual_data():
    return loaded("data.max_prompt_length=2000").config.data


@pytest.fixture
def load(tmp_path):
    """A check must find the same tokens and notes, or the same fault."""

    def load(rows, tokenizer=CHAT_TEMPLATE, parquet=False, variables=None, **keys):
        tokenizer = tiny_tokenizer(tokenizer) if isinstance(tokenizer, str | dict) else tokenizer
        data = usual_data().model_copy(update=keys | {"apply_chat_template_kwargs": variables or {}})
        files = [str(write_rows(tmp_path / "rows.jsonl", rows))]
        if parquet:
            pq.write_table(pa.Table.from_pylist(rows), files[0])

        def renderer():
            return Renderer(tokenizer, data.apply_chat_template_kwargs, None, data.skip_prompt_checks)

        findings = Findings(Console())
        with findings.noting():
            reading = check_rows.read_rows(files, -1, data, 0, findings)
            sample = check_rows.sample_rows(reading, data, renderer(), findings)
        try:
            found = load_prompts(files, -1, data, 0, renderer())
        except (UserError, DataError) as error:
            assert findings.problems[0].startswith(str(error))
            raise
        assert not findings.problems and sample.notes == found.notes
        assert sample.truth_columns == found.truth_columns
        ids = [list(prompt.token_ids) for prompt in found.prompts]
        assert not sample.is_whole or [list(prompt.token_ids) for prompt in sample.prompts] == ids
        return found, ids, tokenizer.batch_decode(ids)

    return load


@pytest.fixture
def read(load):
    def read(prompt, tokenizer=CHAT_TEMPLATE, tools=None, **keys):
        return load([{"prompt": prompt, "tools": tools}], tokenizer, **keys)[2][0]

    return read


def refusal(pattern, line=1):
    return pytest.raises((UserError, DataError), match=rf"(line|row) {line}\b.*{pattern}")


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


@pytest.mark.parametrize("odd", ["</s>", "§", "a###b"])
def test_a_row_that_is_dropped_as_too_long_need_not_pass_the_checks(load, odd):
    tokenizer = normalising(normalizers.Replace("§", ""))
    tokenizer.chat_template = template("{{ m.content.split('###')[0] }}")
    rows = [{"prompt": [ASK]}, {"prompt": [says("user", "x" * 99 + odd)]}]
    assert len(load(rows, tokenizer, filter_overlong_prompts=True, max_prompt_length=64)[1]) == 1
    for keys in ({"filter_overlong_prompts": True}, {"truncation": "left", "max_prompt_length": 64}):
        with refusal("skip_prompt_checks", 2):
            load(rows, tokenizer, **keys)


def test_a_check_of_a_sample_finds_the_one_row_that_the_template_cuts(load, monkeypatch):
    monkeypatch.setattr(check_rows, "SAMPLED_ROWS", 2)
    rows = [{"prompt": [says("user", "a### b" if index == 20 else "ab # ba ba")]} for index in range(50)]
    with refusal("cuts message 1", 21):
        load(rows, template("{{ m.content.split('###')[0] }}"))


@pytest.mark.parametrize("text", [r"A.\nB", r"a\n\nb", r"a\n b", r"a\n", r"Steps:\n1. Add"])
def test_a_typed_line_break_in_the_system_prompt_is_refused(text):
    with pytest.raises(UserError, match=r"system_prompt.*backslash and an n"):
        loaded(f"data.system_prompt='{text}'")


@pytest.mark.parametrize("text", [r"Use \nabla, \neq and \nRightarrow", r'Write "\n"', "One.\nEnd with \\n"])
def test_a_backslash_that_is_meant_stays_in_the_system_prompt(text):
    assert loaded(f"data.system_prompt={json.dumps(text)}").config.data.system_prompt == text


@pytest.mark.parametrize(
    ("keys", "is_read"),
    [
        (["reward.rule=think_format"], False),
        (["RM.enable=true", "RM.model_path=judge"], False),
        (["RM.enable=true", "RM.model_path=judge", "RM.type=polar"], True),
        (["reward.rule=gsm8k"], True),
        (["FN.path=mine.py"], True),
        (
            ["reward.sources.a.rule=think_format", "reward.sources.b={rule: gsm8k, data_sources: [sums]}"],
            False,
        ),
        (["reward.sources.a.rule=think_format", "reward.sources.b={rule: gsm8k, data_sources: [toy]}"], True),
    ],
)
def test_columns_that_differ_are_refused_only_if_the_ground_truth_is_read(tmp_path, keys, is_read):
    config, findings = loaded(*keys).config, Findings(Console())
    files = [
        write_rows(
            tmp_path / "rows.jsonl", [{"prompt": "a", "data_source": "toy", "answer": 7, "solution": "So 7"}]
        )
    ]
    with refusal("each could be the ground truth") if is_read else nullcontext():
        found = check_rows.read_rows(files, -1, config.data, 0, findings, truth_readers(config))
        assert not findings.problems and found.prompts[0].data_row.ground_truth is None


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


def test_the_system_prompt_comes_first_and_replaces_nothing(read):
    system = says("system", "Be brief")
    for prompt in ([ASK], [system, ASK], [says("system", ""), ASK]):
        assert read(prompt, system_prompt="Be brief") == read([system, ASK])
    with refusal("system message of its own"):
        read([system, ASK], system_prompt="Be slow")
    with refusal("plain text.*data.system_prompt"):
        read("Hi", system_prompt="Be brief")
    with refusal("leaves out message 1"):
        read([ASK], template(where="m.role != 'system'"), system_prompt="Be brief")


@pytest.mark.parametrize("parquet", [False, True])
@pytest.mark.parametrize("save", [list, json.dumps, lambda tools: list(map(json.dumps, tools))])
def test_each_row_has_its_own_tools_in_any_format(load, parquet, save):
    tools = [[WEATHER], [ADD, tool("now")], []]
    found, _, texts = load([{"prompt": [ASK], "tools": save(own)} for own in tools], calling(), parquet)
    for own, text in zip(tools, texts, strict=True):
        shown = "".join(json.dumps(one) + "\n" for one in own)
        assert text == f"<s>{shown}<|turn|>user\nHi there</s>{OPENING}"
    assert [data_row.tools for data_row in found.prompts.data_rows()] == [*tools[:2], None]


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


@pytest.mark.parametrize(
    ("side", "kept"),
    [
        ("left", "klmnopqrstuvwxyz"),
        ("right", "<|turn|>user\nabcdefghij"),
        ("middle", "<|turn|>user\nabcdefgxyz"),
    ],
)
@pytest.mark.parametrize("adds_bos", [True, False])
def test_truncation_keeps_the_start_token_and_the_generation_prompt(read, side, kept, adds_bos):
    prompt, tokenizer = [says("user", "abcdefghijklmnopqrstuvwxyz")], tiny_tokenizer(adds_bos=adds_bos)
    assert read(prompt, tokenizer, truncation=side, max_prompt_length=29) == f"<s>{kept}</s>{OPENING}"
    with refusal("12 tokens after the last message"):
        read(prompt, tokenizer, truncation=side, max_prompt_length=13)


def test_a_doubled_start_token_is_read_once(read):
    assert read([ASK], "{{ bos_token }}" + CHAT_TEMPLATE) == read([ASK])


def test_what_only_looks_wrong_is_a_note(load):
    assert not load([{"prompt": [ASK]}])[0].notes
    source = template().removeprefix("<s>").replace("<|turn|>", "<|im_start|>")
    column, start, token = load([{"prompt": [ASK], "system": "Be brief"}], source)[0].notes
    assert "column system" in column and "no start token" in start and "writes <|im_start|>" in token


def test_the_plan_names_the_ground_truths_column(load, train, tmp_path):
    mixed = [{"prompt": "a", "answer": 1}, {"prompt": "b", "answer": 2}, {"prompt": "c"}]
    assert describe_truths(load(mixed)[0]) == "answer in 2 of the rows, none in 1 of the rows"
    rows = [{"prompt": chat_row(i)["prompt"], "answer": "7", "solution": "So 7."} for i in range(4)]
    options = [
        f"data.train_files={write_rows(tmp_path / 'own.jsonl', rows)}",
        "trainer.total_training_steps=1",
    ]
    run = train(*options, "data.ground_truth_key=answer", "data.system_prompt=Think")
    assert re.search(r"Ground truth +answer\n", run.out)
    assert {(line["gts"], line["input"][:12]) for line in run.dump(1)} == {("7", "system\nThink")}


def saved(folder, tokenizer, **settings):
    tokenizer.save_pretrained(folder)
    tiny_config().save_pretrained(folder)
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    return load_tokenizer(str(folder), False)


def normalising(normalizer):
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizer
    return tokenizer


@pytest.mark.parametrize(
    "settings", [{"tokenizer_class": "LlamaTokenizerFast"}, {"split_special_tokens": True}]
)
def test_a_tokenizers_config_does_not_change_the_prompt(load, tmp_path, settings):
    rows = [{"prompt": [says("user", "What is  6 x 7?\nÉ")]}, {"prompt": "Once upon"}]
    tokenizer = saved(tmp_path / "model", tiny_tokenizer(), **settings)
    assert load(rows, tokenizer)[1] == load(rows)[1]
    tokenizer.save_pretrained(tmp_path / "model")
    assert load(rows, load_tokenizer(str(tmp_path / "model"), False))[1] == load(rows)[1]


@pytest.mark.parametrize(
    ("named", "tokens"),
    [
        ("PreTrainedTokenizerFast", ["123"]),
        ("TokenizersBackend", ["123"]),
        ("GPT2Tokenizer", ["123"]),
        ("Qwen2TokenizerFast", ["1", "2", "3"]),
    ],
)
def test_a_model_type_does_not_overrule_the_tokenizer_that_its_folder_names(tmp_path, named, tokens):
    known = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet()), "12", "123"]
    core = Tokenizer(models.BPE({own: i for i, own in enumerate(known)}, [("1", "2"), ("12", "3")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>").save_pretrained(tmp_path)
    tiny_config("qwen2").save_pretrained(tmp_path)
    file = tmp_path / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"tokenizer_class": named}))
    tokenizer = load_tokenizer(str(tmp_path), False)
    assert tokenizer.tokenize("123") == tokens
    tokenizer.save_pretrained(tmp_path)
    assert load_tokenizer(str(tmp_path), False).tokenize("123") == tokens


def test_what_a_tokenizer_was_saved_with_in_training_does_not_change_the_prompt(load, tmp_path):
    rows, tokenizer = [{"prompt": [ASK]}, {"prompt": "Once upon a time"}], tiny_tokenizer()
    core = tokenizer.backend_tokenizer
    core.post_processor = processors.TemplateProcessing("<s> $A </s>", None, [("<s>", BOS), ("</s>", EOS)])
    core.enable_truncation(8)
    core.enable_padding(direction="left", length=64, pad_token="<pad>")
    core.model.dropout = 0.5
    tokenizer = saved(tmp_path / "model", tokenizer)
    assert load(rows, tokenizer)[1] == load(rows)[1]
    assert tokenizer.backend_tokenizer.model.dropout is None


def test_plain_text_gets_all_that_the_tokenizer_puts_before_it(read):
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<|turn|> <s> $A", None, [("<s>", BOS), ("<|turn|>", TURN)]
    )
    assert read("Hi", tokenizer) == "<|turn|><s>Hi"


def sentencepiece(letters):
    tokens = ["<unk>", "<s>", "</s>", "<|turn|>", "▁", *letters]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [], unk_token="<unk>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    core.add_special_tokens(tokens[:4])
    named = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=CHAT_TEMPLATE, **named)


@pytest.mark.parametrize(
    ("make", "text", "misread"),
    [
        (lambda: normalising(normalizers.Lowercase()), "in Oslo", "in oslo"),
        (lambda: normalising(normalizers.NFKC()), "x²", "x2"),
        (lambda: normalising(normalizers.Replace("  ", " ")), "a  b", "a b"),
        (lambda: normalising(normalizers.Replace("§", "")), "a§b", "ab"),
        (lambda: sentencepiece("ab"), "a ? b", "a<unk>b"),
    ],
)
def test_text_that_the_tokenizer_changes_is_refused(load, make, text, misread):
    with refusal(re.escape(f"the model would read '{misread}'"), 2):
        load([{"prompt": "a b"}, {"prompt": text}], make())


def test_composed_accents_and_sentencepieces_spaces_are_no_loss(read):
    assert read("Cafe\u0301", normalising(normalizers.NFC())) == "<s>Café"
    assert "Hi there" in read([ASK], sentencepiece(sorted(set("Hithereuserassistant\n"))))


def test_rows_that_bring_nothing_new_are_rendered_once_and_never_decoded(tmp_path, monkeypatch):
    tokenizer, calls = tiny_tokenizer(), []
    for owner, name in ((tokenizer_check, "lost_text"), (type(tokenizer), "apply_chat_template")):
        own = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *a, own=own, name=name, **k: calls.append(name) or own(*a, **k)
        )
    files = [write_rows(tmp_path / "rows.jsonl", [chat_row(i, f"Question {i}") for i in range(200)])]
    load_prompts(files, -1, usual_data(), 0, Renderer(tokenizer, {}))
    assert calls.count("lost_text") == 10 and calls.count("apply_chat_template") < 210


@pytest.mark.parametrize("odd", [[says("system", "a"), says("user", "a")], [says("user", "</s>")], "§"])
def test_a_check_of_a_sample_finds_the_one_odd_row(load, monkeypatch, odd):
    monkeypatch.setattr(check_rows, "SAMPLED_ROWS", 2)
    rows = [{"prompt": [says("user", "a </s > b " * 9)]}] * 50
    tokenizer = normalising(normalizers.Replace("§", ""))
    tokenizer.chat_template = template(where="m.role != 'system'")
    with refusal("skip_prompt_checks", 21):
        load([*rows[:20], {"prompt": odd}, *rows[20:]], tokenizer)


@pytest.mark.hub
def test_a_published_tokenizer_gives_the_ids_that_transformers_gives(load):
    tokenizer = load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct", False)
    chat = [says("system", " Be brief.\n"), says("user", "x² in 数学 🙂\r\n\t<think> . "), REPLY, ASK]
    found, (ids,), _ = load([{"prompt": chat}], tokenizer)
    assert ids == tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert not found.notes
