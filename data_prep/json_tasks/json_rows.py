"""A user's rows of prompt, schema and answer, as rows for the JSON rules."""

import json
from collections import Counter
from typing import Any

from data_prep.convert.prompts import contents, read_prompt, with_request
from data_prep.convert.splitting import Conversation
from data_prep.errors import DataError
from data_prep.json_tasks.json_schemas import answer_violation, schema_error
from data_prep.rows.fields import first_filled, missing_column, optional_text, structure, wrong_value
from data_prep.rows.messages import Message
from data_prep.rows.reader import Record
from data_prep.rows.schema import row_fields

DATA_SOURCE = "json_output"

_PROMPT_COLUMNS = ("prompt", "question", "messages", "responses_create_params.input")
_SCHEMA_COLUMNS = ("schema", "json_schema", "schema_str", "extra_info.schema")
_ANSWER_COLUMNS = ("answer", "ground_truth", "reward_model.ground_truth")


def convert_row(record: Record, dropped: Counter[str]) -> Conversation | None:
    chat = read_prompt(record, _PROMPT_COLUMNS, dropped)
    if chat is None:
        return None
    if not any(path.partition(".")[0] in record.fields for path in (*_SCHEMA_COLUMNS, *_ANSWER_COLUMNS)):
        raise missing_column(record, "'schema' or 'answer'", "Add one of them, or both.")
    schema_column, schema = first_filled(record, _SCHEMA_COLUMNS)
    answer_column, answer = first_filled(record, _ANSWER_COLUMNS)
    if schema is None and answer is None:
        dropped["rows with neither a schema nor an answer"] += 1
        return None
    schema = None if schema is None else schema_text(schema, record.where, schema_column)
    answers = [] if answer is None else [object_text(answer, record.where, answer_column)]
    if schema and answers and (problem := answer_violation(answers[0], schema)):
        raise DataError(
            f"{record.where}: {answer_column} does not follow {schema_column}: {problem}. "
            "Fix or remove this row."
        )
    return json_conversation(record, chat, schema, answers)


def json_conversation(
    record: Record, chat: list[Message], schema: str | None, answers: list[str], task: str = ""
) -> Conversation:
    """Schemas and answers are saved as JSON text, since parquet would give all objects the same keys."""
    row = row_fields(
        data_source=DATA_SOURCE,
        prompt=_asking_for_json(with_request(chat, task) if task else chat, schema),
        ability="json",
        style="rule",
        ground_truth=answers[0] if answers else None,
        extra_info={
            "id": optional_text(first_filled(record, ("id", "extra_info.id"))[1]),
            "schema": schema,
            "other_answers": f"[{', '.join(answers[1:])}]" if answers[1:] else None,
        },
    )
    return Conversation(contents(chat), [row])


def object_text(value: Any, where: str, field: str) -> str:
    value = structure(value, where, field)
    if not isinstance(value, dict) or not value:
        raise wrong_value(where, field, value, "a JSON object with at least one key")
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise DataError(
            f"{where}: {field} holds what JSON cannot ({error}). Save that value as text."
        ) from None


def schema_text(value: Any, where: str, field: str) -> str:
    text = object_text(value, where, field)
    if problem := schema_error(text):
        raise DataError(f"{where}: {field} is not a valid JSON Schema: {problem}. Fix or remove this row.")
    return text


def _asking_for_json(chat: list[Message], schema: str | None) -> list[Message]:
    """Add to the prompt whatever it does not yet say of the format that is scored."""
    prompt_text = _without_spaces(" ".join(contents(chat)))
    if schema is not None and not any(
        _without_spaces(spelling) in prompt_text for spelling in (schema, json.dumps(json.loads(schema)))
    ):
        return with_request(chat, f"Reply with one JSON object that follows this JSON Schema: {schema}")
    return chat if "json" in prompt_text.lower() else with_request(chat, "Reply with one JSON object.")


def _without_spaces(text: str) -> str:
    return "".join(text.split())
