"""Whole runs with a tool in verl's style, which checks a draft answer to a GSM8K question."""

import sys

import pytest

from tests.episodes.calling_model import call, save_calling_model
from tests.runs import chat_row, write_rows
from tests.trainer.test_performance import EPISODE_METRICS, undocumented

TOOL = '''
from uuid import uuid4

from cohort_rl.tools import BaseTool, ToolResponse, rollout_trace_op


class DraftChecker(BaseTool):
    """Tells the model whether a draft is right. A wrong one costs a little."""

    def __init__(self, config, tool_schema):
        super().__init__(config, tool_schema)
        self.truths = {}

    def get_openai_tool_schema(self):
        return self.tool_schema

    async def create(self, instance_id=None, **kwargs):
        instance_id = instance_id or uuid4().hex
        self.truths[instance_id] = kwargs["create_kwargs"]["ground_truth"]
        return instance_id, ToolResponse()

    @rollout_trace_op
    async def execute(self, instance_id, parameters, **kwargs):
        truth = self.truths[instance_id]
        is_right = await self.calc_reward(instance_id, draft=parameters["answer"])
        kwargs["agent_data"].extra_fields["checked"] = True
        return ToolResponse(text=f"{is_right}: #### {truth}"), 0.0 if is_right else -0.05, {}

    async def calc_reward(self, instance_id, **kwargs):
        return int(kwargs["draft"]) == int(self.truths[instance_id])

    async def release(self, instance_id, **kwargs):
        del self.truths[instance_id]
'''
CONFIG = """
tools:
  - class_name: draft_checker.DraftChecker
    config: {type: native}
    tool_schema:
      type: function
      function:
        name: check
        description: Checks a draft.
        parameters: {type: object, properties: {answer: {type: string}}, required: [answer]}
"""
REWARD = """
def compute_score(extra_info, **_):
    return {"score": sum(extra_info["tool_rewards"]), "checked": extra_info.get("checked", False)}
"""
ANSWERS = ["#### 7", "#### 8"]
REPLIES = [call("check", answer="7"), call("check", answer="8"), "<tool_call>{</tool_call>", *ANSWERS]


@pytest.fixture
def with_tool(train, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name, text in {"draft_checker.py": TOOL, "tools.yaml": CONFIG, "scores.py": REWARD}.items():
        (tmp_path / name).write_text(text)

    def overrides(truth="7"):
        info = {
            "need_tools_kwargs": True,
            "tools_kwargs": {"check": {"create_kwargs": {"ground_truth": truth}}},
        }
        fields = {"extra_info": info, "reward_model": {"ground_truth": "7"}, "agent_name": "tool_agent"}
        rows = write_rows(tmp_path / "rows.jsonl", (chat_row(index, **fields) for index in range(8)))
        return [
            f"data.train_files={rows}",
            f"M.path={save_calling_model(tmp_path / 'policy', REPLIES)}",
            "data.max_response_length=200",
            "R.n=6",
            "R.multi_turn.enable=true",
            "R.multi_turn.tool_config_path=tools.yaml",
            "R.multi_turn.max_assistant_turns=3",
        ]

    return overrides


def contents(line, role):
    return [message["content"] for message in line["messages"] if message["role"] == role]


def test_it_trains_and_the_rule_never_credits_the_answer_that_the_tool_gave_away(train, with_tool):
    train.use_defaults("FN.path")
    run = train(*with_tool(), "reward.rule=gsm8k")
    assert all(norm > 0 for norm in run.series("actor/grad_norm")) and len(run.metrics) == 2
    assert undocumented(run) == [] and set(run.metrics[0]) >= EPISODE_METRICS
    assert max(run.series("training/rollout_logprobs_diff_mean")) < 1e-5
    lines = run.dump(1) + run.dump(2)
    assert {text for line in lines for text in contents(line, "tool")} == {"True: #### 7", "False: #### 7"}
    assert {line["cohort/episode"]["ending"] for line in lines} == {"done", "turn_limit", "malformed_call"}
    for line in lines:
        (sequence,), turns = line["sequences"], contents(line, "assistant")
        assert sum(sequence["loss_mask"]) == 2 * len(turns)
        assert line["score"] == (turns[-1] == "#### 7")


def test_tool_rewards_and_extra_fields_reach_the_reward_function(train, with_tool):
    lines = train(*with_tool(), "FN.path=scores.py", "trainer.total_training_steps=1").dump(1)
    assert min(line["score"] for line in lines) < 0
    for line in lines:
        assert line["score"] == pytest.approx(-0.05 * contents(line, "tool").count("False: #### 7"))
        assert line["checked"] == bool(contents(line, "tool"))


def test_a_broken_tool_stops_the_run(train, with_tool):
    assert "The tool check raised ValueError" in train.refused(*with_tool(truth="seven"))


def test_mistakes_of_setup_are_refused_at_start(train, with_tool, request):
    good = with_tool()
    request.getfixturevalue("no_weights")
    assert "does not show the tool 'check'" in train.refused(*good, f"M.path={train.model}")
    assert "Set it to hermes" in train.refused(*good, "R.multi_turn.format=qwen3_coder")
    assert "needs tools" in train.refused(*good, "R.multi_turn.tool_config_path=null")
    assert "no row has an agent" in train.refused(*good, f"data.train_files={train.train_file}")


def test_tools_that_no_row_uses_are_reported(train):
    run = train("R.multi_turn.function_tool_path=tools.py", "trainer.total_training_steps=1")
    assert "no row's agent is tool_agent: actor_rollout_ref.rollout.multi_turn.function_tool_path" in run.err
