import pytest
from transformers import PreTrainedModel

from tests.runs import Runner


@pytest.fixture
def train(tmp_path, model_folder, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("WANDB_PROJECT", "WANDB_NAME", "WANDB_DIR", "TENSORBOARD_DIR"):
        monkeypatch.delenv(name, raising=False)
    return Runner(tmp_path, model_folder(), capsys)


@pytest.fixture
def no_weights(monkeypatch):
    """For what must be known at start."""

    def refuse(*_, **__):
        pytest.fail("weights were loaded")

    monkeypatch.setattr(PreTrainedModel, "from_pretrained", refuse)
