"""Generating on a stand-in for vLLM that restarts and fails on demand."""

import threading
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests.reward_server import RewardServer, disconnect, hang, reply
from workers.errors import WorkerError
from workers.requests import Completion, Request, SamplingParams, TokenPrompt
from workers.rollout import server as module
from workers.rollout.server import Server, ServerEngine, ServerSettings

UNTRAINED, TRAINED = 1, 7


class Vllm(RewardServer):
    """Its weights are one number, which is every token that it samples."""

    def __init__(self):
        super().__init__("vllm")
        # What the next requests to a route get. One that gives None lets the request through.
        self.events, self.dtype, self.sampled_with = {}, "torch.float32", []
        self.restart()

    def restart(self, away=0, fault=disconnect):
        self.weights, self.label, self.is_paused = UNTRAINED, "default", False
        self.away = [fault] * away

    def page(self, route):
        return self.answer(route.partition("?")[0], {})

    def answer(self, route, body):
        is_probe = "allowed_token_ids" in body
        with self.lock:
            if self.away:
                return self.away.pop()
            if not is_probe and self.events.get(route) and (fault := self.events[route].pop(0)()):
                return fault
            return reply(body=self._carry_out(route, body, is_probe))

    def _carry_out(self, route, body, is_probe):
        match route:
            case "/pause" | "/resume":
                self.is_paused = route == "/pause"
            case "/update_weight_version":
                self.label = body["new_version"]
            case "/collective_rpc":
                self.weights = int(Path(body["kwargs"]["weights_path"], "weights").read_text())
            case "/v1/completions":
                self.sampled_with += [] if is_probe else [self.weights]
                count = body["max_tokens"]
                tokens = {"token_ids": [self.weights] * count, "logprobs": {"token_logprobs": [0] * count}}
                return {"choices": [tokens | {"finish_reason": "length"}]}
        return {
            "data": [{"id": "tiny", "max_model_len": 64}],
            "is_paused": self.is_paused,
            "weight_version": self.label,
            "vllm_config": {"model_config": {"dtype": self.dtype}},
        }


@pytest.fixture
def vllm():
    with Vllm() as vllm:
        yield vllm


@pytest.fixture(autouse=True)
def waited(monkeypatch):
    """Each pause counts as a minute, and takes no time."""
    waited = []
    monkeypatch.setattr(module, "_PAUSE_SECONDS", 0)
    monkeypatch.setattr(module, "sleep", lambda _: waited.append(60))
    monkeypatch.setattr(module, "monotonic", lambda: sum(waited))
    return waited


@pytest.fixture
def warnings():
    return []


@pytest.fixture
def connect(vllm, tmp_path, warnings):
    def connect(name="staged", **changes):
        settings = replace(ServerSettings(vllm.address, 2, 16, torch.float32, 60, 60, 600), **changes)
        server = stack.enter_context(closing(Server(settings, warnings.append)))
        # The actor moves on, as with prefetching.
        actor = iter(range(TRAINED, 99))
        engine = ServerEngine(
            server, frozenset(), tmp_path / name, lambda to: (to / "weights").write_text(str(next(actor)))
        )
        stack.callback(engine.close)
        engine.sync_weights(3)
        return engine

    with ExitStack() as stack:
        yield connect


def requests(ids, may_be_cut=False):
    return [
        Request(id, TokenPrompt(0, [5]), (id,), SamplingParams(2, 2, may_be_cut=may_be_cut)) for id in ids
    ]


def tokens(engine, may_be_cut=False, timeout=None):
    engine.submit(requests(range(4), may_be_cut))
    completions = engine.step(None, timeout)
    assert not engine.sleep()
    return [token for completion in completions for token in completion.token_ids]


def test_requests_are_added_and_aborted_between_chunks(connect):
    engine = connect()
    engine.submit(requests([0, 1], may_be_cut=True))
    assert engine.step(1) == []
    engine.submit(requests([2, 3], may_be_cut=True))
    assert engine.abort([0, 3]) == [Completion(0, [TRAINED], [0], None, 3), Completion(3, [], [], None, 3)]
    assert engine.step(None) == [Completion(id, [TRAINED] * 2, [0, 0], "length", 3) for id in (1, 2)]


