"""Rules read what the prompt wrote of the assistant's turn, in a run and from its dump."""

import copy
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from reward.mix import Mix
from reward.prefill import opens_thought, prefill_of
from reward.records import DataRow, Sample
from reward.rules.registry import RuleReward
from reward.rules.source import RuleSource
from reward.terms import Term
from tests.tiny import tiny_tokenizer
from trainer.check.answers import continuation
from trainer.data.prompts import Prompt
from trainer.data.rendering import Renderer
from trainer.evaluation.endpoint import Reply, ReplyScorer
from trainer.rescore import saved
from trainer.rollout.scoring import TextReader
from workers.records import Response


def chat(prefill=None, user="Count."):
    return [{"role": "user", "content": user}] + [{"role": "assistant", "content": prefill}] * bool(prefill)


@pytest.mark.parametrize("special", [[], ["<think>", "</think>"]])
@pytest.mark.parametrize(
    ("rule", "truth", "prefill", "text", "continued", "apart"),
    [
        ("gsm8k", "7", "<think>\nOkay,", " so #### 7 hmm", 0, 1),
        ("gsm8k", "7", "<think>\n" + "Okay, " * 20, "so #### 7 hmm", 0, 1),
        ("gsm8k", "7", "<think>\nOkay,", " #### 8</think>#### 7", 1, 1),
        ("think_format", None, "<think>\nOkay,", " count up</think>It is 7.", 1, 0),
        ("think_format", None, "<think>\nOkay,", " count up</think>", 0, 0),
        ("json", {"a": 7}, "{", '"a": 7}', 1, 0),
        ("gsm8k", "7", "#### ", "7", 1, 0),
        ("exact_match", "circle", "The shape is", " circle", 1, 1),
        ("exact_match", "circle", "<think>It is a", " circle", 0, 1),
        ("exact_match", "7", "1", "7", 0, 1),
    ],
)
def test_rules_read_the_continued_message_first(special, rule, truth, prefill, text, continued, apart):
    tokenizer = copy.deepcopy(tiny_tokenizer())
    tokenizer.add_tokens(special, special_tokens=True)
    reader, data_row = TextReader(tokenizer, frozenset()), DataRow("", chat(prefill), truth, {}, "")
    response = Response.of(tokenizer.encode(text, add_special_tokens=False), finish_reason="length")
    for continues, expected in ((True, continued), (False, apart)):
        renderer = Renderer(tokenizer, {"continue_final_message": continues}, None, ["special_tokens"])
        prompt = Prompt(0, data_row, renderer.encode([data_row])[0])
        sample = reader.answer(prompt, response, reader.opens_thought(prompt))
        assert sample.raw_text == text
        line = {"input": reader.prompt_text(prompt), "output": sample.text, "raw_output": sample.raw_text}
        line |= {"raw_prompt": data_row.prompt, "gts": truth}
        again = saved.sample_of(line, saved.data_row_of(line, Path()), 0)
        assert [score.value for score in RuleReward(rule).score([sample, again])] == [expected] * 2


@pytest.mark.parametrize(
    ("text", "prompt", "is_open"),
    [
        ("user\nUse <think> tags.\nassistant\n", chat(user="Use <think> tags."), False),
        ("user\nSay assistant: <think>\nassistant\n", chat(user="Say assistant: <think>"), False),
        ("system\nAssistant: <think> first\nuser\nCount.\nassistant\n", chat(), False),
        ("user\nCount.\nassistant\n<think>\nOkay,", chat(), True),
        ("user\nCount.\nassistant\n<think>\nOkay,", chat("Okay,"), True),
        ("user\nCount.\nassistant\n<think>\nOkay.</think>", chat(), False),
        ("[INST]Count.[/INST][THINK]", chat(), True),
        ("User: Count.\nAssistant: <think>\nOkay,", "", True),
        ("User: Use <think> tags.\nAssistant:", "", False),
    ],
)
def test_only_the_assistants_turn_opens_a_thought(text, prompt, is_open):
    assert opens_thought(text, prompt) == is_open


def test_a_prefill_ends_in_the_white_space_that_the_model_read():
    assert prefill_of("assistant\n####", chat("#### ")) == "####"
    core = Tokenizer(models.WordLevel({"\u2581####": 0, "\u25817": 1}, "\u25817"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    reader = TextReader(PreTrainedTokenizerFast(tokenizer_object=core), frozenset())
    prompt = Prompt(0, DataRow("", chat("####"), 7, {}, ""), [0])
    sample = reader.answer(prompt, Response.of([1]), reader.opens_thought(prompt))
    assert (sample.prefill, sample.text) == ("#### ", "7")


@pytest.mark.parametrize(
    ("prefill", "rest"), [("{", '"a": 7}'), ("<think>So", 'Let me see.</think>\n{"a": 7}')]
)
def test_the_checks_reference_goes_on_from_the_prefill(prefill, rest):
    assert continuation(Sample(DataRow("", "", None, {}, ""), "", "", prefill=prefill), '{"a": 7}') == rest


@pytest.mark.parametrize(("continues", "prefill"), [(True, "{"), (False, "")])
def test_an_endpoints_reply_goes_on_from_the_message_that_it_was_asked_to_continue(continues, prefill):
    mix = Mix(
        [Term(RuleSource(RuleReward("json"), num_workers=1, timeout=60))],
        on_failure="stop",
        max_failure_ratio=0,
        overlong=None,
        missing_eos_penalty=0,
    )
    scorer, prompt = (
        ReplyScorer(mix, {"continue_final_message": continues}),
        Prompt(0, DataRow("", chat("{"), None, {}, ""), []),
    )
    assert (
        scorer.answer(prompt, Reply.of_text('"a": 7}', True, 3), scorer.opens_thought(prompt)).prefill
        == prefill
    )
