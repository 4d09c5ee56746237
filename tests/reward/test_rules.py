import json
import pickle
import subprocess
import sys
import time

import pytest

from reward.errors import RewardError
from reward.records import DataRow, Sample, Score
from reward.rules import gsm8k
from reward.rules.registry import RULE_NAMES, RuleReward
from tests.cases import ROOT, SAMPLE_DATA, needs_sample_data, reference_cases
from tests.reward.rule_cases import score


def data_row(source, truth):
    return DataRow(source, "prompt", truth, {}, "train.jsonl row 7")


def sample(source, truth, text):
    return Sample(data_row(source, truth), text, raw_text="not for rules")


@pytest.mark.parametrize("case", reference_cases("rule_rewards", "gsm8k/"))
def test_gsm8k_reference(case):
    responses = case["inputs"]["responses"]
    scores = map(gsm8k.grade, responses, case["inputs"]["ground_truths"])
    compared = zip(responses, scores, case["outputs"]["scores"], strict=True)
    differing = [(len(text), ours) for text, ours, right in compared if ours != Score(right, {"acc": right})]
    # The peer reads only the last 300 characters.
    assert differing == [(301, Score(1, {"acc": 1}))]


@pytest.mark.parametrize("tail", [0, 150, 350, 50_000])
@pytest.mark.parametrize(
    ("rule", "text", "right"),
    [
        ("gsm8k", "#### 18", 1),
        ("gsm8k", "#### 18\n#### 19", 0),
        ("dapo_math", "Answer: 19\nAnswer: $18$", 1),
        ("dapo_math", "Answer: 18\nAnswer: 19", 0),
        ("dapo_math", "Answer: \\boxed{18 units}", 1),
        ("dapo_math", "So \\boxed{18}.", 1),
        ("dapo_math", "A first answer: 19\n" + "No. " * 80 + "\\boxed{18}", 1),
        ("dapo_math", "\\boxed{18}\nAnswer: 19", 0),
    ],
)
def test_what_follows_the_final_answer_does_not_hide_it(rule, text, right, tail):
    assert score(rule, f"{text}\n" + "x" * tail, "18").parts["acc"] == right


