"""Read JSON Lines that may be damaged or still growing."""

import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

Line = dict[str, Any]


def number(value: Any) -> float | None:
    """Return a finite number as a float, and anything else as None."""
    return float(value) if isinstance(value, int | float) and abs(value) <= sys.float_info.max else None


def read_lines(file: Path, is_valid: Callable[[Line], bool], gaps: list[str]) -> Iterator[Line]:
    """Yield the valid lines, and add a message to `gaps` for what had to be left out."""
    damaged: list[int] = []
    name = f"{file.parent.name}/{file.name}" if file.stem.isdecimal() else file.name
    try:
        with file.open("rb") as lines:
            for line_number, text in enumerate(lines, 1):
                try:
                    line = json.loads(text)
                except (ValueError, RecursionError):
                    line = None
                if isinstance(line, dict) and is_valid(line):
                    yield line
                elif text.isspace():
                    continue
                elif line is None and not text.endswith(b"\n"):
                    gaps.append(f"{name} is cut off in line {line_number:,}.")
                else:
                    damaged.append(line_number)
    except OSError as error:
        gaps.append(f"{name} cannot be read ({error.strerror}).")
    if damaged:
        more = f" and {len(damaged) - 1:,} more" if damaged[1:] else ""
        gaps.append(f"{name} is damaged in line {damaged[0]:,}{more}.")
