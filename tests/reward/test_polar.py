import math
import os
import subprocess
from contextlib import closing
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reward.errors import RewardError
from reward.models.polar import PolarReward
from reward.models.polar_input import SCORED_TOKEN, SEPARATOR, PolarEncoder, PolarSettings, as_text
from reward.records import DataRow, Sample, Score
from tests.cases import ROOT, reference_cases
from tests.reward.examples import make_samples, values
from tests.reward_server import RewardServer, remote, reply, resemblance
from tests.tiny import BOS, tiny_tokenizer

SETTINGS = PolarSettings(16384, 4096, "right", "sft", strip_think=False, score_transform="none")
TOKENIZER = tiny_tokenizer()


class Characters:
    """The tokenizer of the reference cases: a start token, then one token a character."""

    def encode(self, text, **_):
        return [-1, *map(ord, text)]

    def decode(self, ids, **_):
        return "".join(chr(token) for token in ids if token != -1)


def polar(model, sanity_check=True, **changes):
    return PolarReward(
        TOKENIZER, model, replace(SETTINGS, **changes), name="internlm/POLAR-7B", sanity_check=sanity_check
    )


def local(score):
    return lambda rows: [score(TOKENIZER.decode(ids[1:])) for ids in rows]


@pytest.mark.parametrize("case", reference_cases("polar", "encode/"))
def test_the_encoding_matches_the_reference(case):
    inputs = case["inputs"]
    limits = replace(SETTINGS, **case["params"], wrapper=inputs.get("wrapper", "sft"))
    if "prompt_budget" in case["id"]:  # The peers overflow here.
        with pytest.raises(RewardError, match=r"reward\.polar\.max_length=.*no room.* 30 or more"):
            PolarEncoder(Characters(), limits, "reward")
        return
    prompt, reference, output = (as_text(inputs[key]) for key in ("prompt", "reference", "output"))
    text, truncated = PolarEncoder(Characters(), limits, "reward").encode(prompt, reference, output)
    assert text == case["outputs"]["text"]
    assert truncated == any(part not in text for part in (prompt, reference, output))


@pytest.mark.parametrize("case", reference_cases("polar", "wire/"))
def test_the_exchange_matches_the_reference(case):
    server_type, outputs = case["params"]["server_type"], case["outputs"]
    samples = [
        Sample(DataRow("chat", sample["prompt"], sample["reference"], {}, "row"), sample["output"], "")
        for sample in case["inputs"]["samples"]
    ]
    with RewardServer(server_type) as server, closing(polar(remote(server.address, server_type))) as reward:
        server.faults.append(reply(body=case["inputs"]["server_reply"]))
        assert values(reward.score(samples)) == outputs["scores"]
    # Since that recording, vLLM has come to squash scores by default.
    raw = {"use_activation": False} if server_type == "vllm" else {}
    assert [(sent.route, sent.body) for sent in server.requests] == [
        (outputs["route"], outputs["request_json"] | raw)
    ]


@pytest.mark.parametrize("server_type", ["lmdeploy", "vllm", "sglang"])
def test_local_and_remote_scores_agree(server_type):
    samples = make_samples(
        "A ripe pear.", "A pear", "Zinc!", truth=[{"role": "assistant", "content": "A ripe pear."}]
    )
    with RewardServer(server_type) as server, closing(polar(remote(server.address, server_type))) as reward:
        reward.check([samples[0].data_row])
        best, near, far = scores = reward.score(samples)
    assert best.value > near.value > far.value
    assert polar(local(resemblance)).score(samples) == scores


def test_a_local_model_reads_one_start_token_and_truncations_are_counted():
    seen = []
    reward = polar(lambda rows: seen.extend(rows) or [0.0] * len(rows), max_response_length=4)
    scores = reward.score(make_samples("abc", "abcd", truth=[{"content": [{"type": "text", "text": "ref"}]}]))
    assert [score.parts for score in scores] == [{"rm_truncated": False}, {"rm_truncated": True}]
    text = TOKENIZER.encode("prompt\nref<|reward|>prompt\nabc[UNUSED_TOKEN_130]", add_special_tokens=False)
    assert seen == [[BOS, *text]] * 2


PIECES = st.lists(
    st.sampled_from([SEPARATOR, SCORED_TOKEN, "<|rew", "ard|>", "[UNUSED_", "TOKEN_130]", "<s>", "a"]),
    max_size=6,
).map("".join)


@settings(derandomize=True, deadline=None, database=None)
@given(PIECES, PIECES, PIECES, st.sampled_from(["sft", "pretrain"]))
def test_no_text_adds_a_marker(prompt, reference, response, wrapper):
    encoder = PolarEncoder(TOKENIZER, replace(SETTINGS, wrapper=wrapper), "reward")
    text = encoder.encode(prompt, reference, response).text
    assert text.count(SEPARATOR) == text.count(SCORED_TOKEN) == 1
    assert text.endswith(SCORED_TOKEN)


