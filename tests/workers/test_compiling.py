"""Compiled layers equal plain transformers, and are compiled once for all lengths."""

import pytest
import torch
from torch._dynamo.utils import counters

from tests.obvious import plain_model, random_groups
from tests.workers.test_policy import assert_same, ours, theirs
from workers.errors import WorkerError
from workers.model.layers import head
from workers.model.layers.compiling import as_one_kernel, compile_blocks
from workers.model.policy import Policy

# The first pack is as long as there are heads.
PACKS = [[(2, [3])], [(11, [7, 1, 12, 2]), (4, [8])], [(70, [40, 9])], [(3, [4])], [(200, [5] * 8)]]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    counters.clear()
    as_one_kernel.cache_clear()


def assert_exact_and_compiled_once(folder, device, checkpointing):
    policy, graphs = Policy.load(folder, torch.float32, device, False), []
    compile_blocks(policy.blocks())
    if checkpointing:
        policy.enable_gradient_checkpointing()
    for groups in map(random_groups, PACKS):
        policy.zero_grad()
        assert_same(ours(policy, groups), theirs(plain_model(folder, device), groups))
        graphs.append(counters["stats"]["unique_graphs"])
    assert graphs[0] > 0 and set(graphs) == {graphs[0]}


@pytest.mark.stack
def test_the_generated_code(model_folder, device):
    assert_exact_and_compiled_once(model_folder("qwen3"), device, checkpointing=True)


@pytest.fixture
def no_compiler(monkeypatch):
    def backend(*_):
        raise OSError("no g++")

    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda *given, **options: real(*given, backend=backend, **options))


def test_a_missing_compiler_is_explained(model_folder, no_compiler):
    policy = Policy.load(model_folder(), torch.float32, torch.device("cpu"), False)
    compile_blocks(policy.blocks())
    with pytest.raises(WorkerError, match=r"no g\+\+[\s\S]*use_torch_compile=false"):
        ours(policy, random_groups(PACKS[0]))


def graphs_of_an_exact_head(folder, monkeypatch):
    """The kernels that a GPU gets, made for this CPU."""
    monkeypatch.setattr(head, "_is_fused", lambda _: True)
    policy, graphs = Policy.load(folder, torch.float32, torch.device("cpu"), False), []
    for groups in map(random_groups, ([(3, [7, 6])], [(11, [9, 10])], [(2, [4])])):
        policy.zero_grad()
        assert_same(ours(policy, groups), theirs(plain_model(folder), groups))
        graphs.append(counters["stats"]["unique_graphs"])
    return graphs


@pytest.mark.stack
def test_the_fused_head(model_folder, monkeypatch):
    first, *later = graphs_of_an_exact_head(model_folder("gemma2"), monkeypatch)
    assert first >= 2 and later == [first, first]


def test_without_a_compiler_the_head_says_so_and_goes_on(model_folder, monkeypatch, no_compiler):
    with pytest.warns(UserWarning, match="runs unfused"):
        graphs_of_an_exact_head(model_folder(), monkeypatch)
