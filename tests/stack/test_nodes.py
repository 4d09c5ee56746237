"""Runs on nodes with a network, each in a network namespace of its own."""

import ipaddress

import pytest

from tests.cluster_runs import STEADY, TRAINER, assert_matches, gated_reward
from tests.namespaces import MAY_JOIN, nodes, ray_cluster, wait_until

pytestmark = pytest.mark.stack


def test_two_nodes_match_the_samples_and_weights_of_one_process(train, tmp_path):
    options = [STEADY, gated_reward(train), "A.use_kl_loss=true", "trainer.save_freq=2"]
    folder, log = tmp_path / "run", tmp_path / "log"
    sizes = ["trainer.nnodes=2", "trainer.n_gpus_per_node=1", f"trainer.default_local_dir={folder}"]
    (tmp_path / "gate").touch()
    # Each node has room for both workers.
    with ray_cluster(2, cpus=2) as machines:
        driver = machines[0].start(*TRAINER, *train.arguments(*options, *sizes), log=log)
        wait_until(lambda: (tmp_path / "at_gate").exists() or driver.poll() is not None, 240, log.read_text)
        assert [len(node.workers()) for node in machines] == [1, 1], log.read_text()
        (tmp_path / "gate").unlink()
        assert driver.wait(120) == 0, log.read_text()
        wait_until(lambda: not any(node.workers() for node in machines), 60)
    assert len(list(folder.glob("global_step_2/actor/*.distcp"))) == 2
    assert_matches(folder, train(*options))


def test_a_run_goes_on_when_a_lost_node_is_replaced(train, tmp_path, monkeypatch):
    # Ray would take about 20 seconds to notice.
    monkeypatch.setenv("RAY_health_check_period_ms", "300")
    options = [STEADY, gated_reward(train)]
    folder, log = tmp_path / "run", tmp_path / "log"
    sizes = ["trainer.nnodes=2", "trainer.n_gpus_per_node=1", f"trainer.default_local_dir={folder}"]
    (tmp_path / "gate").touch()
    with ray_cluster(2, cpus=1) as (head, other):
        driver = head.start(*TRAINER, *train.arguments(*options, *sizes), log=log)
        wait_until(lambda: (tmp_path / "at_gate").exists() or driver.poll() is not None, 240, log.read_text)
        other.kill_processes()
        (tmp_path / "gate").unlink()
        wait_until(lambda: "Restart 1" in log.read_text() or driver.poll() is not None, 120, log.read_text)
        other.start_ray()
        assert driver.wait(240) == 0, log.read_text()
    assert_matches(folder, train(*options))


def test_the_ray_that_a_run_starts_listens_on_loopback_only(train, tmp_path):
    options = [gated_reward(train), "trainer.n_gpus_per_node=2", f"trainer.default_local_dir={tmp_path}/run"]
    options += ["+ray_kwargs.ray_init.object_store_memory=200000000", "trainer.total_training_steps=1"]
    (tmp_path / "gate").touch()
    with nodes(2, tmp_path / "home") as (node, other):
        # As on a user's machine, where nothing keeps Ray off the network. The route ends at the other node.
        del node.environment[MAY_JOIN]
        node.run("ip", "route", "add", "default", "via", other.address)
        driver = node.start(*TRAINER, *train.arguments(*options), log=(log := tmp_path / "log"))
        wait_until(lambda: (tmp_path / "at_gate").exists() or driver.poll() is not None, 240, log.read_text)
        listening = [line.split()[3] for line in node.run("ss", "--listening", "--tcp", "-nH").splitlines()]
        (tmp_path / "gate").unlink()
        assert driver.wait(120) == 0, log.read_text()
    hosts = {place.rpartition(":")[0].strip("[]").removeprefix("::ffff:") for place in listening}
    assert len(listening) > 4 and all(h != "*" and ipaddress.ip_address(h).is_loopback for h in hosts), (
        listening
    )
