"""verl's row schema: what the trainer reads and the preprocessors write."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from data_prep.errors import DataError, excerpt
from data_prep.rows.fields import missing_column, optional_object, wrong_value
from data_prep.rows.ground_truth import find_ground_truth
from data_prep.rows.messages import Message, content_text, decoded_message, decoded_messages, standard_role
from data_prep.rows.reader import Record
from data_prep.rows.tools import Tool, parse_calls, parse_tools

# Whether anything reads the ground truth of a data source's rows. None stands for all.
ReadsTruth = Callable[[str], bool] | None


@dataclass(frozen=True)
class Row:
    """One prompt, and what the reward is told about it."""

    data_source: str
    prompt: list[dict[str, Any]] | str
    ground_truth: Any
    extra_info: dict[str, Any]
    where: str
    tools: list[Tool] | None = None
    # Where the ground truth was found.
    truth_column: str | None = None


def parse_row(
    record: Record,
    prompt_key: str = "prompt",
    extra_keys: Sequence[str] = (),
    ground_truth_key: str | None = None,
    tools_key: str | None = "tools",
    reads_truth: ReadsTruth = None,
) -> Row:
    """Check a record against the schema. It needs a prompt, and the `extra_keys` to copy into extra_info."""
    if prompt_key not in record.fields:
        raise missing_column(
            record,
            repr(prompt_key),
            "Set data.prompt_key to the prompt's column, or convert the file with a data_prep command.",
        )
    data_source = record.fields.get("data_source")
    if not isinstance(data_source, str | None):
        raise wrong_value(record.where, "data_source", data_source, "text")
    prompt = parse_prompt(record.fields[prompt_key], record.where, prompt_key, record.from_parquet)
    data_source = data_source or "unknown"
    is_read = reads_truth is None or reads_truth(data_source)
    truth_column, truth = find_ground_truth(record, ground_truth_key, prompt_key, extra_keys, is_read)
    tools = None
    if tools_key and (raw_tools := record.fields.get(tools_key)):
        tools = parse_tools(raw_tools, record.where, tools_key, record.from_parquet) or None
    return Row(
        data_source=data_source,
        prompt=prompt,
        ground_truth=truth,
        extra_info=_extra_info(record, extra_keys),
        where=record.where,
        tools=tools,
        truth_column=truth_column,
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
    """Build the columns of one row, as a preprocessor writes them."""
    return {
        "data_source": data_source,
        "prompt": prompt,
        "ability": ability,
        "reward_model": {"style": style, "ground_truth": ground_truth},
        "extra_info": extra_info,
    }


def _extra_info(record: Record, extra_keys: Sequence[str]) -> dict[str, Any]:
    extra_info = dict(optional_object(record, "extra_info"))
    for key in extra_keys:
        if key not in record.fields:
            raise missing_column(record, repr(key), "Add it, or take it out of data.extra_keys.")
        value, present = record.fields[key], extra_info.get(key)
        # Null is how parquet fills a gap, so it clashes with nothing.
        if present is None:
            extra_info[key] = value
        elif value is not None and (value != present or isinstance(value, bool) != isinstance(present, bool)):
            raise DataError(
                f"{record.where}: {key} is {excerpt(value)}, but extra_info.{key} is {excerpt(present)}. "
                "Rename one of them, or take the column out of data.extra_keys."
            )
    return extra_info


def parse_prompt(prompt: Any, where: str, field: str, from_parquet: bool = False) -> list[Message] | str:
    merged = from_parquet and not isinstance(prompt, str)
    prompt = decoded_messages(prompt, where, field)
    if isinstance(prompt, str) and prompt.strip():
        return prompt
    if not isinstance(prompt, list) or not prompt:
        raise wrong_value(where, field, prompt, "a list of messages or a text, and not empty")
    return [_parse_message(item, where, f"{field}[{index}]", merged) for index, item in enumerate(prompt)]


def _parse_message(message: Any, where: str, field: str, merged: bool) -> Message:
    merged = merged and not isinstance(message, str)
    message = decoded_message(message, where, field)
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
        parsed["tool_calls"] = parse_calls(parsed["tool_calls"], where, f"{field}.tool_calls", merged)
        if not parsed["tool_calls"]:
            del parsed["tool_calls"]
    parsed["role"] = standard_role(parsed.get("role"), where, f"{field}.role")
    parsed["content"] = content_text(parsed.get("content"), where, f"{field}.content")
    return parsed
