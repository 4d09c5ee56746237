"""Judges and generative reward models in a run: their keys, their model on the workers, and the commands."""

import json
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import httpx
import pytest
import torch
from transformers import AutoModelForSequenceClassification

from reward.errors import RewardError
from reward.judges.chat import Query
from reward.processes import pool
from tests.episodes.sample_agents import AGENTS, agent_of, mixed_rows
from tests.evaluations import Evaluator
from tests.obvious import plain_model
from tests.reward.examples import make_samples, values
from tests.reward.judge_server import JudgeServer, by_length, label_in
from tests.runs import Run
from tests.tiny import EOS, save_tiny_model, tiny_tokenizer
from tests.trainer.planning import config_of, planner_of, refused_by
from trainer import check, rescore
from trainer.config.unused import unused_keys
from trainer.judges.router import RouterServer
from trainer.setup.episodes.agents import BUILDERS
from trainer.setup.rewards import _chat_model
from workers.errors import WorkerLost
from workers.model.policy import Policy
from workers.placement.generators import SeparateGenerator
from workers.requests import Completion, Request, SamplingParams, TokenPrompt

FUNCTIONS = """
import asyncio
import json
import time
import urllib.request
import zlib


def ask(address, text):
    messages = [{"role": "user", "content": text}]
    body = {"model": "any", "messages": messages, "temperature": 0.7, "max_tokens": 4096}
    request = urllib.request.Request(f"http://{address}/v1/chat/completions", json.dumps(body).encode())
    return json.load(urllib.request.urlopen(request))


async def graded(
    data_source, solution_str, ground_truth, extra_info, reward_router_address, reward_model_tokenizer
):
    reply = await asyncio.to_thread(ask, reward_router_address, solution_str)
    text, tokens = reply["choices"][0]["message"]["content"], reply["usage"]["completion_tokens"]
    score = zlib.crc32(text.encode()) / 2**32
    return {"score": score, "tokens": tokens, "eos": reward_model_tokenizer.eos_token}


def forgiving(solution_str, reward_router_address, **_):
    try:
        return len(ask(reward_router_address, solution_str)["choices"])
    except OSError:
        return 0


def unused(solution_str, **kwargs):
    return 0


async def timed(solution_str, **_):
    began = time.monotonic()
    await asyncio.sleep(60 if solution_str == "hang" else 0.01)
    return {"score": 1, "began": began, "ended": time.monotonic()}
"""
RUBRIC = "reward.judge.rubric=Longer"


@pytest.fixture
def local(train):
    """The keys of a tiny model that writes for the reward."""
    Path("functions.py").write_text(FUNCTIONS)
    lengths = "RM.rollout.prompt_length=900", "RM.rollout.response_length=6"
    return "RM.enable=true", f"RM.model_path={train.model}", *lengths, "FN.path=functions.py"


@pytest.fixture
def model(train, local):
    planner = planner_of(train, *local)
    chat = _chat_model(planner.config, "reward", planner.reward_models)
    planner.reward_models.load_in_this_process()
    return chat


