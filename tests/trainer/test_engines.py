"""What is known of an engine's settings at start."""

import importlib.util

import pytest
from transformers import AutoModelForSequenceClassification

from tests.tiny import save_tiny_model
from tests.trainer.planning import planner_of, refused_by

VLLM = ["R.name=vllm", "+ray_kwargs.ray_init.address=auto"]


@pytest.mark.parametrize(
    ("settings", "step", "words"),
    [
        (["R.tensor_model_parallel_size=2"], "engine", "must divide the 1 workers"),
        (["R.tensor_model_parallel_size=3", "trainer.n_gpus_per_node=6"], "engine", "Choose from [1, 2]"),
        (["R.tensor_model_parallel_size=8", "trainer.n_gpus_per_node=8"], "engine", "Choose from [1, 2, 4]"),
        (
            ["R.tensor_model_parallel_size=4", "trainer.n_gpus_per_node=6", "trainer.nnodes=2"],
            "engine",
            "from [1, 2].",
        ),
        (["R.max_model_len=20"], "engine", "cannot hold the longest sequence, of 46 tokens"),
        (["R.temperature=0.001"], "vllm_check", "below vLLM's lowest"),
        (["+R.engine_kwargs.vllm.logprobs_mode=raw_logprobs"], "engine", "follows from other keys"),
        (["data.max_response_length=2040"], "prompt_check", "2048 positions"),
        (["R.name=sglang"], "config", "'torch' or 'vllm'"),
    ],
)
def test_what_vllm_cannot_do_is_refused_at_start(train, settings, step, words):
    assert words in refused_by(step, train, *VLLM, *settings)


def test_a_missing_vllm_is_an_error_and_not_a_fallback(train, no_weights, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if name == "vllm" else find(name, *rest)
    )
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    assert "vLLM is not installed" in train.refused("R.name=vllm")


def test_vllms_keys_reach_it_or_are_reported(train):
    keys = ["R.enforce_eager=true", "R.enable_prefix_caching=false", "R.enable_chunked_prefill=false"]
    keys += ["R.max_model_len=99", "R.max_num_batched_tokens=50", "+R.engine_kwargs.vllm.block_size=32"]
    planner = planner_of(train, *VLLM, *keys, "R.checkpoint_engine.update_weights_bucket_megabytes=3")
    settings, cluster = planner.workers, planner.cluster
    assert settings.engine.options == {
        "enforce_eager": True,
        "enable_prefix_caching": False,
        "enable_chunked_prefill": False,
        "max_model_len": 99,
        "max_num_batched_tokens": 99,
        "block_size": 32,
    }
    assert (settings.bucket_bytes, settings.engine.sleeps, cluster.address) == (3 * 2**20, True, "auto")
    on_torch = planner_of(train, *keys, "R.tensor_model_parallel_size=2")
    assert on_torch.vllm_check is None
    (warning,) = on_torch.warnings
    assert warning.partition("only vLLM reads it: ")[2].count("actor_rollout_ref.rollout.") == 6


def test_engines_that_share_a_device_sleep_or_must_fit_together(train, tmp_path):
    save_tiny_model(tmp_path / "rm", auto_class=AutoModelForSequenceClassification, num_labels=1)
    both = [*VLLM, "FN.path=null", "RM.enable=true", "RM.model_path=rm", "RM.rollout.name=vllm"]
    both.append("RM.rollout.gpu_memory_utilization=0.8")
    pool = ["RM.enable_resource_pool=true", "RM.nnodes=1"]
    for keys, sleeps in (([], True), (pool, False)):
        (reward,) = planner_of(train, *both, *keys).plan.reward_models.placed.values()
        assert reward.settings.engine.sleeps == sleeps
    for section in ("R", "RM.rollout"):
        assert "adds up to 1.3" in train.refused(*both, f"{section}.free_cache_engine=false")
    assert "rollout.tensor_model_parallel_size=2 must" in train.refused(
        *both, "RM.rollout.tensor_model_parallel_size=2"
    )
