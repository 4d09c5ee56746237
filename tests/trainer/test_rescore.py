"""Saved dumps, scored again."""

import copy
import json
import re
import shutil
import statistics
import zlib

import pytest
from omegaconf import OmegaConf
from transformers import AutoModelForSequenceClassification

from reward.records import DataRow, Score
from reward.rules.registry import RuleReward
from reward.terms import Term
from tests.evaluations import Evaluator
from tests.reports import content_of, groups_in, make_report
from tests.reward.rule_cases import row
from tests.reward_server import RewardServer
from tests.runs import Run, long_form, write_rows
from tests.tiny import save_tiny_model, tiny_tokenizer
from tests.tiny_vision import picture
from tests.trainer.test_evaluation_endpoint import ChatServer
from tests.trainer.test_images import parquet, pictured
from trainer.base.console import Console
from trainer.config.keys import defaults, nest
from trainer.config.load import load
from trainer.data.prompts import Prompt
from trainer.rescore import main
from trainer.rescore.saved import data_row_of, read_groups, sample_of
from trainer.rollout.scoring import ScoredGroup, Scorer
from trainer.run.monitoring import make_reporter
from trainer.setup.rewards import mix_of
from workers.records import Group, Response

REWARDS = """
def by_name(solution_str, api_key=None, **_):
    return {"score": float(solution_str), "uid": "mine"}

def leaky(api_key, **_):
    return {"score": 0, "error": f"401 ?key={api_key}", "tries": [{api_key: api_key}], "cohort/mine": 1}

def asks(raw_solution_str, prompt, response_ids, finish_reason, **_):
    return {"score": 0, "seen": [raw_solution_str, prompt, response_ids, finish_reason]}

def whole_batch(solution_strs, **_):
    return [len(text) / len(solution_strs) for text in solution_strs]
"""


@pytest.fixture
def rescore(train, capsys):
    (train.folder / "mine.py").write_text(REWARDS)

    def rescore(*arguments, status=0):
        capsys.readouterr()
        assert main([long_form(str(argument)) for argument in arguments]) == status, capsys.readouterr().err
        out, err = capsys.readouterr()
        assert "Traceback" not in err, err
        named = re.search(r"^New dumps: (.*)", out, re.M)
        return Run(status, out, err, named and train.folder / named[1])

    return rescore


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def assert_reproduces(again, run, kind, steps):
    for step in steps:
        assert again.dump(step, kind) == [
            line | {"old_score": line["score"]} for line in run.dump(step, kind)
        ]


def test_a_runs_reward_reproduces_its_dumps_and_metrics(train, rescore, tmp_path):
    judge = save_tiny_model(tmp_path / "rm", auto_class=AutoModelForSequenceClassification, num_labels=1)
    sources = {
        "mine": "{custom_reward_function:{path:rewards.py,name:detailed},weight:0.5}",
        "batch": "{custom_reward_function:{path:mine.py,name:whole_batch},reward_manager:{name:batch}}",
        "random": "{custom_reward_function:{path:rewards.py,name:noisy}}",
        "rule": "{rule:gsm8k}",
        "judge": f"{{reward_model:{{enable:true,model_path:{judge}}}}}",
    }
    run = train.validated(
        "FN.path=null",
        *(f"reward.sources.{name}={source}" for name, source in sources.items()),
        "reward.reward_kwargs.overlong_buffer_cfg={enable:true,len:30,log:true}",
        *("reward.missing_eos_penalty=0.25", "reward.num_workers=1", "data.max_response_length=40"),
        *("algorithm.adv_estimator=reinforce_plus_plus_baseline", "algorithm.mask_truncated_responses=true"),
        "A.use_kl_loss=true",
    )
    lines = run.dump(1) + run.dump(2)
    assert {line["response_ended"] for line in lines} == {True, False}
    assert any(line["raw_output"] for line in lines)
    before = contents(run.folder)

    again = rescore("--config-path", run.folder, "--config-name", "config", run.folder)
    assert "dtype" not in again.err
    assert again.folder == tmp_path / "rescored/1" and contents(run.folder) == before
    assert_reproduces(again, run, "rollouts", [1, 2])
    assert_reproduces(again, run, "validation", [0])
    for ours, theirs in zip(again.metrics, run.metrics, strict=True):
        assert len(ours) > 5 and ours == pytest.approx({name: theirs[name] for name in ours})
    assert content_of(make_report(tmp_path, run.folder, again.folder))["differing"] == []
    assert again.out.count("0 scores: 0 up, 0 down") == 2 and "largest" not in again.out


