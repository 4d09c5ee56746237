"""Sweeps through hydra-submitit-launcher, on this machine and on a real SLURM."""

from pathlib import Path

import pytest

from tests.cluster_runs import STEADY, TRAINER, assert_matches, gated_reward, run_in
from tests.local_slurm import local_slurm
from tests.namespaces import nodes, wait_until
from trainer.store import checkpoints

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


@pytest.fixture
def slurm():
    with local_slurm(1) as slurm:
        yield slurm


class SignalledSweep:
    """One job on SLURM, every process of which gets a signal during the first step."""

    def __init__(self, slurm, train, signal, *overrides):
        self._slurm, self._log, self.folder = slurm, Path("log"), Path("sweep/seed=2")
        options = [STEADY, gated_reward(train), "trainer.seed=choice(2)", "trainer.default_local_dir=sweep"]
        options += ["-m", "hydra/launcher=submitit_slurm", "hydra.launcher.timeout_min=10"]
        Path("gate").touch()
        self.launcher = slurm.start(*TRAINER, *train.arguments(*options, *overrides), log=self._log)
        wait_until(lambda: Path("at_gate").exists() or self.launcher.poll() is not None, 240, self.logs)
        assert self.launcher.poll() is None, self.logs()
        self.job = slurm.run("squeue", "-h", "-o", "%i")
        slurm.run("scancel", f"--signal={signal}", self.job)
        Path("gate").unlink()
        wait_until(slurm.is_idle, 240, self.logs, interval=0.5)
        assert f"Saved step 1 and stopped, as SIG{signal} asked" in self.logs(), self.logs()

    def logs(self):
        return self._log.read_text() + job_logs()

    def status(self):
        wait_until(lambda: self._slurm.is_idle() and self.launcher.poll() is not None, 240, self.logs, 0.5)
        wait_until(lambda: not self._slurm.leftovers(), 30, self._slurm.leftovers)
        assert "Traceback" not in self.logs(), self.logs()
        return self.launcher.returncode


def test_a_slurm_job_with_two_workers_saves_at_its_time_out_and_goes_on(slurm, train):
    options = ["hydra.launcher.max_num_timeout=1", "hydra.launcher.cpus_per_task=2"]
    options += ["trainer.n_gpus_per_node=2", "ray_kwargs.ray_init.object_store_memory=200000000"]
    sweep = SignalledSweep(slurm, train, "USR2", *options)
    assert sweep.status() == 0 and "Resuming after step 1" in sweep.logs()
    assert_matches(sweep.folder, train(STEADY, "trainer.seed=2"))


def test_a_slurm_job_that_may_not_be_requeued_saves_all_the_same(slurm, train):
    sweep = SignalledSweep(slurm, train, "USR2")
    assert sweep.status() == 75 and "raise hydra.launcher.max_num_timeout" in sweep.logs()
    assert checkpoints.steps_in(sweep.folder) == run_in(sweep.folder).series("step") == [1]


def test_the_launcher_waits_for_a_job_that_slurm_preempts_and_requeues(slurm, train):
    sweep = SignalledSweep(slurm, train, "TERM", "trainer.save_freq=9")
    slurm.run("scontrol", "requeue", sweep.job)
    assert sweep.status() == 0 and run_in(sweep.folder).series("step") == [1, 2]
