"""A model behind a real vLLM server gets the responses and scores that it gets locally."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

import httpx
import pytest

from tests.evaluations import Evaluator
from tests.local_vllm import VLLM_ENVIRONMENT, VLLM_SHAPE
from tests.runs import chat_row, write_rows
from tests.tiny import save_tiny_model

pytestmark = pytest.mark.stack


@pytest.fixture
def model(tmp_path):
    return save_tiny_model(tmp_path / "model", **VLLM_SHAPE)


@pytest.fixture
def address(model, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", model]
    command += ["--host", "127.0.0.1", "--port", str(port), "--generation-config", "vllm"]
    command += ["--dtype", "float32", "--enforce-eager", "--max-model-len", "256"]
    environment, log = os.environ | VLLM_ENVIRONMENT | {"HF_HUB_OFFLINE": "1"}, tmp_path / "server.log"
    with log.open("w") as output:
        server = subprocess.Popen(
            command, env=environment, stdout=output, stderr=output, start_new_session=True
        )

    def wait():
        deadline = time.monotonic() + 400
        while server.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success:
                    return f"127.0.0.1:{port}"
            time.sleep(0.5)
        pytest.fail(f"vLLM did not start:\n{log.read_text()[-6000:]}")

    try:
        yield wait()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def test_a_served_model_scores_as_it_does_locally(train, capsys, model, address):
    rows = [*map(chat_row, range(3)), *(chat_row(i, prompt=f"Text {i}") for i in range(3, 6))]
    keys = [f"data.val_files={write_rows('mixed.jsonl', rows)}", f"M.path={model}", "FN.name=letters"]
    evaluate, served = Evaluator(train, capsys, *keys), f"eval.endpoint.url={address}"

    def texts_and_scores(result):
        # The two decoders part ways over bytes that are not UTF-8.
        return [
            (line["output"].encode("ascii", "ignore"), line["score"]) for line in result.dump(0, "samples")
        ]

    local = texts_and_scores(evaluate())
    assert texts_and_scores(evaluate(served)) == local and len(set(local)) > 2
    sampled = [served, "R.val_kwargs={do_sample: true, temperature: 1, top_k: 50, n: 3}"]
    first = texts_and_scores(evaluate(*sampled))
    assert first == texts_and_scores(evaluate(*sampled)) and len(set(first)) > 12
    assert "HTTP 404" in evaluate.refused(served, "eval.endpoint.model=another")
    assert "HTTP 400" in evaluate.refused(served, "data.max_response_length=300")
