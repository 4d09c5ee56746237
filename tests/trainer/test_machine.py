"""The number of GPUs that train, where the user gives none."""

import pytest
import torch

from tests.trainer.test_config import loaded
from trainer.base.errors import UserError
from trainer.setup import machine

SEPARATE = ["actor_rollout_ref.hybrid_engine=false"]
TWO_AND_TWO = [*SEPARATE, "trainer.nnodes=2", "R.nnodes=2"]


@pytest.fixture
def training_gpus(monkeypatch):
    def count(visible, *overrides):
        monkeypatch.setattr(machine, "visible_gpus", lambda: visible)
        return machine.fit_to_machine(
            loaded("trainer.device=cuda", *overrides).config
        ).trainer.n_gpus_per_node

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(machine, "gpu_problem", lambda: None)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    return count


@pytest.mark.parametrize(
    ("visible", "overrides", "expected"),
    [
        (8, [], 8),
        (8, [*SEPARATE, "R.nnodes=1", "R.n_gpus_per_node=2"], 6),
        (8, ["trainer.nnodes=2"], 8),
        (8, [*TWO_AND_TWO, "R.n_gpus_per_node=8"], 8),
        (0, [*TWO_AND_TWO, "R.n_gpus_per_node=2", "trainer.n_gpus_per_node=6"], 6),
    ],
)
def test_training_takes_the_gpus_that_other_pools_leave(training_gpus, visible, overrides, expected):
    assert training_gpus(visible, *overrides) == expected


@pytest.mark.parametrize(
    ("visible", "overrides", "words"),
    [(0, ["trainer.nnodes=2"], "no GPU to go by"), (8, [*TWO_AND_TWO, "R.n_gpus_per_node=2"], "may share")],
)
def test_a_count_that_the_driver_cannot_know_is_asked_for(training_gpus, visible, overrides, words):
    with pytest.raises(UserError, match=f"Set trainer.n_gpus_per_node .*{words}"):
        training_gpus(visible, *overrides)
