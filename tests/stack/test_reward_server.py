"""Remote scores from real vLLM servers equal those of plain transformers.

A vLLM server runs one pooling task, so the classifier and POLAR each have their own.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing, contextmanager, suppress

import httpx
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification

from reward.errors import RewardError
from reward.model import ModelReward
from reward.polar import PolarReward
from reward.polar_input import PolarSettings
from reward.records import Answer, Question
from tests.cases import ROOT
from tests.local_vllm import VLLM_ENVIRONMENT, VLLM_SHAPE
from tests.reward_server import remote
from tests.tiny import EOS, save_tiny_model, tiny_tokenizer

pytestmark = pytest.mark.stack

QUESTION = Question("chat", [{"role": "user", "content": "Name a fruit."}], "A pear.", {}, "row 1")
ANSWERS = [Answer(QUESTION, text, text) for text in ("A pear.", "", "梨 " * 20, "No.", "An apple, I think.")]
SHAPE = {"auto_class": AutoModelForSequenceClassification, "num_attention_heads": 2, **VLLM_SHAPE}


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
def vllm_server(folder):
    """Starts it, and gives a function that waits for its address."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # The recipe's flags suit any pooling model.
    command = ["bash", ROOT / "recipes" / "serve_polar.sh"]
    command += ["--dtype", "float32", "--enforce-eager", "--max-model-len", "256"]
    environment = os.environ | VLLM_ENVIRONMENT | {"TORCH_COMPILE_DISABLE": "1", "HF_HUB_OFFLINE": "1"}
    environment |= {"PYTHON": sys.executable, "SERVER_TYPE": "vllm", "REWARD_MODEL_PATH": str(folder)}
    environment |= {"SERVER_HOST": "127.0.0.1", "SERVER_PORT": str(port), "REWARD_TP": "1"}
    log = folder.with_suffix(".log")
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


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reward_models")
    # Its template ends with its padding token, where transformers and vLLM would read different positions.
    save_tiny_model(folder / "classifier", num_labels=3, pad_token_id=EOS, **SHAPE)
    save_tiny_model(folder / "llama", num_labels=1, **SHAPE)
    save_as_polar(folder / "llama", folder / "polar")
    return folder


@pytest.fixture(scope="module")
def servers(folder):
    with ExitStack() as stack:
        starting = {name: stack.enter_context(vllm_server(folder / name)) for name in ("classifier", "polar")}
        yield {name: address() for name, address in starting.items()}


def standalone(folder, texts, label, add_special_tokens):
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), tiny_tokenizer()
    inputs = [tokenizer.encode(text, add_special_tokens=add_special_tokens) for text in texts]
    return [model(torch.tensor([ids])).logits[0, label].item() for ids in inputs]


def classifier(address, label=0, **settings):
    server = remote(address, "vllm", batch_size=2, **settings)
    return closing(
        ModelReward(tiny_tokenizer(), server, name="tiny", max_length=None, label=label, pad_token_id=EOS)
    )


@pytest.mark.parametrize("label", [0, 2])
def test_a_classifier_gives_its_raw_logit(folder, servers, label):
    chats = [f"<s><|turn|>user\nName a fruit.</s><|turn|>assistant\n{answer.text}</s>" for answer in ANSWERS]
    with classifier(servers["classifier"], label) as reward:
        reward.check([QUESTION])
        values = [score.value for score in reward.score(ANSWERS)]
    assert values == pytest.approx(standalone(folder / "classifier", chats, label, False), abs=1e-4)


def test_polar_gives_the_raw_value_of_its_last_token(folder, servers):
    lead = "Name a fruit.\n"
    texts = [f"{lead}A pear.<|reward|>{lead}{answer.text}[UNUSED_TOKEN_130]" for answer in ANSWERS]
    settings = PolarSettings(256, 100, "right", "sft", strip_think=False, score_transform="none")
    server = remote(f"http://{servers['polar']}/pooling", "vllm", batch_size=2)
    with closing(PolarReward(tiny_tokenizer(), server, settings, name="tiny", sanity_check=False)) as reward:
        reward.check([QUESTION])
        values = [score.value for score in reward.score(ANSWERS)]
    assert values == pytest.approx(standalone(folder / "llama", texts, 0, True), abs=1e-4)

    # The reason that our request has one field more than that of POLAR's own client.
    plain = httpx.post(server.url, json={"input": texts}, trust_env=False, timeout=60).json()
    squashed = [item["data"][-1][0] for item in plain["data"]]
    assert squashed == pytest.approx(torch.tensor(values).sigmoid().tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("server", "settings", "message"),
    [
        ("classifier", {"label": None}, r"3 labels.*reward\.reward_model\.label"),
        ("classifier", {"model": "absent"}, "HTTP 404.*absent"),
        ("polar", {}, r"HTTP 404.*reward\.remote\.url"),
    ],
)
def test_the_probe_finds_a_wrong_setup(servers, server, settings, message):
    with classifier(servers[server], **settings) as reward, pytest.raises(RewardError, match=message):
        reward.check([QUESTION])


def test_an_input_that_the_server_refuses_is_a_failure(servers):
    with classifier(servers["classifier"]) as reward:
        (failure,) = reward.score([Answer(QUESTION, "a" * 300, "a" * 300)])
    assert "row 1: it answered HTTP 400" in failure.message
