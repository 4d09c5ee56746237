"""Runs on Ray whose workers are killed or frozen. `python -m benchmarks.kills` makes many more."""

import os
import random
import signal
from contextlib import suppress

import psutil
import pytest

from benchmarks.kills import Kill, Runs, live_workers
from tests.namespaces import wait_until

pytestmark = pytest.mark.stack

# The driver tries a loss before the workers start.
FAULTY_LOSS = f"""
import os

def kills_its_worker(logprobs):
    if os.getpid() != {os.getpid()}:
        os.kill(os.getpid(), 9)
    return -logprobs

def raises(logprobs):
    if os.getpid() != {os.getpid()}:
        raise RuntimeError("a mistake in the loss")
    return -logprobs
"""


@pytest.fixture(scope="module")
def runs(cluster, tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("healing"))


def test_a_run_with_a_killed_training_worker_equals_an_unbroken_one(runs):
    unbroken, chance = runs.run("colocated"), random.Random(0)
    kill = Kill("trainer", chance.random(), chance.random(), chance.randrange(1, 5))
    outcome = runs.run("colocated", kill=kill, moments=unbroken.moments)
    assert outcome.faults(unbroken) == [] and "Traceback" not in outcome.output, outcome.output
    assert outcome.restarts == ["the workers"]
    assert outcome.lines("metrics.jsonl")[-1]["perf/restarts/workers"] == 1
    wait_until(lambda: not live_workers(), 30)


def test_a_frozen_engine_is_ended_and_replaced(runs):
    kill = Kill("actor_rollout_ref.rollout", 0, 0, 2, signal.SIGSTOP)
    outcome = runs.run("separate", kill=kill, moments=[0] * 3)
    assert outcome.faults(runs.run("separate")) == [] and outcome.restarts, outcome.output
    # Or it would keep its device's memory.
    wait_until(lambda: not any(map(is_frozen, psutil.Process().children(recursive=True))), 30)


def is_frozen(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_STOPPED
    return False


def test_a_continuous_run_outlives_an_engine(runs):
    kill = Kill("actor_rollout_ref.rollout", 0.5, 0, 2)
    outcome = runs.run("continuous", kill=kill, moments=[0] * 3)
    assert outcome.faults(None) == [] and len(outcome.restarts) == 1, outcome.output


@pytest.mark.parametrize(
    ("loss", "restarts", "words"),
    [("kills_its_worker", 2, "3 times without getting a step done"), ("raises", 0, "a mistake in the loss")],
)
def test_a_death_that_repeats_and_a_users_error_end_the_run(runs, tmp_path, loss, restarts, words):
    (tmp_path / "loss.py").write_text(FAULTY_LOSS)
    keys = [f"path={tmp_path}/loss.py", f"loss_mode={loss}"]
    keys = [f"actor_rollout_ref.actor.policy_loss.{key}" for key in keys]
    outcome = runs.run("colocated", *keys, "trainer.n_gpus_per_node=1", "+ray_kwargs.ray_init.address=auto")
    assert (outcome.status, len(outcome.restarts)) == (1, restarts), outcome.output
    assert words in outcome.output
