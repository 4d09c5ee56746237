import pytest
from hypothesis import given
from hypothesis import strategies as st

from reward.records import Sample
from reward.rules.registry import RuleReward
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
        ("math_boxed", "7", "\\boxed{%d}"),
        ("geometry3k", "7", "\\boxed{%d}"),
        ("numina", "7", "The answer is %d"),
        ("search_r1", {"target": ["7"]}, "<answer>%d</answer>"),
        ("exact_match", "7", "%d"),
        ("last_number", "7", "It is %d."),
        ("json", {"a": 7}, '{"a": %d}'),
        ("json_exact", {"a": 7}, '{"a": %d}'),
    ],
)
def test_every_rule_reads_what_follows_the_thought_and_no_draft(rule, truth, form, special):
    def accuracy(in_thought, *tokens):
        text = "".join(token for token in tokens if token not in (*special, "<|pad|>"))
        sample = Sample(row(truth), text, "".join(tokens), in_thought=in_thought)
        return RuleReward(rule).score([sample])[0].parts["acc"]

    if rule == "math_verify":
        pytest.importorskip("math_verify")
    right, wrong = form % 7, form % 8
    for in_thought, start in ((True, []), (True, ["<think>"]), (False, ["<think>"])):
        assert accuracy(in_thought, *start, wrong, "</think>", "\n", right, "<|pad|>") == 1
        assert accuracy(in_thought, *start, right) == 0
        assert accuracy(in_thought, *start, right, "</think>") == 0
        assert accuracy(in_thought, *start, "Hm.", "</think>", "<think>", right) == 0
    assert accuracy(False, right) == 1


RULES = [
    ("gsm8k", "7", "#### 7"),
    ("dapo_math", "7", "\\boxed{7}"),
    ("math_verify", "7", "\\boxed{7}"),
    ("math_boxed", "7", "\\boxed{7}"),
    ("geometry3k", "7", "\\boxed{7}"),
    ("numina", "7", "\\boxed{7}"),
    ("search_r1", "7", "<answer>7</answer>"),
    ("json", {"a": 7}, '{"a": 7}'),
]


@pytest.mark.parametrize("hidden", [False, True])
@pytest.mark.parametrize("tags", [TAGS, ("[THINK]", "[/THINK]")])
@pytest.mark.parametrize(("rule", "truth", "right"), RULES)
def test_an_unclosed_thought_is_no_answer_wherever_it_opens(rule, truth, right, tags, hidden):
    def accuracy(form):
        raw_text = form.format(*tags, right=right)
        text = form.format("", "", right=right) if hidden else raw_text
        return score(rule, text, truth, raw_text=raw_text).parts["acc"]

    if rule == "math_verify":
        pytest.importorskip("math_verify")
    for draft in (
        "{0}so {right} hmm",
        "Sure. {0}so {right} hmm",
        "{0}a{1} Wait. {0}{right}",
        "{0}{right}{1}",
    ):
        assert accuracy(draft) == 0
    assert accuracy("Sure. {0}Hm.{1}{right}") == accuracy("{right} {0}or {{}}") == 1


def test_a_tag_in_a_json_string_opens_no_thought():
    truth = {"a": "use <think> or [THINK]"}
    for start in ("", "<think>Hm.</think>"):
        assert score("json", start + '{"a": "use <think> or [THINK]"}', truth).value == 1


def test_mistrals_tags_are_a_think_block():
    assert score("think_format", "Hm.Yes.", raw_text="[THINK]Hm.[/THINK]Yes.").value == 1
