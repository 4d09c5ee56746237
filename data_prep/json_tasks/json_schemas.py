"""Finding a bad JSON Schema, or an answer that breaks one, while its line in the source is still known.

jsonschema is imported on use, since the trainer imports this package for the generated task.
"""

from data_prep.rows.json_objects import parse_object


def schema_error(schema: str) -> str | None:
    from data_prep.rows.json_validity import read_schema

    try:
        read_schema(schema)
    except ValueError as error:
        return str(error)
    return None


def answer_violation(answer: str, schema: str) -> str | None:
    from data_prep.rows.json_validity import read_schema

    try:
        return read_schema(schema).violation(parse_object(answer))
    except ValueError as error:
        return str(error)
