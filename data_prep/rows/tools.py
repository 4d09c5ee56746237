"""Parse tool schemas and tool calls, undoing what a table format did to them.

Parquet gives all objects in a column the same keys, fills the gaps with null, and makes floats of all
numbers under a key if one of them is. `merged` says that a value has been through this.
"""

from typing import Any

from data_prep.errors import DataError
from data_prep.rows.fields import structure, wrong_value

Tool = dict[str, Any]

# Keywords of JSON Schema that hold data, in which a null means something.
_DATA_KEYWORDS = ("default", "const", "enum", "examples")


def function_of(entry: dict[str, Any]) -> dict[str, Any]:
    """Return the function of a tool or a call. OpenAI's format wraps it, and others do not."""
    return entry["function"] if isinstance(entry.get("function"), dict) else entry


def with_function(entry: dict[str, Any], **fields: Any) -> dict[str, Any]:
    changed = function_of(entry) | fields
    return changed if function_of(entry) is entry else entry | {"function": changed}


def parse_tools(value: Any, where: str, field: str, merged: bool) -> list[Tool]:
    tools = []
    for name, tool, is_merged in _entries(value, where, field, merged):
        tool = _unmerged(tool, where, name) if is_merged else _without_empty_keywords(tool)
        if not isinstance(tool, dict) or not isinstance(function_of(tool).get("name"), str):
            wanted = "a function's schema, with its name. If these are no tools, set data.tools_key=null"
            raise wrong_value(where, name, tool, wanted)
        if isinstance(text := function_of(tool).get("parameters"), str):
            tool = with_function(tool, parameters=structure(text, where, f"{name}.parameters") or {})
        tools.append(tool)
    return tools


def parse_calls(value: Any, where: str, field: str, merged: bool) -> list[dict[str, Any]]:
    calls = []
    for name, call, is_merged in _entries(value, where, field, merged):
        if not isinstance(call, dict):
            raise wrong_value(where, name, call, 'a call like {"function": {"name": ..., "arguments": ...}}')
        call = _unmerged(call, where, name) if is_merged else _filled(call)
        calls.append(call if function_of(call) is call else call | {"function": _filled(call["function"])})
    return calls


def _entries(value: Any, where: str, field: str, merged: bool) -> list[tuple[str, Any, bool]]:
    """List each entry as (name for messages, value, merged). What was saved as JSON text is not merged."""
    merged, value = merged and not isinstance(value, str), structure(value, where, field)
    entries = []
    for index, entry in enumerate(value if isinstance(value, list) else [] if value is None else [value]):
        name, is_text = f"{field}[{index}]", isinstance(entry, str) and entry.lstrip().startswith("{")
        entries.append((name, structure(entry, where, name), False) if is_text else (name, entry, merged))
    return entries


def _filled(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _unmerged(value: Any, where: str, field: str) -> Any:
    if isinstance(value, dict):
        return {key: _unmerged(item, where, f"{field}.{key}") for key, item in _filled(value).items()}
    if isinstance(value, list):
        return [_unmerged(item, where, f"{field}[{index}]") for index, item in enumerate(value)]
    if isinstance(value, float) and value.is_integer():
        raise DataError(
            f"{where}: {field} is {value}, which parquet may have made of {int(value)}, and the model would "
            "read the difference. Save tools and tool calls as JSON text, or use JSON Lines."
        )
    return value


def _without_empty_keywords(schema: Any, holds_names: bool = False) -> Any:
    """Drop null keywords, which JSON that was exported from a table has too."""
    if isinstance(schema, list):
        return [_without_empty_keywords(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for key, value in schema.items():
        if key in _DATA_KEYWORDS and not holds_names:
            kept[key] = value
            if value is None and key in ("enum", "examples"):
                del kept[key]
        elif value is not None:
            kept[key] = _without_empty_keywords(value, key == "properties" and not holds_names)
    return kept