@pytest.mark.parametrize(
    ("response", "kept"),
    [("<think>a</think>\n b </think> ", "b </think>"), ("a</think>b", "b"), (" <think>a", ""), (" a", " a")],
)
def test_strip_think_keeps_what_follows_the_first_block(response, kept):
    for strip, expected in ((True, kept), (False, response)):
        encoder = PolarEncoder(TOKENIZER, replace(SETTINGS, strip_think=strip), "reward")
        assert encoder.encode("p", "r", response).text == f"p\nr{SEPARATOR}p\n{expected}{SCORED_TOKEN}"


@pytest.mark.parametrize(
    ("transform", "expected"), [("clamp", [0, 0.75, 1]), ("sigmoid", [0, 1 / (1 + math.exp(-0.5)), 1])]
)
def test_a_transform_is_applied_and_the_raw_score_recorded(transform, expected):
    raw, samples = [-1000, 0.5, 1000], make_samples("a", "b", "c", truth="a")
    assert polar(lambda _: raw).score(samples) == [Score(value, {"rm_truncated": False}) for value in raw]
    scores = polar(lambda _: raw, score_transform=transform).score(samples)
    assert values(scores) == pytest.approx(expected)
    assert [score.parts["polar_raw"] for score in scores] == raw


@pytest.mark.parametrize(
    ("score", "message"),
    [
        (lambda text: -resemblance(text), r"failed the start-up check.*reward\.remote\.sanity_check"),
        (lambda _: 1.0, "failed the start-up check"),
        (lambda _: math.nan, "returned nan for a response to the start-up check"),
    ],
)
def test_a_model_that_cannot_rank_is_refused_once_it_can_run(score, message):
    reward = polar(local(score))
    reward.check([])
    with pytest.raises(RewardError, match=message):
        reward.check_loaded()
    with (
        RewardServer("sglang", score) as server,
        closing(polar(remote(server.address, "sglang"))) as reward,
        pytest.raises(RewardError, match=message),
    ):
        reward.check([])


def test_the_ranking_check_reads_raw_scores_and_without_it_a_server_is_still_probed():
    polar(local(lambda text: resemblance(text) - 20), score_transform="clamp").check_loaded()
    with (
        RewardServer("lmdeploy", lambda _: 0.0) as server,
        closing(polar(remote(server.address, "lmdeploy"), sanity_check=False)) as reward,
    ):
        reward.check([])
        server.faults.append(reply(404))
        with pytest.raises(RewardError, match="start-up check: it answered HTTP 404"):
            reward.check([])


@pytest.mark.parametrize(
    "truth", [None, 7, [], ["a"], [{"content": None}], [{"content": [{"type": "image"}]}]]
)
def test_a_row_without_a_readable_reference_is_refused_at_start(truth):
    with pytest.raises(RewardError, match=r"row 4: POLAR cannot read the ground truth"):
        polar(local(resemblance)).check([DataRow("chat", "Hi", truth, {}, "row 4")])


def test_a_response_limit_without_room_is_named_in_its_section():
    with pytest.raises(RewardError, match=r"reward\.sources\.judge\.polar\.max_response_length="):
        PolarEncoder(TOKENIZER, replace(SETTINGS, max_response_length=1), "reward.sources.judge")


def serve(server_type):
    """Runs the recipe with `echo` in place of Python."""
    environment = {"PATH": os.environ["PATH"], "PYTHON": "echo", "SERVER_TYPE": server_type}
    command = ["bash", ROOT / "recipes" / "serve_polar.sh", "--mine"]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("server_type", ["lmdeploy", "vllm", "sglang"])
def test_the_recipe_serves_on_loopback_and_puts_the_users_flags_last(server_type):
    words = serve(server_type).stdout.split()
    assert words[1].startswith(server_type)
    assert {"internlm/POLAR-7B", "127.0.0.1", "30000"} <= set(words)
    assert words[-1] == "--mine"


def test_the_recipe_refuses_an_unknown_server():
    result = serve("tgi")
    assert (result.returncode, result.stdout) == (2, "")
    assert "SERVER_TYPE=tgi" in result.stderr


def test_hidden_think_tags_and_references_saved_as_text_are_read():
    def read(truth, text="THOUGHTanswer", raw="<think>THOUGHT</think>answer", **fields):
        seen = []
        reward = polar(lambda inputs: seen.extend(inputs) or [0.0], strip_think=True)
        reward.score([Sample(DataRow("chat", "Q", truth, {}, "row 1"), text, raw, **fields)])
        return TOKENIZER.decode(seen[0], skip_special_tokens=True)

    expected = f"Q\nref{SEPARATOR}Q\nanswer{SCORED_TOKEN}"
    assert read("ref") == read('[{"role": "assistant", "content": "ref"}]') == expected
    assert read('[{"a": 1}]') == expected.replace("ref", '[{"a": 1}]')
    assert read("ref", raw="THOUGHT</think>answer", in_thought=True) == expected
    draft = expected.replace("answer", "")
    assert read("ref", "ref", "ref", in_thought=True) == read("ref", "ref", "<think>ref") == draft
    assert read("ref", "answer", "answer") == expected
    with pytest.raises(RewardError, match=r"row 1: .* is blank"):
        read(" ")
