"""Finding a bad JSON Schema, or an answer that breaks one, while its line in the source is still known.

jsonschema is imported on use, since the trainer imports this package for the generated task.
"""

import json
from functools import lru_cache
from typing import Any

from data_prep.errors import excerpt


@lru_cache(maxsize=1024)
def schema_fault(schema: str) -> str | None:
    from jsonschema import SchemaError

    content = json.loads(schema)
    if not isinstance(content.get("$schema", ""), str):
        return "$schema must be the address of a draft"
    try:
        _draft_of(content).check_schema(content)
    except SchemaError as error:
        hint = " (in parquet, save schemas as JSON text)" if error.instance is None else ""
        return f"{excerpt(error.instance)} is not allowed at {excerpt(error.json_path)}{hint}"
    except (RecursionError, OverflowError, ValueError) as error:
        return f"it cannot be checked ({excerpt(error)})"
    if not content.keys() & _draft_of(content).VALIDATORS:
        return "it has no keyword such as type or properties; if it wraps a schema, give that by itself"
    return None


def answer_fault(answer: str, schema: str) -> str | None:
    from jsonschema import validators
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    content = json.loads(schema)
    # jsonschema's default registry downloads what it lacks. An empty one cannot.
    # Its multipleOf fails 19.99 against 0.01. The reward's is exact, and checks every answer at start.
    validator = validators.extend(_draft_of(content), {"multipleOf": lambda *_: ()})(
        content, registry=Registry()
    )
    try:
        error = next(validator.iter_errors(json.loads(answer)), None)
    except Unresolvable as missing:
        return f"the $ref {excerpt(missing.ref)} points at nothing inside the schema, and nothing is fetched"
    except Exception as failure:  # A reference that loops, or leads to what is no schema, raises any type.
        return f"the schema cannot be applied ({excerpt(failure)})"
    return None if error is None else f"{excerpt(error.json_path)} fails {excerpt(error.validator)}"


def _draft_of(schema: dict[str, Any]) -> Any:
    from jsonschema import Draft202012Validator, validators

    return validators.validator_for(schema, default=Draft202012Validator)
