"""verl's row schema: what the trainer reads and the preprocessors write."""

import re
from dataclasses import dataclass
from typing import Any

from data_prep.errors import DataError
from data_prep.fields import missing_column, structure, wrong_value
from data_prep.messages import Message, content_text, standard_role
from data_prep.reader import Record

# Narrow enough to leave alone a plain prompt that happens to open with a bracket or with other JSON.
_OPENS_OBJECT_LIST = re.compile(r"\s*\[\s*\{")
_MESSAGE_KEY = re.compile(r"""["'](role|from)["']\s*:\s*["'](system|user|human|assistant|gpt)["']""", re.I)


@dataclass(frozen=True)
class Row:
    """One prompt, and what the reward is told about it."""

    data_source: str
    prompt: list[dict[str, Any]] | str
    ground_truth: Any
    extra_info: dict[str, Any]
    where: str


def parse_row(record: Record, prompt_key: str = "prompt") -> Row:
    """Check a record against the schema. Only the prompt is required."""
    if prompt_key not in record.fields:
        raise missing_column(
            record,
            repr(prompt_key),
            "Set data.prompt_key to the prompt's column, or convert the file with a data_prep command.",
        )
    data_source = record.fields.get("data_source")
    if not isinstance(data_source, str | None):
        raise wrong_value(record.where, "data_source", data_source, "text")
    return Row(
        data_source=data_source or "unknown",
        prompt=_parse_prompt(record.fields[prompt_key], record.where, prompt_key),
        ground_truth=_optional_object(record, "reward_model").get("ground_truth"),
        extra_info=_optional_object(record, "extra_info"),
        where=record.where,
    )


def row_fields(
    *,
    data_source: str,
    prompt: list[Message],
    ability: str,
    style: str,
    ground_truth: Any,
    extra_info: dict[str, Any],
) -> dict[str, Any]:
    """The columns of one row, as a preprocessor writes them."""
    return {
        "data_source": data_source,
        "prompt": prompt,
        "ability": ability,
        "reward_model": {"style": style, "ground_truth": ground_truth},
        "extra_info": extra_info,
    }


def _optional_object(record: Record, column: str) -> dict[str, Any]:
    value = structure(record.fields.get(column), record.where, column)
    if not isinstance(value, dict | None):
        raise wrong_value(record.where, column, value, "an object with named fields")
    return value or {}


def _parse_prompt(prompt: Any, where: str, field: str) -> list[Message] | str:
    if isinstance(prompt, str) and _OPENS_OBJECT_LIST.match(prompt) and _MESSAGE_KEY.search(prompt):
        prompt = structure(prompt, where, field)
    if isinstance(prompt, str) and prompt.strip():
        return prompt
    if not isinstance(prompt, list) or not prompt:
        raise wrong_value(where, field, prompt, "a list of messages or a text, and not empty")
    return [_parse_message(message, where, f"{field}[{index}]") for index, message in enumerate(prompt)]


def _parse_message(message: Any, where: str, field: str) -> Message:
    if not isinstance(message, dict):
        raise wrong_value(where, field, message, 'a message like {"role": "user", "content": "..."}')
    # Parquet gives every message the keys of all the others, and templates test whether a key is there.
    parsed = {key: value for key, value in message.items() if value is not None}
    if "from" in parsed and "role" not in parsed:
        raise DataError(
            f"{where}: {field} has 'from' in place of 'role'. "
            "Convert ShareGPT files with python -m data_prep.sharegpt."
        )
    if "tool_calls" in parsed:
        parsed.setdefault("content", "")
    parsed["role"] = standard_role(parsed.get("role"), where, f"{field}.role")
    parsed["content"] = content_text(parsed.get("content"), where, f"{field}.content")
    return parsed
