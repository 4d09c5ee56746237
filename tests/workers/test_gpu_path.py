"""The branches that only a GPU takes, without one. Nothing here says what its kernels compute.

The meta device stands in for it. Its tensors have no values, so whatever would make the host wait for one
raises an error.
"""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.gpu.models import Bench, Cohort, random_batch
from benchmarks.gpu_check import FAMILIES
from workers.model.layers import attention_kernels, head
from workers.model.policy import Policy
from workers.packing import TokenBudget
from workers.rollout.engine import Request, SamplingParams
from workers.rollout.torch_engine import graphs
from workers.rollout.torch_engine.decoder import Capacity, Decoder, Row


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.on_the_host = [], []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.names.append(operation.name())
        if any(
            isinstance(leaf, torch.Tensor) and leaf.is_cpu for leaf in tree_leaves((args, kwargs, result))
        ):
            self.on_the_host.append(operation.name())
        return result


@pytest.fixture
def cohort(family, monkeypatch):
    model = Bench(torch.device("meta"), tiny=True).model(family, torch.bfloat16)
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda tensor: tensor.is_meta))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(attention_kernels, "flash_attn_kernel", lambda: None)
    monkeypatch.setattr(head, "as_one_kernel", lambda function: function)
    return Cohort(model, head_chunk=8)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_updates_passes_read_nothing_back(cohort, family, monkeypatch):
    class PassesEnded(Exception):
        pass

    def end(_):
        raise PassesEnded

    monkeypatch.setattr(Policy, "release_gathered_weights", end)
    cohort.policy.enable_gradient_checkpointing()
    batch = random_batch(256, [(23, [20, 1, 7]), (2, [12, 3])])
    with Operations() as seen, pytest.raises(PassesEnded):
        cohort.backward(batch, TokenBudget(sequences=2), entropy_coeff=0.1)
    assert all(master.grad.shape == master.shape for master in cohort.optimizer.masters)
    # torch's own kernel cannot cap the scores.
    assert any("attn_backward" in name or "attention_backward" in name for name in seen.names) == (
        family != "gemma2"
    )


@pytest.mark.parametrize("options", [{}, {"top_k": 5, "top_p": 0.9, "min_p": 0.1}, {"temperature": 0}])
@pytest.mark.parametrize("family", FAMILIES)
@torch.inference_mode()
def test_a_decode_step_touches_only_the_device_as_a_graph_requires(cohort, options):
    seen = Operations()

    def run(step, shape, times):
        with seen:
            step(shape)

    decoder = Decoder(cohort.policy, SamplingParams(2, 9, **options), frozenset([0]), Capacity(3, 2, 7))
    decoder._replayer = SimpleNamespace(run=run)
    decoder.prefill([Request([5] * 7, (0,)), Request([6] * 3, (1,))], [0, 1])
    decoder.admit([Row(0, 0, 0, 7), Row(0, 1, 0, 7), Row(1, 0, 1, 3)], torch.rand(3, 9, dtype=torch.float64))
    decoder.advance()
    assert any("bmm" in name for name in seen.names)
    assert seen.on_the_host == []


def test_each_step_runs_once_and_a_graph_is_captured_only_for_a_new_shape(monkeypatch):
    """Stand-ins for CUDA's graphs and streams, which prove our order of calls."""
    ran, captured, state = [], [], SimpleNamespace(stream="usual", graph=None)

    class Graph:
        def capture_begin(self, pool, capture_error_mode):
            assert state.stream == "capture"
            self._pool, state.graph = pool or object(), self
            captured.append(self)

        def capture_end(self):
            state.graph = None

        def pool(self):
            return self._pool

        def replay(self):
            ran.append((self.shape, state.stream))

    @contextmanager
    def on_stream(_):
        state.stream = "capture"
        yield
        state.stream = "usual"

    def step(shape):
        if state.graph:
            state.graph.shape = shape
        else:
            ran.append((shape, state.stream))

    stream = SimpleNamespace(wait_stream=lambda _: None)
    monkeypatch.setattr(graphs, "_capture_stream", lambda _: stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "stream", on_stream)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    replayer, calls = graphs.Replayer(), [("a", 1), ("a", 3), ("b", 2), ("a", 2)]
    for shape, times in calls:
        replayer.run(step, shape, times)
    assert ran == [(shape, "usual") for shape, times in calls for _ in range(times)]
    assert [graph.shape for graph in captured] == ["a", "b", "a"]
    assert len({graph.pool() for graph in captured}) == 1
