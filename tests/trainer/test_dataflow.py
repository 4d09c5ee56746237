"""Filtering, oversampling, partial rollouts, overlap and separate engines, in whole runs."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch

from tests.obvious import plain_model, plain_scores
from tests.runs import STEADY, TWO, assert_close_runs, read_lines
from tests.tiny import VOCABULARY, save_tiny_model
from trainer.config.schema import Config
from trainer.loop.updates import Updater
from trainer.rollout import lock_step
from trainer.rollout.buffer import Buffer
from trainer.rollout.scoring import Scorer
from trainer.store import checkpoints
from workers.placement.colocated import ColocatedEngine
from workers.placement.engine_pool import EnginePool
from workers.rollout.engine import RolloutEngine

FILTER = [
    "FN.name=flat_on_even_rows",
    "algorithm.filter_groups.enable=true",
    "algorithm.filter_groups.metric=acc",
]
PARTIAL = [
    "R.oversample_ratio=0.75",
    "R.partial_rollout=true",
    "R.max_staleness=2",
    "data.max_response_length=40",
]
APART = ["actor_rollout_ref.hybrid_engine=false", "R.nnodes=1", "R.n_gpus_per_node=1"]


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    """So many end tokens that responses end at varied lengths."""
    return save_tiny_model(tmp_path_factory.mktemp("varied"), eos_token_id=list(range(2, VOCABULARY, 12)))


def assert_all_accounted_for(run, steps):
    def total(name):
        return sum(run.series(f"rollout/{name}_responses"))

    trained = [
        (tuple(line["prompt_ids"]), tuple(line["response_ids"]))
        for step in range(1, steps + 1)
        for line in run.dump(step)
    ]
    left = run.metrics[-1]["rollout/carried_responses"] + run.metrics[-1]["rollout/spare_responses"]
    assert (
        total("started") == len(trained) + total("filtered") + total("discarded") + total("unscored") + left
    )
    long = [pair for pair in trained if len(pair[1]) > 3]
    assert len(trained) == 12 * steps and len(set(long)) == len(long)


def test_filtered_groups_are_replaced_until_the_batch_is_full(train):
    run = train(*FILTER, "trainer.total_training_steps=4")
    assert all(line["extra_info"]["index"] % 2 for step in range(1, 5) for line in run.dump(step))
    assert run.series("training/flat_group_ratio") == [0] * 4 and min(run.series("train/num_gen_batches")) > 1
    assert all(len({line["uid"] for line in run.dump(step)}) == 4 for step in range(1, 5))
    assert_all_accounted_for(run, 4)


@pytest.mark.parametrize("shares_devices", [False, True])
def test_the_engine_sleeps_between_rounds_only_for_a_reward_model_on_its_devices(
    train, monkeypatch, shares_devices
):
    calls, load, sleep = [], RolloutEngine.load_weights, ColocatedEngine.sleep
    monkeypatch.setattr(RolloutEngine, "load_weights", lambda *a: calls.append("load") or load(*a))
    monkeypatch.setattr(ColocatedEngine, "sleep", lambda *a: calls.append("sleep") or sleep(*a))
    monkeypatch.setattr(Config, "scores_on_training_devices", shares_devices)
    rounds = sum(train(*FILTER).series("train/num_gen_batches"))
    assert rounds > 2 and calls == ["load", "sleep"] * (rounds if shares_devices else 2)


def test_filtering_ends_a_run_when_its_epochs_are_used_up(train):
    options = [*FILTER, "trainer.total_training_steps=null", "trainer.total_epochs=4", "trainer.save_freq=99"]
    run = train.validated(*options, "trainer.test_freq=99")
    last = run.metrics[-1]
    assert last["step"] < 8 and last["training/epoch"] in (3, 4) and "all 4 epochs" in run.out
    assert "val-core/toy/acc/mean@1" in last and checkpoints.steps_in(run.folder) == [last["step"]]
    assert "Nothing to do" in train.validated(*options, "trainer.test_freq=99", folder=run.folder).out


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (
            ["R.top_k=1", "data.max_response_length=1", "data.gen_batch_size=10"],
            ["seems to keep none", "dropped 260 in 26 rounds", "3 responses cut"],
        ),
        (["algorithm.filter_groups.max_num_gen_batches=1"], ["max_num_gen_batches=1 is used up"]),
        (["algorithm.filter_groups.metric=accuracy"], ["Choose from: seq_reward, acc"]),
        (["algorithm.filter_groups.metric=null"], ["needs algorithm.filter_groups.metric"]),
        (["data.gen_batch_size=11"], ["one round of 11 prompts"]),
        (["R.partial_rollout=true"], ["max_staleness to 1 or more"]),
        (["algorithm.filter_groups.max_num_gen_batches=3", "data.gen_batch_size=1"], ["cannot fill"]),
        ([APART[0]], ["needs devices to sample on"]),
        (["R.timeout=1e-9"], ["rollout.timeout=1e-09 seconds"]),
    ],
)
def test_a_dataflow_that_cannot_go_on_stops_with_a_diagnosis(train, settings, words):
    message = train.refused(*FILTER, *settings)
    assert [part for part in words if part not in message] == []


def test_oversampling_alone_restarts_what_is_left(train, varied):
    run = train(f"M.path={varied}", *PARTIAL, "R.partial_rollout=false", "trainer.total_training_steps=4")
    assert run.series("rollout/discarded_responses") == [9] * 4
    assert run.series("rollout/staleness/max") == run.series("rollout/carried_responses") == [0] * 4
    assert_all_accounted_for(run, 4)


@pytest.mark.parametrize("limit", [1, 2])
def test_partial_responses_go_on_under_new_weights_and_keep_their_logprobs(
    train, varied, monkeypatch, tmp_path, limit
):
    seen, update = [], Updater.update_actor

    def recording(updater, batch, step, *others):
        updater._workers.export(tmp_path / f"version{step - 1}")
        seen.extend((step, group.prompt_ids, r) for group in batch.groups for r in group.responses)
        return update(updater, batch, step, *others)

    monkeypatch.setattr(Updater, "update_actor", recording)
    run = train(
        f"M.path={varied}",
        *PARTIAL,
        f"R.max_staleness={limit}",
        "trainer.total_training_steps=6",
        "A.optim.lr=0.01",
    )
    assert (
        max(run.series("rollout/staleness/max")) == limit and sum(run.series("rollout/carried_responses")) > 5
    )
    assert "importance weights by token" in run.out and "Warning" not in run.err
    assert sum(run.series("rollout/discarded_responses")) == 0
    assert_all_accounted_for(run, 6)

    models, mixed = [plain_model(tmp_path / f"version{version}") for version in range(6)], 0
    for step, prompt, response in seen:
        expected = torch.stack([plain_scores(m, prompt, response.token_ids)[0] for m in models[:step]])
        errors, versions = (expected - torch.tensor(response.logprobs)).abs().min(0)
        assert errors.max() < 1e-4 and versions.tolist() == sorted(versions.tolist())
        assert versions[0] == response.policy_version >= step - 1 - limit
        mixed += versions[0] != versions[-1]
    assert mixed > 3


@pytest.mark.parametrize(
    "flow",
    [FILTER, PARTIAL, [*FILTER, *PARTIAL, "algorithm.adv_estimator=remax"]],
    ids=["filter", "partial", "both"],
)
def test_splitting_and_resuming_change_nothing_with_filtering_and_partial_rollouts(train, varied, flow):
    options = [f"M.path={varied}", *flow, STEADY, "trainer.total_training_steps=4", "trainer.save_freq=1"]
    whole = train(*options)
    assert_all_accounted_for(whole, 4)
    assert_close_runs(train(*options, "A.ppo_micro_batch_size_per_gpu=2"), whole, varied)
    results, weights, dump = whole.results, whole.weights, whole.dump(4)
    for step in (3, 1):
        (whole.folder / checkpoints.LATEST).write_text(str(step))
        resumed = train(*options, folder=whole.folder)
        assert (resumed.results, resumed.dump(4)) == (results, dump) and torch.equal(resumed.weights, weights)


def test_a_buffer_from_other_settings_is_sampled_anew(train, varied):
    options = [f"M.path={varied}", *PARTIAL, "trainer.save_freq=1"]
    run = train(*options, "R.n=2", "trainer.total_training_steps=3", folder=train(*options).folder)
    assert "responses in the buffer are sampled anew" in run.err
    assert len(run.dump(3)) == 8 and run.metrics[-1]["rollout/discarded_responses"] > 0


def test_overlap_scores_during_sampling_and_changes_no_result(train, varied, monkeypatch):
    options = [f"M.path={varied}", "FN.name=noisy", *PARTIAL, "trainer.test_freq=1"]
    expected = train.validated(*options, "trainer.overlap_stages=false")
    scoring, overlapped = threading.Event(), []
    score, end = Scorer.score, ColocatedEngine.sleep
    monkeypatch.setattr(Scorer, "score", lambda *arguments: scoring.set() or score(*arguments))
    monkeypatch.setattr(ColocatedEngine, "sleep", lambda w: overlapped.append(scoring.wait(30)) or end(w))
    run = train.validated(*options)
    assert overlapped[0] and run.results == expected.results and torch.equal(run.weights, expected.weights)
    failing = ["FN.name=raises", "data.shuffle=false", "trainer.overlap_stages=true"]
    assert "line 6" in train.refused(f"M.path={varied}", *failing)


def test_engines_on_separate_devices_give_the_colocated_result(train, cluster, tmp_path):
    # Its weights fill several buckets, and two ranks cannot halve their rows.
    model = save_tiny_model(tmp_path / "model", tie_word_embeddings=True, intermediate_size=3001)
    options = [
        f"M.path={model}",
        STEADY,
        "trainer.test_freq=1",
        "R.checkpoint_engine.update_weights_bucket_megabytes=1",
    ]
    apart = train.validated(*options, *APART, "R.n_gpus_per_node=2", TWO)
    assert "on 1 x 2 devices of its own" in apart.out
    assert_close_runs(apart, train.validated(*options), model)


@pytest.mark.stack
def test_the_next_batch_is_sampled_during_training(train, cluster, varied, monkeypatch):
    sampling, overlapped = threading.Event(), []
    begin, update = EnginePool.submit, Updater.update_actor

    def beginning(*arguments):
        if threading.current_thread() != threading.main_thread():
            sampling.set()
        return begin(*arguments)

    def updating(*arguments):
        overlapped.append(sampling.wait(60))
        sampling.clear()
        return update(*arguments)

    options = [f"M.path={varied}", *APART, "R.max_staleness=1", "trainer.save_freq=2", "A.optim.lr=0.01"]
    with monkeypatch.context() as patch:
        patch.setattr(EnginePool, "submit", beginning)
        patch.setattr(Updater, "update_actor", updating)
        whole = train(*options, "trainer.total_training_steps=4")
    assert overlapped == [True] * 4 and whole.series("rollout/staleness/mean") == [0, 1, 1, 1]
    fresh, *stale = whole.series("rollout_corr/weight/min")
    assert fresh > 0.999 and max(stale) < 0.9 and "Warning:" not in whole.err
    assert_all_accounted_for(whole, 4)
    results, weights = whole.results, whole.weights
    (whole.folder / checkpoints.LATEST).write_text("2")
    resumed = train(*options, "trainer.total_training_steps=4", folder=whole.folder)
    assert resumed.results == results and torch.equal(resumed.weights, weights)


@pytest.mark.stack
def test_an_engine_that_hangs_ends_the_run_at_the_time_limit(train, cluster, monkeypatch):
    from workers.placement import ray_actors

    class Hanging(ray_actors._RayHost):
        def call(self, worker, method, *arguments):
            if method == "engine.step":
                time.sleep(3600)
            return super().call(worker, method, *arguments)

    monkeypatch.setattr(ray_actors, "_RayHost", Hanging)
    assert "timeout=2 seconds, with 0 of 4" in train.refused(
        "+ray_kwargs.ray_init.address=auto", "R.timeout=2"
    )


USER_CODE = """
import random

