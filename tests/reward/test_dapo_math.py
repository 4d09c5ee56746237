import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.cases import reference_cases
from tests.reward.rule_cases import score, seeded

EARLY = "Answer: 88\n" + "." * 300


def scores_of(case):
    pairs = zip(case["inputs"]["responses"], case["inputs"]["ground_truths"], strict=True)
    return [score("dapo_math", response, truth) for response, truth in pairs]


@pytest.mark.parametrize("case", reference_cases("rule_rewards", "dapo_math/verl"))
def test_scores_and_predictions_are_verls_but_for_an_early_answer(case):
    scores, expected = (
        scores_of(case),
        list(zip(case["outputs"]["scores"], case["outputs"]["pred"], strict=True)),
    )
    early = case["inputs"]["responses"].index(EARLY)
    assert expected[early] == (-1, "[INVALID]")
    expected[early] = (1, "88")
    assert [(each.value, each.parts["pred"]) for each in scores] == expected
    assert [each.parts["acc"] for each in scores] == [value > 0 for value, _ in expected]


@pytest.mark.parametrize("case", reference_cases("rule_rewards", "dapo_math/xtuner"))
def test_xtuner_differs_only_in_boxed_and_early_answers_and_end_tokens(case):
    compared = zip(case["inputs"]["responses"], scores_of(case), case["outputs"]["scores"], strict=True)
    differing = [response for response, ours, theirs in compared if ours.value != theirs]
    assert differing == ["Thus \\boxed{88}", EARLY, "Answer: 88<|im_end|>"]


@pytest.mark.parametrize(
    ("response", "truth", "value"),
    [
        ("So \\boxed{\\frac{1}{7}}.", "\\frac{1}{7}", 1),
        ("So \\boxed{\\frac17}.", "\\frac{1}{7}", -1),
        ("So \\boxed{88}" + "." * 95, "88", 1),
        ("So \\boxed{88", "88", -1),
        ("Answer: 1{,}000 \\text{ m}", "x = 1,000", 1),
        ("Answer: $88$ or $89$", "89", -1),
        ("Answer: \\textbf{88}", 88.0, 1),
        ("No idea.", "[INVALID]", -1),
    ],
)
def test_edges(response, truth, value):
    assert score("dapo_math", response, truth).value == value


@seeded
@given(
    st.text("Answer: =$\n\\{}7", max_size=30).map(lambda text: text + "."),
    st.integers(),
    st.sampled_from(["%d", "$%d$", "\\boxed{%d}", "n = %d units"]),
)
def test_the_last_answer_line_decides(before, number, form):
    response = f"{before}\nAnswer: {number + 1}\nAnswer: {form % number}"
    assert (score("dapo_math", response, number).value, score("dapo_math", response, number + 1).value) == (
        1,
        -1,
    )


@seeded
@given(st.lists(st.sampled_from([*"{}$=\n 7,", "Answer:", "\\boxed{", "\\text{", "frac"])).map("".join))
def test_any_text_is_right_exactly_when_its_prediction_is(text):
    result = score("dapo_math", text, "7")
    assert result.value == (1 if result.parts["pred"] == "7" else -1)
