"""Real Ray and FSDP2 on CPU workers, against the same run in one process."""

import os
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
from transformers import AutoModelForSequenceClassification

from tests.local_ray import ray_environment
from tests.obvious import flat, plain_model
from tests.runs import STEADY, TWO, assert_close_runs
from tests.tiny import FAMILIES, save_tiny_model
from trainer import export
from trainer.store import checkpoints


def test_two_workers_equal_one_and_checkpoints_move_both_ways(train, cluster, model_folder, tmp_path):
    """The last mini-batch is one group, which the workers cut between them."""
    model = model_folder("llama-tied-biased")
    options = [f"M.path={model}", STEADY, "trainer.total_training_steps=3", "trainer.save_freq=1"]
    options += ["A.ppo_mini_batch_size=3", "A.ppo_micro_batch_size_per_gpu=2", "A.ppo_epochs=2"]
    options += ["A.use_kl_loss=true", "A.entropy_coeff=0.01", "A.optim.clip_grad=0.1", "trainer.test_freq=1"]
    one, two = train.validated(*options), train.validated(*options, TWO)
    assert "2 workers on cpu (1 x 2 Ray actors, FSDP2 over 2)" in two.out
    assert_close_runs(two, one, model)
    assert two.dump(3, "validation") == one.dump(3, "validation")
    assert all(
        a < b for a, b in zip(*(run.series("perf/max_rank_tokens") for run in (two, one)), strict=True)
    )
    assert len(list(two.folder.glob("global_step_3/actor/*.distcp"))) == 2

    assert export.main([str(two.folder / "global_step_3"), str(tmp_path / "out")]) == 0
    exported = plain_model(tmp_path / "out")
    assert torch.equal(flat(exported.parameters()), two.weights)
    assert exported.lm_head.weight is exported.get_input_embeddings().weight

    def resumed(source, *size):
        folder = shutil.copytree(source.folder, tmp_path / f"{source.folder.name}-{len(size)}")
        (folder / checkpoints.LATEST).write_text("1")
        return train.validated(*options, *size, folder=folder)

    assert_close_runs(resumed(two), one, model)
    assert_close_runs(resumed(one, TWO), one, model)
    again = resumed(two, TWO)
    assert again.results == two.results and torch.equal(again.weights, two.weights)


@pytest.mark.stack
def test_replicated_shards_with_zero_variance_groups_and_a_bfloat16_file(train, cluster, tmp_path):
    model = save_tiny_model(tmp_path / "model", **FAMILIES["gemma2"])
    plain_model(model, dtype=torch.bfloat16).save_pretrained(model)
    options = [f"M.path={model}", STEADY, "FN.name=flat_on_even_rows", "data.train_batch_size=7"]
    sharding = ["A.fsdp_config.fsdp_size=2", "A.fsdp_config.reshard_after_forward=false"]
    assert_close_runs(train(*options, "trainer.n_gpus_per_node=4", *sharding), train(*options), model)


def test_the_unpacked_fallback_and_a_reward_model_on_two_workers(train, cluster, model_folder, tmp_path):
    save_tiny_model(tmp_path / "rm", auto_class=AutoModelForSequenceClassification, num_labels=1)
    model = model_folder("bloom")
    options = [f"M.path={model}", STEADY, "FN.path=null", "RM.enable=true", "RM.model_path=rm"]
    options += ["data.train_batch_size=3", "A.ppo_mini_batch_size=3"]
    assert_close_runs(train(*options, TWO), train(*options), model)


@pytest.mark.stack
def test_offloading_changes_nothing(train, cluster):
    options = ["A.use_kl_loss=true", "A.ppo_mini_batch_size=2", "trainer.save_freq=1", "trainer.test_freq=1"]
    offload = [
        f"{key}_offload=true"
        for key in ("A.fsdp_config.param", "A.fsdp_config.optimizer", "F.fsdp_config.param")
    ]
    for size in ([], ["A.fsdp_config.dtype=bf16"], [TWO]):
        plain, offloaded = train.validated(*options, *size), train.validated(*options, *size, *offload)
        assert offloaded.results == plain.results and torch.equal(offloaded.weights, plain.weights)


@pytest.mark.stack
def test_a_reward_model_on_devices_of_its_own(train, cluster, model_folder, tmp_path):
    save_tiny_model(tmp_path / "rm", auto_class=AutoModelForSequenceClassification, num_labels=1)
    options = [STEADY, "FN.path=null", "RM.enable=true", "RM.model_path=rm"]
    pool = ["RM.enable_resource_pool=true", "RM.nnodes=1", "RM.n_gpus_per_node=2"]
    apart = train(*options, *pool)
    assert "torch on 1 x 2 devices of its own" in apart.out
    assert_close_runs(apart, train(*options), model_folder())
    too_many = [*pool, "RM.n_gpus_per_node=4", "trainer.ray_wait_register_center_timeout=0.2"]
    assert "reward.reward_model.n_gpus_per_node ask for 1 x 4 CPUs" in train.refused(*options, *too_many)
    assert "needs devices" in train.refused(*options, pool[0])


def test_mixed_precision_on_two_workers(train, cluster, model_folder, tmp_path):
    options = ["A.fsdp_config.dtype=bf16", "A.use_kl_loss=true", "A.optim.lr=1e-5", "trainer.save_freq=2"]
    one, two = train(*options), train(*options, TWO)
    assert two.series("actor/kl_loss")[0] == 0
    assert two.series("actor/grad_norm")[0] == pytest.approx(one.series("actor/grad_norm")[0], rel=0.02)
    assert max(two.series("training/rollout_logprobs_diff_mean")) < 0.03
    assert export.main([str(two.folder / "global_step_2"), str(tmp_path / "out"), "--dtype", "float32"]) == 0
    start = flat(plain_model(model_folder(), dtype=torch.bfloat16).parameters())
    moved = (flat(plain_model(tmp_path / "out").parameters()) - start).abs()
    assert 0.5e-5 < moved.median() < 2.1e-5


