import json
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_prep.rows.json_objects import MAX_DEPTH
from reward.rules import json_match
from reward.rules.json_match import Target, read_truth
from reward.rules.json_text import find_object
from tests.cases import reference_cases
from tests.reward.rule_cases import seeded

TRUTH = {"name": "Iris", "age": 31, "city": "Oslo"}
RIGHT = json.dumps(TRUTH)

fragments = st.sampled_from(
    [*'{}[]":,\\ \n1é', "```", "```json", "<think>", "</think>", '"age"', "31", "NaN", "true", RIGHT]
)
strings = st.lists(fragments, max_size=4).map("".join)
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
values = st.recursive(
    scalars | strings,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(strings, inner, max_size=3),
    max_leaves=6,
)
objects = st.dictionaries(strings, values, min_size=1, max_size=4)


def grade(response, truth):
    return json_match.grade(response, Target([truth]))


@pytest.mark.parametrize("case", reference_cases("rule_rewards", "complex_json/"))
def test_reference(case):
    scores = list(map(grade, case["inputs"]["responses"], case["inputs"]["ground_truths"]))
    assert [score.parts["acc"] for score in scores] == case["outputs"]["our_acc"]
    assert [score.value == 1 for score in scores] == case["outputs"]["our_acc"]
    targets = [Target([truth]) for truth in case["inputs"]["ground_truths"]]
    exact = map(json_match.grade_exact, case["inputs"]["responses"], targets)
    assert [score.value for score in exact] == case["outputs"]["our_acc"]


def test_each_step_towards_the_answer_pays():
    ladder = [
        "Iris is 31 and lives in Oslo.",
        '{"person": "Iris"}',
        '{"name": "Iris"}',
        '{"name": "Iris", "age": "31", "city": "Oslo"}',
        '{"name": "Iris", "age": 31, "city": "Oslo", "job": null}',
        RIGHT,
    ]
    expected = [0, 0.2, 0.2 + 0.8 / 3, 0.2 + 1.6 / 3, 0.8, 1]
    assert [grade(text, TRUTH).value for text in ladder] == pytest.approx(expected)


@pytest.mark.parametrize(
    "text",
    [
        f"Filling in {{name}} gives {RIGHT}. That's \"all.",
        f'<think>Perhaps {{"age": 3}}</think>\n{RIGHT}',
        f"The template opened the thought.</think>{RIGHT}",
        f"```text\nnotes\n```\n```json\n{RIGHT}\n```\nNo {{braces}} left.",
        f"```json\n{RIGHT}",
    ],
)
def test_the_answer_is_found_in_its_surroundings(text):
    assert grade(text, TRUTH).value == 1


@pytest.mark.parametrize(
    "text",
    [
        "",
        "{}",
        RIGHT[:-1],
        RIGHT + RIGHT,
        RIGHT + ' or {"name": "Ir',
        f'{{"age": 3}}\n```json\n{RIGHT}\n```',
        f'{{"answer": {RIGHT}',
        f"```python\n{RIGHT}\n```",
        f"<think>{RIGHT}",
        f"<think>{RIGHT}</think>",
        '{"name": "Tom", "name": "Iris", "age": 31, "city": "Oslo"}',
        '{"name": "Iris", "age": {"n": 1, "n": 2}}',
        '{"name": "Iris", "age": NaN}',
        '{"name": "Iris", "age": -Infinity}',
    ],
)
def test_no_single_valid_object_scores_zero(text):
    score = grade(text, TRUTH)
    assert (score.value, score.parts) == (0, {"acc": 0, "json_parsed": 0, "json_fields": 0})


def test_a_missing_field_is_not_a_null_one():
    assert grade('{"a": 1}', {"a": 1, "b": None}).parts["json_fields"] == 0.5


def test_nesting_is_allowed_up_to_the_limit():
    def nested(depth):
        return '{"a":' * depth + "1" + "}" * depth

    assert grade(nested(MAX_DEPTH), read_truth(nested(MAX_DEPTH))).value == 1
    assert find_object(nested(MAX_DEPTH + 1)) is None


