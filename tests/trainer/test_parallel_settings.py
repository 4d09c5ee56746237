"""Parallel sizes that do not fit are refused at start, with those that do."""

import pytest

from tests.runs import TWO
from tests.trainer.planning import refused_by

SEQUENCE, EXPERTS = "A.fsdp_config.ulysses_sequence_parallel_size", "A.fsdp_config.ep_size"


@pytest.mark.parametrize(
    ("family", "workers", "settings", "message"),
    [
        ("llama", 1, f"{SEQUENCE}=2", "the 1 workers and the 4 attention heads"),
        ("llama", 6, f"{SEQUENCE}=3", "Choose from [1, 2]."),
        ("llama", 8, f"{SEQUENCE}=8", "Choose from [1, 2, 4]."),
        ("bloom", 2, f"{SEQUENCE}=2", "does not attend through"),
        ("lfm2", 2, f"{SEQUENCE}=2", "carry a state from token to token"),
        (
            "llama",
            2,
            "A.use_kl_loss=true F.fsdp_config.ulysses_sequence_parallel_size=4",
            "ref.fsdp_config.ulys",
        ),
        (
            "llama",
            2,
            "algorithm.adv_estimator=gae critic.fsdp.ulysses_sequence_parallel_size=4",
            "critic.fsdp.uly",
        ),
        ("llama", 2, f"{EXPERTS}=2", "has no experts"),
        ("olmoe", 4, f"{EXPERTS}=4", "Choose from [1, 2]."),
        ("mixtral", 4, f"{EXPERTS}=4 A.fsdp_config.fsdp_size=2", "the 2 workers that hold one copy"),
        ("mixtral", 2, "algorithm.adv_estimator=gae critic.fsdp.ep_size=4", "critic.fsdp.ep_size=4"),
        ("llama", 2, f"{SEQUENCE}=2 A.ppo_max_token_len_per_gpu=22", "Set it to 23 or more"),
    ],
)
def test_a_size_that_does_not_fit(train, model_folder, family, workers, settings, message):
    options = [f"M.path={model_folder(family)}", f"trainer.n_gpus_per_node={workers}", *settings.split()]
    assert message in refused_by("workers", train, *options)


def test_a_budget_is_for_one_worker(train):
    assert "Set it to 46 or more" in refused_by("workers", train, TWO, "A.ppo_max_token_len_per_gpu=23")
