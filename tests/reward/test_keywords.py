"""What a function gets beyond verl's four keywords, and what verl adds to those."""

from dataclasses import replace

import pytest

from reward.errors import RewardError
from tests.reward.examples import make_samples, values

STOPPED, TRUNCATED = (
    replace(sample, token_ids=(5, n), ended=n == 2) for n, sample in enumerate(make_samples("a", "b"), 2)
)
RETRYING = """
import functools
def retry(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))
@retry
def"""


def seen(reward):
    return [score.parts["seen"] for score in reward.score([STOPPED, TRUNCATED], fail_fast=True)]


@pytest.mark.parametrize("define", ["def", "async def", RETRYING], ids=["plain", "async", "decorated"])
def test_a_function_gets_the_keywords_that_it_names(load, define):
    reward = load(
        f"{define} compute_score(raw_solution_str, response_ids, prompt=None, *, finish_reason='?', **_):\n"
        "    return {'score': 0, 'seen': [raw_solution_str, prompt, response_ids + [0], finish_reason]}"
    )
    assert seen(reward) == [["raw", "prompt", [5, 2, 0], "stop"], ["raw", "prompt", [5, 3, 0], "length"]]


@pytest.mark.parametrize(
    "names",
    [
        "raw_solution_strs, prompts, response_ids, finish_reasons",
        "raw_solution_str, prompt, response_ids, finish_reason",
    ],
)
def test_a_batched_function_gets_them_as_lists(load, names):
    source = f"def compute_score({names}, **_): return [{{'score': 0, 'seen': row}} for row in zip({names})]"
    assert seen(load(source, batched=True)) == [
        ["raw", "prompt", [5, 2], "stop"],
        ["raw", "prompt", [5, 3], "length"],
    ]


def test_the_users_values_are_not_overwritten(load):
    source = """
        def compute_score(finish_reason, prompt="Judge this.", **others):
            return {"score": 0, "seen": [finish_reason, prompt, others["response_ids"], len(others)]}
    """
    reward = load(source, finish_reason="mine", response_ids=None)
    assert seen(reward) == [["mine", "Judge this.", None, 5]] * 2
    reward.require_keywords(dict.fromkeys(["finish_reason", "prompt", "response_ids"], "there is none"))


def test_a_keyword_without_a_value_is_refused(load):
    reward = load("def compute_score(prompts=None, **_): ...", batched=True)
    with pytest.raises(RewardError, match=r"takes prompts, but there is none\..*reward_kwargs\.prompts"):
        reward.require_keywords({"prompt": "there is none"})


def test_verls_keys_are_in_extra_info_and_displace_nothing(load):
    source = """
        def only_the_rows(tags): return 0
        def turns(info):
            assert info["rollout_reward_scores"] == {} and "num_turns" in info and info.get("other", 1) == 1
            return info.get("num_turns") + (len(info) == 1 and only_the_rows(**info))
    """
    with_turns = replace(
        TRUNCATED, data_row=replace(TRUNCATED.data_row, extra_info={"num_turns": 5, "tags": []})
    )
    single = load(f"{source}\n        def compute_score(extra_info, **_): return turns(extra_info)")
    batch = load(
        f"{source}\n        def compute_score(extra_infos, **_): return map(turns, extra_infos)", batched=True
    )
    assert values(single.score([STOPPED, with_turns])) == values(batch.score([STOPPED, with_turns])) == [2, 5]


def test_a_function_that_takes_predict_str_gets_only_what_it_names(load):
    reward = load(
        "def compute_score(predict_str, data_source, weight=0.1):\n"
        "    return {'score': weight, 'seen': [predict_str, data_source]}"
    )
    assert seen(reward) == [[sample.text, sample.data_row.data_source] for sample in (STOPPED, TRUNCATED)]
