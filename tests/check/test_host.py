"""The host's estimate counts what offloading really keeps there, and is held against the node's limit."""

import pytest
import torch

from tests.check.outlines import EIGHT_GPUS, PARAMETERS
from trainer.base.console import Console
from trainer.check import host_memory as host
from trainer.check.findings import Findings
from trainer.setup.memory.workload import GIB, Workloads
from workers.placement.worker import ModelWorker
from workers.ranks import Ranks

OFFLOADED = ("A.fsdp_config.param_offload=true", "A.fsdp_config.optimizer_offload=true")
REFERENCE = ("A.use_kl_loss=true", "actor_rollout_ref.ref.fsdp_config.param_offload=true")


@pytest.fixture
def on_a_node(planned, large, workloads):
    def parts(*overrides):
        planner = planned(large, *EIGHT_GPUS, *overrides)
        return host.host_memory(planner, workloads.of(planner))

    return parts


def test_offloaded_parts_are_the_bytes_that_a_real_worker_offloads(planned):
    planner = planned("A.fsdp_config.dtype=bfloat16", *OFFLOADED, *REFERENCE)
    worker = ModelWorker(planner.workers, Ranks())
    worker.roles.use("actor", with_optimizer=True)
    optimizer = worker.roles.learners["actor"].optimizer
    for master in optimizer.masters:
        # As on a GPU. Here they are a mapping of the model's file, which stays where it is.
        master.data = master.data.clone()
    optimizer.step(0)
    worker.release_memory()
    offloaders = worker.roles._weights | {"actor's AdamW": worker.roles._moments["actor"]}
    offloaded = {
        name: sum(len(copy) for offloader in part for _, copy in offloader._offloaded)
        for name, part in offloaders.items()
    }
    assert host._of_one_worker(Workloads().of(planner)) == offloaded and all(offloaded.values())


def test_each_key_adds_its_own_part(on_a_node):
    usual = on_a_node()
    assert set(usual) == {"processes", "final model"} and usual["final model"] == 2 * PARAMETERS
    assert on_a_node("trainer.save_final_model=false")["checkpoint"] == 8 * GIB
    offloaded = on_a_node(*OFFLOADED, *REFERENCE) - usual
    assert offloaded == {
        "actor": 4 * PARAMETERS,
        "actor's AdamW": 8 * PARAMETERS,
        "reference": 2 * PARAMETERS,
    }


def test_a_node_holds_only_its_own_workers_shards(on_a_node):
    assert on_a_node(*OFFLOADED, "trainer.nnodes=2", "A.fsdp_config.fsdp_size=-1")["actor"] == 2 * PARAMETERS
    assert on_a_node(*OFFLOADED, "A.fsdp_config.fsdp_size=2")["actor"] == 16 * PARAMETERS


def test_offload_policy_pins_each_shard_as_a_power_of_two(on_a_node):
    parts = on_a_node("A.fsdp_config.offload_policy=true")
    # In MiB on one of 8 workers: 250.5 for the embedding and the head, and 28 for a feed-forward weight.
    matrices, norms = 2 * 256 + 32 * (3 * 32 + 2 * 8 + 2 * 2), 65 * 2048
    assert parts["actor"] == parts["actor's gradients"] == 8 * (matrices * 2**20 + norms)
    assert parts["actor's AdamW"] == 8 * PARAMETERS


def test_a_sleeping_reward_model_is_on_the_host_once_for_each_worker(on_a_node, large):
    keys = ("reward.reward_model.enable=true", f"reward.reward_model.model_path={large.partition('=')[2]}")
    keys += ("reward.custom_reward_function.path=null",)
    without_head = PARAMETERS - 128256 * 4096
    assert on_a_node(*keys)["reward models"] == 8 * 2 * without_head
    assert "reward models" not in on_a_node(*keys, "reward.reward_model.rollout.free_cache_engine=false")


@pytest.mark.parametrize(("gpus", "limit", "fits"), [(8, 64, False), (8, 512, True), (0, 64, True)])
def test_only_a_machine_with_the_gpus_is_held_to_its_limit(
    planned, large, workloads, monkeypatch, capsys, gpus, limit, fits
):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setattr(host, "visible_gpus", lambda: gpus)
    monkeypatch.setattr(host, "total_memory", {torch.device("cpu"): limit * GIB}.get)
    planner, findings = planned(large, *EIGHT_GPUS, *OFFLOADED), Findings(Console())
    host.check_host(planner, workloads.of(planner), findings)
    printed = capsys.readouterr().out
    assert ("TOO MUCH" not in printed) == (not findings.problems) == fits
    assert all("fsdp_config.optimizer_offload" in problem for problem in findings.problems)
    assert ("sbatch --mem=" in printed) == bool(findings.unchecked) == (not gpus)


def test_the_check_shows_it_for_a_gpu_run(check, large):
    checked = check(large, *EIGHT_GPUS, *OFFLOADED)
    assert checked.status == 0 and "actor's AdamW 59.8, " in checked.section("Host memory")
