"""Rewards in whole runs: several sources, failures, penalties and servers."""

import copy
import hashlib
import json
import os
import re
import statistics
import subprocess
import sys
from contextlib import ExitStack, closing

import psutil
import pytest
import torch
from transformers import AutoModelForSequenceClassification

from reward.functions.source import FunctionReward
from reward.mix import Mix
from reward.remote import client
from reward.rules.registry import RuleReward
from reward.rules.source import RuleSource
from reward.terms import Term
from tests.cases import ROOT
from tests.reward.examples import make_samples, values
from tests.reward.rule_cases import row
from tests.reward_server import RewardServer, disconnect, reply
from tests.runs import chat_row, write_rows
from tests.tiny import VOCABULARY, save_tiny_model, tiny_tokenizer
from tests.trainer.planning import config_of
from trainer.base.errors import UserError
from trainer.data.prompts import Prompt
from trainer.loop import validation
from trainer.rollout.scoring import Scorer
from trainer.run.changes import code_digests, find_changes, inputs_of
from trainer.setup.rewards import build_reward
from trainer.store import checkpoints
from workers.records import Group, Response

MORE = """
import asyncio
import time
import zlib

def fails_some(solution_str, extra_info, **_):
    value = zlib.crc32(solution_str.encode())
    if extra_info["index"] == 0 or value % 4 == 0:
        raise ValueError("no verdict")
    return value / 2**32

def hangs(**_):
    time.sleep(3600)

def echoes(extra_info, **_):
    return {"score": 0.0, "seen": extra_info}

def asks(solution_str, raw_solution_str, prompt, response_ids, finish_reason, **_):
    return {"score": 0, "seen": [solution_str, raw_solution_str, prompt, response_ids, finish_reason]}

running, three = set(), asyncio.Event()
async def overlap(solution_str, **_):
    running.add(solution_str)
    if (most := len(running)) == 3:
        three.set()
    await three.wait()
    await asyncio.sleep(0.01)
    running.remove(solution_str)
    return most

def batched(solution_strs, **_):
    return [len(solution_strs)] * len(solution_strs)
"""
# A class with the interface of POLAR's own.
POLAR_CODE = """
from transformers import LlamaForSequenceClassification
from transformers.modeling_outputs import SequenceClassifierOutputWithPast

class TinyForRewardModel(LlamaForSequenceClassification):
    def forward(self, input_ids, attention_mask):
        values = self.score(self.model(input_ids, attention_mask)[0])[..., 0]
        last = attention_mask.cumsum(1).argmax(1, True)
        return SequenceClassifierOutputWithPast(logits=values.gather(1, last))
"""
SKIP = ["FN.path=more.py", "FN.name=fails_some", "reward.on_failure=skip", "data.shuffle=false"]
POLAR = ["FN.path=null", "RM.enable=true", "RM.type=polar"]


@pytest.fixture(autouse=True)
def more(tmp_path):
    (tmp_path / "more.py").write_text(MORE)


def test_sources_are_weighted_limited_and_logged_by_name(train, tmp_path):
    rows = [chat_row(i, data_source="ab"[i % 2]) for i in range(4)]
    for name in ("first", "second"):
        save_tiny_model(
            tmp_path / name,
            auto_class=AutoModelForSequenceClassification,
            num_labels=1,
            initializer_range=len(name) / 20,
        )
    sources = [
        "own={weight:0.5,custom_reward_function:{path:rewards.py,name:detailed}}",
        "maths={rule:gsm8k,data_sources:[a],weight:3}",
        "first.reward_model={enable:true,model_path:first}",
        "second={weight:-2,data_sources:b,reward_model:{enable:true,model_path:second}}",
        "dropped=null",
    ]
    file = write_rows(tmp_path / "rows.jsonl", rows)
    options = [
        f"data.train_files={file}",
        "FN.path=null",
        *(f"+reward.sources.{source}" for source in sources),
    ]
    run = train.validated(*options, f"data.val_files={file}", "trainer.total_training_steps=3")
    lines = run.dump(1)
    for line in lines:
        assert ("maths/score" in line, "second/score" in line) == (
            line["data_source"] == "a",
            line["data_source"] == "b",
        )
        total = (
            0.5 * line["own/score"]
            + 3 * line.get("maths/score", 0)
            + line["first/score"]
            - 2 * line.get("second/score", 0)
        )
        assert line["score"] == pytest.approx(total) and line["first/score"] != line.get("second/score")
    assert run.series("reward/own/score/mean")[0] == pytest.approx(
        statistics.fmean(line["own/score"] for line in lines)
    )
    assert "val-aux/b/second/score/mean@1" in run.metrics[0]
    (warning,) = run.err.splitlines()
    assert warning.startswith("Warning: The reward source maths has given 0 to every response for 3 steps")
    assert run.config["reward"]["sources"]["first"]["reward_model"]["rollout"]["dtype"] == "float32"


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("x.wieght=2", "Unknown key reward.sources.x.wieght. The nearest is reward.sources.x.weight"),
        ("x.remote.timeout=-1", "reward.sources.x.remote.timeout=-1: it should"),
        ("x.rule=gsm", "reward.sources.x.rule=gsm: it should be one of gsm8k"),
        ("x.weight=nan", "reward.sources.x.weight=nan"),
        ("x=3", "takes no value"),
        ("x={rule:gsm8k,data_sources:[other]}", "no reward source covers data_source 'toy'"),
        ("x.reward_model.model_path=m", "reward.sources.x.reward_model.enable is off"),
        ("x.remote.url=localhost", "reward.sources.x.reward_model.enable is off"),
    ],
)
def test_a_sources_keys_are_checked(train, no_weights, settings, words):
    assert words in train.refused("FN.path=null", f"+reward.sources.{settings}")


