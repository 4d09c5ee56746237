import os

import pytest

from tests.forked import forking


@pytest.fixture(autouse=True)
def in_a_folder_with_forked_drivers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in forking(os.environ, "driver_main.py").items() - os.environ.items():
        monkeypatch.setenv(name, value)
    for name in ("WANDB_PROJECT", "WANDB_NAME"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def settings(model_folder):
    return {
        "actor_rollout_ref.model.path": model_folder(),
        "actor_rollout_ref.actor": {"ppo_mini_batch_size": 2},
        "actor_rollout_ref.actor.optim.lr": 1e-3,
        "actor_rollout_ref.rollout.n": 3,
        "algorithm.adv_estimator": "grpo",
        "data.train_batch_size": 2,
        "data.max_response_length": 6,
        "trainer.device": "cpu",
        "trainer.total_training_steps": 2,
    }
