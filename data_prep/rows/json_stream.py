"""Stream values from JSON Lines or from one JSON array, holding about one row in memory."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any, TextIO

from data_prep.errors import DataError, excerpt
from data_prep.rows.json_objects import refuse_repeated_keys

CHUNK_CHARS = 1 << 20
MAX_ROW_CHARS = 1 << 26
# Low enough that copying, pickling and printing a row, which all recurse, never fail.
MAX_DEPTH = 128
_TOO_DEEP = f"nested too deeply (the limit is {MAX_DEPTH} levels)"

# A byte-order mark between rows is what joining files with `cat` leaves.
_BLANK = re.compile(r"[\s\ufeff]*")
_UNDECODED_BYTE = re.compile(r"[\udc80-\udcff]")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
# The decoder blames the start of a token that is cut short, and no token but a string is longer than this.
_LONGEST_TOKEN = 16
_DECODER = json.JSONDecoder(object_pairs_hook=refuse_repeated_keys)


def json_values(stream: TextIO, name: str) -> Iterator[tuple[str, Any]]:
    """Yield (where, value) for each row. Open the stream with errors="surrogateescape"."""
    cursor = _Cursor(stream, name)
    if cursor.peek() == "[":
        yield from _array_items(cursor, name)
        return
    while cursor.peek():
        where = f"{name}, line {cursor.line}"
        yield where, cursor.take_value(where)


def decode_json(text: str) -> Any:
    """Decode a structure saved as JSON text, by the rules for a row. Raises ValueError."""
    try:
        value = _DECODER.decode(text)
        _check_depth(text, value)
        _check_surrogates(text, value)
    except RecursionError:
        raise ValueError(f"it is {_TOO_DEEP}") from None
    return value


def _array_items(cursor: "_Cursor", name: str) -> Iterator[tuple[str, Any]]:
    cursor.take("[")
    row = 0
    while not cursor.take("]"):
        if not cursor.peek():
            raise DataError(f"{name} ends after row {row} with no closing ']'. Copy or export it again.")
        if row and not cursor.take(","):
            raise DataError(f"{name}, line {cursor.line}: put ',' or ']' after row {row}.")
        if cursor.peek() not in ("]", ""):
            row += 1
            where = f"{name}, row {row}"
            yield where, cursor.take_value(where)
    if cursor.peek():
        raise DataError(
            f"{name}, line {cursor.line}: text follows the JSON array. Use one array, or one object a line."
        )


def _check_length(where: str, length: int) -> None:
    if length > MAX_ROW_CHARS:
        raise DataError(
            f"{where} is longer than {MAX_ROW_CHARS:,} characters. Give each example its own row."
        ) from None


def _check_depth(source: str, value: Any) -> None:
    if source.count("{") + source.count("[") <= MAX_DEPTH:
        return
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        children = chain.from_iterable(item.values() if isinstance(item, dict) else item for item in level)
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return
    raise ValueError(f"it is {_TOO_DEEP}")


def _check_surrogates(source: str, value: Any) -> None:
    """Refuse lone surrogates: JSON can spell half an emoji, but tokenizers and parquet cannot."""
    if _SURROGATE_ESCAPE.search(source):
        try:
            json.dumps(value, ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"{error.object[error.start]!a} is half of a character") from None


class _Cursor:
    """A position in a text stream that knows its line number."""

    def __init__(self, stream: TextIO, name: str) -> None:
        self.line = 1
        self._stream = stream
        self._name = name
        self._text = ""
        self._position = 0

    def peek(self) -> str:
        """Skip blank space and return the next character, or "" at the end."""
        while True:
            blank = _BLANK.match(self._text, self._position)
            assert blank is not None
            self._move_to(blank.end())
            if self._position < len(self._text):
                return self._text[self._position]
            if not self._read_more():
                return ""

    def take(self, char: str) -> bool:
        if matches := self.peek() == char:
            self._position += 1
        return matches

    def take_value(self, where: str) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._position)
                _check_length(where, end - self._position)
                source = self._text[self._position : end]
                _check_depth(source, value)
                _check_surrogates(source, value)
            except json.JSONDecodeError as error:
                if not self._may_be_cut_short(error):
                    raise self._syntax_error(where, error) from None
                _check_length(where, len(self._text) - self._position)
                if not self._read_more():
                    raise self._syntax_error(where, error) from None
            except RecursionError:
                raise DataError(f"{where} is {_TOO_DEEP}. Flatten or remove this row.") from None
            except ValueError as error:
                raise DataError(f"{where}: {error}. Fix or remove this row.") from None
            else:
                self._move_to(end)
                return value

    def _may_be_cut_short(self, error: json.JSONDecodeError) -> bool:
        return error.msg.startswith("Unterminated string") or len(self._text) - error.pos < _LONGEST_TOKEN

    def _syntax_error(self, where: str, error: json.JSONDecodeError) -> DataError:
        line = self.line + self._text.count("\n", self._position, error.pos)
        rest = self._text[error.pos : error.pos + 30].partition("\n")[0]
        place = f"{excerpt(rest)} on line {line}" if rest else f"the end of line {line}"
        return DataError(
            f"{where} is not valid JSON: {error.msg.removesuffix(' at')} at {place}. "
            "Fix the row; a file must be parquet, JSON Lines or a JSON array."
        )

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        pending = self._text[self._position :]
        # Doubling keeps the repeated attempts at a long row linear in its length.
        chunk = self._stream.read(max(CHUNK_CHARS, min(len(pending), MAX_ROW_CHARS - len(pending))))
        if not chunk:
            return False
        self._text, self._position = pending + chunk, 0
        if bad := _UNDECODED_BYTE.search(self._text):
            line = self.line + self._text.count("\n", 0, bad.start())
            raise DataError(
                f"{self._name}, line {line} is not UTF-8 text. "
                "Save the file as UTF-8 JSON Lines, a JSON array or parquet."
            )
        return True
