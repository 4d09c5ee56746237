"""The rules for MATH, geometry3k, Numina and Search-R1."""

import json
import sys
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reward.errors import RewardError
from reward.records import DataRow, Sample
from reward.rules import ruler
from reward.rules.registry import RuleReward, default_rule
from reward.rules.source import RuleSource
from tests.cases import reference_cases
from tests.reward.rule_cases import row, score, seeded


def sample(source, truth, text):
    return Sample(DataRow(source, "prompt", truth, {}, "train.jsonl row 7"), text, text)


@pytest.mark.parametrize("case", reference_cases("more_rule_rewards", "math_lighteval", "search_r1"))
def test_the_rule_of_a_data_source_matches_the_reference(case):
    pairs = zip(case["inputs"]["ground_truths"], case["inputs"]["responses"], strict=True)
    samples = [sample(case["params"]["data_source"], truth, text) for truth, text in pairs]
    assert [result.value for result in RuleReward(None).score(samples)] == case["outputs"]["scores"]


@pytest.mark.parametrize(
    ("rule", "sources"),
    [
        ("math_boxed", "lighteval/MATH DigitalLearningGmbH/MATH-lighteval HuggingFaceH4/MATH-500"),
        ("geometry3k", "hiyouga/geometry3k"),
        ("numina", "numina_aops_forum numina_synthetic_math numina_amc_aime numina_cn_k12 numina_olympiads"),
        ("search_r1", "searchR1_nq searchR1_triviaqa searchR1_2wikimultihopqa searchR1_bamboogle"),
    ],
)
def test_verls_data_sources_pick_their_rule(rule, sources):
    assert {default_rule(source) for source in sources.split()} == {rule}


@pytest.mark.parametrize(
    ("truth", "response", "value"),
    [
        ("7", r"Use \boxed as asked: \boxed{7}", 1),
        ("7", r"\boxed {7}.", 1),
        ("7", r"\boxed{7} or $\boxed 8$", 0),
        ("047", r"\boxed{47}", 1),
        (r"\frac{1}{72}", r"\boxed{\frac1{72}}", 1),
        (r"\frac{7}{2}", r"\boxed{07/2}", 0),
        (r"\text{ east}", r"\boxed{\text{ west}}", 0),
        (r"\text{ east}", r"\boxed{\text{ east}}", 1),
        (r"1\text{ or }2\text{ or }3", r"\boxed{1}", 0),
        ("x+y=1", r"\boxed{1}", 0),
        ("Solving, we get $\\boxed{\\tfrac12}$.", r"\boxed{.5}", 1),
    ],
)
def test_math_reads_the_last_box(truth, response, value):
    assert score("math_boxed", response, truth).value == value


def test_the_rows_of_math_with_an_empty_box_stop_no_run_and_reward_nothing():
    samples = [sample("lighteval/MATH", "", text) for text in (r"\boxed{}", r"\boxed{0}", "")]
    assert [result.value for result in RuleReward(None).score(samples)] == [0, 0, 0]


@pytest.mark.parametrize(
    "truth",
    [{"target": ["Lima", "Accra"]}, {"target": "Accra"}, '{"target": ["Accra"]}', ["", "Accra"], "Accra"],
)
def test_search_reads_targets_in_any_form(truth):
    texts = ("<answer>accra.</answer>", "<answer>Oslo</answer>", "<answer></answer>", "Accra")
    assert [score("search_r1", text, truth).value for text in texts] == [1, 0, 0, 0]


def test_a_target_of_punctuation_alone_is_not_matched_by_an_empty_answer():
    texts = [f"<answer>{answer}</answer>" for answer in ("a+", "", "the", "!")]
    assert [score("search_r1", text, {"target": ["A+"]}).value for text in texts] == [1, 0, 0, 0]


@pytest.mark.parametrize(
    ("response", "value"),
    [
        (r"<think>Hm.</think> So \boxed{2\sqrt{3}}.", 1),
        ("\n<think>Hm.</think>" + r"\boxed{\sqrt{12}}", 1),
        (r"\boxed{2\sqrt3 cm}", 0.9),
        (r"Well. <think>Hm.</think>\boxed{2\sqrt{3}}", 0.9),
        (r"<think>Hm.</think>\boxed{3}", 0.1),
        (r"<think>Hm.</think>2\sqrt{3}", 0),
        (r"<think>\boxed{2\sqrt{3}}</think>", 0),
    ],
)
def test_geometry_weighs_the_answer_and_the_format(response, value):
    assert score("geometry3k", response, r"2 \sqrt { 3 }").value == value


def test_a_think_block_that_the_template_opened_has_the_format():
    text = r"Hm.</think>\boxed{7}"
    [result] = RuleReward("geometry3k").score([Sample(row("7"), text, text, in_thought=True)])
    assert (result.value, result.parts) == (1, {"acc": 1, "geometry_format": 1, "pred": "7"})


