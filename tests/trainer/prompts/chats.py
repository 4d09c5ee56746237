"""Conversations, chat templates and tools to build prompts from."""

from functools import cache

import pytest

from data_prep.errors import DataError
from tests.tiny import tiny_tokenizer
from tests.trainer.test_config import loaded
from trainer.base.errors import UserError
from trainer.data.diagnostics import Diagnostics
from trainer.data.prompts import load_prompts, tokenise_prompts

OPENING = "<|turn|>assistant\n"
GENERATION = "{% if add_generation_prompt %}" + OPENING + "{% endif %}"
TOOLS = "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"


def says(role, content, **fields):
    return {"role": role, "content": content, **fields}


def template(text="{{ m.content }}", where="true", role="{{ m.role }}", start="", end=GENERATION):
    turn = f"<|turn|>{role}\n{text}</s>"
    return "<s>" + start + "{% for m in messages if " + where + " %}" + turn + "{% endfor %}" + end


def calling(arguments="{{ c.function.arguments | tojson }}"):
    calls = "{% for c in m.tool_calls %}[{{ c.function.name }} " + arguments + "]{% endfor %}"
    return template("{{ m.content }}{% if 'tool_calls' in m %}" + calls + "{% endif %}", start=TOOLS)


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def call(arguments, content=None):
    calls = [{"type": "function", "function": {"name": "weather", "arguments": arguments}}]
    return [ASK, says("assistant", content, tool_calls=calls), says("tool", "20 C")]


ASK, REPLY = says("user", "Hi there"), says("assistant", "Hello")
WEATHER = tool("weather", city={"type": "string"})
ADD = tool("add", a={"type": "integer", "description": "A term"})
DIALOGUE = (
    "{% for m in messages %}{% if m.role == 'user' %}User: {{ m.content }}\nAssistant: "
    "{% else %}{{ m.content }}\n{% endif %}{% endfor %}"
)


@cache
def usual_data():
    return loaded("data.max_prompt_length=2000").config.data


def refusal(pattern, line=1):
    return pytest.raises((UserError, DataError), match=rf"(line|row) {line}\b.*{pattern}")


def normalising(normalizer):
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizer
    return tokenizer


def prompts_of(files, data, renderer, diagnostics=None, row_limit=None, samples=-1, seed=0):
    """Load and tokenise rows, as the planner does."""
    diagnostics = diagnostics or Diagnostics()
    return tokenise_prompts(
        load_prompts(files, samples, data, seed, diagnostics), data, renderer, diagnostics, row_limit
    )
