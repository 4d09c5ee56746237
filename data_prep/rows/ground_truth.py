"""Which of a row's columns is its ground truth."""

from collections.abc import Collection
from typing import Any

from data_prep.errors import DataError
from data_prep.rows.fields import missing_column, optional_object, wrong_value
from data_prep.rows.reader import Record

_VERL = "reward_model.ground_truth"
_USUAL_COLUMNS = ("answer", "ground_truth", "solution")


def find_ground_truth(
    record: Record, key: str | None, prompt_key: str, extra_keys: Collection[str], is_read: bool
) -> tuple[str | None, Any]:
    """Return the ground truth's column and value. Null columns are skipped, as parquet fills gaps with null.

    Columns that differ are refused only if the truth `is_read`, and `extra_keys` does not set them aside.
    """
    if key is not None and key != _VERL:
        if (truth := _named(record, key)) is None:
            raise wrong_value(record.where, key, truth, "the ground truth, as data.ground_truth_key names it")
        return key, truth
    if (truth := optional_object(record, "reward_model").get("ground_truth")) is not None:
        return _VERL, truth
    fields = record.fields
    filled = [name for name in _USUAL_COLUMNS if fields.get(name) is not None and name != prompt_key]
    if _differ(fields, filled):
        filled = [name for name in filled if name not in extra_keys]
    if key or not filled:
        return None, None
    if _differ(fields, filled):
        if not is_read:
            return None, None
        raise DataError(
            f"{record.where} has the columns {' and '.join(filled)}, and each could be the ground truth. "
            f"Choose one, as with data.ground_truth_key={filled[0]}."
        )
    return filled[0], fields[filled[0]]


def _differ(fields: dict[str, Any], names: list[str]) -> bool:
    return any(repr(fields[name]) != repr(fields[names[0]]) for name in names[1:])


def _named(record: Record, key: str) -> Any:
    if key in record.fields:
        return record.fields[key]
    column, _, inner = key.partition(".")
    if inner and inner in (fields := optional_object(record, column)):
        return fields[inner]
    raise missing_column(record, repr(key), "Add it, or set data.ground_truth_key to another.")
