import asyncio
import sys
import threading
from dataclasses import replace

import pytest

from cohort_rl.tools import BaseTool, OpenAIFunctionToolSchema, ToolError, ToolResponse
from tests.episodes.scripted import ScriptedSession, results, row, run
from trainer.base.errors import UserError
from trainer.episodes.agent import EpisodeError
from trainer.episodes.tools.classes import ClassTool
from trainer.episodes.tools.function import FunctionTool
from trainer.episodes.tools.loop import LoopSettings, ToolAgent

SCHEMA = {"type": "function", "function": {"name": "act", "parameters": {"type": "object", "properties": {}}}}
ACT, HALVE = [("act", {})], [("halve", {"number": 8})]


def halve(number: int):
    """Halve an even number.

    Args:
        number: Which.
    """
    if number % 2:
        raise ToolError(f"{number} is odd")
    return number // 2


def agent(*tools, **settings):
    return ToolAgent([FunctionTool(halve), *tools], LoopSettings(**settings))


def acting(function, **settings):
    return agent(FunctionTool(function, schema=SCHEMA), **settings)


class Counter(BaseTool):
    """Counts an episode's calls, from the row's `start`."""

    def __init__(self, before=None):
        super().__init__({}, OpenAIFunctionToolSchema.model_validate(SCHEMA))
        self.open, self.created, self._before = {}, 0, before or (lambda: asyncio.sleep(0))

    async def create(self, instance_id=None, **kwargs):
        instance_id, response = await super().create(instance_id)
        self.open[instance_id], self.created = kwargs["create_kwargs"].pop("start", 0), self.created + 1
        return instance_id, response

    async def execute(self, instance_id, parameters, agent_data):
        await self._before()
        fields = agent_data.extra_fields
        fields["calls"] = fields.get("calls", 0) + 1
        return ToolResponse(text=str(self.open[instance_id] + fields["calls"])), 0.5, {}

    async def release(self, instance_id, **kwargs):
        await asyncio.sleep(0.01)
        del self.open[instance_id]


def test_the_policy_reads_its_own_mistakes_and_goes_on():
    arguments = [{"number": 3}, {"number": "x"}, {}, {"number": 2, "n": 1}, {"number": 8}]
    episode = run(agent(), [("third", {})], *([("halve", one)] for one in arguments))
    assert results(episode) == [
        "Error: there is no tool 'third'. The tools are: halve.",
        "Error: 3 is odd",
        "Error: bad arguments for halve: number: 'x' is not of type 'integer'",
        "Error: bad arguments for halve: 'number' is a required property",
        "Error: bad arguments for halve: there is no parameter 'n'",
        "4",
    ]
    assert (episode.tool_calls, episode.tool_errors, episode.tool_rewards) == (6, 5, [0.0] * 6)


@pytest.mark.parametrize(
    ("returned", "text", "reward"),
    [
        ({"a": "é"}, '{"a": "é"}', 0),
        (ToolResponse(), "", 0),
        (("x",), "x", 0),
        ((ToolResponse(text="x"), 2, {}), "x", 2),
        ("\udc80", "?", 0),
    ],
)
def test_a_function_may_return_any_of_verls_forms(returned, text, reward):
    episode = run(acting(lambda: returned), ACT)
    assert (results(episode), episode.tool_rewards) == ([text], [reward])


async def _exits():
    sys.exit(3)


async def _cancels():
    raise asyncio.CancelledError


@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        (lambda: 1 / 0, r"act raised ZeroDivisionError.*test_tool_loop.py, line"),
        (lambda: next(iter(())), "StopIteration"),
        (lambda: sys.exit(3), "SystemExit"),
        (_exits, "SystemExit"),
        (_cancels, "CancelledError"),
        (lambda: ("x", float("nan")), "the reward nan"),
    ],
)
def test_a_broken_tool_fails_the_episode(function, complaint):
    with pytest.raises(EpisodeError, match=complaint):
        run(acting(function), ACT)


def test_an_exception_can_be_shown_to_the_policy_instead():
    (text,) = results(run(acting(lambda: 1 / 0, on_exception="show"), ACT))
    assert text == "Error: ZeroDivisionError: division by zero"


def test_an_image_stops_the_run():
    with pytest.raises(UserError, match="image"):
        run(acting(lambda: ToolResponse(image=[b"PNG"])), ACT)


@pytest.mark.parametrize("is_async", [False, True])
def test_the_time_limit_holds_for_a_function_that_blocks(is_async):
    may_return, returned = threading.Event(), []

    def blocks():
        returned.append(may_return.wait(20))

    async def blocks_its_loop():
        blocks()

    limited = acting(blocks_its_loop if is_async else blocks, timeout=0.05, on_exception="show")
    try:
        with pytest.raises(EpisodeError, match=r"no result in 0\.05 s"):
            asyncio.run(limited.run(ScriptedSession(ACT), row()))
        assert not returned
    finally:
        may_return.set()