def test_a_continuous_request_does_not_wait_for_anothers_chunk_and_an_abort_keeps_that_chunk(vllm, connect):
    engine, may_answer = connect(), threading.Event()
    chunk = {"token_ids": [TRAINED], "logprobs": {"token_logprobs": [0]}, "finish_reason": "length"}
    slow = lambda handler: (may_answer.wait(30), reply(body={"choices": [chunk]})(handler))  # noqa: E731
    vllm.events["/v1/completions"] = [lambda: slow]
    sampling = SamplingParams(2, 2, may_be_cut=True, longest_prompt=1)
    engine.submit([replace(request, sampling=sampling) for request in requests([0, 1])])
    assert engine.poll(1) == []
    (finished,) = engine.poll(1)
    threading.Timer(0.05, may_answer.set).start()
    assert engine.abort([0, 1]) == [Completion(1 - finished.id, [TRAINED], [0], None, 3)]


def test_a_later_request_does_not_hide_a_restart_from_those_in_flight(vllm, connect):
    engine, may_answer = connect(), threading.Event()
    untrained = {
        "token_ids": [UNTRAINED] * 2,
        "logprobs": {"token_logprobs": [0, 0]},
        "finish_reason": "length",
    }
    slow = lambda handler: (may_answer.wait(30), reply(body={"choices": [untrained]})(handler))  # noqa: E731
    vllm.events["/v1/completions"] = [lambda: slow]
    engine.submit(requests([0, 1]))
    assert len(engine.step(1)) == 1
    vllm.restart()
    may_answer.set()
    engine.submit(requests([2]))
    assert [completion.token_ids for completion in engine.step(None)] == [[TRAINED] * 2] * 2


@pytest.mark.parametrize("fault", [disconnect, reply(500), reply(502), reply(503), reply(504)])
def test_a_server_may_be_away_for_minutes_and_gets_its_weights_again(vllm, connect, warnings, waited, fault):
    engine = connect()
    assert tokens(engine) == [TRAINED] * 8 and not warnings
    vllm.restart(away=9, fault=fault)
    assert tokens(engine) == [TRAINED] * 8 and sum(waited) == 540
    assert UNTRAINED not in vllm.sampled_with
    waiting, lost, back = warnings
    assert "max_server_outage=600" in waiting and "lost the trained" in lost and "answers again" in back


@pytest.mark.parametrize("may_be_cut", [False, True])
@pytest.mark.parametrize("answered", [0, 3])
def test_a_restart_that_fails_no_request_gives_no_sample(vllm, connect, may_be_cut, answered):
    engine = connect()
    vllm.events["/v1/completions"] = [*[lambda: None] * answered, vllm.restart]
    assert tokens(engine, may_be_cut) == [TRAINED] * 8 and UNTRAINED in vllm.sampled_with


@pytest.mark.parametrize("away", [0, 3])
@pytest.mark.parametrize("route", ["/pause", "/collective_rpc", "/reset_prefix_cache", "/resume"])
def test_a_restart_during_a_sync_is_noticed(vllm, connect, route, away):
    engine = connect()
    vllm.events[route] = [lambda: vllm.restart(away)]
    engine.sync_weights(4)
    assert tokens(engine) == [TRAINED + 1] * 8 and UNTRAINED not in vllm.sampled_with


@pytest.mark.parametrize("fault", [disconnect, reply(body={"choices": [{"finish_reason": "abort"}]})])
def test_a_lost_request_is_sent_again_as_it_was(vllm, connect, warnings, fault):
    engine = connect()
    vllm.requests.clear()
    vllm.events["/v1/completions"] = [lambda: fault]
    assert tokens(engine) == [TRAINED] * 8 and not warnings
    assert len(vllm.requests) == 5 and len({request.body["seed"] for request in vllm.requests}) == 4