def plain_reply(folder, text, limit=6):
    """What transformers writes greedily, and whether it was cut off."""
    tokenizer = tiny_tokenizer()
    chat = [{"role": "user", "content": text}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    with torch.no_grad():
        ids = plain_model(folder).generate(torch.tensor([prompt]), max_new_tokens=limit, do_sample=False)
    new = ids[0, len(prompt) :].tolist()
    return [token for token in new if token != EOS], new[-1] != EOS


def test_a_local_judge_reads_a_groups_prompt_once_and_writes_what_transformers_does(
    train, model, monkeypatch
):
    read, hidden_states = [], Policy.hidden_states

    def counting(policy, feed, *arguments):
        read.append(len(feed.positions.flatten()))
        return hidden_states(policy, feed, *arguments)

    monkeypatch.setattr(Policy, "hidden_states", counting)
    texts = [(shared, shared + own) for shared in ("a" * 300, "b" * 200) for own in ("x", "yes", "no, no")]
    queries = [
        Query([{"role": "user", "content": text}], 0, shared) for shared, text in [*texts, ("", "z" * 900)]
    ]
    replies = dict(model.ask(queries, 0, 6, {}))
    assert "reward.reward_model.rollout.prompt_length=900" in replies.pop(len(texts))
    assert 500 < sum(read) < 700
    for index, (_, text) in enumerate(texts):
        ids, is_cut_off = plain_reply(train.model, text)
        assert replies[index][:2] == (tiny_tokenizer().decode(ids), is_cut_off)
    # A sample depends on its seed, and not on what else is asked.
    sampled = dict(model.ask(queries, 1.0, 6, {}))
    assert sampled[4] == dict(model.ask(queries[4:5], 1.0, 6, {}))[0] != replies[4]


def test_a_local_judge_holds_its_weights_only_while_it_writes(train, local):
    # In their files' precision they would be a mapping, which takes no memory of its own.
    planner = planner_of(train, *local, "RM.rollout.dtype=bfloat16")
    model = _chat_model(planner.config, "reward", planner.reward_models)
    planner.reward_models.load_in_this_process()
    weights = list(model.workers()._engine._policy.parameters())

    def held():
        return sum(weight.untyped_storage().nbytes() for weight in weights)

    queries = [Query([{"role": "user", "content": text}], 0) for text in ("a", "b")]
    replies = dict(model.ask(queries, 0, 6, {}))
    assert held() == 0
    with closing(model.ask(queries, 0, 6, {})) as abandoned:
        assert next(abandoned) in replies.items() and held() > 0
    assert held() == 0 and dict(model.ask(queries, 0, 6, {})) == replies


def test_the_router_answers_as_an_openai_server_while_responses_are_scored(train, model):
    warnings, chat = [], {"messages": [{"role": "user", "content": "Hi"}]}
    worker = model.workers()
    with (
        closing(RouterServer(model, 0, warnings.append)) as router,
        httpx.Client(base_url=f"http://{router.address}/v1", trust_env=False) as client,
    ):

        def post(route="/chat/completions", base=chat, **fields):
            return client.post(route, json=base | fields)

        def texts(**fields):
            return [choice["message"]["content"] for choice in post(**fields).json()["choices"]]

        assert router.address.startswith("127.0.0.1:") and post().status_code == 503
        with router.serving():
            assert not worker._is_awake
            ids, _ = plain_reply(train.model, "Hi")
            greedy = tiny_tokenizer().decode(ids, skip_special_tokens=True)
            assert texts(temperature=0, max_tokens=4096) == texts(top_k=1) == [greedy]
            assert worker._is_awake
            assert post(temperature=0, max_tokens=2).json()["usage"]["completion_tokens"] == 2
            first = texts(n=3)
            assert len({*first, *texts(n=3)}) == 6 and texts(seed=5) == texts(seed=5) != texts(seed=6)
            seeded = texts(n=3, seed=5)
            stop = next(char for char in "".join(seeded) if char.isascii())
            prompt = tiny_tokenizer().apply_chat_template(chat["messages"], add_generation_prompt=True)
            text = post("/completions", {"prompt": prompt["input_ids"]}, temperature=0).json()
            assert text["choices"][0]["text"] == greedy
            assert json.dumps(greedy) in post(temperature=0, stream=True).text
            assert warnings == []
            for refused in (
                post(messages=[{"role": "user", "content": "z" * 900}]),
                post(presence_penalty=1),
                post(logprobs=True),
                post(temperature=-1),
                post("/completions", {"prompt": [10**6]}),
                post("/embeddings"),
            ):
                assert refused.status_code in (400, 404) and refused.json()["error"]["message"]
            assert len(warnings) == 6 and "prompt_length=900" in warnings[0]
        assert not worker._is_awake and post().status_code == 503
        with router.serving():
            assert texts(n=3, seed=5, stop=stop) == [text.partition(stop)[0] for text in seeded]
            # The same requests in the same order get the same samples.
            texts(), texts(), texts()
            assert texts(n=3) == first


def test_verls_generative_reward_model_trains(train, local):
    run = train.validated(*local, "FN.name=graded", "reward.num_workers=1", "RM.rollout.name=torch")
    lines = [line for step in (1, 2) for line in run.dump(step)]
    assert {line["eos"] for line in lines} == {"</s>"} and max(line["tokens"] for line in lines) == 6
    assert len({line["score"] for line in lines}) > 12 and min(run.series("actor/grad_norm")) > 0
    assert run.config["reward"]["timeout"] == 300 and "Warning" not in run.err


@pytest.mark.stack
@pytest.mark.parametrize("is_apart", [False, True])
def test_a_generative_reward_model_under_continuous_scheduling(train, local, cluster, is_apart):
    keys = ["actor_rollout_ref.hybrid_engine=false", "R.nnodes=1", "R.n_gpus_per_node=1", "FN.name=graded"]
    keys += ["RM.enable_resource_pool=true", "RM.nnodes=1", "RM.n_gpus_per_node=1"] * is_apart
    run = train.validated(
        *local, *keys, "R.scheduling=continuous", "R.max_staleness=2", "reward.num_workers=1"
    )
    assert len({line["score"] for step in (1, 2) for line in run.dump(step)}) > 12


def test_a_lost_worker_is_raised_although_the_function_hides_it(train, local):
    class Lost:
        def advance(self, *_):
            raise WorkerLost("It died.")

    planner = planner_of(train, *local, "FN.name=forgiving")
    with planner.stack:
        planner.reward_models.generators["reward.reward_model"] = Lost()
        with pytest.raises(WorkerLost, match="It died"):
            planner.reward.score(make_samples("a", "b"))


def test_new_workers_on_separate_devices_take_the_unfinished_requests():
    given, losses = [], []

    class Pool:
        def advance(self, new, dropped):
            given.append([request.id for request in new])
            if len(given) == 2:
                raise WorkerLost("It died.")
            return [Completion(new[0].id, [], [], "stop", 0)]

    generator = SeparateGenerator(Pool, losses.append)
    requests = [Request(id, TokenPrompt(0, [1]), (0,), SamplingParams(1, 4)) for id in range(4)]
    generator.advance(requests[:3])
    assert [completion.id for completion in generator.advance(requests[3:], [1])] == [2]
    assert given == [[0, 1, 2], [3], [2, 3]] and len(losses) == 1


@pytest.mark.parametrize(
    ("name", "enabled", "message"),
    [
        ("unused", "true", "never reads the keyword reward_router_address"),
        ("graded", "false", "no model for it"),
    ],
)
def test_a_function_and_a_model_that_cannot_meet_are_refused(train, local, name, enabled, message):
    with pytest.raises(RewardError, match=message):
        _ = planner_of(train, *local, f"FN.name={name}", f"RM.enable={enabled}").reward


def test_a_model_that_cannot_write_a_verdict_is_refused(train, local, tmp_path, no_weights):
    classifier = save_tiny_model(tmp_path / "classifier", auto_class=AutoModelForSequenceClassification)
    assert "reward.sources" in refused_by("reward", train, *local, f"RM.model_path={classifier}")
    assert "2048 tokens" in refused_by("reward", train, *local, "RM.rollout.prompt_length=2048")
    base = save_tiny_model(tmp_path / "base", tokenizer=tiny_tokenizer(chat_template=None))
    judge = *local, "FN.path=null", RUBRIC
    assert "instruction model" in refused_by("reward", train, *judge, f"RM.model_path={base}")


def test_a_local_judge_that_rambles_stops_the_run(train, local):
    message = train.refused(*local, "FN.path=null", RUBRIC)
    assert "cut off at reward.reward_model.rollout.response_length=6" in message


def test_rate_limited_calls_are_spaced_out_and_a_slow_one_fails(train, local, monkeypatch):
    monkeypatch.setattr(pool, "_POLL_SECONDS", 0.01)
    keys = "FN.path=functions.py", "FN.name=timed", "reward_model.reward_manager=rate_limited"
    assert config_of(train, *keys).reward.timeout == 300
    planner = planner_of(train, *keys, "reward_model.max_tpm=1200000", "reward_model.timeout=1")
    with planner.stack:
        *scores, failure = planner.reward_terms["reward"].source.score(make_samples(*"abcdefgh", "hang"))
    assert values(scores) == [1] * 8 and "reward.timeout=1" in failure.message
    spans = sorted((score.parts["began"], score.parts["ended"]) for score in scores)
    assert all(one[1] <= other[0] for one, other in pairwise(spans))
    # Seven tenths of a second, less the burst that is allowed. A slow machine only lengthens it.
    assert spans[-1][1] - spans[0][0] > 0.35


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ([RUBRIC, "FN.path=null"], "needs a model"),
        ([RUBRIC], "Remove one"),
        (["RM.enable=true", "RM.model_path=m", "reward.remote.url=127.0.0.1:1"], "reward_router_address"),
        ([RUBRIC, "FN.path=null", "reward.judge.mode=rank", "R.n=1"], "compares a group's responses"),
        ([RUBRIC, "FN.path=null", "reward.judge.mode=rank", "algorithm.adv_estimator=remax"], "greedy"),
        ([RUBRIC, "FN.path=null", "reward.judge.min_score=10"], "must be above"),
        ([RUBRIC, "FN.path=null", "reward.judge.extra_body.top_p=0.5"], "is for a server"),
        (
            ["FN.path=null", "reward.max_rpm=5", "reward.sources.a.rule=gsm8k"],
            "reward.max_rpm is the short form",
        ),
    ],
)
def test_conflicting_keys_are_refused(train, keys, message):
    assert message in refused_by("config", train, *keys)


