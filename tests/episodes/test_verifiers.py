"""verifiers' environments on the real library. Each release has one interface, so one class is skipped.

Its releases conflict with the other tests' packages, so run these in an environment of their own.
"""

import signal
import sys
from dataclasses import replace
from importlib.metadata import version

import pytest

from tests.episodes.prepared_replies import ROW, Scripted, calls, play
from trainer.base.errors import UserError
from trainer.episodes.agent import EpisodeError
from trainer.episodes.external.endpoint import Endpoint
from trainer.episodes.external.verifiers.agent import Settings, load_agent

pytest.importorskip("verifiers")
IS_OLDER = version("verifiers").startswith("0.3")

OLDER = '''
import verifiers as vf
from datasets import Dataset
from openai import AsyncOpenAI

def add(a: int, b: int) -> int:
    """Add two numbers."""
    if a == 13:
        raise ConnectionError("The database is away")
    return a + b

def right(completion, answer):
    return completion[-1]["content"] == answer or {"broken": None}.get(completion[-1]["content"], 0) + 0

def load_environment(judge=None, by_group=False):
    rubric = vf.Rubric([(lambda completions: [0] * len(completions)) if by_group else right], [2.0])
    if judge:
        client = AsyncOpenAI(base_url=judge, api_key="k")
        rubric = vf.RubricGroup([rubric, vf.JudgeRubric(judge_client=client)])
    rows = Dataset.from_dict({"question": ["2 and 3?", "1 and 1?"], "answer": ["5", "2"]})
    return vf.ToolEnv(tools=[add], max_turns=3, dataset=rows, rubric=rubric, system_prompt="Add.")
'''
NEWER = '''
import itertools
import verifiers.v1 as vf

__all__ = ["Sums"]

class Adder(vf.Toolset[vf.ToolsetConfig]):
    TOOL_PREFIX = "sums"

    @vf.tool
    def add(self, a: int, b: int) -> int:
        """Add two numbers."""
        if a == 13:
            raise ConnectionError("The database is away")
        return a + b

class SumKeys(vf.TaskConfig):
    has_tool: bool = False
    server: vf.ToolsetConfig = vf.ToolsetConfig()

class Sum(vf.Task[vf.TaskData, vf.State, SumKeys]):
    @classmethod
    def toolsets(cls, config):
        return [Adder(config.server)] if config.has_tool else []

    @vf.reward(weight=2.0)
    async def right(self, trace: vf.Trace) -> float:
        return trace.last_reply == "5" or {"broken": None}.get(trace.last_reply, 0) + 0

class SumsKeys(vf.TasksetConfig):
    task: SumKeys = SumKeys()

class Sums(vf.Taskset[Sum, SumsKeys]):
    INFINITE = True

    def load(self):
        for _ in itertools.count():
            yield Sum(vf.TaskData(prompt="2 and 3?", system_prompt="Add."), self.config.task)

if __name__ == "__main__":
    Adder.run()
'''
PROMPT = [{"role": "system", "content": "Add."}, {"role": "user", "content": "2 and 3?"}]


@pytest.fixture(autouse=True)
def sums(tmp_path, monkeypatch):
    (tmp_path / "sums.py").write_text(OLDER if IS_OLDER else NEWER)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PYTHONPATH", "")
    monkeypatch.delitem(sys.modules, "sums", raising=False)


def agent_of(args=None, **settings):
    return load_agent(Settings("sums", args or {}, **{"max_tasks": 2} | settings), Endpoint(pytest.fail))


def episodes(agent, *sessions):
    first, _ = agent.rows("train")
    assert first["prompt"] == PROMPT
    return play(agent, *sessions, row=replace(ROW, extra_info=first["extra_info"]))


def test_episodes_get_their_own_rewards():
    right, wrong, empty = episodes(agent_of(), session := Scripted("5"), Scripted("6"), Scripted(""))
    assert (right.reward, right.reward_parts["right"], wrong.reward, right.ending) == (2, 1, 0, None)
    assert session.asked[0]["messages"] == PROMPT and empty.reward == 0


def test_a_reward_that_raises_gives_no_score():
    with pytest.raises(EpisodeError, match="unsupported operand"):
        episodes(agent_of(), Scripted("broken"))


