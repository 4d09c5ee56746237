import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from reward.errors import RewardError
from reward.records import Sample
from reward.rules import math_equivalence
from reward.rules.registry import RuleReward
from reward.rules.source import RuleSource
from tests.reward.rule_cases import row, score


@pytest.fixture
def library():
    return pytest.importorskip("math_verify")


@pytest.fixture
def unloaded():
    math_equivalence.load_library.cache_clear()


@pytest.mark.parametrize(
    ("response", "truth", "value"),
    [
        ("So the answer is $0.5$.", "\\frac{1}{2}", 1),
        ("\\boxed{\\sqrt{12}}", "2\\sqrt{3}", 1),
        ("\\boxed{2}", "2\\sqrt{3}", 0),
        ("Answer: 1,000", 1000.0, 1),
        ("#### 18", "$18$", 1),
        ("\\boxed{88} or \\boxed{89}", "89", 0),
        ("<think>\\boxed{88}</think>It is 89.", "88", 0),
        ("", "88", 0),
        ("\\boxed{" + "(" * 400, "88", 0),
        ("9" * 5000, "88", 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_equal_values_score_one(library, response, truth, value):
    result = score("math_verify", response, truth)
    assert (result.value, result.parts["acc"]) == (value, value)


def test_it_leaves_time_limits_to_the_caller(library):
    reward = pickle.loads(pickle.dumps(RuleReward("math_verify")))
    assert reward.needs_time_limit(row("1"))
    # The library's signal time-outs raise outside the main thread.
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(score, "math_verify", "$3+4$", "7").result().value == 1


def test_a_tower_of_powers_is_a_wrong_answer(library):
    texts = ["\\boxed{9^{9^{9^{9^{9}}}}}", "\\boxed{7}"]
    with closing(RuleSource(RuleReward("math_verify"), num_workers=1, timeout=1)) as source:
        tower, right = source.score([Sample(row("7"), text, text) for text in texts], fail_fast=True)
    assert (tower.value, tower.parts["acc"], tower.parts["rule_exhausted"]) == (0, 0, 1)
    assert (right.value, right.parts["rule_exhausted"]) == (1, 0)


@pytest.mark.parametrize("truth", [None, "", ["1", "2"], "$", "We add.\nIt is 47."])
def test_an_unusable_truth_is_refused(library, truth):
    with pytest.raises(RewardError, match=r"row 7: the math_verify rule .*ground truth"):
        RuleReward("math_verify").check([row(truth)])


def break_comparison(monkeypatch, library, error, when):
    RuleReward("math_verify")
    compare = library.grader.sympy_expr_eq

    def broken(truth, given, *options):
        if when(truth, given):
            raise error
        return compare(truth, given, *options)

    monkeypatch.setattr(library.grader, "sympy_expr_eq", broken)


@pytest.mark.parametrize("error", [TypeError("no sense"), ValueError(10**5000), RecursionError()])
def test_an_answer_that_sympy_rejects_is_wrong_and_counted(library, monkeypatch, error):
    break_comparison(monkeypatch, library, error, lambda truth, given: truth != given)
    result = score("math_verify", "$5$", "7")
    assert (result.value, result.parts["math_error"]) == (0, 1)
    assert result.parts["rule_exhausted"] == isinstance(error, RecursionError)


def test_a_truth_that_the_library_cannot_compare_is_refused(library, monkeypatch):
    break_comparison(monkeypatch, library, TypeError(), lambda *_: True)
    with pytest.raises(RewardError, match=r"row 7: the math_verify rule cannot use .*TypeError"):
        RuleReward("math_verify").check([row("70707")])


@pytest.mark.parametrize(
    ("error", "when"), [(TypeError(), lambda *_: True), (MemoryError(), lambda truth, given: truth != given)]
)
def test_a_failure_of_the_library_is_not_a_score(library, monkeypatch, error, when):
    RuleReward("math_verify").check([row("7")])
    break_comparison(monkeypatch, library, error, when)
    with pytest.raises(RewardError, match=rf"row 7: the math_verify rule failed.*{type(error).__name__}"):
        score("math_verify", "$5$", "7")


def test_a_missing_library_names_the_extra(unloaded, monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(RewardError, match=r"pip install 'cohort-rl\[math\]'"):
        RuleReward("math_verify")


def test_a_library_that_reads_no_latex_is_refused(library, unloaded, monkeypatch):
    monkeypatch.setattr(library.parser, "parse_latex_cached", lambda text: 1 / 0)
    with pytest.raises(RewardError, match="cannot read LaTeX"):
        RuleReward("math_verify")