def keep_group():
    return random.random() < 0.6

def noisy(scores):
    return scores + random.random()

def fails_on_row_8(extra_info, api_key, **_):
    if extra_info["index"] in (8, 9):
        raise KeyError(api_key)
    return random.random()

def mostly_fails(**_):
    return random.random() if random.random() < 0.6 else None
"""


@pytest.fixture
def user_file(tmp_path):
    (tmp_path / "own.py").write_text(USER_CODE)


@pytest.fixture
def prefetching(monkeypatch, user_file):
    """The loop's part of prefetching. The one worker serves both threads in turn."""
    start = ThreadPoolExecutor.submit

    def in_turn(pool, function, *arguments):
        future = start(pool, function, *arguments)
        wait([future])
        return future

    monkeypatch.setattr(Config, "prefetches", True)
    monkeypatch.setattr(
        lock_step, "ThreadPoolExecutor", type("InTurn", (ThreadPoolExecutor,), {"submit": in_turn})
    )
    monkeypatch.setattr(Buffer, "expire", lambda *_: 0)
    return [
        "FN.path=own.py",
        "FN.name=fails_on_row_8",
        "+FN.reward_kwargs.api_key=sk-hidden",
        "data.shuffle=false",
        "trainer.save_freq=9",
    ]


def test_a_failure_in_the_next_batch_does_not_cost_the_trained_step(train, prefetching):
    options = [*prefetching, "data.train_batch_size=3", "A.ppo_mini_batch_size=3"]
    finished = train(*options)
    assert (
        "a step after the last could not be collected" in finished.err
        and (finished.folder / "final_model").exists()
    )
    assert read_lines(finished.folder / "warnings.jsonl")[-1]["step"] == 2
    stopped = train.attempt(*options, "trainer.total_training_steps=5")
    assert stopped.status == 1 and "line 9" in stopped.err
    assert stopped.series("step") == [1, 2] and checkpoints.steps_in(stopped.folder) == [2]
    mended = train(
        *options,
        "trainer.total_training_steps=3",
        "FN.path=rewards.py",
        "FN.name=noisy",
        *stopped.on_purpose,
        folder=stopped.folder,
    )
    assert {line["extra_info"]["index"] for line in mended.dump(3)} == {6, 7, 8}