def test_the_short_form_and_sources_do_not_mix_and_unused_keys_are_named(train):
    assert "short form" in train.refused("+reward.sources.x.rule=gsm8k")
    run = train(
        "FN.path=null",
        "+reward.sources.x={rule:gsm8k,polar:{wrapper:pretrain}}",
        "trainer.total_training_steps=1",
    )
    assert "not POLAR: reward.sources.x.polar.wrapper" in run.err


def test_a_skipped_response_is_counted_and_moves_no_baseline(train):
    assert "line 1" in train.refused(*SKIP, "reward.on_failure=stop")
    assert "more than reward.max_failure_ratio=0.1" in train.refused(*SKIP)
    run = train.validated(
        *SKIP, "reward.max_failure_ratio=0.9", "R.val_kwargs={n:4,do_sample:true,temperature:1}"
    )
    assert "got no score and were left out" in run.err and "no verdict" in run.err
    sizes = set()
    for step in (1, 2):
        lines = run.dump(step)
        assert run.series("rollout/unscored_responses")[step - 1] == 12 - len(lines)
        for uid in {line["uid"] for line in lines}:
            scores, advantages = (
                torch.tensor([line[key] for line in lines if line["uid"] == uid])
                for key in ("score", "advantage")
            )
            torch.testing.assert_close(advantages, (scores - scores.mean()) / (scores.std() + 1e-6))
            sizes.add(len(scores))
    assert sizes == {2, 3}
    assert 0 < run.metrics[0]["val-aux/unscored_responses"] == 20 - len(run.dump(0, "validation"))


def test_a_hanging_function_ends_the_run_and_leaves_no_process(train):
    before = psutil.Process().children(recursive=True)
    assert "reward.timeout" in train.refused("FN.path=more.py", "FN.name=hangs", "reward.timeout=0.5")
    assert set(psutil.Process().children(recursive=True)) <= set(before)


def test_the_number_of_processes_changes_no_score(train):
    assert train("FN.name=noisy", "reward.num_workers=1").results == train("FN.name=noisy").results


def test_a_batched_function_gets_the_whole_step(train):
    run = train(
        "FN.path=more.py",
        "FN.name=batched",
        "reward_model.reward_manager=batch",
        "trainer.overlap_stages=true",
    )
    assert (
        run.series("critic/score/min") == [12, 12]
        and "must get the whole batch: trainer.overlap_stages" in run.err
    )


def test_extra_keys_reach_the_reward_with_their_types(train, tmp_path):
    file = write_rows(
        tmp_path / "rows.jsonl", [chat_row(i, labels=[i, {"a": 1.5}], other=1) for i in range(4)]
    )
    options = [f"data.train_files={file}", "FN.path=more.py", "FN.name=echoes"]
    for line in train(*options, "data.extra_keys=[labels]").dump(1):
        assert line["seen"] == {
            "index": (index := line["extra_info"]["index"]),
            "labels": [index, {"a": 1.5}],
        }
    assert "line 1" in train.refused(*options, "data.extra_keys=[label]")


def test_length_penalties_count_generated_tokens(train, tmp_path):
    model = save_tiny_model(tmp_path / "model", eos_token_id=list(range(2, VOCABULARY, 12)))
    overlong = "reward.reward_kwargs.overlong_buffer_cfg={enable:true,len:4,penalty_factor:2,log:true}"
    run = train.validated(
        f"M.path={model}", overlong, "reward.missing_eos_penalty=0.5", "reward.reward_manager.name=dapo"
    )
    lines = run.dump(1) + run.dump(0, "validation")
    for line in lines:
        length, cut = len(line["response_ids"]), line["response_ids"][-1] % 12 != 2
        assert line["overlong_reward"] == min(0, -2 * (length - 4) / 4)
        assert line["score"] == pytest.approx(line["acc"] + line["overlong_reward"] - 0.5 * cut)
    assert len({line["score"] - line["acc"] for line in lines}) > 2


