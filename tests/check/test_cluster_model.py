import re

import pytest

from tests.check.outlines import EIGHT_GPUS
from trainer.check.cluster_model.assumptions import Hardware, Lengths
from trainer.check.cluster_model.simulation import Simulation, actor_costs
from workers.packing import GroupShape

ONE_GROUP = ("data.train_batch_size=1", "A.ppo_mini_batch_size=1")


class Fixed(Lengths):
    def draw(self, groups, n, limit, rng):
        return [GroupShape(self.prompts[0], [self.median_response] * n)] * groups


@pytest.fixture
def modelled(planned, large):
    def run(lengths, *overrides, hardware=Hardware()):  # noqa: B008
        planner = planned(large, *EIGHT_GPUS, *overrides)
        return Simulation(planner, actor_costs(planner), lengths, hardware).run(updates=1, rounds=1)

    return run


def test_a_prompt_that_is_computed_again_is_not_useful_work(modelled):
    result = modelled(Fixed([200], 200), *ONE_GROUP)
    assert (result.training_gpus_used, result.rollout_gpus_used) == (8, 8)
    # One prompt and 8 responses are needed, and each GPU computes one of each.
    assert result.updates.share_without_traffic == pytest.approx(9 / 16, abs=0.02)
    assert 0.9 < result.rollout.share < 1


def test_gpus_without_a_response_count_as_idle(modelled):
    result = modelled(Fixed([1], 2000), *ONE_GROUP, "R.n=2")
    assert (result.training_gpus_used, result.rollout_gpus_used) == (2, 2)
    assert (result.updates.share, result.rollout.share) == pytest.approx((0.25, 0.25), abs=0.001)


def test_on_a_slow_network_a_copy_in_each_node_is_faster(modelled):
    sizes = ["trainer.nnodes=2", "data.train_batch_size=64", "A.ppo_mini_batch_size=64"]
    within, across = (
        modelled(
            Fixed([100], 2000),
            *sizes,
            f"A.fsdp_config.fsdp_size={size}",
            hardware=Hardware(between_nodes=1e9),
        )
        for size in (8, 16)
    )
    assert within.updates.share_without_traffic == across.updates.share_without_traffic == pytest.approx(1)
    assert 1 > within.updates.share > 1.5 * across.updates.share


def test_following_the_checks_advice_gives_the_share_that_it_names(check, large):
    options = [large, *EIGHT_GPUS, "A.ppo_mini_batch_size=1", "--response-length", "300"]
    section = check(*options).section("Use of the GPUs, modelled and not measured")
    assert "a median of 300 tokens" in section
    share, keys = re.search(r"(\d+)% with (\S*ppo_mini_batch_size.*)", section).groups()
    assert int(share) > int(re.search(r"useful work (\d+)%", section)[1])
    assert f"useful work {share}%" in check(*options, *keys.split()).section("Use of the GPUs")