@pytest.mark.parametrize("policy", ["fail", "show"])
def test_a_tool_that_raises_on_valid_arguments_gives_no_score(policy):
    name, args = ("add", {}) if IS_OLDER else ("sums_add", {"taskset": {"task": {"has_tool": True}}})
    mistakes = (name, {"a": "two", "b": 3}), (name, {"a": 13}), ("absent", {})
    session = Scripted(calls(*mistakes, (name, {"a": 13, "b": 3})), "5")
    if policy == "show":
        assert episodes(agent_of(args, on_tool_exception=policy), session).reward == 2
        return
    # It names the first fault, which none of the policy's mistakes is.
    with pytest.raises(EpisodeError, match=r"database is away.*'b': 3.*on_tool_exception=show"):
        episodes(agent_of(args), session)


def test_mistakes_in_the_settings_are_named():
    with pytest.raises(UserError, match=r"Cannot load the environment .*absent"):
        load_agent(Settings("absent"), Endpoint(pytest.fail))
    with pytest.raises(UserError, match=r"Set data\.val_fraction"):
        list(agent_of().rows("eval"))
    with pytest.raises(UserError, match="is no task of sums"):
        agent_of().prepare(ROW)


@pytest.mark.skipif(not IS_OLDER, reason="needs verifiers 0.3")
class TestOlder:
    def test_tools_run_and_limits_are_endings(self):
        call = calls(("add", {"a": 2, "b": 3}))
        sessions = Scripted(call, "5"), Scripted(call), Scripted(call, call, call)
        results = [(result.reward, result.ending) for result in episodes(agent_of(), *sessions)]
        assert results == [(2, None), (0, "length"), (0, "turn_limit")]
        assert sessions[0].asked[1]["messages"][-1]["content"] == "5"

    def test_the_runs_signal_handlers_stay(self):
        before = signal.getsignal(signal.SIGTERM)
        agent_of()
        assert signal.getsignal(signal.SIGTERM) is before

    def test_a_hosted_judge_and_a_reward_for_groups_are_refused(self):
        with pytest.raises(UserError, match=r"judge at judge\.invalid.*allow_hosted=true"):
            agent_of({"judge": "https://judge.invalid/v1"})
        with pytest.raises(UserError, match="compares a group's episodes"):
            agent_of({"by_group": True})


@pytest.mark.skipif(IS_OLDER, reason="needs verifiers 0.4")
class TestNewer:
    def test_the_policy_gets_the_tasks_tools_and_no_shell(self):
        episodes(agent_of(), bare := Scripted("5"))
        assert bare.asked[0]["tools"] == []
        call = calls(("sums_add", {"a": 2, "b": 3}))
        agent, sessions = (
            agent_of({"taskset": {"task": {"has_tool": True}}}),
            (Scripted(call, "5"), Scripted(call)),
        )
        assert [(result.reward, result.ending) for result in episodes(agent, *sessions)] == [
            (2, None),
            (0, "length"),
        ]
        (tool,) = sessions[0].asked[0]["tools"]
        assert tool["function"]["name"] == "sums_add"
        assert sessions[0].asked[1]["messages"][-1]["content"] == "5"

    def test_a_turn_limit_is_an_ending(self):
        result = episodes(agent_of({"agent": {"max_turns": 1}}), Scripted(calls(("absent", {})), "5"))
        assert (result.reward, result.ending) == (0, "turn_limit")

    @pytest.mark.parametrize(
        ("args", "settings", "message"),
        [
            ({"agent": {"harness": {"id": "bash"}}}, {}, "allow_shell=true"),
            ({}, {"allow_shell": True}, "Choose where the policy's commands run"),
            ({"agent": {"runtime": {"type": "prime"}}}, {}, r"args\.agent\.runtime\.type, or set"),
            ({"taskset": {"task": {"judges": [{"id": "reference"}]}}}, {}, r"judges\.0\.base_url"),
            ({"taskset": {"task": {"server": {"url": "https://tools.invalid/mcp"}}}}, {}, r"server\.url"),
            ({"id": "user_sim"}, {}, "must play one role"),
        ],
    )
    def test_shells_and_hosted_services_need_permission(self, args, settings, message):
        with pytest.raises(UserError, match=message):
            agent_of(args, **settings)

    def test_an_endless_taskset_needs_a_limit(self):
        with pytest.raises(UserError, match="max_tasks"):
            list(agent_of(max_tasks=None).rows("train"))