def test_what_reads_a_whole_mini_batch_or_vocabulary_is_the_same_on_two_workers(train, cluster, model_folder):
    options = [STEADY, "algorithm.adv_estimator=optimal_token_baseline", "A.ppo_mini_batch_size=2"]
    options += ["A.policy_loss={loss_mode:kl_cov,kl_cov_ratio:0.2,ppo_kl_coef:1}"]
    assert_close_runs(train(*options, TWO), train(*options), model_folder())


def test_float16_and_the_profiler_on_two_workers(train, cluster):
    options = ["A.fsdp_config.dtype=fp16", "A.ppo_epochs=6", "trainer.total_training_steps=1"]
    options += ["A.profiler={enable:true,ranks:[1]}", "global_profiler.steps=[1]"]
    one, two = train(*options, "A.profiler.ranks=[0]"), train(*options, TWO)
    assert two.series("actor/loss_scale") == one.series("actor/loss_scale")
    assert two.series("actor/grad_norm") == pytest.approx(one.series("actor/grad_norm"), rel=0.05)
    (trace,) = (two.folder / "profile").iterdir()
    assert trace.name.startswith("step1_0_training_rank1_")


def test_one_workers_bad_gradient_is_skipped_on_all(train, cluster, model_folder):
    options = ["FN.name=huge_on_row_1", "algorithm.norm_adv_by_std_in_grpo=false", "data.shuffle=false"]
    run = train(*options, TWO, "trainer.total_training_steps=1")
    assert run.series("actor/skipped_updates") == [1]
    assert torch.equal(run.weights, flat(plain_model(model_folder()).parameters()))


def test_missing_resources_are_an_error_in_bounded_time(train, cluster):
    wait = "trainer.ray_wait_register_center_timeout=0.2"
    assert "2 x 2 CPUs, but the Ray cluster's nodes have [4]" in train.refused(TWO, wait, "trainer.nnodes=2")
    assert "1 x 8 CPUs" in train.refused(wait, "trainer.n_gpus_per_node=8")
    assert "Choose from [1, 2, 4]" in train.refused("trainer.n_gpus_per_node=4", "A.fsdp_config.fsdp_size=3")
    assert "ask for GPUs" in train.refused("trainer.device=auto", "trainer.n_gpus_per_node=64")
    taken = cluster.util.placement_group([{"CPU": 3}])
    cluster.get(taken.ready())
    assert "did not free" in train.refused(TWO, wait)
    cluster.util.remove_placement_group(taken)


def test_a_failure_on_two_workers_leaves_the_last_whole_step(train, cluster, tmp_path):
    options = [STEADY, "FN.name=outage", "data.shuffle=false"]
    (tmp_path / "outage").write_text("5")
    failed = train.attempt(*options, TWO)
    assert (failed.status, failed.saved_steps) == (1, [1])
    (tmp_path / "outage").unlink()
    assert_close_runs(train(*options, folder=failed.folder), train(*options), train.model)


def test_a_worker_that_does_not_answer_in_time_is_an_error(train, cluster):
    message = train.refused(TWO, "trainer.worker_timeout=0.01", "trainer.max_restarts=0")
    assert "trainer.worker_timeout=0.01 seconds" in message and "trainer.max_restarts=0" in message


def test_a_workers_own_error_reaches_the_user(train, cluster, tmp_path):
    model = save_tiny_model(tmp_path / "model")
    (tmp_path / "model/model.safetensors").write_bytes(b"cut off")
    assert train.refused(TWO, f"M.path={model}").startswith("Cannot read the weights")


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.stack
@pytest.mark.parametrize(
    ("number", "status", "words"),
    [
        (signal.SIGTERM, 75, "Saved step"),
        (signal.SIGKILL, -9, ""),
    ],
)
def test_no_process_outlives_a_run_with_its_own_ray(train, tmp_path, number, status, words):
    pytest.importorskip("ray")
    folder = tmp_path / "run"
    options = [
        TWO,
        "trainer.total_training_steps=9999",
        "trainer.save_freq=1",
        f"trainer.default_local_dir={folder}",
    ]
    options += ["+ray_kwargs.ray_init.object_store_memory=200000000"]
    with (tmp_path / "log").open("w") as log:
        driver = psutil.Popen(
            [sys.executable, "-m", "trainer.main_ppo", *train.arguments(*options)],
            env=os.environ | ray_environment(tmp_path / "home"),
            stdout=log,
            stderr=subprocess.STDOUT,
        )
    try:
        wait_until(lambda: checkpoints.steps_in(folder) or driver.poll() is not None, 240)
        assert driver.poll() is None, (tmp_path / "log").read_text()
        started = driver.children(recursive=True)
        workers = [process for process in started if process.name().startswith("ray::_RayHost")]
        assert len(workers) == 2
        driver.send_signal(number)
        assert driver.wait(120) == status
    finally:
        if driver.poll() is None:
            driver.kill()
    assert words in (tmp_path / "log").read_text() and "Traceback" not in (tmp_path / "log").read_text()
    wait_until(lambda: all(map(is_gone, started)), 120)
    assert (
        checkpoints.read(checkpoints.folder_of(folder, checkpoints.steps_in(folder)[-1])).progress.step >= 1
    )
