"""The Berkeley Function Calling Leaderboard's single calls, as requests for the arguments in JSON."""

import math
from collections import Counter
from contextlib import closing, suppress
from itertools import product
from pathlib import Path
from typing import Any

from data_prep.convert.prompts import as_chat
from data_prep.convert.sources import Part, Source
from data_prep.convert.splitting import Conversation
from data_prep.errors import DataError, excerpt, printable
from data_prep.json_tasks.json_rows import json_conversation, object_text, schema_text
from data_prep.json_tasks.json_schemas import answer_violation
from data_prep.rows.fields import structure, wrong_value
from data_prep.rows.reader import Record, read_records

_MAX_ANSWERS = 1000
_TYPES = {"dict": "object", "float": "number", "tuple": "array"}
# Among an argument's accepted values, this one means that it may be left out.
_OMITTED = ""


class _TooManyAnswers(Exception):
    pass


def is_question(record: Record) -> bool:
    return record.fields.get("function") is not None and "question" in record.fields


def take_answers(source: Source, answers_path: str | None) -> tuple[Source, dict[str, Record]]:
    """Return the source without its answer files, and the rows of those or of `answers_path`, by id."""
    answer_parts = [part for part in source.train + source.test + source.unused if _holds_answers(part.path)]
    train, test, unused = (
        [part for part in parts if part not in answer_parts]
        for parts in (source.train, source.test, source.unused)
    )
    if not train:
        raise DataError(
            f"{answer_parts[0].name} holds BFCL answers. Pass it as --answers_path, "
            "and the questions as --local_dataset_path."
        )
    answers: dict[str, Record] = {}
    for part in answer_parts if answers_path is None else [Part(answers_path, read_records(answers_path))]:
        print(printable(f"Answers from {part.name}"), flush=True)
        for record in part.records:
            earlier = answers.setdefault(_id(record), record)
            if earlier.fields != record.fields:
                raise DataError(
                    f"{record.where}: its id is also that of {earlier.where}. Remove one of them."
                )
    return Source(train, test, unused), answers


def convert_question(
    record: Record, answers: dict[str, Record], dropped: Counter[str]
) -> Conversation | None:
    turns, functions = _list_field(record, "question"), _list_field(record, "function")
    if len(turns) > 1 or len(functions) > 1:
        dropped["questions with several turns or functions"] += 1
        return None
    chat = as_chat(turns[0], record.where, "question[0]", dropped)
    if chat is None:
        return None
    function = functions[0]
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise wrong_value(record.where, "function[0]", function, "an object with a name and parameters")
    field = "function[0].parameters"
    parameters = _standard_schema(structure(function.get("parameters"), record.where, field))
    schema = schema_text(parameters, record.where, field)
    accepted = _accepted_answers(answers.get(_id(record)), schema, dropped) if answers else []
    if accepted is None:
        return None
    task = f"Give the arguments for calling {function['name']}. {function.get('description') or ''}".strip()
    return json_conversation(record, chat, schema, accepted, task)


def _holds_answers(path: Path | None) -> bool:
    # A pipe can be read only once.
    if path is None or not path.is_file():
        return False
    # A broken file is reported when its turn comes, if it is to be read at all.
    with suppress(DataError), closing(read_records(path)) as records:
        return next(records).fields.keys() == {"id", "ground_truth"}
    return False


def _id(record: Record) -> str:
    if record.fields.get("id") is None:
        raise wrong_value(record.where, "id", None, "the id that joins a question to its answers")
    return str(record.fields["id"])


def _list_field(record: Record, column: str) -> list[Any]:
    value = structure(record.fields.get(column), record.where, column)
    if not isinstance(value, list) or not value:
        raise wrong_value(record.where, column, value, "a list that is not empty")
    return value


def _standard_schema(schema: Any) -> Any:
    """Replace Python's type names with JSON Schema's."""
    if not isinstance(schema, dict):
        return schema
    standard = dict(schema)
    if schema.get("type") == "any":
        del standard["type"]
    elif isinstance(schema.get("type"), str):
        standard["type"] = _TYPES.get(schema["type"], schema["type"])
    if "items" in schema:
        standard["items"] = _standard_schema(schema["items"])
    if isinstance(schema.get("properties"), dict):
        standard["properties"] = {key: _standard_schema(part) for key, part in schema["properties"].items()}
    return standard


def _accepted_answers(record: Record | None, schema: str, dropped: Counter[str]) -> list[str] | None:
    """Return every accepted set of arguments as JSON text, or None if the question is dropped."""
    if record is None:
        dropped["questions with no row in the answers"] += 1
        return None
    calls = _list_field(record, "ground_truth")
    if len(calls) > 1:
        dropped["questions that need several calls"] += 1
        return None
    if not isinstance(calls[0], dict) or len(calls[0]) != 1:
        raise wrong_value(record.where, "ground_truth[0]", calls[0], "like {function: {argument: [values]}}")
    [arguments] = calls[0].values()
    try:
        accepted = [answer for answer in _expand(arguments, record.where) if answer]
    except _TooManyAnswers:
        dropped[f"questions with over {_MAX_ANSWERS:,} accepted answers"] += 1
        return None
    texts = (object_text(answer, record.where, "ground_truth[0]") for answer in accepted)
    valid = [text for text in texts if answer_violation(text, schema) is None]
    if not valid:
        dropped["questions with no answer that has arguments and follows the schema"] += 1
        return None
    return valid


def _expand(value: Any, where: str) -> list[Any]:
    """List every value that this stands for. At any depth, each key of an object lists its options."""
    if isinstance(value, list):
        return [list(items) for items in _combinations([_expand(item, where) for item in value])]
    if not isinstance(value, dict):
        return [value]
    choices = []
    for key, options in value.items():
        if not isinstance(options, list):
            raise wrong_value(where, f"ground_truth's {excerpt(key)}", options, "a list of accepted values")
        choices.append([item for option in options for item in _expand(option, where)])
    return [
        {key: item for key, item in zip(value, items, strict=True) if item != _OMITTED}
        for items in _combinations(choices)
    ]


def _combinations(choices: list[list[Any]]) -> list[tuple[Any, ...]]:
    if math.prod(map(len, choices)) > _MAX_ANSWERS:
        raise _TooManyAnswers
    return list(product(*choices))