@pytest.mark.parametrize("kind", ["rollouts", "validation"])
def test_another_runs_dumps_are_refused(train, rescore, tmp_path, kind):
    ours, theirs = (
        train.validated("trainer.total_training_steps=1", f"FN.name={name}") for name in ("noisy", "letters")
    )
    shutil.copytree(theirs.folder / kind, ours.folder / kind, dirs_exist_ok=True)
    assert re.search(f"{kind}/.*another run's", rescore(ours.folder, status=1).err)
    (gap,) = content_of(make_report(tmp_path, ours.folder))["runs"][0]["gaps"]
    assert re.search(f"{kind}/.*another run's", gap)


def test_a_secret_in_a_part_reaches_no_dump_and_our_prefix_stays_ours(train, rescore):
    leaky = ["FN.path=mine.py", "FN.name=leaky", "+FN.reward_kwargs.api_key=sk-0123456789"]
    run = train(*leaky, "trainer.total_training_steps=1")
    again = rescore(run.folder, "--config-path", run.folder, "--config-name", "config", leaky[-1])
    assert "No effect" not in again.err
    for line in run.dump(1) + again.dump(1):
        assert (line["error"], line["tries"]) == ("401 ?key=<redacted>", [{"<redacted>": "<redacted>"}])
        assert line["reward/cohort/mine"] == 1 and "cohort/mine" not in line


def test_prompts_that_differ_only_in_their_images_stay_apart(train, rescore, vision_folder, tmp_path):
    rows = [pictured(0, images=[{"bytes": picture(seed=seed), "path": None}]) for seed in range(4)]
    model = f"M.path={vision_folder('idefics3')}"
    run = train(model, parquet(tmp_path / "seen.parquet", rows), "trainer.total_training_steps=1")
    for result in (run, rescore(run.folder, "FN.path=rewards.py")):
        checksums = {checksum for line in result.dump(1) for checksum in line["cohort/image_checksums"]}
        assert checksums == {f"{zlib.crc32(picture(seed=seed)):08x}" for seed in range(4)}
        groups = groups_in(make_report(tmp_path, result.folder))
        assert len({group["prompt"] for group in groups}) == 4
        assert {group["images"] for group in groups} == {1}
        assert "cohort/image_checksums" not in dict(groups[0]["responses"][0]["parts"])


def test_an_evaluation_has_its_samples_whatever_the_runs_dumps_are_named(train, rescore, capsys, tmp_path):
    (tmp_path / "samples").mkdir()
    write_rows(tmp_path / "samples/1.jsonl", [{"input": "", "output": "", "score": 0, "advantage": 0}])
    evaluation = Evaluator(train, capsys)(f"trainer.rollout_data_dir={tmp_path / 'samples'}")
    assert len(rescore(evaluation.folder, "FN.path=rewards.py").dump(0, "validation")) == 5
    assert len(groups_in(make_report(tmp_path, evaluation.folder), "validation")) == 5


def test_an_evaluations_samples_are_scored_on_a_server_without_the_policy(train, rescore, capsys, request):
    with RewardServer("lmdeploy") as server:
        polar = ["RM.enable=true", "RM.type=polar", f"RM.model_path={train.model}"]
        polar += [f"reward.remote.url='{server.address}'", "reward.remote.server_type=lmdeploy"]
        evaluation = Evaluator(train, capsys)("FN.path=null", *polar)
        request.getfixturevalue("no_weights")
        again = rescore(evaluation.folder, *polar)
    saved = evaluation.dump(0, "samples")
    assert len({line["score"] for line in saved}) > 1
    assert again.dump(0, "validation") == [line | {"old_score": line["score"]} for line in saved]


@pytest.fixture
def dump(tmp_path):
    """Each response is its new score. The groups: reversed, losing its variance, gaining one, only scaled."""
    scores = [([0, 1], [1, 0]), ([0, 1], [1, 1]), ([0, 0], [0, 9]), ([1, 2], [2, 4])]
    lines = [
        {"input": f"Q{row}", "output": str(new), "score": old, "uid": f"7-{row}", "step": 7, "gone": 1}
        | {"response_tokens": 3, "advantage": 5}
        for row, group in enumerate(scores)
        for old, new in zip(*group, strict=True)
    ]
    write_rows(tmp_path / "saved.jsonl", lines)
    return tmp_path / "saved.jsonl"


BY_NAME = ("FN.path=mine.py", "FN.name=by_name", "reward.num_workers=1")


