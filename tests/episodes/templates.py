"""Real chat templates. Two come with their tokenizers, and the others from TRL's package."""

import re
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from reward.records import DataRow
from tests.tiny import tiny_tokenizer
from trainer.data.chat_template import AS_FINISHED
from trainer.data.rendering import Renderer
from trainer.episodes.chat_format import ChatFormat
from trainer.episodes.conversation import Conversation

_ON_HUB = {"granite": "ibm-granite/granite-4.0-350m", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
# The tokens on which each model stops, and its format of calls.
_MODELS = {
    "granite": ("<|end_of_text|>", "hermes"),
    "smollm2": ("<|im_end|>", "hermes"),
    "qwen2_5": ("<|im_end|> <|endoftext|>", "hermes"),
    "qwen3": ("<|im_end|> <|endoftext|>", "hermes"),
    "qwen3_coder": ("<|im_end|>", "qwen3_coder"),
    "qwen3_5_think": ("<|im_end|>", "qwen3_coder"),
    "nemotron_3_nano": ("<|im_end|>", "qwen3_coder"),
    "glm4moe": ("<|user|> <|observation|>", "glm"),
    "gptoss": ("<|return|> <|call|>", "gpt-oss"),
    "llama3_1": ("<|eot_id|>", "hermes"),
    "cohere2": ("<|END_OF_TURN_TOKEN|>", "hermes"),
    "gemma3": ("<end_of_turn>", "hermes"),
    "phi3_5": ("<|end|> <|endoftext|>", "hermes"),
}
_SPECIAL = re.compile(r"<\|\w+\|>|<\w+_of_turn>")
_TAG = re.compile(r"</?(?:think|tool_call|tool_response)>")

_PARAMETERS = {
    "a": {"type": "integer", "description": "One."},
    "b": {"type": "string", "description": "Two."},
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "join",
            "description": "Joins two things.",
            "parameters": {"type": "object", "properties": _PARAMETERS, "required": ["a", "b"]},
        },
    }
]
QUESTION = [{"role": "user", "content": "What is it?"}]


def cases(*names):
    return [pytest.param(name, marks=[pytest.mark.hub] if name in _ON_HUB else []) for name in names]


@dataclass
class Model:
    renderer: Renderer
    end_ids: list[int]
    chat_format: ChatFormat

    def ids(self, text):
        return self.renderer.tokenise([text])[0]

    def text(self, token_ids):
        return self.renderer.tokenizer.decode(list(token_ids))

    def conversation(self, tools=None, prompt=QUESTION):
        row = DataRow("toy", prompt, None, {}, "row 1", tools)
        return Conversation(self.chat_format, self.renderer.encode([row])[0], row)

    def written(self, messages, reply, tools=None):
        """What the model writes for that reply, with its end token."""
        before = self.renderer.render(messages, tools)
        whole = self.renderer.render([*messages, reply], tools, **AS_FINISHED)
        assert whole.startswith(before)
        token_ids = self.ids(whole[len(before) :])
        ends = [place for place, token in enumerate(token_ids) if token in self.end_ids]
        # GLM stops on the token that opens the next message.
        return token_ids[: ends[0] + 1] if ends else [*token_ids, self.end_ids["tool_calls" in reply]]


@cache
def model(name, call_format=None):
    ends, usual_format = _MODELS[name]
    if name in _ON_HUB:
        tokenizer = AutoTokenizer.from_pretrained(_ON_HUB[name])
    else:
        folder = Path(find_spec("trl").origin).parent / "chat_templates"
        tokenizer = tiny_tokenizer(source := (folder / f"{name}.jinja").read_text(), adds_bos=False)
        tokenizer.add_tokens(sorted({*_SPECIAL.findall(source), *ends.split()}), special_tokens=True)
        tokenizer.add_tokens(sorted(set(_TAG.findall(source))))
    renderer, end_ids = Renderer(tokenizer, {}), tokenizer.convert_tokens_to_ids(ends.split())
    return Model(renderer, end_ids, ChatFormat(renderer, end_ids, call_format or usual_format))
