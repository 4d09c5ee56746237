"""Whole runs with sequences and experts split, and with offloading, against one plain process."""

import shutil

import pytest
import torch

from tests.local_vllm import VLLM_SHAPE
from tests.obvious import flat, relative_error
from tests.runs import STEADY, TWO, assert_close_runs
from tests.stack.test_vllm_runs import FAST, VLLM, assert_engine_follows
from tests.tiny import FAMILIES, save_tiny_model
from tests.tiny_vision import plain_vision_model
from tests.trainer.test_images import FROZEN, parquet, pictured, tower
from trainer.store import checkpoints

pytestmark = pytest.mark.stack

SEQUENCE, EXPERTS = "A.fsdp_config.ulysses_sequence_parallel_size=2", "A.fsdp_config.ep_size=2"
OFFLOAD = [f"{section}.offload_policy=true" for section in ("A.fsdp_config", "F.fsdp_config", "critic.fsdp")]


def test_ppo_on_a_mixture_of_experts_in_three_layouts(train, vllm_cluster, model_folder, tmp_path):
    model = model_folder("qwen3_moe")
    options = [f"M.path={model}", STEADY, "critic.optim.eps=1e-3", "algorithm.adv_estimator=gae"]
    options += ["A.use_kl_loss=true", "A.ppo_mini_batch_size=3", "trainer.save_freq=1"]
    one, split = train(*options), train(*options, "trainer.n_gpus_per_node=4", SEQUENCE, EXPERTS)
    assert_close_runs(split, one, model)
    assert (one.series("perf/experts_per_rank"), split.series("perf/experts_per_rank")) == ([4, 4], [2, 2])
    for ours, whole in zip(*(run.series("perf/max_rank_tokens") for run in (split, one)), strict=True):
        assert whole / 4 <= ours < whole / 2

    folder = shutil.copytree(split.folder, tmp_path / "moved")
    (folder / checkpoints.LATEST).write_text("1")
    assert_close_runs(train(*options, *OFFLOAD, folder=folder), one, model)


def test_lora_and_a_split_sequence(train, vllm_cluster, model_folder):
    options = [STEADY, "M.lora_rank=2", "A.use_kl_loss=true"]
    assert_close_runs(train(*options, TWO, SEQUENCE), train(*options), model_folder())


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_vllm_follows_split_experts(train, vllm_cluster, tmp_path, family):
    shape = VLLM_SHAPE | {"intermediate_size": 64, "moe_intermediate_size": 64, "sliding_window": None}
    model = save_tiny_model(tmp_path / "model", **FAMILIES[family] | shape)
    assert_engine_follows(train(f"M.path={model}", *VLLM, *FAST, TWO, EXPERTS))


def test_vllm_follows_a_tower_that_trains(train, vllm_cluster, vision_folder, tmp_path):
    """The same images come again in the second step, when their old features would be wrong."""
    rows = parquet(tmp_path / "seen.parquet", [*map(pictured, range(3)), pictured(3, "Text", images=[])])
    assert_engine_follows(train(f"M.path={vision_folder('idefics3')}", rows, *VLLM, *FAST))


def test_a_frozen_tower_on_two_workers(train, vllm_cluster, vision_folder, tmp_path):
    model = vision_folder("qwen2_5_vl")
    rows = parquet(
        tmp_path / "seen.parquet", [pictured(0), *(pictured(i, "Text", images=[]) for i in (1, 2, 3))]
    )
    options = [f"M.path={model}", rows, FROZEN, STEADY, "A.use_kl_loss=true"]
    runs = train(*options, TWO), train(*options)
    for ours, theirs in zip(*(run.results for run in runs), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=2e-5)
    start, two, one = (
        flat(plain_vision_model(folder).parameters())
        for folder in (model, *(r.folder / "final_model" for r in runs))
    )
    assert relative_error(two - start, one - start) < 1e-3
    assert torch.equal(
        *(tower(plain_vision_model(folder)) for folder in (model, runs[0].folder / "final_model"))
    )
