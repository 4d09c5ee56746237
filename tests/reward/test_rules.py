import json
import subprocess
import sys

import pytest

from reward import gsm8k
from reward.errors import RewardError
from reward.records import Answer, Question, Score
from reward.rules import RuleReward
from tests.cases import ROOT, SAMPLE_DATA, needs_sample_data, reference_cases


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
    assert {score.value for score in RuleReward(None).score(answers)} == {1.0}


@pytest.mark.parametrize(
    ("truth", "written"),
    [(88, "88"), (88.0, "88"), (-2.5, "-2.5"), (0, "0"), (6500, "6,500"), (1e-5, "0.00001")],
)
def test_gsm8k_reads_a_numeric_truth(truth, written):
    answers = [answer("openai/gsm8k", truth, f"#### {text}") for text in (written, "7")]
    assert [score.value for score in RuleReward(None).score(answers)] == [1.0, 0.0]


def test_each_row_gets_the_rule_of_its_source():
    answers = [
        answer("json_output", '{"a": 1}', '{"a": 1}'),
        answer("openai/gsm8k", "1", '{"a": 1}'),
        answer("openai/gsm8k", "1", "#### 1"),
        answer("json_output", {"a": 1}, "#### 1"),
    ]
    assert [score.value for score in RuleReward(None).score(answers)] == [1.0, 0.0, 1.0, 0.0]


def test_a_named_rule_scores_every_source():
    answers = [answer(source, "1", "#### 1") for source in ("mine", "json_output")]
    assert [score.value for score in RuleReward("gsm8k").score(answers)] == [1.0, 1.0]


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
    ],
)
def test_an_unusable_truth_is_refused_and_never_scored(rule, truth):
    message = rf"train\.jsonl row 7: the {rule} rule .*ground_truth"
    with pytest.raises(RewardError, match=message):
        RuleReward(rule).check([question("mine", truth)])
    with pytest.raises(RewardError, match=message):
        RuleReward(rule).score([answer("mine", truth, "text")])


def test_the_package_imports_without_torch_or_transformers():
    code = "import sys, reward.function, reward.model, reward.rules; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert not {"torch", "transformers", "trainer", "workers"} & set(loaded)