def test_a_changed_reward_is_compared_and_can_be_reported_on(rescore, dump, tmp_path):
    options = ["algorithm.adv_estimator=rloo", "A.optim.lr=1", "+FN.reward_kwargs.api_key=sk-0123456789"]
    again = rescore(dump, *BY_NAME, "-o", "new", *options)
    old, new = [0, 1, 0, 1, 0, 0, 1, 2], [1, 0, 1, 1, 0, 9, 2, 4]
    lines = again.dump(7)
    assert [(line["old_score"], line["score"]) for line in lines] == list(zip(old, new, strict=True))
    assert [line["advantage"] for line in lines] == [1, -1, 0, 0, -9, 9, -2, 2]
    assert "gone" not in lines[0] and (lines[0]["uid"], lines[0]["reward/uid"]) == ("7-0", "mine")
    for words in (
        *("6 scores: 5 up, 1 down", "0.625 -> 2.25", f"{statistics.correlation(old, new):.3f}"),
        *("changed in 3 of 4 groups", "1 -> 1 groups: 1 more, 1 fewer"),
    ):
        assert words in again.out
    assert re.findall("largest changes: (.*)", again.out)[:2] == ["0 -> 9", "2 -> 4"]
    assert re.fullmatch(r"Warning: No effect, as rescoring .*: actor_rollout_ref.actor.optim.lr\n", again.err)
    assert b"sk-0123456789" not in b"".join(contents(again.folder).values())

    page = make_report(tmp_path, again.folder)
    assert [(run["status"], run["gaps"]) for run in content_of(page)["runs"]] == [("finished", [])]
    assert [(item["old"], item["score"]) for item in groups_in(page)[2]["responses"]] == [(0, 0), (0, 9)]


def test_a_run_that_trains_only_on_a_teacher_has_no_advantages(rescore, dump, tmp_path):
    keys = {
        "enabled": True,
        "teacher_models.big.model_path": "big",
        "distillation_loss.use_task_rewards": False,
    }
    OmegaConf.save({"distillation": nest(keys)}, tmp_path / "taught.yaml")
    options = ["--config-path", tmp_path, "--config-name", "taught", "algorithm.adv_estimator=rloo"]
    again = rescore(dump, *options, *BY_NAME)
    assert [line["advantage"] for line in again.dump(7)] == [None] * 8
    assert "none, as the teacher's loss is the whole loss" in again.out


def test_a_failure_stops_it_or_is_left_out_as_in_training(rescore, dump, tmp_path):
    dump.write_text(dump.read_text().replace('"9"', '"nine"'))
    assert "saved.jsonl, group 7-2" in rescore(dump, *BY_NAME, status=1).err
    assert list((tmp_path / "rescored").iterdir()) == []
    again = rescore(dump, *BY_NAME, "reward.on_failure=skip", "reward.max_failure_ratio=0.2")
    assert "1 responses got no score" in again.err and "adv_estimator=gae needs a critic" in again.out
    assert [line["advantage"] for line in again.dump(7)] == [None] * 7


def test_bad_input_is_refused_and_nothing_is_overwritten(rescore, dump, tmp_path):
    (tmp_path / "none").mkdir()
    (tmp_path / "cut.jsonl").write_text(dump.read_text()[:-9])
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "Hi"}) + "\n")
    before = contents(tmp_path)
    for arguments, words in (
        (["absent"], "absent does not exist"),
        (["none"], "has no dumps"),
        (["cut.jsonl"], "cut off in line 8"),
        (["rows.jsonl"], "damaged in line 1"),
        ([dump, "-o", tmp_path], "not an empty folder"),
        ([dump, "reward.rul=gsm8k"], "Did you mean reward.rule?"),
        ([dump, "reward.missing_eos_penalty=1"], "lacks response_ended"),
    ):
        assert words in rescore(*arguments, status=1).err
    assert contents(tmp_path) == before


def test_a_function_gets_the_keywords_that_the_dump_holds_or_is_refused(rescore, tmp_path):
    chat = [{"role": "user", "content": "Q"}]
    line = {"input": "Q", "output": "7", "score": 0, "raw_prompt": chat, "raw_output": None}
    line |= {"response_ids": [5, 2], "response_ended": True}
    asks = ("saved.jsonl", "FN.path=mine.py", "FN.name=asks")
    write_rows("saved.jsonl", [line, line | {"raw_output": "<a>7", "response_ended": False}])
    seen = [item["seen"] for item in rescore(*asks).dump(0, "validation")]
    assert seen == [["7", chat, [5, 2], "stop"], ["<a>7", chat, [5, 2], "length"]]
    fields = {"raw_prompt": "prompt", "raw_output": "raw_solution_str", "response_ended": "finish_reason"}
    for field, keyword in fields.items():
        write_rows("saved.jsonl", [line, {name: line[name] for name in line if name != field}])
        assert f"takes {keyword}, but saved.jsonl lacks {field}" in rescore(*asks, status=1).err
    write_rows("saved.jsonl", [line | {"response_ids": [], "raw_output": "<a>7"}])
    assert "takes response_ids, but saved.jsonl lacks" in rescore(*asks, status=1).err


