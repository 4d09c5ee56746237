"""A run over two Ray nodes, each in a network namespace of its own."""

import pytest

from tests.cluster_runs import STEADY, TRAINER, assert_matches, gated_reward
from tests.namespaces import ray_cluster, wait_until

pytestmark = pytest.mark.stack


def test_two_nodes_give_the_samples_and_weights_of_one_process(train, tmp_path):
    options = [STEADY, gated_reward(train), "A.use_kl_loss=true", "trainer.save_freq=2"]
    folder, log = tmp_path / "run", tmp_path / "log"
    sizes = ["trainer.nnodes=2", "trainer.n_gpus_per_node=1", f"trainer.default_local_dir={folder}"]
    (tmp_path / "gate").touch()
    # Each node has room for both workers.
    with ray_cluster(2, cpus=2) as nodes:
        driver = nodes[0].start(*TRAINER, *train.arguments(*options, *sizes), log=log)
        wait_until(lambda: (tmp_path / "at_gate").exists() or driver.poll() is not None, 240, log.read_text)
        assert [len(node.workers()) for node in nodes] == [1, 1], log.read_text()
        (tmp_path / "gate").unlink()
        assert driver.wait(120) == 0, log.read_text()
        wait_until(lambda: not any(node.workers() for node in nodes), 60)
    assert len(list(folder.glob("global_step_2/actor/*.distcp"))) == 2
    assert_matches(folder, train(*options))
