import json
import pickle
import subprocess
import sys
import time

import pytest

from reward import gsm8k
from reward.errors import RewardError
from reward.records import Answer, Question, Score
from reward.rules import RULE_NAMES, RuleReward
from tests.cases import ROOT, SAMPLE_DATA, needs_sample_data, reference_cases
from tests.reward.rule_cases import score


def question(source, truth):
    return Question(source, "prompt", truth, {}, "train.jsonl row 7")


def answer(source, truth, text):
    return Answer(question(source, truth), text, raw_text="not for rules")


@pytest.mark.parametrize("case", reference_cases("rule_rewards", "gsm8k/"))
def test_gsm8k_reference(case):
    scores = map(gsm8k.grade, case["inputs"]["responses"], case["inputs"]["ground_truths"])
    assert list(scores) == [Score(right, {"acc": right}) for right in case["outputs"]["scores"]]


@needs_sample_data
def test_gsm8k_accepts_the_worked_solutions():
    lines = (SAMPLE_DATA / "gsm8k" / "test.jsonl").read_text(encoding="utf-8").splitlines()
    solutions = [json.loads(line)["answer"] for line in lines]
    answers = [answer("openai/gsm8k", text.split("#### ")[-1].replace(",", ""), text) for text in solutions]
    assert {each.value for each in RuleReward(None).score(answers)} == {1.0}


@pytest.mark.parametrize(
    ("truth", "written"),
    [(88, "88"), (88.0, "88"), (-2.5, "-2.5"), (0, "0"), (6500, "6,500"), (1e-5, "0.00001")],
)
def test_gsm8k_reads_a_numeric_truth(truth, written):
    answers = [answer("openai/gsm8k", truth, f"#### {text}") for text in (written, "7")]
    assert [each.value for each in RuleReward(None).score(answers)] == [1.0, 0.0]


def test_each_row_gets_the_rule_of_its_source():
    answers = [
        answer("json_output", '{"a": 1}', '{"a": 1}'),
        answer("openai/gsm8k", "1", '{"a": 1}'),
        answer("openai/gsm8k", "1", "#### 1"),
        answer("json_output", {"a": 1}, "#### 1"),
    ]
    assert [each.value for each in RuleReward(None).score(answers)] == [1.0, 0.0, 1.0, 0.0]


def test_a_named_rule_scores_every_source():
    answers = [answer(source, "1", "#### 1") for source in ("mine", "json_output")]
    assert [each.value for each in RuleReward("gsm8k").score(answers)] == [1.0, 1.0]


def test_an_unknown_rule_lists_the_choices():
    with pytest.raises(RewardError, match=r"reward\.rule=gsm .*gsm8k, json"):
        RuleReward("gsm")


def test_an_unknown_source_names_the_row_and_the_ways_out():
    with pytest.raises(RewardError, match=r"train\.jsonl row 7.*'mine'.*reward\.rule.*custom_reward"):
        RuleReward(None).check([question("openai/gsm8k", "1"), question("mine", "1")])


@pytest.mark.parametrize(
    ("rule", "truth"),
    [
        *(("gsm8k", truth) for truth in (None, "", "6,512", " 88", "#### 88", True, float("nan"), ["88"])),
        *(("json", truth) for truth in (None, "", "{", "[1]", [1], {}, 3, '{"a": 1, "a": 2}')),
        *(("json", {"a": value}) for value in (float("nan"), b"bytes")),
        *(("dapo_math", truth) for truth in (None, " ", "x =", True, float("inf"), ["88"], "9" * 1001)),
    ],
)
def test_an_unusable_truth_is_refused_and_never_scored(rule, truth):
    message = rf"train\.jsonl row 7: the {rule} rule .*ground_truth"
    with pytest.raises(RewardError, match=message):
        RuleReward(rule).check([question("mine", truth)])
    with pytest.raises(RewardError, match=message):
        RuleReward(rule).score([answer("mine", truth, "text")])


def test_the_package_imports_without_heavy_libraries():
    code = "import sys, reward.function, reward.model, reward.rules; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert not {"torch", "transformers", "trainer", "workers", "jsonschema", "math_verify"} & set(loaded)


@pytest.mark.parametrize("source", ["math_dapo", "math", "math_dapo_reasoning", "aime", "aime2024"])
def test_maths_sources_get_the_dapo_rule(source):
    answers = [answer(source, 88, f"Answer: {number}") for number in (88, 89)]
    assert [each.value for each in RuleReward(None).score(answers)] == [1.0, -1.0]


@pytest.mark.parametrize("rule", [None, *sorted({*RULE_NAMES} - {"math_verify"})])
def test_only_rows_that_reach_a_library_need_a_time_limit(rule):
    reward = pickle.loads(pickle.dumps(RuleReward(rule)))
    rows = [Question("json_output", "?", None, {"schema": schema}, "row") for schema in (None, "", "{}")]
    expected = [False, False, rule in (None, "json", "json_exact")]
    assert [reward.needs_time_limit(row) for row in rows] == expected


@pytest.mark.parametrize(
    ("rule", "truth", "worst"), [("gsm8k", "1", 0), ("dapo_math", "1", -1), ("think_format", None, 0)]
)
@pytest.mark.parametrize("piece", ["answer ", "Answer:\\text{", " ", "\\boxed{", "#### ,", "<think>"])
def test_long_repetitive_output_is_quick(rule, truth, worst, piece):
    started = time.process_time()
    assert score(rule, "<think>" + piece * 50_000 + "</think>", truth).value == worst
    assert time.process_time() - started < 1


def test_a_fault_inside_a_rule_is_an_error_and_not_a_score(monkeypatch):
    monkeypatch.setattr(gsm8k, "grade", lambda response, truth: 1 / 0)
    with pytest.raises(RewardError, match=r"row 7: the gsm8k rule failed on .*\\x1b.*ZeroDivisionError"):
        score("gsm8k", "\x1b[2J", "1")