def test_a_failures_message_takes_no_secret_into_the_buffer(train, prefetching):
    run = train(
        *prefetching,
        "data.train_batch_size=3",
        "A.ppo_mini_batch_size=3",
        "reward.on_failure=skip",
        "reward.max_failure_ratio=0.5",
    )
    saved = (run.folder / "global_step_2/buffer.json").read_text()
    assert "KeyError" in saved and "sk-hidden" not in saved


def test_a_run_resumes_exactly_with_a_filter_and_an_estimator_that_draw_random_numbers(train, user_file):
    options = ["algorithm.filter_groups={enable:true,path:own.py}", "trainer.save_freq=1"]
    options += ["algorithm.adv_estimator_path=own.py", "algorithm.adv_estimator=noisy"]
    whole = train(*options)
    results = whole.results
    (whole.folder / checkpoints.LATEST).write_text("1")
    assert train(*options, folder=whole.folder).results == results


def test_a_filtered_batch_is_full_also_where_responses_are_skipped(train, user_file):
    skip = [
        "FN.path=own.py",
        "FN.name=mostly_fails",
        "reward.on_failure=skip",
        "reward.max_failure_ratio=0.9",
    ]
    run = train(*FILTER, *skip, "trainer.total_training_steps=4")
    assert [len({line["uid"] for line in run.dump(step)}) for step in range(1, 5)] == [4] * 4
    assert run.series("rollout/filtered_groups") == [0] * 4 and max(run.series("train/num_gen_batches")) > 1


def test_large_rounds_still_train_on_a_whole_epoch(train):
    epoch = ["trainer.total_training_steps=null", "trainer.total_epochs=1", "data.gen_batch_size=7"]
    run = train(*FILTER, "FN.name=compute_score", *epoch)
    assert len({line["extra_info"]["index"] for step in (1, 2) for line in run.dump(step)}) == 8