@pytest.mark.parametrize("special", [[], ["<think>", "</think>"], ["</think>"]])
@pytest.mark.parametrize(("ending", "draft"), [("<think>\n", 0), ("<think>\n\n</think>\n\n", 1)])
def test_a_dump_remembers_whether_the_prompt_opened_the_thought(
    train, rescore, tmp_path, special, ending, draft
):
    tokenizer = copy.deepcopy(tiny_tokenizer())
    tokenizer.add_tokens(special, special_tokens=True)
    given = OmegaConf.from_dotlist(
        train.arguments("trainer.validation_data_dir=dumps", f"data.val_files={train.val_file}")
    )
    config = load(OmegaConf.merge(nest(dict(defaults())), given)).config
    scorer = Scorer(mix_of(config, [Term(RuleReward("gsm8k"))]), tokenizer, frozenset())
    texts = ["#### 7", "#### 8</think>#### 7"]
    responses = [
        Response.of(tokenizer.encode(text, add_special_tokens=False), None, "length") for text in texts
    ]
    prompt = Prompt(0, row("7"), tokenizer.encode(f"Count.{ending}"))
    (tmp_path / "dumps").mkdir()
    reporter = make_reporter(config, 1, tmp_path, [], Console(), scorer, 0)
    reporter.validation_responses(1, [ScoredGroup(prompt, Group([], responses), [Score(0.5, {})] * 2)])
    again = rescore("dumps", "reward.rule=gsm8k")
    assert [line["score"] for line in again.dump(1, "validation")] == [draft, 1]


def test_an_endpoint_refuses_a_function_that_takes_what_it_cannot_give(train, rescore, capsys):
    with ChatServer("openai") as server:
        keys = ["M.path=null", "FN.path=mine.py", "FN.name=asks", f"eval.endpoint.url={server.address}"]
        evaluate = Evaluator(train, capsys, *keys)
        assert "takes raw_solution_str, but an endpoint drops special tokens" in evaluate.refused()
        keeping = "eval.endpoint.extra_body.skip_special_tokens=false"
        assert "takes response_ids, but an endpoint gives no token ids" in evaluate.refused(keeping)
        assert not server.requests
        line = evaluate(keeping, "FN.reward_kwargs.response_ids=null").dump(0, "samples")[0]
    assert line["seen"] == [line["output"], line["raw_prompt"], None, "stop"]


def test_a_dump_restores_the_prefill_the_tools_and_the_columns(train, tmp_path):
    tokenizer = tiny_tokenizer()
    given = OmegaConf.from_dotlist(
        train.arguments("trainer.validation_data_dir=dumps", f"data.val_files={train.val_file}")
    )
    config = load(OmegaConf.merge(nest(dict(defaults())), given)).config
    scorer = Scorer(mix_of(config, [Term(RuleReward("json"))]), tokenizer, frozenset())
    tools = [{"name": "look_up", "description": "Finds it."}]
    data_row = DataRow("mine", [{"role": "assistant", "content": "{"}], None, {}, "", tools, {"id": "007"})
    group = Group([], [Response.of([9], None, "length")])
    # Without their special tokens, both prompts look continued.
    prompts = [Prompt(0, data_row, tokenizer.encode(text)) for text in ("{", "{</s>")]
    (tmp_path / "dumps").mkdir()
    reporter = make_reporter(config, 1, tmp_path, [], Console(), scorer, 0)
    reporter.validation_responses(1, [ScoredGroup(prompt, group, [Score(0.5, {})]) for prompt in prompts])
    (lines,) = read_groups(tmp_path / "dumps/1.jsonl")
    samples = [sample_of(line, data_row_of(line, tmp_path), 0) for line in lines]
    assert [sample.prefill for sample in samples] == ["{", ""]
    assert json.dumps(samples[0].data_row.tools) == json.dumps(tools)
    assert samples[0].data_row.columns == {"id": "007"}
