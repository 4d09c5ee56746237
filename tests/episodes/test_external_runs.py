"""Whole runs with agents that were written for an endpoint or for TRL."""

import re

import pytest

import cohort_rl
from cohort_rl.tools import ToolError
from tests.cases import ROOT
from tests.episodes.calling_model import call, save_calling_model
from tests.reports import groups_in, make_report
from tests.runs import chat_row, read_lines, write_rows

KEY = "q7Lm2Xv9Rt4Kp8Zw3Nc6"
AGENT = "R.agent.function.path"
TWICE = """
from openai import OpenAI

def run(base_url, api_key, model, messages, seed, again):
    client = OpenAI(base_url=base_url, api_key=api_key)
    for _ in range(2):
        reply = client.chat.completions.create(model=model, messages=messages, max_tokens=4)
        messages += [reply.choices[0].message, {"role": "user", "content": again * (1 + seed % 2 * 100)}]
    return {"score": 1 + seed % 5, "context": reply.usage.prompt_tokens}
"""


def test_a_function_is_trained_on_its_turns_and_reported_as_a_conversation(train, tmp_path):
    (file := tmp_path / "twice.py").write_text(TWICE)
    train.use_defaults("FN.path")
    keys = "+R.agent.function.kwargs.again=More", "R.agent.function.full_context_reward=-1"
    run = train(f"{AGENT}={file}", *keys, "data.max_response_length=72")
    lines = run.dump(1) + run.dump(2)
    assert {(line["cohort/episode"]["ending"], line["score"]) for line in lines if "context" not in line} == {
        ("length", -1)
    }
    whole = [line for line in lines if "context" in line]
    assert whole and min(run.series("actor/grad_norm")) > 0
    for line in whole:
        (sequence,) = line["sequences"]
        mask = sequence["loss_mask"]
        assert line["score"] >= 1 and mask[line["context"] - 1] == 0 and all(mask[line["context"] :])
        assert sum(mask) == len(line["response_ids"]) <= 8
    cards = [card for group in groups_in(make_report(tmp_path, run.folder)) for card in group["responses"]]
    labels = {tuple(label for _, label, _ in card["conversation"]) for card in cards}
    assert labels == {("assistant",), ("assistant", "user", "assistant")}


@pytest.mark.parametrize(
    ("source", "keys", "message"),
    [
        ("def run(base_url, messages): ...", [], "Give it the parameter api_key"),
        ("def run(base_url, api_key, question): ...", [], "cannot be called: missing a required argument"),
        ("def play(base_url, api_key): ...", [], "has no function run (it defines: play)"),
        ("", ["R.agent.verifiers.id=any"], "Choose one with"),
    ],
)
def test_a_function_that_cannot_run_is_refused_at_start(train, tmp_path, source, keys, message):
    (file := tmp_path / "agent.py").write_text(source)
    assert message in train.refused(f"{AGENT}={file}", *keys)


def test_trls_environment_and_reward_function_train_through_the_api(tmp_path):
    class Lamp:
        def reset(self, watts, **row):
            self.watts, self.switched = watts, 0
            self._api_key, self.secret = KEY, "crane"
            return f" It has {watts} W."

        def switch(self) -> str:
            """Turn it on."""
            self.switched += 1
            if self.switched > 1:
                raise ToolError("It is on already.")
            return "On."

        def get_reward(self):
            return 100 * self.switched

    def brightness(environments, **others):
        return [environment.watts for environment in environments]

    settings = {
        "actor_rollout_ref.model.path": str(
            save_calling_model(tmp_path / "model", [call("switch"), "Done."])
        ),
        "algorithm.adv_estimator": "grpo",
        "actor_rollout_ref.rollout.n": 4,
        "actor_rollout_ref.actor.ppo_mini_batch_size": 2,
        "data.train_batch_size": 2,
        "data.max_prompt_length": 1024,
        "data.max_response_length": 128,
        "trainer.total_epochs": 1,
        "trainer.default_local_dir": str(tmp_path / "run"),
        "trainer.rollout_data_dir": str(tmp_path / "dumps"),
    }
    rows = [{"prompt": [{"role": "user", "content": "A lamp."}], "watts": watts} for watts in (20, 40)]
    cohort_rl.train(settings, train_data=rows, reward=brightness, environment_factory=Lamp)
    lines = read_lines(tmp_path / "dumps/1.jsonl")
    for line in lines:
        watts = int(line["messages"][0]["content"].removeprefix("A lamp. It has ").removesuffix(" W."))
        assert line["score"] == watts + 100 * sum("tool_calls" in message for message in line["messages"])
    dump = (tmp_path / "dumps/1.jsonl").read_text()
    assert KEY not in dump and '"secret": "crane"' in dump
    assert {line["score"] % 100 for line in lines} == {20, 40} and any(line["score"] > 200 for line in lines)


@pytest.mark.parametrize(
    "arguments", [{"agent": "my_agent.py"}, {"tools": print}, {"environment_factory": {}}]
)
def test_the_api_refuses_an_argument_of_another_kind(arguments):
    with pytest.raises(cohort_rl.ConfigError, match=f"{next(iter(arguments))} must be"):
        cohort_rl.train({}, **arguments)


@pytest.mark.stack
@pytest.mark.parametrize(
    ("name", "section", "tool_call", "result"),
    [
        ("sdk_agent.py", "function", call("multiply", a=2, b=3), "6"),
        ("guessing.py", "environment", call("guess", number=6), "Right."),
    ],
)
def test_the_manuals_agents_continue_their_ids_past_a_tool(train, tmp_path, name, section, tool_call, result):
    (file := tmp_path / name).write_text(
        re.search(rf"```python\n(# {name}\n.*?)```", (ROOT / "docs/agents.md").read_text(), re.S)[1]
    )
    rows = (chat_row(index, reward_model={"ground_truth": "6"}) for index in range(8))
    train.use_defaults("FN.path")
    run = train(
        f"R.agent.{section}.path={file}",
        f"M.path={save_calling_model(tmp_path / 'model', [tool_call, '#### 6', '#### 7'])}",
        f"data.train_files={write_rows(tmp_path / 'sixes.jsonl', rows)}",
        *("data.max_prompt_length=512", "data.max_response_length=200", "trainer.total_training_steps=1"),
    )
    lines = run.dump(1)
    assert {len(line["sequences"]) for line in lines} == {1} and {line["score"] for line in lines} == {0, 1}
    assert {m["content"] for line in lines for m in line["messages"] if m["role"] == "tool"} == {result}


def test_the_manuals_first_agent_gives_a_second_try(train, tmp_path):
    (file := tmp_path / "my_agent.py").write_text(
        re.search(r"```python\n(.*?)```", (ROOT / "docs/agents.md").read_text(), re.S)[1]
    )
    rows = (chat_row(index, reward_model={"ground_truth": "6"}) for index in range(8))
    train.use_defaults("FN.path")
    run = train(
        f"R.agent.function.path={file}",
        f"M.path={save_calling_model(tmp_path / 'model', ['#### 6', '#### 7'])}",
        f"data.train_files={write_rows(tmp_path / 'sixes.jsonl', rows)}",
        *("R.n=6", "data.max_response_length=200", "trainer.total_training_steps=1"),
    )
    outcomes = {(line["score"], len(line["messages"]), len(line["sequences"])) for line in run.dump(1)}
    assert outcomes == {(1, 2, 1), (0.5, 4, 1), (0, 4, 1)}
