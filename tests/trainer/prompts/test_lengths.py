"""Prompts that are too long, and a check that tokenises only a sample."""

import pytest
from tokenizers import normalizers

from tests.tiny import tiny_tokenizer
from tests.trainer.prompts.chats import ASK, OPENING, normalising, refusal, says, template


@pytest.mark.parametrize("odd", ["</s>", "§", "a###b"])
def test_a_row_that_is_dropped_as_too_long_need_not_pass_the_checks(load, odd):
    tokenizer = normalising(normalizers.Replace("§", ""))
    tokenizer.chat_template = template("{{ m.content.split('###')[0] }}")
    rows = [{"prompt": [ASK]}, {"prompt": [says("user", "x" * 99 + odd)]}]
    assert len(load(rows, tokenizer, filter_overlong_prompts=True, max_prompt_length=64)[1]) == 1
    for keys in ({"filter_overlong_prompts": True}, {"truncation": "left", "max_prompt_length": 64}):
        with refusal("skip_prompt_checks", 2):
            load(rows, tokenizer, **keys)


def test_a_check_of_a_sample_finds_the_one_row_that_the_template_cuts(load):
    rows = [{"prompt": [says("user", "a### b" if index == 20 else "ab # ba ba")]} for index in range(50)]
    with refusal("cuts message 1", 21):
        load(rows, template("{{ m.content.split('###')[0] }}"), row_limit=2)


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


@pytest.mark.parametrize("odd", [[says("system", "a"), says("user", "a")], [says("user", "</s>")], "§"])
def test_a_check_of_a_sample_finds_the_one_odd_row(load, odd):
    rows = [{"prompt": [says("user", "a </s > b " * 9)]}] * 50
    tokenizer = normalising(normalizers.Replace("§", ""))
    tokenizer.chat_template = template(where="m.role != 'system'")
    with refusal("skip_prompt_checks", 21):
        load([*rows[:20], {"prompt": odd}, *rows[20:]], tokenizer, row_limit=2)
