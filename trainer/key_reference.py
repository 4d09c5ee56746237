"""The reference of every key, from the schema and the comments in conf/. `make docs` writes its page."""

import re
import sys
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from reward.rules.source import RULE_CHOICES
from trainer.config.keys import CONF, FREE_FORM, defaults, shown
from trainer.config.schema import Config
from trainer.config.verl_keys import NO_EFFECT, OVER_ALL_WORKERS, RENAMED, UNSUPPORTED

_NAMES = {"string": "text", "boolean": "true or false", "object": "mapping"}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
# What a validator checks, which the schema's types do not show.
_CHOICES = {"reward.rule": RULE_CHOICES}

_INTRODUCTION = """\
# Keys

<!-- Made by `make docs`. Edit conf/ or trainer/config/ instead. -->

Every key, with its type and default. `cohort keys PATTERN` prints the same, and
[Configuration](configuration.md) says how to set them. A key's full name is its heading, a dot and its name.
"""


class Key(NamedTuple):
    name: str
    kind: str
    default: str
    meaning: str


def cohort_keys() -> list[Key]:
    """List Cohort's keys in the order of conf/."""
    schema, keys = Config.model_json_schema(), []
    for group in Config.model_fields:
        text = (CONF / group / "default.yaml").read_text(encoding="utf-8")
        for name, meaning in _meanings(group, yaml.compose(text), text.splitlines()):
            field = schema
            for part in name.split("."):
                field = field["properties"][part]
                field = schema["$defs"][field["$ref"].rpartition("/")[2]] if "$ref" in field else field
            if name in _CHOICES:
                field = {"anyOf": [{"enum": _CHOICES[name]}, {"type": "null"}]}
            keys.append(Key(name, _kind(field), shown(defaults()[name]), meaning))
    return keys


def verl_keys() -> dict[str, str]:
    """What happens to each of verl's keys that is not in conf/."""
    fates = {old: f"Read as {new}." for old, new in RENAMED.items()}
    fates |= {old: f"Read as {RENAMED[old]}, divided by the workers." for old in OVER_ALL_WORKERS}
    fates |= {name: f"No effect, as {reason}." for name, reason in NO_EFFECT.items()}
    for name, entry in UNSUPPORTED.items():
        accepted = " or ".join(map(shown, dict.fromkeys([*entry.off, None])))
        fates[name] = f"Not supported: {entry.feature}. Accepted only as {accepted}."
    return fates


def page() -> str:
    lines = [_INTRODUCTION]
    for section, keys in groupby(cohort_keys(), key=lambda key: _section(key.name)):
        lines += [f"## {section}", "", "| Key | Type | Default | Meaning |", "|---|---|---|---|"]
        for key in keys:
            name = key.name.removeprefix(f"{section}.")
            lines.append(f"| `{name}` | {_cell(key.kind)} | `{key.default}` | {_cell(key.meaning)} |")
        lines.append("")
    lines += ["## verl's other keys", "", "A name that is a section covers all of it."]
    lines += ["[Coming from verl](verl.md) has the differences.", "", "| Keys | What happens |", "|---|---|"]
    for fate, entries in groupby(verl_keys().items(), key=lambda entry: entry[1]):
        lines.append(f"| {', '.join(f'`{name}`' for name, _ in entries)} | {_cell(fate)} |")
    return "\n".join([*lines, ""])


def _section(name: str) -> str:
    parts = name.split(".")
    return ".".join(parts[: 2 if parts[0] == "actor_rollout_ref" and len(parts) > 2 else 1])


def _meanings(prefix: str, node: Any, lines: list[str]) -> Iterator[tuple[str, str]]:
    """A key's meaning is the comment right above it."""
    for key, value in node.value:
        name = f"{prefix}.{key.value}"
        if isinstance(value, yaml.MappingNode) and name not in FREE_FORM:
            yield from _meanings(name, value, lines)
            continue
        first = last = key.start_mark.line
        while first and lines[first - 1].lstrip().startswith("#"):
            first -= 1
        yield name, " ".join(line.lstrip().removeprefix("#").strip() for line in lines[first:last])


def _kind(field: dict[str, Any]) -> str:
    if "anyOf" in field:
        return ", or ".join(map(_kind, field["anyOf"]))
    if "enum" in field:
        return ", ".join(field["enum"])
    if field["type"] == "array":
        count = f"{field['maxItems']} " if "maxItems" in field else ""
        return f"list of {count}({_kind(field['items'])})".replace("(text)", "text")
    bounds = " and ".join(f"{sign} {field[bound]}" for bound, sign in _BOUNDS.items() if bound in field)
    return f"{_NAMES.get(field['type'], field['type'])} {bounds}".strip()


def _cell(text: str) -> str:
    """Comments are plain text, in which Markdown would take such as <step> for a tag."""
    return re.sub(r"(<(?! )|[|*\[])", r"\\\1", text)


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(page(), encoding="utf-8")
