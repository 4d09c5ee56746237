"""Taking typed values out of a record, with errors that name the row and the field."""

from collections.abc import Sequence
from typing import Any

from data_prep.errors import DataError, excerpt
from data_prep.rows.json_stream import decode_json
from data_prep.rows.reader import Record


def wrong_value(where: str, field: str, value: object, wanted: str) -> DataError:
    shown = "missing or null" if value is None else excerpt(value)
    return DataError(f"{where}: {field} is {shown}, but must be {wanted}.")


def missing_column(record: Record, wanted: str, remedy: str) -> DataError:
    columns = excerpt(list(record.fields), 300)
    return DataError(f"{record.where} has no column {wanted}; its columns are {columns}. {remedy}")


def require_any_column(record: Record, paths: Sequence[str], remedy: str) -> None:
    if not any(path.partition(".")[0] in record.fields for path in paths):
        raise missing_column(record, " or ".join(map(repr, paths)), remedy)


def filled_key(fields: dict[str, Any], usual: str, other: str) -> str:
    """Pick the one of two names that `fields` uses. In parquet it may have both, one of them null."""
    return other if fields.get(usual) is None and other in fields else usual


def text_field(record: Record, column: str, remedy: str) -> str:
    """Read a column that must hold text. `remedy` is the advice for when it is missing."""
    if column not in record.fields:
        raise missing_column(record, repr(column), remedy)
    value = record.fields[column]
    if not isinstance(value, str):
        raise wrong_value(record.where, column, value, "text")
    return value


def first_filled(record: Record, paths: Sequence[str]) -> tuple[str, Any]:
    """Return the first column or `column.key` path that has a value, and that value; else (first, None)."""
    for path in paths:
        column, _, key = path.partition(".")
        value = record.fields.get(column)
        if key:
            value = optional_object(record, column).get(key)
        if value is not None and not (isinstance(value, str) and not value.strip()):
            return path, value
    return paths[0], None


def optional_object(record: Record, column: str) -> dict[str, Any]:
    value = structure(record.fields.get(column), record.where, column)
    if not isinstance(value, dict | None):
        raise wrong_value(record.where, column, value, "an object with named fields")
    return value or {}


def optional_text(value: Any) -> str | None:
    """Write an id as text, since a parquet column has one type and files mix numbers with names."""
    return None if value is None else str(value)


def structure(value: Any, where: str, field: str) -> Any:
    """Decode a list or object if it was saved as JSON text. Blank text counts as null."""
    if not isinstance(value, str):
        return value
    if not value.strip():
        return None
    try:
        return decode_json(value)
    except ValueError as error:
        raise DataError(
            f"{where}: {field} is the text {excerpt(value)}, which is not valid JSON ({error}). "
            "Save it as a structure, or with json.dumps."
        ) from None
