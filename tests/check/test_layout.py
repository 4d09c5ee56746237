"""What start-up chooses for `fsdp_size` and `defer_gradient_reduce`, for a model of 8B parameters."""

import json

import pytest
import torch

from tests.check.outlines import EIGHT_GPUS, PARAMETERS
from trainer.setup.memory.estimate import estimate

TWO_NODES = (*EIGHT_GPUS, "trainer.nnodes=2", "A.ppo_max_token_len_per_gpu=4100")


@pytest.mark.parametrize(
    ("overrides", "size", "defers"),
    [
        ((), 8, True),
        (("trainer.gpu_memory_gib=48",), 8, False),
        (("trainer.gpu_memory_gib=24",), 16, False),
        # The update has room, but beside vLLM there is none for larger shards.
        (("R.gpu_memory_utilization=0.8",), 16, True),
        (("A.fsdp_config.fsdp_size=-1", "A.fsdp_config.defer_gradient_reduce=false"), 16, False),
        (
            (
                "trainer.gpu_memory_gib=24",
                "A.fsdp_config.fsdp_size=4",
                "A.fsdp_config.defer_gradient_reduce=true",
            ),
            4,
            True,
        ),
        (("A.fsdp_config.offload_policy=true",), 16, False),
    ],
)
def test_spare_memory_is_spent_on_less_traffic_unless_a_key_decides(planned, large, overrides, size, defers):
    roles = planned(large, *TWO_NODES, "A.use_kl_loss=true", *overrides).workers.roles
    assert (roles["actor"].sharding.group_size, roles["actor"].sharding.defers_reduce) == (size, defers)
    assert roles["reference"].sharding.group_size == size


def test_the_plan_says_what_was_chosen(check, large):
    plan = check(large, *TWO_NODES).section("Plan")
    assert "FSDP2 over 8" in plan and "each node holds a copy" in plan and "reduced once an update" in plan


@pytest.mark.skipif(torch.cuda.is_available(), reason="The machine must have no GPU")
def test_a_run_that_cannot_know_its_gpus_takes_the_least_memory(planned, large):
    planner = planned(large, *TWO_NODES, "trainer.gpu_memory_gib=null")
    planner.runs_here = True
    assert (planner.workers.actor.sharding.group_size, planner.workers.actor.sharding.defers_reduce) == (
        16,
        False,
    )
    assert "set trainer.gpu_memory_gib" in planner.layout_notes[0]


def test_a_reward_model_that_cannot_be_counted_leaves_the_least_memory(planned, train, large, tmp_path):
    """Its own code has a classifier, but not the bare model that the estimate counts."""
    train.use_defaults("FN.path")
    code = "import transformers\nclass Config(transformers.PretrainedConfig):\n    model_type = 'own'\n"
    (tmp_path / "own.py").write_text(code)
    auto_map = {"AutoConfig": "own.Config", "AutoModelForSequenceClassification": "own.Model"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": auto_map}))
    keys = ["enable=true", f"model_path={tmp_path}", "trust_remote_code=true"]
    planner = planned(large, *TWO_NODES, *(f"reward.reward_model.{key}" for key in keys))
    assert planner.workers.actor.sharding.group_size == 16
    assert "could not be estimated" in planner.layout_notes[0]


def test_deferred_gradients_are_counted_whole(planned, large):
    planner = planned(large, *TWO_NODES)
    assert estimate(planner.workloads.of(planner)).phases["Update"]["gradients"] >= 4 * PARAMETERS
