"""A model behind a real vLLM server gets the responses and scores that it gets locally."""

import sys

import pytest

from tests.evaluations import Evaluator
from tests.local_vllm import VLLM_SHAPE, vllm_server
from tests.runs import chat_row, write_rows
from tests.tiny import save_tiny_model

pytestmark = pytest.mark.stack


@pytest.fixture
def model(tmp_path):
    return save_tiny_model(tmp_path / "model", **VLLM_SHAPE)


@pytest.fixture
def address(model, tmp_path):
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", model]
    # As published models have them. vLLM takes these for the fields that a request leaves out.
    command += ["--override-generation-config", '{"top_k": 1, "min_p": 0.9, "repetition_penalty": 5.0}']
    with vllm_server(command, tmp_path / "server.log", {}) as wait:
        yield wait()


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
    sampled = [served, "R.val_kwargs={do_sample: true, temperature: 1, n: 3}"]
    first = texts_and_scores(evaluate(*sampled))
    assert first == texts_and_scores(evaluate(*sampled)) and len(set(first)) > 12
    assert "HTTP 404" in evaluate.refused(served, "eval.endpoint.model=another")
    assert "HTTP 400" in evaluate.refused(served, "data.max_response_length=300")