@pytest.mark.parametrize("opening", ["", '{"age": ', '{"age": "'])
@pytest.mark.parametrize("piece", ["{", "{ ", "[", '{"a":', '"', '\\"', "\\", "9", "```", "<think>"])
def test_long_repetitive_output_is_quick(opening, piece):
    started = time.process_time()
    assert grade(opening + piece * 50_000 + "}", TRUTH).value == 0
    assert time.process_time() - started < 1


@seeded
@given(objects, st.sampled_from([None, 2]), st.sampled_from(["%s", "So: %s Done.", "```json\n%s\n```"]))
def test_any_object_matches_itself(truth, indent, frame):
    text = json.dumps(dict(reversed(truth.items())), indent=indent, ensure_ascii=False)
    score = grade("<think></think>" + frame % text, read_truth(truth))
    assert (score.value, score.parts["acc"]) == (1, 1)


@seeded
@given(objects, objects, values)
def test_hedging_never_pays(truth, guess, value):
    def reward(*candidates):
        return grade("<think></think>" + "\n".join(map(json.dumps, candidates)), truth).value

    assert reward({**guess, "extra": value}) <= reward(guess)
    assert reward({**truth, "extra": value}) < 1
    assert reward(guess, truth) == reward(truth, guess) == 0


@seeded
@given(st.lists(fragments, max_size=12).map("".join))
def test_any_text_scores_within_bounds(text):
    score = grade(text, TRUTH)
    assert 0 <= score.value <= 1
    assert (score.value == 1) == (score.parts["acc"] == 1) == (find_object(text) == TRUTH)


@pytest.mark.parametrize(
    ("answer", "share"),
    [
        ({"who": {"name": "Iris", "age": 31}, "tags": ["a", "b"]}, 1),
        ({"who": {"name": "Iris", "age": 32}, "tags": ["a", "b"]}, 3 / 4),
        ({"who": {"name": "Iris", "age": 31, "job": None}, "tags": ["a", "b"]}, 5 / 6),
        ({"who": {"name": "Iris", "age": 31}, "tags": ["a"]}, 3 / 4),
        ({"who": {"name": "Iris", "age": 31}, "tags": ["a", "b", "a", "b"]}, 3 / 4),
        ({"who": {"name": "Iris", "age": 31}, "tags": ["b", "a"]}, 1 / 2),
        ({"who": [{"name": "Iris", "age": 31}], "tags": {}}, 0),
        ({"name": "Iris", "age": 31}, 0),
    ],
)
def test_nested_values_share_their_fields_credit(answer, share):
    score = grade(json.dumps(answer), {"who": {"name": "Iris", "age": 31}, "tags": ["a", "b"]})
    assert (score.value, score.parts["acc"]) == (pytest.approx(0.2 + 0.8 * share), share == 1)


def test_one_wrong_value_at_the_bottom_is_not_an_exact_match():
    truth, answer = ('{"same": 0, "next":' * 90 + leaf + "}" * 90 for leaf in "12")
    score = grade(answer, read_truth(truth))
    assert (score.parts["acc"], score.value < 1) == (0, True)


@seeded
@given(objects, objects, values)
def test_an_extra_key_inside_a_value_never_pays(truth, guess, value):
    def reward(inner):
        return grade("</think>" + json.dumps({"inner": [inner]}), {"inner": [truth]}).value

    assert reward({**guess, "extra": value}) <= reward(guess)
    assert reward({**truth, "extra": value}) < reward(truth) == 1


@seeded
@given(*[st.dictionaries(st.sampled_from("abcde"), st.integers(0, 2), min_size=1)] * 2)
def test_a_flat_truth_pays_by_the_share_of_right_keys(truth, guess):
    share = len(truth.items() & guess.items()) / len(truth | guess)
    assert grade(json.dumps(guess), truth).value == 0.2 + 0.8 * share
