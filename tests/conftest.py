import os

import pytest
import torch

from tests.tiny import FAMILIES, save_tiny_model

# Nothing in the tests may report to a service.
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HF_HUB_DISABLE_TELEMETRY="1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """Gives the folder of a tiny model of one of `FAMILIES`. Tests must not write to it."""
    folders = {}

    def folder(family="llama"):
        if family not in folders:
            folders[family] = save_tiny_model(tmp_path_factory.mktemp(family), **FAMILIES[family])
        return folders[family]

    return folder
