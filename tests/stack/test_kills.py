"""A run on two workers under SIGKILL at random moments, and on a full disk."""

import random
import shutil
import subprocess
import time

import pytest
import torch

from tests.cluster_runs import TRAINER, run_in
from tests.namespaces import ray_cluster, wait_until
from trainer.store import checkpoints

pytestmark = pytest.mark.stack

OPTIONS = ["trainer.n_gpus_per_node=2", "trainer.save_freq=1", "FN.name=noisy", "A.use_kl_loss=true"]


@pytest.fixture(scope="module")
def node():
    with ray_cluster(1, cpus=2) as (node,):
        yield node


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", disk], check=True)
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def kill_during(event, node, driver, folder, chance, log):
    """Kill the driver and its workers after at least one more checkpoint, in a step or in a save."""

    def wait_for(condition):
        wait_until(lambda: condition() or driver.poll() is not None, 240, log.read_text, interval=0.001)
        assert driver.poll() is None, log.read_text()

    def latest():
        return max(checkpoints.steps_in(folder), default=0)

    start = latest()
    wait_for(lambda: latest() > start)
    victims = [driver, *node.workers()]
    assert len(victims) == 3
    if event == "step":
        time.sleep(chance.uniform(0, 0.2))
    else:
        # One rank's file is there, and the checkpoint is far from whole.
        shard = f"actor/__{chance.randrange(2)}_0.distcp"
        wait_for(lambda: any(folder.glob(f".global_step_{latest() + 1}.partial/{shard}")))
    # Workers that outlive their driver, and may still write, are a separate case.
    for victim in victims[: 1 if event == "save, driver alone" else 3]:
        victim.kill()
    assert driver.wait(30) == -9
    wait_until(lambda: not node.workers(), 60)


def test_a_run_that_is_killed_again_and_again_ends_as_an_unbroken_one(node, train, tmp_path):
    options = [*OPTIONS, "trainer.total_training_steps=16", "trainer.max_actor_ckpt_to_keep=2"]
    options += ["A.optim.lr_warmup_steps=4", "trainer.test_freq=4", f"data.val_files={train.val_file}"]
    unbroken, killed, log = run_in(tmp_path / "unbroken"), run_in(tmp_path / "killed"), tmp_path / "log"

    def start(run):
        arguments = train.arguments(*options, f"trainer.default_local_dir={run.folder}")
        return node.start(*TRAINER, *arguments, log=log)

    assert start(unbroken).wait(300) == 0, log.read_text()
    chance = random.Random(0)
    for event in ("save", "step", "save, driver alone"):
        kill_during(event, node, start(killed), killed.folder, chance, log)
        for step in checkpoints.steps_in(killed.folder):
            assert checkpoints.read(checkpoints.folder_of(killed.folder, step)).progress.step == step
    assert start(killed).wait(300) == 0, log.read_text()

    assert log.read_text().count("Resuming after step") == 3
    assert "a checkpoint that was left incomplete" in log.read_text()
    assert killed.results == unbroken.results and torch.equal(killed.weights, unbroken.weights)
    assert all(killed.dump(step) == unbroken.dump(step) for step in range(1, 17))
    assert checkpoints.steps_in(killed.folder) == checkpoints.steps_in(unbroken.folder)


def test_a_full_disk_is_a_clear_error_and_the_last_checkpoint_survives(node, train, small_disk, tmp_path):
    folder, log = small_disk / "run", tmp_path / "log"
    train(*OPTIONS[1:], "trainer.total_training_steps=1", "trainer.save_final_model=false", folder=folder)
    # Room for one more checkpoint and for less than half of the next, so that the workers' writes fail.
    room = 1.4 * shutil.disk_usage(small_disk).used
    (small_disk / "filler").write_bytes(bytes(int(shutil.disk_usage(small_disk).free - room)))

    options = [*OPTIONS, "trainer.total_training_steps=3", f"trainer.default_local_dir={folder}"]
    assert node.start(*TRAINER, *train.arguments(*options), log=log).wait(300) == 1, log.read_text()
    message = log.read_text().partition("Error: ")[2]
    assert "global_step_3.partial/actor" in message and "No space left on device" in message, log.read_text()
    assert "Traceback" not in log.read_text()
    assert (checkpoints.steps_in(folder), checkpoints.unfinished_in(folder)) == ([1, 2], [])
    wait_until(lambda: not node.workers(), 60)

    (small_disk / "filler").unlink()
    resumed = train(*options[1:], folder=folder)
    assert "Resuming after step 2" in resumed.out and resumed.series("step") == [1, 2, 3]
