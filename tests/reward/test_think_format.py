import pytest
from hypothesis import given
from hypothesis import strategies as st

from reward.records import Answer
from reward.rules import RuleReward
from tests.reward.rule_cases import row, score, seeded

TAGS = ("<think>", "</think>")


@pytest.mark.parametrize("special", [(), TAGS, TAGS[1:]])
@pytest.mark.parametrize(
    ("tokens", "value"),
    [
        ("\n|<think>|Yes.|</think>|\nYes.", 1),
        ("<think>|</think>|t", 1),
        ("<think>|hm|<pad>|</think>|No", 1),
        ("<think>|hm|</think>| \n", 0),
        ("<think>|hm|<pad>|</think>|<pad>", 0),
        ("So |<think>|hm|</think>|Yes.", 0),
        ("<think>|hm", 0),
        ("hm|</think>|Yes.", 0),
        ("<think>|<think>|hm|</think>|Yes.", 0),
        ("<think>|hm|</think>|Yes.|</think>", 0),
        ("", 0),
    ],
)
def test_one_block_then_an_answer_whether_or_not_the_tags_are_special(tokens, value, special):
    text = "".join(token for token in tokens.split("|") if token not in (*special, "<pad>"))
    result = score("think_format", text, raw_text=tokens.replace("|", ""))
    assert (result.value, result.parts) == (value, {"think_format": value})


@seeded
@given(st.lists(st.sampled_from([*TAGS, "t", " "]), max_size=5), st.sampled_from([(), TAGS]))
def test_any_order_of_tags_and_words(tokens, special):
    tokens = ["<think>", *tokens]
    words = [token for token in tokens if token != " "]
    expected = [word for word in words if word in TAGS] == [*TAGS] and words[-1] == "t"
    text = "".join(token for token in tokens if token not in special)
    assert score("think_format", text, raw_text="".join(tokens)).value == expected


def test_the_json_rule_skips_a_draft_between_special_tags():
    raw_text = '<think>{"a": 2}</think>{"a": 1}'
    assert score("json", '{"a": 2}{"a": 1}', {"a": 1}, raw_text=raw_text).value == 1
    assert score("json", '{"a": 1}', {"a": 1}, raw_text='<think>{"a": 1}').value == 0


@pytest.mark.parametrize("special", [(), TAGS, TAGS[1:]])
@pytest.mark.parametrize(
    ("rule", "truth", "form"),
    [
        ("gsm8k", "7", "#### %d"),
        ("dapo_math", "7", "Answer: %d"),
        ("dapo_math", "7", "\\boxed{%d}"),
        ("math_verify", "7", "\\boxed{%d}"),
        ("exact_match", "7", "%d"),
        ("json", {"a": 7}, '{"a": %d}'),
        ("json_exact", {"a": 7}, '{"a": %d}'),
    ],
)
def test_every_rule_reads_what_follows_the_thought_and_no_draft(rule, truth, form, special):
    def accuracy(in_thought, *tokens):
        text = "".join(token for token in tokens if token not in (*special, "<|pad|>"))
        answer = Answer(row(truth), text, "".join(tokens), in_thought=in_thought)
        return RuleReward(rule).score([answer])[0].parts["acc"]

    if rule == "math_verify":
        pytest.importorskip("math_verify")
    right, wrong = form % 7, form % 8
    for in_thought, start in ((True, []), (True, ["<think>"]), (False, ["<think>"])):
        assert accuracy(in_thought, *start, wrong, "</think>", "\n", right, "<|pad|>") == 1
        assert accuracy(in_thought, *start, right) == 0
        assert accuracy(in_thought, *start, right, "</think>") == 0
        assert accuracy(in_thought, *start, "Hm.", "</think>", "<think>", right) == 0
    assert accuracy(False, right) == 1