@pytest.mark.parametrize(
    ("truth", "right", "wrong"),
    [
        ("7", "So the answer is 7.", "So the answer is 700."),
        ("7", "7 is the answer, not 8", "The answer is 7. No, the answer is 8"),
        ("7", "We get 7. Done", "We get 0.07"),
        ("7", r"\boxed{n = 7}", r"\boxed{}"),
        ("10000", r"\fbox{10,000}", r"\boxed{10001}"),
        ("3.14159", "Answer: 3.1416", "Answer: 3.14"),
        (r"2\pi", "Answer: 6.28", "Answer: 6.3"),
        (r"50\%", "Answer: 0.5", r"Answer: 0.5\%"),
        (r"\frac{1}{23}", "Answer: 1/23", r"\boxed{\frac{12}{3}}"),
        ("2(x+1)", r"\boxed{2x+2}", r"\boxed{2x+1}"),
        ("x^2+y^2=1", r"\boxed{x^2 + y^2 = 1}", r"\boxed{x+y=1}"),
        ("(1, 2.5)", r"\boxed{1, 2.50}", r"\boxed{[1, 2.5]}"),
        ("101_2", r"\boxed{101}", r"\boxed{101_3}"),
        ("B", r"\boxed{\text{B}}", r"\boxed{A}"),
    ],
)
def test_numina_finds_an_answer_loosely_and_credits_only_an_equal_one(truth, right, wrong):
    assert [score("numina", text, truth).value for text in (right, wrong)] == [1, 0]


@pytest.mark.parametrize("rule", ["geometry3k", "numina"])
def test_a_response_is_not_run_as_python(rule):
    # As Python, each of these equals 2.5.
    for answer in ("[2.5][0]", "2.5+(1>>3)", "(5/2).p/2"):
        assert score(rule, f"\\boxed{{{answer}}}", "2.5").value == 0
    assert score(rule, r"\boxed{2+1/2}", "2.5").parts["acc"] == 1


@pytest.mark.parametrize("rule", ["geometry3k", "numina"])
@pytest.mark.parametrize("truth", ["2.5", r"\frac{1}{3}"])
def test_an_answer_cannot_close_its_bracket_and_round_the_truth_away(rule, truth):
    # In `(truth)-(answer)`, each of these leaves 0.
    for answer in ("1.0e99)+(1.0e99", "1.0e99)-(-1.0e99"):
        assert score(rule, f"\\boxed{{{answer}}}", truth).value == 0


@pytest.mark.parametrize("rule", ["geometry3k", "numina"])
@pytest.mark.parametrize(("truth", "wrong"), [("0.00000005", "0"), (str(10**17), str(10**17 + 1))])
def test_tiny_and_huge_numbers_are_not_rounded_to_the_truth(rule, truth, wrong):
    assert [score(rule, f"\\boxed{{{answer}}}", truth).parts["acc"] for answer in (truth, wrong)] == [1, 0]


@seeded
@given(st.lists(st.sampled_from([*"12x+-*/()", "0.5", "sqrt(3)", "pi", "y^2 "]), min_size=1, max_size=6))
def test_arithmetic_is_read_as_sympy_reads_it(pieces):
    from sympy import Expr
    from sympy.parsing import sympy_parser

    text = "".join(pieces).replace("**", "*").replace("//", "/")
    steps = (*sympy_parser.standard_transformations, sympy_parser.implicit_multiplication_application)
    try:
        expected = sympy_parser.parse_expr(text.replace("^", "**"), transformations=steps)
    except Exception:
        expected = None
    if isinstance(expected, Expr):
        assert ruler.parse_arithmetic(text) == expected
    else:
        with pytest.raises(Exception):  # noqa: B017
            ruler.parse_arithmetic(text)


@seeded
@given(
    st.sampled_from(["math_boxed", "geometry3k", "numina", "search_r1"]),
    st.lists(
        st.sampled_from([*"{}()$,.%_=/-e ²", "\\frac", "\\sqrt", "\\pi", "\\text{ ", "1e999"]), max_size=6
    ),
)
def test_a_malformed_answer_is_wrong_and_no_error(rule, pieces):
    assert score(rule, "<answer>\\boxed{" + "".join(pieces) + "}</answer>", "7.25").value == 0


@pytest.mark.parametrize(
    ("rule", "truth"),
    [
        *(
            (rule, truth)
            for rule in ("math_boxed", "geometry3k", "numina")
            for truth in (None, "", ["1", "2"])
        ),
        ("math_boxed", "x ="),
        *(("search_r1", truth) for truth in (None, " ", [], {"answer": "a"}, {"target": [None]}, True)),
    ],
    ids=json.dumps,
)
def test_an_unusable_truth_is_refused(rule, truth):
    with pytest.raises(RewardError, match=rf"row 7: the {rule} rule .*ground truth"):
        RuleReward(rule).check([row(truth)])


def test_a_missing_library_is_refused_at_start_with_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "mathruler", None)
    ruler.load_library.cache_clear()
    with pytest.raises(RewardError, match=r"pip install 'cohort-rl\[math\]'"):
        RuleReward("numina")
    with pytest.raises(RewardError, match=r"pip install 'cohort-rl\[math\]'"):
        RuleReward(None).check([sample("hiyouga/geometry3k", "7", "").data_row])


def test_a_response_that_keeps_the_library_busy_is_a_wrong_answer():
    texts = (r"\boxed{5/2}", r"\boxed{99999999!}")
    with closing(RuleSource(RuleReward(None), num_workers=1, timeout=3)) as source:
        results = source.score([sample("hiyouga/geometry3k", "2.5", text) for text in texts])
    assert [(result.value, result.parts["rule_exhausted"]) for result in results] == [(0.9, 0), (0, 1)]
