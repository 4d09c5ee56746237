"""The rows of some files, checked, and packed so that millions fit in memory."""

import hashlib
import pickle
from array import array
from collections.abc import Iterator, Sequence

from data_prep.json_output import generate_records
from data_prep.reader import Record, read_records
from data_prep.schema import Row, parse_row
from reward.records import Question
from trainer.config.schema import Data
from trainer.errors import UserError
from trainer.image_column import ImageColumn, Stored, with_placeholders
from trainer.long_prompts import HUGE_CHARACTERS
from trainer.progress import with_progress

_BUILT_IN = {
    "builtin:json_output/train": lambda: generate_records("train", 2048),
    "builtin:json_output/test": lambda: generate_records("test", 256),
}


class Rows:
    """As objects, rows would take several times the memory, and slow down every garbage collection."""

    def __init__(self, files: Sequence[str], data: Data) -> None:
        self._packed, self._bounds = bytearray(), array("q", [0])
        self.has_chats, self.has_huge_prompts, self.prompt_bytes = False, False, 0
        digest = hashlib.sha256()
        # By row, for those that have any.
        self.images, self.image_column = dict[int, list[Stored]](), ImageColumn(data.image_key)
        for file, record in with_progress(
            ((f, record) for f in files for record in _records(f)), "Reading rows"
        ):
            if images := self.image_column.add(record, file):
                self.images[len(self)] = images
            row = parse_prompt_row(record, data, bool(images))
            fields = (row.data_source, row.prompt, row.ground_truth, row.extra_info, row.where)
            self._packed += pickle.dumps(fields)
            self._bounds.append(len(self._packed))
            self.has_chats |= not isinstance(row.prompt, str)
            digest.update(prompt := repr(row.prompt).encode())
            self.prompt_bytes += len(prompt)
            self.has_huge_prompts |= len(prompt) > HUGE_CHARACTERS
        # Of the prompts as they were read, so a file that changes meanwhile cannot get another's ids.
        self.prompt_digest = digest.hexdigest()

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> Question:
        return Question(*pickle.loads(self._packed[self._bounds[index] : self._bounds[index + 1]]))


def _records(file: str) -> Iterator[Record]:
    if not file.startswith("builtin:"):
        return read_records(file)
    if file not in _BUILT_IN:
        raise UserError(f"There is no {file}. The built-in data is {' and '.join(_BUILT_IN)}.")
    return _BUILT_IN[file]()


def parse_prompt_row(record: Record, data: Data, has_images: bool) -> Row:
    if record.fields.get("videos"):
        raise UserError(
            f"{record.where}: the column videos is not empty, but videos are not supported. Remove such "
            "rows, or the column if the text stands alone."
        )
    record = with_placeholders(record, data.prompt_key) if has_images else record
    return parse_row(record, data.prompt_key, data.extra_keys)
