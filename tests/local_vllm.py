"""vLLM's CPU build for tests: on loopback only, and with no usage reports."""

import json
import os
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import httpx
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification

from tests.forked import VLLM_REGISTRY, fork_of, forking
from tests.startup.fork_server import SPAWNED
from tests.tiny import tiny_tokenizer

VLLM_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # Even in eager mode, vLLM would spend ten seconds on compiling its sampler.
    "TORCH_COMPILE_DISABLE": "1",
    "OMP_NUM_THREADS": "1",
}
_SERVERS = ("vllm.entrypoints.openai.api_server", "vllm.entrypoints.launchers.api_server.entry")
# For `forking`, which then has vLLM imported too. vLLM reads its logging's settings on import.
VLLM_PRELOADED = VLLM_ENVIRONMENT | {
    "FORK_SERVER_IMPORTS": (
        "vllm.entrypoints.launchers.api_server.entry vllm.entrypoints.llm vllm.model_executor.models.llama "
        "vllm.v1.worker.cpu_worker"
    ),
    "HF_HUB_OFFLINE": "1",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
}

# For `save_tiny_model`: the CPU kernels take no smaller head.
VLLM_SHAPE = {"hidden_size": 128, "head_dim": 32}
POLAR_SHAPE = VLLM_SHAPE | {
    "auto_class": AutoModelForSequenceClassification,
    "hidden_size": 64,
    "num_attention_heads": 2,
}


def save_as_polar(llama, folder):
    """The weights of a one-label Llama in the layout of POLAR's class, which computes the same function."""
    weights = load_file(llama / "model.safetensors")
    config = json.loads((llama / "config.json").read_text())
    for layer in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{layer}.self_attn"
        parts = [weights.pop(f"{prefix}.{part}_proj.weight") for part in "qkv"]
        by_head = [part.unflatten(0, (config["num_key_value_heads"], -1)) for part in parts]
        weights[f"{prefix}.wqkv.weight"] = torch.cat(by_head, dim=1).flatten(0, 1)
    names = {
        "embed_tokens": "tok_embeddings", "self_attn": "attention", "o_proj": "wo", "mlp": "feed_forward",
        "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3", "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm", "score": "v_head",
    }  # fmt: skip
    renamed = {".".join(names.get(word, word) for word in key.split(".")): weights[key] for key in weights}
    tiny_tokenizer().save_pretrained(folder)
    save_file(renamed, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"architectures": ["InternLM2ForRewardModel"]}))


@contextmanager
def vllm_server(command, log, variables, port=0):
    """Starts it, and yields a function that waits for its address."""
    with socket.create_server(("127.0.0.1", port)) as free:
        port = free.getsockname()[1]
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    command += ["--dtype", "float32", "--enforce-eager", "--max-model-len", "256"]
    environment = forking(os.environ | VLLM_PRELOADED, *_SERVERS, VLLM_REGISTRY, SPAWNED) | variables
    with log.open("w") as output:
        server = subprocess.Popen(
            command, env=environment, stdout=output, stderr=output, start_new_session=True
        )

    def address():
        deadline = time.monotonic() + 400
        while server.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success:
                    return f"127.0.0.1:{port}"
            time.sleep(0.5)
        pytest.fail(f"vLLM did not start:\n{log.read_text()[-6000:]}")

    try:
        yield address
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
        if fork := fork_of(server):
            # Its port is free only once it has ended.
            with suppress(ProcessLookupError, psutil.NoSuchProcess):
                os.killpg(fork, signal.SIGKILL)
                psutil.Process(fork).wait(60)