def test_a_turns_calls_run_together_up_to_the_limit():
    both = threading.Barrier(2)
    episode = run(acting(lambda: both.wait(20) >= 0, max_parallel_calls=2), ACT * 3)
    assert results(episode) == ["True", "True"]


@pytest.mark.parametrize(
    ("settings", "options", "ending", "calls", "read"),
    [
        ({}, {}, None, 3, 3),
        ({"max_assistant_turns": 4}, {}, None, 3, 3),
        ({"max_assistant_turns": 2}, {}, "turn_limit", 1, 1),
        ({"max_user_turns": 2}, {}, "turn_limit", 2, 2),
        ({}, {"finish_reason": "length"}, None, 0, 0),
        ({}, {"is_full_after": 2}, "length", 2, 1),
    ],
)
def test_limits_end_an_episode_after_a_turn_of_the_policy(settings, options, ending, calls, read):
    episode = run(agent(**settings), HALVE, HALVE, HALVE, **options)
    assert (episode.ending, episode.tool_calls, len(results(episode))) == (ending, calls, read)
    assert episode.messages[-1]["role"] == "assistant"


@pytest.mark.parametrize(
    ("side", "limit", "text"),
    [
        ("left", 4, "(truncated)...6789"),
        ("right", 4, "0123...(truncated)"),
        ("middle", 4, "01...(truncated)...89"),
        ("middle", 1, "...(truncated)..."),
        ("middle", 10, "0123456789"),
    ],
)
def test_a_long_result_loses_the_configured_side(side, limit, text):
    cutting = acting(lambda: "0123456789", max_result_characters=limit, truncate_side=side)
    assert results(run(cutting, ACT)) == [text]


def test_state_lasts_through_an_episode_and_is_hidden_from_others():
    counting = agent(ClassTool(tool := Counter()))
    rows = [row(tools_kwargs={"act": {"create_kwargs": {"start": 10}}, "absent": None}), row()]

    async def together():
        return await asyncio.gather(*(counting.run(ScriptedSession(ACT, ACT), one) for one in rows))

    first, second = asyncio.run(together())
    assert (results(first), results(second)) == (["11", "12"], ["1", "2"])
    assert (first.extra_fields, first.tool_rewards, tool.open) == ({"calls": 2}, [0.5, 0.5], {})


@pytest.mark.parametrize("ending", ["exception", "time limit", "cancellation", "another call's exception"])
def test_state_is_released_at_every_ending(ending):
    started = threading.Event()

    async def before():
        started.set()
        await asyncio.sleep(1 / 0 if ending == "exception" else 20)

    def fails():
        raise OSError(started.wait(20))

    tools = [ClassTool(tool := Counter(before)), FunctionTool(fails, "fail", SCHEMA)]
    counting = agent(*tools, timeout=0.5 if ending == "time limit" else None)

    async def episode():
        calls = [*ACT, ("fail", {})] if ending.startswith("another") else ACT
        task = asyncio.create_task(counting.run(ScriptedSession(calls), row()))
        if ending == "cancellation":
            await asyncio.to_thread(started.wait, 20)
            task.cancel()
        with pytest.raises(asyncio.CancelledError if ending == "cancellation" else EpisodeError):
            await task
        await counting.close()

    asyncio.run(episode())
    assert (tool.created, tool.open) == (1, {})


@pytest.mark.parametrize("selection", [["act"], '["act"]'])
def test_a_row_shows_and_runs_only_the_tools_that_it_selects(selection):
    selecting, selected = acting(lambda: "Acted"), row(tool_selection=selection)
    assert selecting.prepare(selected).tools == [SCHEMA]
    first, second = results(run(selecting, HALVE, ACT, data_row=selected))
    assert (first, second) == ("Error: there is no tool 'halve'. The tools are: act.", "Acted")


@pytest.mark.parametrize(
    ("bad", "complaint"),
    [
        (row(tool_selection=["third"]), "'third' in extra_info.tool_selection is none of"),
        (row(tool_selection="halve"), "not valid JSON"),
        (row(tools_kwargs={"third": {"create_kwargs": {}}}), "'third' in extra_info.tools_kwargs"),
        (row(tools_kwargs={"halve": {"create_kwargs": 3}}), "must be like"),
        (row(tools_kwargs=[1]), "must be an object"),
        (replace(row(), tools=[SCHEMA]), "'act' in its tools"),
        (replace(row(), prompt="Go"), "list of messages"),
    ],
)
def test_a_bad_row_is_refused_as_it_is_read(bad, complaint):
    with pytest.raises(UserError, match=f"row 1.*{complaint}"):
        agent().prepare(bad)


def test_tools_need_distinct_names_and_a_schema():
    with pytest.raises(UserError, match="Several tools are named halve"):
        agent(FunctionTool(halve))
    with pytest.raises(UserError, match="type hints and a docstring"):
        FunctionTool(lambda number: number)
