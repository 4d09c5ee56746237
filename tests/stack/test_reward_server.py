"""Remote scores from real vLLM servers equal those of plain transformers.

A vLLM server runs one pooling task, so the classifier and POLAR each have their own.
"""

import sys
from contextlib import ExitStack, closing
from functools import partial

import httpx
import pytest
import torch
from transformers import AutoModelForSequenceClassification

from reward.errors import RewardError
from reward.models.classifier import ModelReward
from reward.models.polar import PolarReward
from reward.models.polar_input import PolarSettings
from reward.records import DataRow, Sample
from tests.cases import ROOT
from tests.local_vllm import POLAR_SHAPE, save_as_polar, vllm_server
from tests.reward_server import remote
from tests.tiny import EOS, save_tiny_model, tiny_tokenizer
from workers.reward_model.config import without_padding

pytestmark = pytest.mark.stack

QUESTION = DataRow("chat", [{"role": "user", "content": "Name a fruit."}], "A pear.", {}, "row 1")
ANSWERS = [Sample(QUESTION, text, text) for text in ("A pear.", "", "梨 " * 20, "No.", "An apple, I think.")]


def pooling_server(folder):
    # The recipe's flags suit any pooling model.
    variables = {
        "PYTHON": sys.executable,
        "SERVER_TYPE": "vllm",
        "REWARD_MODEL_PATH": str(folder),
        "REWARD_TP": "1",
    }
    return vllm_server(["bash", ROOT / "recipes" / "serve_polar.sh"], folder.with_suffix(".log"), variables)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reward_models")
    # Its template ends with its padding token, where transformers and vLLM would read different positions.
    save_tiny_model(folder / "classifier", num_labels=3, pad_token_id=EOS, **POLAR_SHAPE)
    save_tiny_model(folder / "llama", num_labels=1, **POLAR_SHAPE)
    save_as_polar(folder / "llama", folder / "polar")
    return folder


@pytest.fixture(scope="module")
def servers(folder):
    with ExitStack() as stack:
        starting = {
            name: stack.enter_context(pooling_server(folder / name)) for name in ("classifier", "polar")
        }
        yield {name: address() for name, address in starting.items()}


def standalone(folder, texts, label, add_special_tokens):
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), tiny_tokenizer()
    inputs = [tokenizer.encode(text, add_special_tokens=add_special_tokens) for text in texts]
    return [model(torch.tensor([ids])).logits[0, label].item() for ids in inputs]


def classifier(address, label=0, **settings):
    server = remote(address, "vllm", batch_size=2, **settings)
    return closing(
        ModelReward(
            tiny_tokenizer(),
            server,
            name="tiny",
            max_length=None,
            label=label,
            up_to_scored_token=partial(without_padding, pad_id=EOS),
        )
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
        (failure,) = reward.score([Sample(QUESTION, "a" * 300, "a" * 300)])
    assert "row 1: it answered HTTP 400" in failure.message
