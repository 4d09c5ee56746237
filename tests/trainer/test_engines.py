"""What is known of an engine's settings at start."""

import importlib.util

import pytest
from transformers import AutoModelForSequenceClassification

from tests.tiny import save_tiny_model
from trainer.run import training

VLLM = ["R.name=vllm", "+ray_kwargs.ray_init.address=auto"]


@pytest.fixture
def planned(train, monkeypatch):
    """The settings that a run would start its workers with."""
    found = []

    def record(*arguments):
        found.append(arguments)
        raise OSError("recorded")

    monkeypatch.setattr(training, "start_workers", record)
    return lambda *overrides: train.refused(*overrides) == "recorded\n" and found.pop()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["R.tensor_model_parallel_size=2"], "must divide the 1 workers"),
        (["R.tensor_model_parallel_size=3", "trainer.n_gpus_per_node=6"], "Choose from [1, 2]"),
        (["R.tensor_model_parallel_size=8", "trainer.n_gpus_per_node=8"], "Choose from [1, 2, 4]"),
        (["R.tensor_model_parallel_size=4", "trainer.n_gpus_per_node=6", "trainer.nnodes=2"], "from [1, 2]."),
        (["R.max_model_len=20"], "cannot hold the longest sequence, of 46 tokens"),
        (["R.temperature=0.001"], "below vLLM's lowest"),
        (["+R.engine_kwargs.vllm.logprobs_mode=raw_logprobs"], "follows from other keys"),
        (["data.max_response_length=2040"], "2048 positions"),
        (["R.name=sglang"], "'torch' or 'vllm'"),
    ],
)
def test_what_vllm_cannot_do_is_refused_at_start(train, no_weights, settings, words):
    assert words in train.refused(*VLLM, *settings)


def test_a_missing_vllm_is_an_error_and_not_a_fallback(train, no_weights, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if name == "vllm" else find(name, *rest)
    )
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    assert "vLLM is not installed" in train.refused("R.name=vllm")


def test_f2_vllms_keys_reach_it_or_are_reported(train, planned):
    keys = ["R.enforce_eager=true", "R.enable_prefix_caching=false", "R.enable_chunked_prefill=false"]
    keys += ["R.max_model_len=99", "R.max_num_batched_tokens=50", "+R.engine_kwargs.vllm.block_size=32"]
    settings, _, cluster = planned(*VLLM, *keys, "R.checkpoint_engine.update_weights_bucket_megabytes=3")
    assert settings.engine.options == {
        "enforce_eager": True,
        "enable_prefix_caching": False,
        "enable_chunked_prefill": False,
        "max_model_len": 99,
        "max_num_batched_tokens": 99,
        "block_size": 32,
    }
    assert (settings.bucket_bytes, settings.engine.sleeps, cluster.address) == (3 * 2**20, True, "auto")
    idle = train.attempt(*keys, "R.tensor_model_parallel_size=2").err.partition("only vLLM reads it: ")[2]
    assert idle.partition("\n")[0].count("actor_rollout_ref.rollout.") == 6


def test_engines_that_share_a_device_sleep_or_must_fit_together(train, planned, tmp_path):
    save_tiny_model(tmp_path / "rm", auto_class=AutoModelForSequenceClassification, num_labels=1)
    both = [*VLLM, "FN.path=null", "RM.enable=true", "RM.model_path=rm", "RM.rollout.name=vllm"]
    both.append("RM.rollout.gpu_memory_utilization=0.8")
    pool = ["RM.enable_resource_pool=true", "RM.nnodes=1"]
    assert [
        reward.settings.engine.sleeps for extra in ([], pool) for reward in planned(*both, *extra)[1].values()
    ] == [True, False]
    for section in ("R", "RM.rollout"):
        assert "adds up to 1.3" in train.refused(*both, f"{section}.free_cache_engine=false")
    assert "rollout.tensor_model_parallel_size=2 must" in train.refused(
        *both, "RM.rollout.tensor_model_parallel_size=2"
    )
