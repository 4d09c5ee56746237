"""Remote scoring against a stand-in that misbehaves on demand."""

import asyncio
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from email.utils import formatdate
from functools import partial

import pytest

from reward.errors import RewardError
from reward.models.classifier import ModelReward
from reward.models.polar import PolarReward
from reward.models.polar_input import PolarSettings
from reward.remote import client
from reward.remote.server import endpoint
from tests.reward.examples import make_samples, values
from tests.reward_server import RewardServer, disconnect, endless, hang, remote, reply
from tests.tiny import EOS, tiny_tokenizer
from workers.reward_model.config import without_padding

TOKENIZER = tiny_tokenizer()
SETTINGS = PolarSettings(256, 64, "right", "sft", strip_think=False, score_transform="none")
PAIR = make_samples("1", "2", truth="ref")


def number_in_response(text):
    return float(text.rpartition("\n")[2].partition("[")[0])


def pooled(*data):
    return reply(body={"data": [{"index": index, "data": item} for index, item in enumerate(data)]})


@pytest.fixture
def connect(cleanup):
    def connect(*faults, server_type="lmdeploy", score=number_in_response, **settings):
        server = cleanup.enter_context(RewardServer(server_type, score))
        server.faults += faults
        address = remote(settings.pop("url", server.address), server_type, **settings)
        reward = PolarReward(TOKENIZER, address, SETTINGS, name="judge", sanity_check=True)
        return server, cleanup.enter_context(closing(reward))

    return connect


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The pauses between tries, which are recorded and not waited for."""
    asked, sleep = [], asyncio.sleep

    async def record(seconds):
        if seconds:
            asked.append(seconds)
        await sleep(0)

    monkeypatch.setattr(client.asyncio, "sleep", record)
    monkeypatch.setattr(client, "monotonic", lambda: sum(asked))
    return asked


def test_batches_overlap_within_the_bound_and_keep_their_order(connect):
    running, counts, together = set(), [], threading.Barrier(3, timeout=30)

    def score(text):
        number = number_in_response(text)
        if number % 4 == 0:
            running.add(number)
            together.wait()
            time.sleep(0.03 / (1 + number))
            counts.append(len(running))
            running.remove(number)
        return number

    server, reward = connect(score=score, batch_size=4, max_concurrency=3)
    assert values(reward.score(make_samples(*map(str, range(22)), truth="ref"))) == list(range(22))
    assert sorted(len(sent.body["input"]) for sent in server.requests) == [2, 4, 4, 4, 4, 4]
    assert max(counts) == 3
    assert reward.score([]) == []


def test_transient_errors_are_retried_with_growing_pauses(connect, pauses):
    _, reward = connect(reply(408), reply(429), reply(500), reply(503), disconnect, max_retries=5)
    assert values(reward.score(PAIR)) == [1, 2]
    assert len(pauses) == 5
    assert all(0.5 * 2**n <= pause <= 0.625 * 2**n for n, pause in enumerate(pauses))


def test_retry_after_is_followed_up_to_a_limit(connect, pauses):
    headers = ["7", formatdate(time.time() + 10**6, usegmt=True), "inf", "soon", "nan"]
    _, reward = connect(*(reply(429, headers={"Retry-After": header}) for header in headers), max_retries=5)
    assert values(reward.score(PAIR)) == [1, 2]
    assert pauses == [7, 60, 60, pytest.approx(4.5, abs=0.5), pytest.approx(9, abs=1)]


@pytest.mark.parametrize(
    ("fault", "timeout", "cause"),
    [
        (hang, 0.3, "reward.remote.timeout=0.3 seconds"),
        (endless(b" ", pause=0.01), 0.3, "reward.remote.timeout=0.3 seconds"),
        (reply(502, "gateway"), 60, "HTTP 502: 'gateway'"),
    ],
    ids=["silent", "dripping", "down"],
)
def test_retries_are_bounded(connect, pauses, fault, timeout, cause):
    _, reward = connect(*[fault] * 9, timeout=timeout, max_retries=1)
    message = reward.score(PAIR)[1].message
    assert all(part in message for part in ("judge", "row 2", cause, "reward.remote.max_retries=1"))
    assert len(pauses) == 1


@pytest.mark.parametrize("fault", [disconnect, reply(429), reply(502), reply(503), reply(504), hang])
def test_a_server_may_be_unavailable_for_minutes(connect, pauses, monkeypatch, fault):
    warnings = []
    server, reward = connect(max_retries=1, max_outage=600, warn=warnings.append)
    reward.score(PAIR)
    if fault is hang:
        limits, timeout = iter([0.01] * 12), asyncio.timeout
        monkeypatch.setattr(client.asyncio, "timeout", lambda seconds: timeout(next(limits, seconds)))
        answer = server.answer
        server.answer = lambda *request: hang if len(pauses) < 12 else answer(*request)
    else:
        # An error as it warms up is the first that counts against max_retries.
        server.faults += [*[fault] * 11, reply(500)]
    assert values(reward.score(PAIR)) == [1, 2] and sum(pauses) > 300
    waiting, back = warnings
    assert "reward.remote.max_outage=600" in waiting and server.address in waiting and "answers again" in back


def test_an_outage_is_waited_for_once_and_not_by_each_request(connect, pauses):
    server, reward = connect(max_retries=1, max_outage=600, batch_size=1, max_concurrency=1, warn=print)
    reward.score(PAIR)
    server.faults += [reply(503)] * 99
    assert all("reward.remote.max_outage=600" in failure.message for failure in reward.score(PAIR * 5))
    assert 600 <= sum(pauses) < 660
    server.faults.clear()
    assert values(reward.score(PAIR)) == [1, 2]


def test_an_error_on_one_input_is_no_outage(connect, pauses):
    server, reward = connect(max_retries=1, max_outage=600, batch_size=1, max_concurrency=1)
    reward.score(PAIR)
    server.faults += [reply(500)] * 2
    assert values(reward.score(PAIR)) == [None, 2] and len(pauses) == 1


def test_the_probe_finds_that_nothing_listens(connect, pauses):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        _, reward = connect(url=f"127.0.0.1:{reserved.getsockname()[1]}", max_retries=2, max_outage=600)
        with pytest.raises(RewardError, match=r"at http://127\.0\.0\.1:\d+/pooling .*connection failed"):
            reward.check([])
    assert len(pauses) == 2


@pytest.mark.parametrize(
    ("server_type", "fault", "cause"),
    [
        ("lmdeploy", reply(400, "too long"), "HTTP 400: 'too long'"),
        ("lmdeploy", reply(401), "COHORT_REWARD_TOKEN"),
        ("lmdeploy", reply(307, headers={"Location": "/elsewhere"}), "redirects are not followed"),
        ("lmdeploy", reply(body="<html>\x1b[2J" * 9999), "not JSON: '<html> [2J"),
        ("lmdeploy", reply(body="[" * 10**5), "not JSON"),
        ("lmdeploy", endless(b" " * 2**20, pause=0), "over the limit of 4 MiB"),
        ("lmdeploy", pooled(1), "1 results for 2 inputs"),
        (
            "lmdeploy",
            reply(body={"data": [{"index": 1, "data": 1}, {"index": 0, "data": 2}]}),
            "out of order",
        ),
        ("lmdeploy", reply(body={"error": "busy"}), "without a number"),
        ("lmdeploy", reply(body={"data": [1, 2]}), "without a number"),
        *(("lmdeploy", pooled(1, bad), "without a number") for bad in (None, "1", True, [1], 10**400)),
        ("vllm", pooled(1, 2), "server_type=vllm"),
        ("vllm", pooled([], []), "without a number"),
        ("vllm", pooled([[1, 2]], [[3, 4]]), "2 values in place of one"),
        ("sglang", pooled(1, 2), "without a number"),
        ("sglang", reply(body=[{"embedding": [1, 2, 3]}] * 2), "3 values in place of one"),
    ],
)
def test_a_permanent_or_malformed_reply_fails_without_a_retry(connect, server_type, fault, cause):
    server, reward = connect(fault, server_type=server_type, max_retries=3)
    first, second = reward.score(PAIR)
    assert cause in first.message
    assert second.message.isprintable()
    assert len(second.message) < 700
    assert len(server.requests) == 1
    assert values(reward.score(PAIR)) == [1, 2]


def test_a_value_that_is_not_finite_fails_alone(connect):
    _, reward = connect()
    assert values(reward.score(make_samples("nan", "0", "-inf", truth="ref"))) == [None, 0, None]


def test_the_first_failure_does_not_wait_for_the_other_requests(connect):
    server, reward = connect(hang, reply(400), *[hang] * 8, batch_size=1, timeout=600)
    with pytest.raises(RewardError, match="HTTP 400"):
        reward.score(PAIR * 5, fail_fast=True)
    reward.close()
    assert len(server.requests) < 10


def test_close_stops_scoring_in_another_thread(connect):
    arrived = threading.Event()
    _, reward = connect(lambda handler: (arrived.set(), hang(handler)), timeout=600)
    with ThreadPoolExecutor(1) as thread:
        scoring = thread.submit(reward.score, PAIR)
        assert arrived.wait(30)
        reward.close()
        with pytest.raises(RewardError, match="closed"):
            scoring.result()
    assert "reward-client" not in [thread.name for thread in threading.enumerate()]


def test_the_token_is_sent_and_never_shown(connect, monkeypatch):
    monkeypatch.delenv("COHORT_REWARD_TOKEN", raising=False)
    server, reward = connect()
    reward.score(PAIR)
    assert "Authorization" not in server.requests[0].headers

    monkeypatch.setenv("JUDGE_KEY", 's3cret"key\n')
    server, reward = connect(
        reply(401, 'bad s3cret"key'), reply(body={"got": 's3cret"key'}), token_env="JUDGE_KEY"
    )
    for _ in range(2):
        message = reward.score(PAIR)[0].message
        assert "<token>" in message
        assert "s3cret" not in message
    assert server.requests[0].headers["Authorization"] == 'Bearer s3cret"key'


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"url": ""}, r"remote\.url"),
        ({"url": "ftp://127.0.0.1"}, r"remote\.url"),
        ({"url": "127.0.0.1:port"}, r"remote\.url"),
        ({"url": "127.0.0.999:80"}, r"remote\.url"),
        ({"url": "http://me:s3cret@127.0.0.1"}, "token_env"),
        ({"token_env": "s3cret"}, "token_env names is not set"),
        ({"token_env": "BROKEN_KEY"}, "HTTP cannot send"),
    ],
)
def test_bad_settings_are_refused_without_showing_a_secret(connect, monkeypatch, settings, message):
    monkeypatch.setenv("BROKEN_KEY", "s3cret\nkey")
    with pytest.raises(RewardError, match=message) as raised:
        connect(**settings)
    assert "s3cret" not in str(raised.value)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("localhost:30000", "http://localhost:30000/pooling"),
        ("[::1]:30000", "http://[::1]:30000/pooling"),
        ("https://judge.example/team/", "https://judge.example/team/pooling"),
        ("https://judge.example/pooling", "https://judge.example/pooling"),
        ("http://pooling", "http://pooling/pooling"),
    ],
)
def test_an_address_may_be_short_or_whole(url, expected):
    assert endpoint(url, "/pooling", "reward") == expected


def test_a_classifier_is_sent_its_ids_up_to_the_scored_token(cleanup):
    server = cleanup.enter_context(RewardServer("vllm"))

    def classifier(label, server_type="vllm"):
        address = remote(server.address, server_type, model="judge")
        reward = ModelReward(
            TOKENIZER,
            address,
            name="judge",
            max_length=None,
            label=label,
            up_to_scored_token=partial(without_padding, pad_id=EOS),
        )
        return cleanup.enter_context(closing(reward))

    ids = TOKENIZER.encode("<|turn|>user\nprompt</s><|turn|>assistant\nraw")
    assert [values(classifier(label).score(PAIR[:1])) for label in (0, 1)] == [[sum(ids)], [len(ids)]]
    assert server.requests[0].body == {"model": "judge", "input": [ids], "use_activation": False}
    for label in (None, 2):
        with pytest.raises(RewardError, match=rf"start-up probe.*2 labels.*reward_model\.label={label}"):
            classifier(label).check([])
    with pytest.raises(RewardError, match="server_type=sglang is for POLAR only"):
        classifier(0, "sglang")
