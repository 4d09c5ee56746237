"""A prompt's ids say what its text says, however the tokenizer was saved."""

import json
import re

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from tests.runs import chat_row, write_rows
from tests.tiny import BOS, CHAT_TEMPLATE, EOS, SPECIAL_TOKENS, TURN, tiny_config, tiny_tokenizer
from tests.trainer.prompts.chats import (
    ASK,
    REPLY,
    normalising,
    prompts_of,
    refusal,
    says,
    usual_data,
)
from trainer.data import tokenizer_check
from trainer.data.rendering import Renderer
from workers.model.files.loading import load_tokenizer


def test_a_doubled_start_token_is_read_once(read):
    assert read([ASK], "{{ bos_token }}" + CHAT_TEMPLATE) == read([ASK])


def saved(folder, tokenizer, **settings):
    tokenizer.save_pretrained(folder)
    tiny_config().save_pretrained(folder)
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    return load_tokenizer(str(folder), False)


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
    core = Tokenizer(models.BPE({token: i for i, token in enumerate(known)}, [("1", "2"), ("12", "3")]))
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
        original = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *a, original=original, name=name, **k: calls.append(name) or original(*a, **k)
        )
    files = [write_rows(tmp_path / "rows.jsonl", [chat_row(i, f"Question {i}") for i in range(200)])]
    prompts_of(files, usual_data(), Renderer(tokenizer, {}))
    assert calls.count("lost_text") == 10 and calls.count("apply_chat_template") < 210


@pytest.mark.hub
def test_a_published_tokenizer_gives_the_ids_that_transformers_gives(load):
    tokenizer = load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct", False)
    chat = [says("system", " Be brief.\n"), says("user", "x² in 数学 🙂\r\n\t<think> . "), REPLY, ASK]
    result, (ids,), _ = load([{"prompt": chat}], tokenizer)
    assert ids == tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert not result.warnings