def test_polar_on_a_server_survives_a_passing_fault_and_never_scores_a_failure(train, monkeypatch):
    monkeypatch.setattr(client, "_FIRST_PAUSE_SECONDS", 1e-6)
    monkeypatch.setattr(client, "_QUIET_SECONDS", 0, raising=False)
    with RewardServer("lmdeploy") as server:
        options = [
            *POLAR,
            f"RM.model_path={train.model}",
            f"reward.remote={{url:'{server.address}',server_type:lmdeploy}}",
        ]
        # None lets the start-up check through. What follows takes more than the default retries.
        server.faults += [reply(503), None, *[disconnect, reply(503)] * 6]
        run = train(*options)
        waiting, back = run.err.splitlines()
        assert "Waiting up to reward.remote.max_outage=600 seconds" in waiting and "answers again" in back
        assert all(-2 <= line["score"] <= 2 for line in run.dump(1))
        assert min(line["score"] for line in run.dump(1)) < -1


def test_a_server_that_ranks_wrongly_is_refused_before_any_weights_load(train, no_weights):
    with RewardServer("sglang", score=len) as server:
        remote = f"reward.remote={{url:'{server.address}',server_type:sglang}}"
        assert "failed the start-up check" in train.refused(*POLAR, f"RM.model_path={train.model}", remote)