@pytest.mark.parametrize(
    ("rule", "form"),
    [
        ("gsm8k", "#### %s"),
        ("dapo_math", "Answer: %s"),
        ("dapo_math", "\\boxed{%s}"),
        ("math_verify", "$%s$"),
    ],
)
@pytest.mark.parametrize(
    ("truth", "written"),
    [
        *(
            (truth, "47")
            for truth in ("047", "47.0", "+47", " 47\n", "$47$", "\\$47", "\\boxed{47}", "Answer: 47")
        ),
        *((truth, "47") for truth in (["47"], [47.0], "['47']", '["047"]', "[47]")),
        ("40 + 7 = <<40+7=47>>47 eggs.\n#### 47", "47"),
        ("We add. " * 200 + "\nSo $x = \\boxed{47}$, as 7 = 7.", "47"),
        *(("-6,500", "-6500"), ("2.50", "2.5"), (".5", "0.5"), ("000", "0"), ("100", "100")),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_truth_is_read_however_its_data_set_stored_it(rule, form, truth, written):
    if rule == "math_verify":
        pytest.importorskip("math_verify")
    assert [score(rule, form % text, truth).parts["acc"] for text in (written, "7", "1")] == [1, 0, 0]


@pytest.mark.parametrize(
    ("rule", "truth", "right", "wrong"),
    [
        ("gsm8k", "047", "#### 047", "#### 0047"),
        ("dapo_math", "047", "Answer: 047", "Answer: 470"),
        ("dapo_math", "x+y=1", r"\boxed{x+y=1}", r"\boxed{1}"),
        ("dapo_math", "0,1", "Answer: 0,1", "Answer: 1"),
        ("dapo_math", "[1, 2]", "Answer: [1,2]", "Answer: 1"),
        ("dapo_math", r"['$\frac{1}{7}$']", r"Answer: \frac17", "Answer: 7"),
        ("dapo_math", r'["\\frac{1}{7}"]', r"Answer: \frac17", "Answer: 7"),
        (
            "dapo_math",
            "\\begin{pmatrix}\n1\n\\end{pmatrix}",
            r"Answer: \begin{pmatrix}1\end{pmatrix}",
            "Answer: 1",
        ),
        ("exact_match", ["Circle"], "circle", "['Circle']"),
        ("exact_match", "['a']", "['a']", "a"),
        ("exact_match", "047", "047", "47"),
        ("exact_match", 47.0, "47", "47.0"),
    ],
)
def test_reading_a_truth_loses_no_meaning(rule, truth, right, wrong):
    assert [score(rule, text, truth).parts["acc"] for text in (right, wrong)] == [1, 0]


@needs_sample_data
def test_gsm8k_accepts_the_worked_solutions():
    lines = (SAMPLE_DATA / "gsm8k" / "test.jsonl").read_text(encoding="utf-8").splitlines()
    solutions = [json.loads(line)["answer"] for line in lines]
    samples = [sample("openai/gsm8k", text.split("#### ")[-1].replace(",", ""), text) for text in solutions]
    assert {result.value for result in RuleReward(None).score(samples)} == {1.0}


@pytest.mark.parametrize(
    ("truth", "written"),
    [(88, "88"), (88.0, "88"), (-2.5, "-2.5"), (0, "0"), (6500, "6,500"), (1e-5, "0.00001")],
)
def test_gsm8k_reads_a_numeric_truth(truth, written):
    samples = [sample("openai/gsm8k", truth, f"#### {text}") for text in (written, "7")]
    assert [result.value for result in RuleReward(None).score(samples)] == [1.0, 0.0]


def test_each_row_gets_the_rule_of_its_source():
    samples = [
        sample("json_output", '{"a": 1}', '{"a": 1}'),
        sample("openai/gsm8k", "1", '{"a": 1}'),
        sample("openai/gsm8k", "1", "#### 1"),
        sample("json_output", {"a": 1}, "#### 1"),
    ]
    assert [result.value for result in RuleReward(None).score(samples)] == [1.0, 0.0, 1.0, 0.0]


def test_a_named_rule_scores_every_source():
    samples = [sample(source, "1", "#### 1") for source in ("mine", "json_output")]
    assert [result.value for result in RuleReward("gsm8k").score(samples)] == [1.0, 1.0]


def test_an_unknown_source_names_the_row_and_the_remedies():
    with pytest.raises(RewardError, match=r"train\.jsonl row 7.*'mine'.*reward\.rule.*custom_reward"):
        RuleReward(None).check([data_row("openai/gsm8k", "1"), data_row("mine", "1")])


@pytest.mark.parametrize(
    ("rule", "truth"),
    [
        *(("gsm8k", truth) for truth in (None, "", "6,51", "1/2", "#### x", True, float("nan"), [])),
        *((rule, ["1", "2"]) for rule in ("gsm8k", "dapo_math", "exact_match")),
        *(("dapo_math", truth) for truth in ("['1', '2']", "We add.\nIt is 47.", "\\boxed{}")),
        *(("json", truth) for truth in (None, "", "{", "[1]", [1], {}, 3, '{"a": 1, "a": 2}')),
        *(("json", {"a": value}) for value in (float("nan"), b"bytes")),
        *(("dapo_math", truth) for truth in (None, " ", "x =", True, float("inf"), [["88"]], "9" * 1001)),
    ],
)
def test_an_unusable_truth_is_refused_and_never_scored(rule, truth):
    message = rf"train\.jsonl row 7: the {rule} rule .*ground truth"
    with pytest.raises(RewardError, match=message):
        RuleReward(rule).check([data_row("mine", truth)])
    with pytest.raises(RewardError, match=message):
        RuleReward(rule).score([sample("mine", truth, "text")])


def test_the_package_imports_without_heavy_libraries():
    sources = "reward.functions.source, reward.models.classifier, reward.rules.registry"
    code = f"import sys, {sources}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert not {"torch", "transformers", "trainer", "workers", "jsonschema", "math_verify"} & set(loaded)


@pytest.mark.parametrize("source", ["math_dapo", "math", "math_dapo_reasoning", "aime", "aime2024"])
def test_maths_sources_get_the_dapo_rule(source):
    samples = [sample(source, 88, f"Answer: {number}") for number in (88, 89)]
    assert [result.value for result in RuleReward(None).score(samples)] == [1.0, -1.0]


@pytest.mark.parametrize("rule", [None, *sorted({*RULE_NAMES} - {"math_verify", "geometry3k", "numina"})])
def test_only_rows_that_reach_a_library_need_a_time_limit(rule):
    reward = pickle.loads(pickle.dumps(RuleReward(rule)))
    rows = [DataRow("json_output", "?", None, {"schema": schema}, "row") for schema in (None, "", "{}")]
    expected = [False, False, rule in (None, "json", "json_exact")]
    assert [reward.needs_time_limit(row) for row in rows] == expected


@pytest.mark.parametrize(
    ("rule", "truth", "worst"), [("gsm8k", "1", 0), ("dapo_math", "1", -1), ("think_format", None, 0)]
)
@pytest.mark.parametrize(
    "piece", ["answer ", "Answer:\\text{", "\\text{", "[", "<", " ", "\\boxed{", "#### ,", "<think>"]
)
def test_long_repetitive_output_is_quick(rule, truth, worst, piece):
    started = time.process_time()
    assert score(rule, "<think>" + piece * 50_000 + "</think>", truth).value == worst
    text = "Answer:" + piece * 50_000
    assert score(rule, text, truth, raw_text=f"</think>{text}").value == worst
    assert time.process_time() - started < 1


def test_an_exception_inside_a_rule_is_an_error_and_not_a_score(monkeypatch):
    monkeypatch.setattr(gsm8k, "grade", lambda response, truth: 1 / 0)
    with pytest.raises(RewardError, match=r"row 7: the gsm8k rule failed on .*\\x1b.*ZeroDivisionError"):
        score("gsm8k", "\x1b[2J", "1")


@pytest.mark.parametrize("rule", ["gsm8k", "dapo_math", "math_verify"])
def test_a_solution_in_one_line_is_read_if_it_marks_its_answer_and_else_refused(rule):
    if rule == "math_verify":
        pytest.importorskip("math_verify")
    for truth in (
        *("3+4 is 7. The answer is: 7", "The answer is $\\boxed 7$.", "We add 3 and 4.\nThe answer is 7."),
        *("So $\\boxed{7}$, that is $\\boxed{7}$.", "Add 3 and 4. Final answer: $7$.", "It is \\boxed {7}"),
    ):
        assert [score(rule, f"#### {n}\nAnswer: ${n}$", truth).parts["acc"] for n in (7, 4)] == [1, 0]
    for truth in ("We add 3 and 4 to get 7.", "3+4 is 7.", "It is 7", "Tom has 7 apples left."):
        with pytest.raises(RewardError, match="cannot use the ground truth"):
            score(rule, "Answer: 7", truth)


@pytest.mark.parametrize(
    "truth",
    [
        *("\\text{no solution}", "x = 3 \\text{ or } x = 5", "5 square feet", "3 hours and 20 minutes"),
        *(
            "No real solutions.",
            "All real numbers except 0",
            "n is a multiple of 3",
            "\\text{The answer is 7}",
        ),
        *("So x = 7", "We get $7$.", "\\left\\{ 1 \\right.", "June 20"),
    ],
)
def test_a_final_answer_may_have_words(truth):
    assert score("dapo_math", f"Answer: {truth}", truth).value == 1


@pytest.mark.parametrize(
    ("response", "truth", "expected"),
    [
        ("Ada is in room 412.", "412", 1),
        ("412, or else 873", "412", 0),
        ("It is 1,412, I think", "1412", 1),
        ("It is 1412", "412", 0),
        ("It is 412.5", "412", 0),
        ("It is -412", "412", 0),
        ("Room B-412", "412", 1),
        ("I do not know", "412", 0),
    ],
)
def test_last_number_reads_the_whole_of_the_last_number(response, truth, expected):
    assert score("last_number", response, truth).value == expected
