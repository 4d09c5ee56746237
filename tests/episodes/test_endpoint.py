"""A function as an agent: real clients and a real framework talk to the endpoint."""

import asyncio
import socket
import threading
from concurrent.futures import Future

import httpx
import openai
import pytest

from tests.episodes.prepared_replies import QUESTION, ROW, Scripted, calls, play
from trainer.algorithms.functions import Function
from trainer.base.errors import UserError
from trainer.episodes.agent import ContextFull, EpisodeError
from trainer.episodes.external import endpoint
from trainer.episodes.external.function import FunctionAgent
from trainer.episodes.messages import BadMessages

ADD = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}, "strict": False}}


@pytest.fixture(autouse=True)
def proxy_variables(monkeypatch):
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("NO_PROXY", "example.org")


def agent_of(function, warn=pytest.fail):
    return FunctionAgent(Function(function), endpoint.Endpoint(warn), lambda row: -1.0)


def ask(base_url, api_key, **options):
    with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
        return client.chat.completions.create(**{"model": "any", "messages": QUESTION} | options)


def test_a_plain_function_uses_a_tool_and_gives_its_reward():
    def run(base_url, api_key, model, messages, ground_truth, extra_info):
        client = openai.OpenAI(base_url=base_url, api_key=api_key)
        assert base_url.startswith("http://127.0.0.1:") and [one.id for one in client.models.list()] == [
            model
        ]
        first = client.chat.completions.create(model=model, messages=messages, tools=[ADD], max_tokens=9)
        assert (first.choices[0].finish_reason, first.usage.total_tokens) == ("tool_calls", 13)
        (call,) = first.choices[0].message.tool_calls
        messages += [first.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": "5"}]
        last = client.chat.completions.create(model=model, messages=messages, tools=[ADD], stop="\n")
        return {"score": last.choices[0].message.content == ground_truth, "index": extra_info["index"]}

    result = play(agent_of(run), session := Scripted(call := calls(("add", {"a": 2})), "5"))
    assert (result.reward, result.reward_parts, result.tool_calls, result.ending) == (
        1,
        {"index": 7},
        1,
        None,
    )
    assert session.asked[0] == {"messages": QUESTION, "tools": [ADD], "max_tokens": 9, "stop": []}
    assert session.asked[1]["messages"][1]["tool_calls"] == call["tool_calls"]
    assert session.asked[1]["stop"] == ["\n"]


def test_a_stream_adds_up_to_the_whole_replies():
    async def run(base_url, api_key, messages):
        async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
            options = {"n": 2, "stream_options": {"include_usage": True}}
            async with client.chat.completions.stream(model="any", messages=messages, **options) as stream:
                whole = await stream.get_final_completion()
        first, second = whole.choices
        sent = [(call.id, call.function.name, call.function.arguments) for call in first.message.tool_calls]
        assert sent == [("call0", "add", '{"a": 2}'), ("call1", "neg", "{}")]
        assert (second.message.content, second.finish_reason) == ("fünf\n\ndata: x", "stop")
        assert (first.finish_reason, whole.usage.completion_tokens) == ("tool_calls", 6)

    session = Scripted(calls(("add", {"a": 2}), ("neg", {})), "fünf\n\ndata: x")
    assert play(agent_of(run), session).reward is None


@pytest.mark.parametrize("streams", [False, True])
def test_openais_agent_framework_runs_unchanged(streams):
    import agents

    @agents.function_tool
    def add(a: int, b: int) -> int:
        """Add two numbers."""
        return a + b

    async def run(base_url, api_key, model, messages, ground_truth):
        agents.set_tracing_disabled(True)
        policy = agents.OpenAIChatCompletionsModel(
            model, openai.AsyncOpenAI(base_url=base_url, api_key=api_key)
        )
        agent = agents.Agent("adder", instructions="Add.", tools=[add], model=policy)
        if streams:
            async for _ in (result := agents.Runner.run_streamed(agent, messages)).stream_events():
                pass
        else:
            result = await agents.Runner.run(agent, messages)
        return result.final_output == ground_truth

    call = calls(("add", {"a": 2, "b": 3}))
    whole, cut = play(agent_of(run), session := Scripted(call, "5"), Scripted(call))
    assert (whole.reward, whole.ending, cut.reward, cut.ending) == (1, None, -1, "length")
    assert session.asked[1]["messages"][-1] == {"role": "tool", "tool_call_id": "call0", "content": "5"}


def test_each_episode_has_its_own_key():
    together = threading.Barrier(3)

    def run(base_url, api_key):
        together.wait(30)
        with pytest.raises(openai.AuthenticationError):
            ask(base_url, api_key[:-1])
        return int(ask(base_url, api_key).choices[0].message.content)

    assert [result.reward for result in play(agent_of(run), *map(Scripted, "123"))] == [1, 2, 3]


def test_a_blocked_function_is_abandoned_and_its_key_dies():
    waiting, errors = asyncio.Event(), Future()

    def run(base_url, api_key):
        codes = []
        for _ in "ab":
            with pytest.raises(openai.AuthenticationError) as raised:
                ask(base_url, api_key)
            codes.append(raised.value.code)
        errors.set_result(codes)
        threading.Event().wait(5)

    async def never():
        waiting.set()
        await asyncio.Future()

    async def main():
        await (agent := agent_of(run)).start()
        episode = asyncio.create_task(agent.run(session, ROW))
        await waiting.wait()
        episode.cancel()
        assert await asyncio.wrap_future(errors) == ["invalid_api_key"] * 2 and episode.cancelled()
        await agent.close()

    session = Scripted(never, "too late")
    asyncio.run(asyncio.wait_for(main(), 30))
    assert len(session.asked) == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_outwaits_its_own_time_limit(monkeypatch, stream):
    monkeypatch.setattr(endpoint, "HEARTBEAT_SECONDS", 0.05)

    def run(base_url, api_key):
        client = openai.OpenAI(base_url=base_url, api_key=api_key, timeout=1, max_retries=0)
        reply = client.chat.completions.create(model="any", messages=QUESTION, stream=stream)
        return int(
            "".join(c.choices[0].delta.content or "" for c in reply)
            if stream
            else reply.choices[0].message.content
        )

    assert play(agent_of(run), Scripted(lambda: asyncio.sleep(1.3, "5"))).reward == 5


@pytest.mark.parametrize("stream", [False, True])
def test_a_context_that_fills_while_a_request_waits_is_an_ending(monkeypatch, stream):
    monkeypatch.setattr(endpoint, "HEARTBEAT_SECONDS", 0.05)

    async def fills():
        await asyncio.sleep(0.2)
        raise ContextFull("No room.")

    def run(base_url, api_key):
        client = openai.OpenAI(base_url=base_url, api_key=api_key)
        list(client.chat.completions.create(model="any", messages=QUESTION, stream=stream))

    result = play(agent_of(run), Scripted(fills))
    assert (result.reward, result.ending) == (-1, "length")


def test_a_full_context_is_an_ending_and_a_fault_after_it_is_not():
    def catches(base_url, api_key, extra_info):
        try:
            ask(base_url, api_key)
        except openai.BadRequestError as error:
            assert (error.code, error.type) == ("context_length_exceeded", "invalid_request_error")
            return 1 / (extra_info["index"] - 3)

    result = play(agent_of(catches), Scripted())
    assert (result.reward, result.ending) == (0.25, "length")
    with pytest.raises(EpisodeError, match=r"test_endpoint.py, line \d+: ZeroDivisionError"):
        play(agent_of(catches), Scripted(), row=type(ROW)("sums", QUESTION, "5", {"index": 3}, "row"))


def test_sampling_parameters_are_named_once_and_change_nothing():
    def run(base_url, api_key):
        for _ in "ab":
            ask(base_url, api_key, temperature=0, presence_penalty=0.0, user="me", extra_body={"top_k": 3})

    warnings = []
    play(agent_of(run, warnings.append), Scripted("a", "b"))
    assert [text.split()[4] for text in warnings] == ["temperature=0,", "top_k=3,"]


@pytest.mark.parametrize(
    ("path", "body", "status", "named"),
    [
        ("chat/completions", {"tool_choice": "required"}, 400, "tool_choice"),
        ("chat/completions", {"response_format": {"type": "json_object"}}, 400, "response_format"),
        ("chat/completions", {"logprobs": True}, 400, "logprobs"),
        ("chat/completions", {"max_tokens": 0}, 400, "max_tokens"),
        ("chat/completions", {"tools": [{"type": "web_search"}]}, 400, "tools.0.type"),
        ("chat/completions", {"messages": []}, 400, "messages"),
        ("chat/completions", {}, 400, "no such role"),
        ("chat/completions", b"{\xff", 400, "not JSON"),
        ("responses", {}, 404, "use chat completions"),
    ],
)
def test_a_refused_request_never_becomes_a_score(path, body, status, named):
    def swallows(base_url, api_key):
        content = {"content": body} if isinstance(body, bytes) else {"json": {"messages": QUESTION} | body}
        headers = {"Authorization": f"Bearer {api_key}"}
        answers.append(httpx.post(f"{base_url}/{path}", headers=headers, verify=False, **content))
        return 0

    answers = []
    with pytest.raises(EpisodeError, match=f"its last request was refused: .*{named}"):
        play(agent_of(swallows), Scripted(BadMessages("no such role")))
    assert answers[0].status_code == status and named in answers[0].json()["error"]["message"]


def test_an_agent_may_recover_from_a_refusal_but_not_from_a_fault_of_the_run():
    def retries(base_url, api_key, choice):
        with pytest.raises(openai.APIStatusError):
            ask(base_url, api_key, tool_choice=choice)
        return int(ask(base_url, api_key).choices[0].message.content)

    assert (
        play(agent_of(lambda base_url, api_key: retries(base_url, api_key, "required")), Scripted("5")).reward
        == 5
    )
    with pytest.raises(UserError, match="drops tools"):
        agent = agent_of(lambda base_url, api_key: retries(base_url, api_key, "auto"))
        play(agent, Scripted(UserError("The template drops tools."), "5"))


@pytest.mark.parametrize("returned", ["5", float("nan"), {"reward": 1}])
def test_a_result_that_is_no_reward_fails_the_episode(returned):
    with pytest.raises(EpisodeError, match="must return a number"):
        play(agent_of(lambda: returned), Scripted())


def test_a_proxy_variable_diverts_no_call(monkeypatch):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{refusing.getsockname()[1]}")
        agent = agent_of(lambda base_url, api_key: int(ask(base_url, api_key).choices[0].message.content))
        assert play(agent, Scripted("5")).reward == 5
    assert endpoint.os.environ["no_proxy"] == "example.org,127.0.0.1"