def test_a_server_that_hangs_is_detected_long_before_a_response_is_late(vllm, connect, monkeypatch):
    engine = connect(response_timeout=10800, max_outage=120)
    monkeypatch.setattr(module, "_QUIET_SECONDS", 0.01)
    monkeypatch.setattr(module, "_ALIVE_SECONDS", 0.05)
    vllm.events["/v1/completions"] = [lambda: vllm.restart(99, hang) or hang]
    with pytest.raises(WorkerError, match=r"did not answer /weight_info .*max_server_outage=120"):
        tokens(engine)


def test_a_slow_response_is_no_outage(vllm, connect, monkeypatch, waited, warnings):
    engine, is_ready = connect(max_outage=0), threading.Event()
    monkeypatch.setattr(module, "_QUIET_SECONDS", 0.001)
    vllm.events["/weight_info"] = [*[lambda: waited.append(600)] * 10, is_ready.set]
    slow = lambda handler: (is_ready.wait(30), disconnect(handler))  # noqa: E731
    vllm.events["/v1/completions"] = [lambda: slow]
    assert tokens(engine) == [TRAINED] * 8 and sum(waited) == 6000 and not warnings


def test_every_wait_has_a_limit(vllm, connect, waited):
    engine = connect()
    vllm.restart(away=99)
    with pytest.raises(WorkerError, match="max_server_outage=600"):
        tokens(engine)
    assert sum(waited) == 600
    with pytest.raises(TimeoutError):
        tokens(engine, timeout=100)
    assert sum(waited) == 720

    for event in (vllm.restart, lambda: reply(500)):
        vllm.restart()
        vllm.events["/v1/completions"] = [lambda event=event: (waited.append(60), event())[1]] * 999
        with pytest.raises(WorkerError, match="max_server_outage=600"):
            tokens(engine)

    vllm.events["/v1/completions"] = [lambda: hang] * 999
    with pytest.raises(WorkerError, match=r"trainer\.worker_timeout"):
        tokens(connect(response_timeout=0.05))


def test_what_cannot_pass_is_not_waited_for(vllm, connect, waited):
    vllm.restart(away=1)
    with pytest.raises(WorkerError, match=r"Check actor_rollout_ref\.rollout\.server_url"):
        connect()
    vllm.events["/collective_rpc"] = [lambda: reply(500)]
    with pytest.raises(WorkerError, match="see the run folder"):
        connect()
    vllm.events["/v1/completions"] = [lambda: reply(400, "too long")]
    with pytest.raises(WorkerError, match="too long"):
        tokens(connect())
    first, _ = connect(), connect("other")
    with pytest.raises(WorkerError, match="Another run"):
        tokens(first)
    assert not waited


def test_the_precision_is_checked_at_start_and_after_a_restart(vllm, connect):
    engine = connect()
    vllm.restart()
    vllm.dtype = "torch.bfloat16"
    for attempt in (lambda: tokens(engine), connect):
        with pytest.raises(WorkerError, match=r"computes in torch\.bfloat16"):
            attempt()
    assert tokens(connect(dtype=torch.bfloat16)) == [TRAINED] * 8


def test_a_run_that_fails_leaves_no_weights_and_no_thread(vllm, train, tmp_path):
    staged = []
    vllm.events["/collective_rpc"] = [lambda: (staged.extend(tmp_path.rglob(".weights/*")), reply(500))[1]]
    assert "see the run folder" in train.refused(f"R.server_url={vllm.address}")
    assert staged and not list(tmp_path.rglob(".weights"))
    assert "rollout-client" not in [thread.name for thread in threading.enumerate()]


def test_a_server_must_use_the_same_longrope_factors_as_the_run(connect):
    # The run's sequences have up to 16 tokens, and the server holds 64.
    connect("both long", longrope_after=15)
    connect("both short", longrope_after=64)
    with pytest.raises(WorkerError, match="--max-model-len 16"):
        connect(longrope_after=16)
