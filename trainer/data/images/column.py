"""A row's images, as verl stores them: bytes or local paths. Nothing is ever fetched."""

import base64
import binascii
import os
import re
import weakref
import zlib
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from data_prep.errors import excerpt
from data_prep.paths import local_path
from data_prep.rows.reader import Record
from trainer.base.errors import UserError

PLACEHOLDER = "<image>"
_MAX_BYTES = 2**26
_SOURCE_FIELDS = ("bytes", "image", "path")
_INLINE = re.compile(r"data:image/?[\w.+-]*;base64,")
_ADDRESS = re.compile(r"\s*[a-zA-Z][\w+.-]*://")


@dataclass(frozen=True)
class Stored:
    """Where an image's content waits until a step needs it: a file of its own, or a range of the spool."""

    where: str
    place: Path | range
    checksum: int


class ImageColumn:
    def __init__(self, name: str) -> None:
        self._name = name

    def add(self, record: Record, file: str) -> list[Stored]:
        value = record.fields.get(self._name)
        entries = value if isinstance(value, list) else [value] if value else []
        return [
            self._store(entry, f"{record.where}: {self._name}[{index}]", local_path(file).parent)
            for index, entry in enumerate(entries)
        ]

    def read(self, stored: Stored) -> bytes:
        if isinstance(place := stored.place, range):
            return os.pread(self._spool.fileno(), len(place), place.start)
        if zlib.crc32(data := _read_file(place, stored.where)) != stored.checksum:
            raise UserError(f"{stored.where}, {place}, has changed since the run began. Start the run again.")
        return data

    @cached_property
    def _spool(self) -> IO[bytes]:
        """A data set's images need not fit in memory."""
        spool = TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, spool.close)
        return spool

    def _store(self, entry: Any, where: str, folder: Path) -> Stored:
        source = _source(entry, where)
        if isinstance(source, str):
            file = _find(source, where, folder)
            return Stored(where, file, zlib.crc32(_read_file(file, where)))
        if len(source) > _MAX_BYTES:
            raise UserError(f"{where} is larger than {_MAX_BYTES:,} bytes. Scale it down.")
        start = self._spool.tell()
        self._spool.write(source)
        self._spool.flush()
        return Stored(where, range(start, start + len(source)), zlib.crc32(source))


def with_placeholders(record: Record, prompt_key: str) -> Record:
    """TRL marks an image's place with a part `{"type": "image"}`, and verl with text."""

    def is_mark(part: Any) -> bool:
        given = {k: v for k, v in part.items() if v is not None} if isinstance(part, dict) else {}
        return given == {"type": "image"}

    def marked(message: Any) -> Any:
        if not isinstance(message, dict) or not isinstance(parts := message.get("content"), list):
            return message
        return message | {"content": [PLACEHOLDER if is_mark(part) else part for part in parts]}

    prompt = record.fields.get(prompt_key)
    fields = {prompt_key: list(map(marked, prompt))} if isinstance(prompt, list) else {}
    return replace(record, fields=record.fields | fields)


def as_parts(text: str, images: list[dict[str, Any]] | None = None) -> list[dict[str, Any]]:
    """A message's content with a part for each placeholder, which is taken from `images` if given."""
    parts = []
    for piece in filter(None, re.split(f"({PLACEHOLDER})", text)):
        if piece == PLACEHOLDER:
            parts.append(images.pop(0) if images else {"type": "image"})
        else:
            parts.append({"type": "text", "text": piece})
    return parts or [{"type": "text", "text": ""}]


def _source(entry: Any, where: str) -> bytes | str:
    """The content, or the path."""
    if isinstance(entry, dict):
        given = {key: value for key, value in entry.items() if value is not None and key != "type"}
        if other := sorted(given.keys() - set(_SOURCE_FIELDS)):
            raise UserError(
                f"{where} has the field {excerpt(other[0])}. Only {', '.join(_SOURCE_FIELDS)} are read, and "
                "nothing is fetched. Sizes are set for all rows, in data.mm_processor_kwargs."
            )
        entry = next((given[key] for key in _SOURCE_FIELDS if given.get(key)), None)
    if not entry or not isinstance(entry, bytes | str):
        raise UserError(
            f"{where} is {excerpt(entry)}, but an image must be its file's bytes or a local path."
        )
    if isinstance(entry, str) and (inline := _INLINE.match(entry)):
        try:
            return base64.b64decode(entry[inline.end() :], validate=True)
        except (binascii.Error, ValueError):
            raise UserError(f"{where} is damaged: it is not valid base64.") from None
    return entry


def _find(path: str, where: str, folder: Path) -> Path:
    if _ADDRESS.match(path := path.removeprefix("file://")):
        raise UserError(f"{where} is a URL, and nothing is fetched. Download the image, and give its path.")
    for file in (local_path(path), folder / path):
        if os.path.isfile(file):  # noqa: PTH113 - this form takes any text, also one too long for a path
            return file.resolve()
    raise UserError(
        f"{where}: there is no file {excerpt(path, 200)}, in the current folder or beside the rows in "
        f"{folder}."
    )


def _read_file(file: Path, where: str) -> bytes:
    try:
        if file.stat().st_size > _MAX_BYTES:
            raise UserError(f"{where}, {file}, is larger than {_MAX_BYTES:,} bytes. Scale it down.")
        return file.read_bytes()
    except OSError as error:
        raise UserError(f"{where}, {file}, cannot be read: {error.strerror or error}.") from None
