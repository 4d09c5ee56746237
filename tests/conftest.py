import os
from functools import cache

import pytest
import torch
from transformers import PreTrainedModel

from tests.forked import RAY_WORKER, VLLM_REGISTRY, forking
from tests.local_ray import ray_environment
from tests.local_vllm import VLLM_ENVIRONMENT, VLLM_PRELOADED
from tests.runs import Runner
from tests.tiny import FAMILIES, save_tiny_model
from tests.tiny_types import save_model_of_type
from tests.tiny_vision import save_tiny_vision_model
from tests.workers.native_cases import BUILDS, build_name, built_for
from workers.native import library

# Nothing in the tests may report to a service.
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HF_HUB_DISABLE_TELEMETRY="1")

_START_FIRST = (
    "tests/trainer/test_several_workers.py",
    "tests/workers/test_compiling.py",
    "tests/workers/test_parallel.py",
    "tests/stack/",
)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """A slow file that came last would run alone."""
    items.sort(key=lambda item: not item.nodeid.startswith(_START_FIRST))


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def torch_kernels(monkeypatch):
    """As on a machine without a compiler."""
    monkeypatch.setattr(library, "kernels", lambda: library.Kernels(None, "a test asks for torch's"))


@pytest.fixture(params=["our kernels", "torch's kernels"])
def with_and_without_our_kernels(request):
    if request.param == "torch's kernels":
        request.getfixturevalue("torch_kernels")


@pytest.fixture(params=BUILDS, ids=build_name)
def native_build(request, monkeypatch):
    kind, threads = request.param
    monkeypatch.setattr(library, "kernels", lambda: built_for(kind))
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """Returns the folder of a tiny model of one of `FAMILIES`, or of a type. Tests must not write to it."""
    folders = {}

    def folder(family="llama"):
        if family not in folders:
            path = tmp_path_factory.mktemp(family)
            is_listed = family in FAMILIES
            folders[family] = (
                save_tiny_model(path, **FAMILIES[family]) if is_listed else save_model_of_type(path, family)
            )
        return folders[family]

    return folder


@pytest.fixture(scope="session")
def vision_folder(tmp_path_factory):
    """The same, for one of `VISION_FAMILIES`."""
    return cache(lambda family: save_tiny_vision_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def train(tmp_path, model_folder, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DRIVER_PID", str(os.getpid()))
    for name in ("WANDB_PROJECT", "WANDB_NAME", "WANDB_DIR", "TENSORBOARD_DIR"):
        monkeypatch.delenv(name, raising=False)
    # Only a power cut would show the difference. Runs in other processes still wait for the disk.
    monkeypatch.setattr(os, "fsync", lambda _: None)
    return Runner(tmp_path, model_folder(), capsys)


@pytest.fixture(scope="session")
def _shared_runs():
    return {}


@pytest.fixture
def shared_run(_shared_runs, train, tmp_path_factory, capsys):
    """Like `train`, but each list of overrides runs once a process. Tests must not write to the run.

    Call it before patching anything, since other tests get the same run.
    """

    def run(*overrides, validated=False):
        if (key := (overrides, validated)) not in _shared_runs:
            runner = Runner(tmp_path_factory.mktemp("shared"), train.model, capsys)
            _shared_runs[key] = (runner.validated if validated else runner)(*overrides)
        return _shared_runs[key]

    return run


@pytest.fixture
def no_weights(monkeypatch):
    """For what must be known at start."""

    def refuse(*_, **__):
        pytest.fail("weights were loaded")

    monkeypatch.setattr(PreTrainedModel, "from_pretrained", refuse)


def _cluster(tmp_path_factory, variables):
    with pytest.MonkeyPatch.context() as patch:
        # Always the same home, since Ray writes its token there only once a process.
        environment = os.environ | ray_environment(tmp_path_factory.getbasetemp() / "home") | variables
        forked = forking(environment, RAY_WORKER, VLLM_REGISTRY, "trainer.main_ppo")
        for name, value in forked.items() - os.environ.items():
            patch.setenv(name, value)
        ray = pytest.importorskip("ray")
        ray.init(address="local", num_cpus=4, include_dashboard=False, object_store_memory=200 * 2**20)
        yield ray
        assert ray.is_initialized()
        ray.shutdown()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """One that the runs did not start, as on a shared machine. It must outlive them."""
    yield from _cluster(tmp_path_factory, VLLM_ENVIRONMENT)


@pytest.fixture(scope="module")
def vllm_cluster(tmp_path_factory):
    """The same, with workers that have vLLM imported already. A file uses one or the other."""
    yield from _cluster(tmp_path_factory, VLLM_PRELOADED)