def test_polar_runs_locally_with_its_own_class(train, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = save_tiny_model(tmp_path / "polar", auto_class=AutoModelForSequenceClassification, num_labels=1)
    judge = AutoModelForSequenceClassification.from_pretrained(folder)
    options = [
        *POLAR,
        "RM.model_path=polar",
        "RM.trust_remote_code=true",
        "reward.polar={max_length:512,max_response_length:200}",
    ]
    assert "not a POLAR model" in train.refused(*options)
    config = json.loads((file := tmp_path / "polar/config.json").read_text())
    classes = {
        "architectures": ["TinyForRewardModel"],
        "auto_map": {"AutoModel": "tiny_polar.TinyForRewardModel"},
    }
    file.write_text(json.dumps(config | classes))
    (tmp_path / "polar/tiny_polar.py").write_text(POLAR_CODE)
    assert "polar.max_length=16384 is more than" in train.refused(*options[:-1])
    for line in train(*options, "reward.remote.sanity_check=false").dump(1):
        lead = chat_row(line["extra_info"]["index"])["prompt"][0]["content"] + "\n"
        ids = tiny_tokenizer().encode(
            f"{lead}{line['gts']}<|reward|>{lead}{line['output']}[UNUSED_TOKEN_130]"
        )
        assert line["score"] == pytest.approx(judge(torch.tensor([ids])).logits.item(), abs=1e-4)
    judge.score.weight.data.zero_()
    judge.save_pretrained(folder)
    file.write_text(json.dumps(config | classes))
    assert "failed the start-up check" in train.refused(*options)


@pytest.mark.parametrize("special", [[], ["<think>", "</think>"]])
def test_rules_know_when_the_prompt_opened_the_thought(special):
    tokenizer = copy.deepcopy(tiny_tokenizer())
    tokenizer.add_tokens(special, special_tokens=True)

    def scores(rule, ending):
        source = RuleSource(RuleReward(rule), num_workers=1, timeout=60)
        mix = Mix(
            [Term(source)], on_failure="stop", max_failure_ratio=0, overlong=None, missing_eos_penalty=0
        )
        prompt = Prompt(0, row({"a": 1}), tokenizer.encode(f"Say it.{ending}"))
        texts = ('Maybe {"a": 1}', 'Hm.</think>{"a": 1}')
        responses = [Response.of(tokenizer.encode(t, add_special_tokens=False)) for t in texts]
        (outcomes,) = Scorer(mix, tokenizer, frozenset()).score([(prompt, (0,), Group([], responses))])
        return [score.value for score in outcomes]

    assert scores("json", "<think>\n") == scores("think_format", "<think>\n") == [0, 1]
    for closed in ("", "<think></think>", "<think>\n\n</think>\n\n"):
        assert scores("json", closed) == [1, 1] and scores("think_format", closed) == [0, 0]


def test_a_function_that_asks_sees_special_tokens_ids_and_why_a_response_ended(tmp_path):
    tokenizer = copy.deepcopy(tiny_tokenizer())
    tokenizer.add_tokens(["<answer>", "</answer>"], special_tokens=True)
    ids, end = tokenizer.encode("<answer>7</answer>", add_special_tokens=False), tokenizer.eos_token_id
    responses = [Response.of([*ids, end]), Response.of(ids[:2], finish_reason="length")]
    source = FunctionReward(str(tmp_path / "more.py"), "asks", {}, batched=False, num_workers=1, timeout=60)
    mix = Mix([Term(source)], on_failure="stop", max_failure_ratio=0, overlong=None, missing_eos_penalty=0)
    with closing(Scorer(mix, tokenizer, frozenset([end]))) as scorer:
        (outcomes,) = scorer.score([(Prompt(0, row(), [1]), (0,), Group([], responses))])
    assert [score.parts["seen"] for score in outcomes] == [
        ["7", "<answer>7</answer>", "prompt", [*ids, end], "stop"],
        ["7", "<answer>7", "prompt", ids[:2], "length"],
    ]


@pytest.mark.parametrize("path", ["pkg://more", "file://more.py"])
def test_verls_spellings_of_a_path_are_taken_and_their_text_counts_for_a_resume(train, tmp_path, path):
    def config(*overrides):
        return config_of(train, f"FN.path={path}", *overrides)

    digest = hashlib.sha256(MORE.encode()).hexdigest()
    assert code_digests(config()) == {"reward.custom_reward_function.path": digest}
    with ExitStack() as stack:
        inputs = inputs_of(config(), build_reward(config("FN.name=asks"), stack)[0], "", "")
    faster = config("reward.max_concurrency=512")
    (change,) = find_changes(config().model_dump(), inputs, faster, inputs)
    assert (change.key, change.changes_results) == ("reward.max_concurrency", False)
    with pytest.raises(UserError, match=r"s3://\.\.\. is a URL"):
        config("FN.path=s3://bucket/more.py")

    with ExitStack() as stack:
        one = config("FN.name=overlap", "reward.max_concurrency=3", "reward.num_workers=1")
        scores, _ = build_reward(one, stack)[0].score(make_samples(*"abcdef"))
    assert max(values(scores)) == 3


def test_a_constant_reward_is_reported_once(train):
    run = train(
        "FN.path=null",
        "reward.rule=gsm8k",
        "reward.missing_eos_penalty=0.5",
        "trainer.total_training_steps=5",
    )
    assert run.err.count("The reward has given 0 to every response") == 1


def test_a_resume_names_a_sources_key_and_keeps_the_best_checkpoint(train, monkeypatch):
    scores = iter(range(9, 0, -1))
    monkeypatch.setattr(
        validation, "validation_metrics", lambda *_: {"val-core/toy/acc/mean@1": next(scores)}
    )
    source = (
        "+reward.sources.json_keys.custom_reward_function={path:rewards.py,reward_kwargs:{cost_per_token:1}}"
    )
    options = [
        "FN.path=null",
        source,
        "trainer.save_freq=1",
        "trainer.test_freq=1",
        "trainer.max_actor_ckpt_to_keep=1",
    ]
    folder = (first := train.validated(*options)).folder
    options += ["+reward.sources.json_keys.remote.timeout=9", "reward.num_workers=1"]
    train.validated(*options, "trainer.total_training_steps=3", folder=folder)
    assert checkpoints.steps_in(folder) == [1, 3]
    change = "+reward.sources.json_keys.custom_reward_function.reward_kwargs.cost_per_token=2"
    run = train.validated(
        *options, *first.on_purpose, change, "trainer.total_training_steps=4", folder=folder
    )
    applied = re.search(
        r"applied: reward.sources.json_keys.custom_reward_function.reward_kwargs: .*1.* -> .*2", run.err
    )
    assert applied and "no longer counts as the best" in run.err
    assert checkpoints.steps_in(folder) == [4] and list(folder.glob("earlier_runs/*/global_step_1"))


def test_a_reward_py_in_the_working_folder_shadows_nothing(train, tmp_path):
    (tmp_path / "rewards.py").rename(tmp_path / "reward.py")
    command = [sys.executable, "-m", "trainer.main_ppo", *train.arguments("FN.path=reward.py")]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)
    assert done.returncode == 0 and "Finished all 2 steps" in done.stdout, done.stderr


def test_the_gdpo_manager_tells_a_function_the_experiments_name(train, tmp_path):
    file = tmp_path / "named.py"
    file.write_text(
        "def compute_score(extra_info, **_):\n    return len(extra_info.get('experiment_name', ''))"
    )
    for manager, expected in (("gdpo", 5), ("naive", 0)):
        keys = f"FN.path={file}", "trainer.experiment_name=qwen3", f"reward.reward_manager.name={manager}"
        with ExitStack() as stack:
            reward, _ = build_reward(config_of(train, *keys), stack)
            assert values(reward.score(make_samples("a"))[0]) == [expected]
