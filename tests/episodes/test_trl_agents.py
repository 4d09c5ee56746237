"""TRL's `tools` and `environment_factory` behave as its GRPOTrainer documents."""

import sqlite3
from dataclasses import replace

import pytest
from transformers.utils import get_json_schema

from reward.functions.trl import ENVIRONMENT
from tests.episodes.prepared_replies import QUESTION, ROW, Scripted, calls, play
from trainer.base.errors import UserError
from trainer.episodes.agent import EpisodeError
from trainer.episodes.external.trl import TrlAgent
from trainer.episodes.tools.loop import LoopSettings

COUNTING = replace(ROW, columns={"start": 10})


async def halves(number: int) -> tuple[float, float]:
    """Split a number.

    Args:
        number: What to split.
    """
    return number / 2, number / 2


class Counter:
    built = 0

    def __init__(self):
        Counter.built += 1
        # It works only on the thread that opened it.
        self._base = sqlite3.connect(":memory:")

    def reset(self, start, prompt, **others):
        assert (prompt, others) == (QUESTION, {})
        self.count, self.steps = start, set()
        return f" Start at {start}."

    def step(self, by: int) -> dict:
        """Count on.

        Args:
            by: How far.
        """
        (self.count,) = self._base.execute("select ? * 2 + ?", (self.count, 6 // by)).fetchone()
        self.steps.add(by)
        return {"count": self.count}

    @property
    def is_even(self):
        return self.count % 2 == 0

    def get_reward(self):
        return self.count / 100


def agent_of(tools=(), factory=None, adds_reward=False, **settings):
    return TrlAgent(tools, factory, LoopSettings(**settings), adds_reward)


def results_in(result):
    return [message["content"] for message in result.messages if message["role"] == "tool"]


def test_an_environment_is_reset_stepped_in_order_and_scored():
    agent, turn = (
        agent_of([halves], Counter),
        calls(("step", {"by": 6}), ("halves", {"number": 1}), ("step", {"by": 2})),
    )
    result = play(agent, session := Scripted(turn, "Done."), row=COUNTING)
    assert session.asked[0]["messages"] == [{"role": "user", "content": "What is 2 and 3? Start at 10."}]
    assert session.asked[0]["tools"] == [get_json_schema(halves), get_json_schema(Counter().step)]
    assert results_in(result) == ["{'count': 21}", "(0.5, 0.5)", "{'count': 45}"]
    assert (result.reward, result.reward_is_added, result.tool_rewards) == (0.45, False, [])


def test_episodes_have_their_own_instances_which_later_ones_reuse():
    Counter.built = 0
    agent = agent_of(factory=Counter)
    for _ in "ab":
        sessions = [Scripted(calls(("step", {"by": by})), "Done.") for by in (1, 2, 3)]
        assert [result.reward for result in play(agent, *sessions, row=COUNTING)] == [0.26, 0.23, 0.22]
    assert Counter.built == 3


def test_the_runs_reward_gets_the_attributes_and_is_added():
    result = play(agent_of((), Counter, True), Scripted(calls(("step", {"by": 3})), "Done."), row=COUNTING)
    copied = result.extra_fields[ENVIRONMENT]
    assert copied == {"built": Counter.built, "count": 22, "steps": [3], "is_even": True}
    assert result.reward_is_added


def test_a_broken_environment_fails_its_episode_and_is_not_reused():
    Counter.built = 0
    agent, turn = agent_of(factory=Counter), calls(("step", {"by": 0}))
    with pytest.raises(EpisodeError, match="step raised ZeroDivisionError"):
        play(agent, Scripted(turn), row=COUNTING)
    assert play(agent, Scripted("Done."), row=COUNTING).reward == 0.1 and Counter.built == 2
    shown = play(agent_of(factory=Counter, on_exception="show"), Scripted(turn, "Oh."), row=COUNTING)
    assert shown.tool_errors == 1 and "by zero" in results_in(shown)[0]


def test_a_column_chooses_among_environments():
    class Bare:
        def reset(self, start, prompt):
            pass

    agent = agent_of(factory={"counter": Counter, "bare": Bare})
    rows = [replace(ROW, columns={"start": 10, "environment": name}) for name in ("counter", "bare", "other")]
    assert [len(agent.prepare(row).tools or ()) for row in rows[:2]] == [1, 0] and not agent.gives_reward
    assert [play(agent, Scripted("Done."), row=row).reward for row in rows[:2]] == [0.1, None]
    with pytest.raises(UserError, match="one of the names in environment_factory: counter, bare"):
        agent.prepare(rows[2])
    counters_tools = agent.prepare(rows[0]).tools
    assert agent.prepare(replace(rows[0], tools=counters_tools)).tools == counters_tools
    with pytest.raises(UserError, match=r"its tools include .* data\.tools_key=null"):
        agent.prepare(replace(rows[1], tools=counters_tools))


@pytest.mark.parametrize(
    ("tools", "factory", "message"),
    [
        ([halves, halves], None, "Several tools are named halves"),
        ([lambda number: number], None, "no valid schema"),
        ([], dict, "needs a method reset"),
        ([], lambda: 1 / 0, "could not build an environment: ZeroDivisionError"),
    ],
)
def test_mistakes_are_found_at_start(tools, factory, message):
    with pytest.raises(UserError, match=message):
        agent_of(tools, factory)
