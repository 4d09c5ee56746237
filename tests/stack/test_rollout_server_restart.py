"""A real vLLM server that is killed and started again."""

import shutil
import sys
from contextlib import ExitStack, closing

import pytest
import torch

from tests.engine_probe import generate
from tests.local_vllm import VLLM_SHAPE, vllm_server
from tests.obvious import plain_model
from tests.tiny import save_tiny_model
from trainer.rollout.groups import GroupRequest
from workers.requests import SamplingParams
from workers.rollout.server import Server, ServerEngine, ServerSettings

pytestmark = pytest.mark.stack

PROMPT = [5, 6, 7]


def test_a_restarted_server_samples_with_the_trained_weights(tmp_path):
    served = save_tiny_model(tmp_path / "served", **VLLM_SHAPE)
    save_tiny_model(trained := tmp_path / "trained", initializer_range=0.3, **VLLM_SHAPE)
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", served]
    command += ["--logprobs-mode", "processed_logprobs"]
    warnings = []

    def serving(port=0):
        return vllm_server(command, tmp_path / "server.log", {"VLLM_SERVER_DEV_MODE": "1"}, port)

    def sample():
        return generate(engine, [GroupRequest(PROMPT, (1,))], SamplingParams(1, 8))[0].responses[0]

    with ExitStack() as stack:
        with serving() as wait:
            # float32, so that the server's precision is read too.
            settings = ServerSettings(wait(), 2, 16, torch.float32, 300, 300, 600)
            server = stack.enter_context(closing(Server(settings, warnings.append)))
            engine = ServerEngine(
                server,
                frozenset(),
                tmp_path / "staged",
                lambda to: shutil.copy(trained / "model.safetensors", to),
            )
            engine.sync_weights(1)
            before = sample()
        with serving(int(settings.url.rpartition(":")[2])):
            after = sample()

    logits = plain_model(str(trained))(torch.tensor([PROMPT + after.token_ids])).logits[
        0, len(PROMPT) - 1 : -1
    ]
    expected = logits.log_softmax(-1)[range(8), after.token_ids]
    assert after.token_ids == before.token_ids
    assert after.logprobs == pytest.approx(expected.tolist(), abs=1e-3)
    assert "Waiting" in warnings[0] and "lost the trained weights" in warnings[1]
