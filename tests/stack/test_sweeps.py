"""Sweeps through hydra-submitit-launcher, on this machine and on a real SLURM."""

from pathlib import Path

import pytest

from tests.cluster_runs import STEADY, TRAINER, assert_matches, gated_reward, run_in
from tests.local_slurm import local_slurm
from tests.namespaces import nodes, wait_until
from trainer import checkpoints

pytestmark = pytest.mark.stack

SECRET = "sk-not-for-logs"


def job_logs():
    return "".join(file.read_text() for file in sorted(Path().glob("multirun/*/*/.submitit/*/*_log.*")))


@pytest.fixture
def node(tmp_path):
    with nodes(1, tmp_path / "home") as (node,):
        yield node


def test_a_local_sweep_fails_with_a_job_and_a_relaunch_does_only_what_is_left(node, train, tmp_path):
    folder, log = tmp_path / "sweep", tmp_path / "log"
    (tmp_path / "first.jsonl").symlink_to(train.train_file)
    options = ["-m", "hydra/launcher=submitit_local", "data.train_files=first.jsonl,late.jsonl"]
    options += [f"trainer.default_local_dir={folder}", f"FN.reward_kwargs.api_key={SECRET}"]
    command = [*TRAINER, *train.arguments(*options, "trainer.logger=[console,wandb]")]

    assert node.start(*command, log=log).wait(240) == 1, log.read_text() + job_logs()
    assert "The job train_files=late.jsonl failed" in log.read_text() and "Traceback" not in log.read_text()
    assert job_logs().count("Finished all") == 1

    (tmp_path / "late.jsonl").symlink_to(train.train_file)
    assert node.start(*command, log=log).wait(240) == 0, log.read_text() + job_logs()
    assert (job_logs().count("Finished all"), job_logs().count("Nothing to do")) == (2, 1)
    assert SECRET not in log.read_text() + job_logs()
    alone = train()
    for name in ("train_files=first.jsonl", "train_files=late.jsonl"):
        assert_matches(folder / name, alone)
        (tracked,) = (folder / name).glob("wandb/offline-run-*/*.wandb")
        assert f"gsm8k/{name}".encode() in tracked.read_bytes()


def test_several_tasks_a_job_are_refused_also_when_a_file_chooses_the_launcher(node, train, tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "defaults: [ppo_trainer, {override hydra/launcher: submitit_local}, _self_]\n"
        "hydra: {launcher: {tasks_per_node: 2}}"
    )
    log, options = tmp_path / "log", ["-m", "--config-dir", tmp_path, "--config-name", "mine"]
    assert node.start(*TRAINER, *train.arguments(), *options, log=log).wait(120) == 1
    assert "tasks_per_node must be 1" in log.read_text() and "Traceback" not in log.read_text()
    assert "Starting with" in job_logs()


@pytest.mark.parametrize(("workers", "requeues"), [(2, 1), (1, 0)])
def test_p3_a_slurm_job_saves_at_its_time_out_and_goes_on(train, tmp_path, workers, requeues):
    """submitit has SLURM signal every process of the job, and so Ray's too."""
    options = [STEADY, gated_reward(train), "trainer.seed=2"]
    sweep = ["-m", "hydra/launcher=submitit_slurm", "hydra.launcher.timeout_min=10"]
    sweep += [f"hydra.launcher.max_num_timeout={requeues}", f"hydra.launcher.cpus_per_task={workers}"]
    sweep += [f"trainer.n_gpus_per_node={workers}", "ray_kwargs.ray_init.object_store_memory=200000000"]
    sweep += ["trainer.seed=choice(2)", f"trainer.default_local_dir={tmp_path / 'sweep'}"]
    folder, log = tmp_path / "sweep/seed=2", tmp_path / "log"
    (tmp_path / "gate").touch()

    def logs():
        return log.read_text() + job_logs()

    with local_slurm(1) as slurm:
        launcher = slurm.start(*TRAINER, *train.arguments(*options[:2], *sweep), log=log)
        wait_until(lambda: (tmp_path / "at_gate").exists() or launcher.poll() is not None, 240, logs)
        assert launcher.poll() is None, logs()
        slurm.run("scancel", "--signal=USR2", slurm.run("squeue", "-h", "-o", "%i"))
        (tmp_path / "gate").unlink()
        wait_until(slurm.is_idle, 240, logs, interval=0.5)
        assert launcher.wait(60) == (0 if requeues else 75), logs()
        wait_until(lambda: not slurm.leftovers(), 30, slurm.leftovers)

    assert "Saved step 1 and stopped, as SIGUSR2 asked" in logs() and "Traceback" not in logs(), logs()
    assert checkpoints.steps_in(folder) == [1]
    if requeues:
        assert "Resuming after step 1" in logs()
        assert_matches(folder, train(*options))
    else:
        assert "raise hydra.launcher.max_num_timeout" in log.read_text()
        assert run_in(folder).series("step") == [1]
