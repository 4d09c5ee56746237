"""The branches that only a GPU takes, without one. Nothing here says what its kernels compute.

The meta device stands in for it. Its tensors have no values, so whatever would make the host wait for one
raises an error.
"""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM

from tests.obvious import random_groups
from tests.tiny import FAMILIES, tiny_config
from tests.tiny_types import config_of_type
from trainer.algorithms.aggregation import Totals
from trainer.algorithms.objective import Objective
from trainer.algorithms.policy_losses import Clipping
from workers.model.layers import attention_kernels, head
from workers.model.policy import Policy
from workers.packing import TokenBudget
from workers.records import Batch
from workers.requests import Request, SamplingParams, TokenPrompt
from workers.rollout.torch_engine import graphs
from workers.rollout.torch_engine.decoder import Capacity, Decoder, Row
from workers.settings import HeadSettings, OptimizerSettings
from workers.training.learner import Learner
from workers.training.optimizer import Optimizer

each_family = pytest.mark.parametrize(
    "family",
    [
        "qwen3",
        "llama",
        "mistral",
        "gemma2",
        "qwen3_moe",
        "gpt_oss",
        "qwen3_5_text",
        "falcon_h1",
        "gemma4_text",
    ],
)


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
def learner(family, monkeypatch):
    """In bfloat16 with float32 master weights, as a run on a GPU has it."""
    config = tiny_config(**FAMILIES[family]) if family in FAMILIES else config_of_type(family)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda tensor: tensor.is_meta))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(attention_kernels, "flash_attn_kernel", lambda: None)
    monkeypatch.setattr(head, "as_one_kernel", lambda function: function)
    policy, settings = Policy(model), OptimizerSettings((0.9, 0.999), 1e-8, 0.01, 1.0)
    optimizer = Optimizer(policy, settings, torch.bfloat16)
    return Learner(policy, optimizer, TokenBudget(sequences=2), HeadSettings(1.0, 8))


@each_family
def test_an_updates_passes_read_nothing_back(learner, family, monkeypatch):
    class PassesEnded(Exception):
        pass

    def end(_):
        raise PassesEnded

    monkeypatch.setattr(Policy, "release_gathered_weights", end)
    learner.policy.enable_gradient_checkpointing()
    batch = Batch.of(random_groups([(23, [20, 1, 7]), (2, [12, 3])]))
    batch = replace(batch, advantages=torch.ones(len(batch.loss_mask)))
    loss = partial(Objective(Clipping(0.2, 0.2, 3.0), "token-mean", 0.1), Totals.of(batch, 20))
    with Operations() as seen, pytest.raises(PassesEnded):
        learner.backward(batch, loss)
    assert all(master.grad.shape == master.shape for master in learner.optimizer.masters)
    # torch's own kernel cannot cap the scores.
    assert any("attn_backward" in name or "attention_backward" in name for name in seen.names) == (
        family != "gemma2"
    )


@pytest.mark.parametrize("options", [{}, {"top_k": 5, "top_p": 0.9, "min_p": 0.1}, {"temperature": 0}])
@each_family
@torch.inference_mode()
def test_a_decode_step_touches_only_the_device_as_a_graph_requires(learner, options):
    seen = Operations()

    def run(step, shape, times):
        with seen:
            step(shape)

    sampling, prompts = SamplingParams(2, 9, **options), [TokenPrompt(0, [5] * 7), TokenPrompt(1, [6] * 3)]
    decoder = Decoder(learner.policy, sampling, frozenset([0]), Capacity(3, 2, 7))
    decoder._replayer = SimpleNamespace(run=run)
    decoder.prefill(prompts, [0, 1])
    requests = [Request(i, prompts[slot], (i,), sampling) for i, slot in enumerate((0, 0, 1))]
    decoder.admit([Row(request, request.prompt.id, len(request.prompt.token_ids)) for request in requests])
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