def test_a_rubrics_file_must_hold_text(train):
    keys = "FN.path=null", "reward.remote.url=127.0.0.1:1", "reward.judge.rubric_path=rubric.txt"
    assert "cannot be read" in refused_by("reward", train, *keys)
    Path("rubric.txt").write_text("\ufeff \n")
    assert "blank" in refused_by("reward", train, *keys)


def test_keys_that_a_source_does_not_read_are_known(train, local):
    assert {"reward.judge.mode", "reward.sandbox_fusion.url", "reward.reward_model.label"} <= {
        *(unused := unused_keys(config_of(train, *local)))
    }
    assert not {"reward.max_rpm", "reward.reward_model.rollout.prompt_length"} & {*unused}
    unused = unused_keys(config_of(train, *local, "FN.path=null"))
    assert {"reward.max_rpm", "reward.reward_model.rollout.prompt_length"} <= {*unused}


@pytest.mark.parametrize("limit", ["reward.max_concurrent=4", "reward.reward_manager.name=rate_limited"])
def test_a_limit_on_calls_leaves_max_concurrency_unused(train, limit):
    assert "reward.max_concurrency" not in unused_keys(config_of(train))
    assert "max_concurrent" in unused_keys(config_of(train, limit))["reward.max_concurrency"]


def test_a_served_judge_works_in_every_command(train, capsys, monkeypatch):
    monkeypatch.setenv("MY_JUDGE", secret := "a8Fk2LmQ9zX4vB7n")
    Path("rubric.txt").write_text("Longer is better.")
    train.use_defaults("FN.path")
    with JudgeServer(lambda text: f"I was sent {secret}.\n{by_length(text)}") as server:
        settings = ["judge.rubric_path=rubric.txt", "judge.mode=rank", "weight=2"]
        settings += [f"remote.url={server.address}", "remote.token_env=MY_JUDGE"]
        keys = [f"reward.sources.taste.{key}" for key in settings]
        added = [f"+{key}" for key in keys]
        run = train.validated(*added, "R.val_kwargs={do_sample:true,temperature:1,n:2}")
        assert run.series("critic/score/mean") == pytest.approx([1, 1])
        lines = run.dump(1) + run.dump(2)
        assert len({line["score"] for line in lines}) > 2
        assert all("I measured them." in line["taste/judge_reasoning"] for line in lines)
        assert all("SCORE-" in line["taste/judge_reasoning"] for line in run.dump(0, "validation"))
        files = [path for path in run.folder.rglob("*") if path.is_file()]
        assert [path for path in files if secret.encode() in path.read_bytes()] == []
        assert secret not in run.out + run.err

        assert rescore.main([str(run.folder), "-o", "again", *added]) == 0
        again = Run(0, "", "", Path("again"))
        for step, kind in ((1, "rollouts"), (0, "validation")):
            assert [line["score"] for line in again.dump(step, kind)] == [
                x["score"] for x in run.dump(step, kind)
            ]
        samples = Evaluator(train, capsys, *keys)().dump(0, "samples")
        assert len(samples) == 5 and all("SCORE-" in line["taste/judge_reasoning"] for line in samples)
        assert check.main(train.arguments(*added)) == 0
        assert "reference 0.1, wrong 0.2, empty 0" in capsys.readouterr().out


def test_a_judge_reads_whole_episodes(train, monkeypatch, tmp_path):
    for name, function in AGENTS.items():
        monkeypatch.setitem(BUILDERS, name, lambda _, function=function: agent_of(function))
    rows = f"data.train_files={mixed_rows(tmp_path / 'mixed.jsonl')}"
    sizes = "data.max_response_length=72", "data.max_prompt_length=64", "trainer.total_training_steps=1"
    with JudgeServer(lambda text: f"{label_in(text)}: {text.count('(assistant ')}") as server:
        run = train(
            rows, *sizes, "data.shuffle=false", "FN.path=null", RUBRIC, f"reward.remote.url={server.address}"
        )
    episodes = [line for line in run.dump(1) if line["cohort/episode"]]
    conversations = [line["messages"][line["cohort/episode"]["first_reply"] :] for line in episodes]
    turns = [sum(message["role"] == "assistant" for message in messages) for messages in conversations]
    assert max(turns) > 1
    # A lone turn is quoted without its role.
    assert [line["score"] for line in episodes] == [count / 10 * (count > 1) for count in turns]
