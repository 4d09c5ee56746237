"""Rows of a CSV or TSV file as a spreadsheet saves it. Every cell is text, and an empty one is null."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from data_prep.errors import DataError, excerpt

MAX_CELL_CHARS = 1 << 26
_SEPARATORS = ",;\t|"
_LINES_SEARCHED = 100
# Room for the empty cells that some rows have beyond the header's.
_SPARE_COLUMNS = 32
_CHUNK_ROWS = 1024
# A table that was copied from a chat ends with a code fence.
_BLANK = ("", "```")
_TOTAL = re.compile(r"(grand )?totals?:?", re.IGNORECASE)
# A sheet is flat, so it writes the fields of these as `extra_info.level`.
_NESTED = ("reward_model", "extra_info")


@dataclass(frozen=True)
class _Header:
    line: int  # from 0
    separator: str
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]

    @property
    def has_typed_spaces(self) -> bool:
        """Whether it is typed as `prompt, answer`, so that a space after a separator is not a cell's."""
        return len(self.cells) > 1 and self.cells[1:] == [f" {cell}" for cell in self.filled[1:]]


class _CountedLines(io.TextIOBase):
    """pandas does not say where a quote is wrong."""

    def __init__(self, lines: Iterator[str], count: int) -> None:
        self._lines, self.count = lines, count

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        line = next(self._lines, "")
        self.count += bool(line)
        return line


def sheet_rows(
    text: Iterator[str], name: str, columns: Sequence[str], usual_separator: str
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each row's place, counted as a spreadsheet does, and its cells by column.

    The header is the line that names `columns[0]`. Its names become lower case with `_` for spaces, except
    that those in `columns` take the spelling that they have there.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARS))
    head = list(islice(text, _LINES_SEARCHED))
    try:
        header = _find_header(head, name, columns[0] if columns else None, usual_separator)
    except csv.Error as error:
        raise DataError(f"{name} cannot be read as a table ({error}).") from None
    if header is None:
        return
    names = _column_names(header, name, columns)
    lines = _CountedLines(chain(head[header.line :], text), header.line)
    rows = enumerate(_cells(lines, header, name), header.line + 1)
    _, header_cells = next(rows)
    where, first_cell = name, ""
    for number, cells in rows:
        # Files that were joined repeat their header.
        if cells == header_cells or "".join(cells).strip() in _BLANK:
            continue
        where, first_cell = f"{name}, row {number}", next(filter(str.strip, cells))
        if beyond := [cell for cell in cells[len(names) :] if cell.strip()]:
            raise DataError(
                f"{where} has {excerpt(beyond[0])} to the right of the last column, {names[-1]}. Name that "
                f"column in the header or, if a cell holds {header.separator!r}, put it in double quotes."
            )
        fields = {column: cell or None for column, cell in zip(names, cells, strict=False) if column}
        yield where, _nested(fields)
    if _TOTAL.fullmatch(first_cell.strip()):
        raise DataError(
            f"{where} looks like the sheet's total. Remove it or, if it is an example, move it up."
        )


def _cells(lines: _CountedLines, header: _Header, name: str) -> Iterator[list[str]]:
    import pandas as pd  # Only a sheet needs it, and it is slow to import.

    try:
        # The C engine drops a misplaced quote, where this one refuses it.
        for chunk in pd.read_csv(
            lines,
            engine="python",
            sep=header.separator,
            skipinitialspace=header.has_typed_spaces,
            names=range(len(header.cells) + _SPARE_COLUMNS),
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            chunksize=_CHUNK_ROWS,
        ):
            yield from ([cell or "" for cell in row] for row in chunk.to_numpy().tolist())
    except (pd.errors.ParserError, csv.Error) as error:
        raise DataError(
            f"{name} cannot be read as a table, at or before line {lines.count} ({error}). A cell that holds "
            f'{header.separator!r}, a quote or a line break must be in double quotes, with "" for a quote.'
        ) from None


def _find_header(head: list[str], name: str, column: str | None, usual_separator: str) -> _Header | None:
    def split(line: int, separator: str) -> _Header:
        return _Header(line, separator, next(csv.reader(head[line:], delimiter=separator)))

    def width(header: _Header) -> int:
        return len(header.filled)

    wanted, separators = column and _folded(column), usual_separator + _SEPARATORS
    for line in range(len(head)):
        splits = [split(line, separator) for separator in separators]
        if headers := [header for header in splits if wanted and wanted in map(_folded, header.filled)]:
            header = max(headers, key=lambda header: len(header.cells))
            if line and 1 < width(header) == width(split(line - 1, header.separator)):
                raise DataError(
                    f"{name} has {excerpt(column)} in line {line + 1}, but the line above could be the "
                    "header too. If that is a title, remove it. If it is the header, set data.prompt_key."
                )
            return header
    # A title is mostly a single cell.
    guesses = [split(line, separator) for line in range(len(head)) for separator in separators]
    guess = max(guesses, key=lambda guess: min(width(guess), 2), default=None)
    if not guess or not any(_folded(cell).strip(_SEPARATORS + "_") for cell in guess.filled):
        return None
    if column:
        raise DataError(
            f"{name} has no column {excerpt(column)}; line {guess.line + 1} has "
            f"{excerpt(guess.filled, 300)}. Set data.prompt_key to the prompt's column, or add a header."
        )
    return guess


def _folded(name: str) -> str:
    return re.sub(r"[\s_]+", "_", name.strip().strip('"').strip()).lower()


def _column_names(header: _Header, name: str, columns: Sequence[str]) -> list[str]:
    """A column without a name, such as the index that pandas writes, gets an empty one."""
    spellings = {_folded(column): column for column in reversed(columns)}
    names = [
        cell.strip() if cell.strip() in columns else spellings.get(_folded(cell), _folded(cell))
        for cell in header.cells
    ]
    for column in filter(None, names):
        if names.count(column) > 1 or any(
            other.startswith(f"{column}.") for other in names if column in _NESTED
        ):
            raise DataError(
                f"{name}, row {header.line + 1}: the header has {excerpt(column)} twice, apart from case "
                "and spaces. Rename or remove one."
            )
    while not names[-1]:
        names.pop()
    return names


def _nested(cells: dict[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, cell in cells.items():
        column, _, inner = name.partition(".")
        if inner and column in _NESTED:
            fields.setdefault(column, {})[inner] = cell
        else:
            fields[name] = cell
    return fields
