"""A folder laid out as Mistral Small 3.2 is published. It needs the library that comes with vLLM."""

import base64
import json

import pytest
from safetensors.torch import load_file

from tests.tiny_wrapped import save_tiny_wrapped_model
from workers.model.files.loading import load_tokenizer

pytestmark = pytest.mark.stack

SPECIAL_TOKENS = 32
VOCABULARY = SPECIAL_TOKENS + 256
CHAT = [{"role": "system", "content": "Reply in JSON."}, {"role": "user", "content": "Où est Paris ?"}]


def tekken():
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    names = [*(token["token_str"] for token in Tekkenizer.DEPRECATED_SPECIAL_TOKENS), "[ARGS]", "[CALL_ID]"]
    sizes = {"default_vocab_size": VOCABULARY, "default_num_special_tokens": SPECIAL_TOKENS}
    return {
        "config": {"version": "v11", "pattern": r"\s*\S+|\s+", "num_vocab_tokens": 256, **sizes},
        "special_tokens": [{"rank": i, "token_str": n, "is_control": True} for i, n in enumerate(names)],
        "vocab": [
            {"rank": i, "token_bytes": base64.b64encode(bytes([i])).decode(), "token_str": None}
            for i in range(256)
        ],
    }


@pytest.fixture
def published(tmp_path):
    """It has neither transformers' tokenizer nor a processor, and holds the model in Mistral's format too."""
    folder, ids = tmp_path / "model", {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    save_tiny_wrapped_model(folder, "mistral3", vocab_size=VOCABULARY, **ids)
    for file in (*folder.glob("tokenizer*"), *folder.glob("chat_template*"), *folder.glob("preprocessor*")):
        file.unlink()
    (folder / "tekken.json").write_text(json.dumps(tekken()))
    (folder / "params.json").write_text("{}")
    (folder / "consolidated.safetensors").touch()
    return folder


def prompt_ids(folder):
    tokenizer = load_tokenizer(str(folder), False)
    assert tokenizer.eos_token_id == 2
    return tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]


def test_a_chat_gets_the_tokens_that_mistrals_library_gives_it(published):
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    theirs = MistralTokenizer.from_file(published / "tekken.json")
    assert prompt_ids(published) == theirs.encode_chat_completion(ChatCompletionRequest(messages=CHAT)).tokens


def test_it_trains_and_is_saved_whole(train, published):
    final = train(f"M.path={published}").folder / "final_model"
    assert load_file(final / "model.safetensors").keys() == load_file(published / "model.safetensors").keys()
    assert prompt_ids(final) == prompt_ids(published)
