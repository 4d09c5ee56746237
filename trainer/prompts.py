"""Read, choose and tokenise prompts, and deal them out in batches."""

import zlib
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from data_prep.json_output import generate_records
from data_prep.reader import Record, read_records
from data_prep.schema import Row, parse_row
from reward.records import Question
from trainer.config.schema import Data
from trainer.errors import UserError
from trainer.rendering import Renderer
from trainer.seeds import Stream, generator

_BUILT_IN = {
    "builtin:json_output/train": lambda: generate_records("train", 2048),
    "builtin:json_output/test": lambda: generate_records("test", 256),
}
_ROWS_TOKENISED_AT_ONCE = 1024


@dataclass(frozen=True)
class Prompt:
    # The row's place among all rows of its files. With the step, it names the group.
    index: int
    question: Question
    token_ids: Sequence[int]


@dataclass(frozen=True)
class PromptSet:
    prompts: list[Prompt]
    rows_read: int
    # After `*_max_samples`, before the length filter.
    rows_chosen: int
    truncated: int

    @cached_property
    def fingerprint(self) -> str:
        checksum = 0
        for prompt in self.prompts:
            checksum = zlib.crc32(array("i", [-1, *prompt.token_ids]), checksum)
            question = prompt.question
            told = ascii((question.data_source, question.ground_truth, question.extra_info))
            checksum = zlib.crc32(told.encode(), checksum)
        return f"{checksum:08x}"

    def describe(self) -> str:
        changes = {
            "left out by max_samples": self.rows_read - self.rows_chosen,
            "dropped as too long": self.rows_chosen - len(self.prompts),
            "truncated": self.truncated,
        }
        details = [f"{count:,} {what}" for what, count in changes.items() if count]
        return ", ".join([f"{len(self.prompts):,} of {self.rows_read:,} rows", *details])


def load_prompts(
    files: Sequence[str], max_samples: int, data: Data, seed: int, renderer: Renderer
) -> PromptSet:
    rows = [_text_row(record, data) for file in files for record in _records(file)]
    if any(not isinstance(row.prompt, str) for row in rows):
        renderer.check_template()
    chosen = list(range(len(rows)))
    if 0 < max_samples < len(rows):
        order = generator(seed, Stream.ROW_CHOICE).permutation(chosen).tolist() if data.shuffle else chosen
        chosen = sorted(order[:max_samples])

    prompts, truncated = [], 0
    for index, ids in _encode(rows, chosen, renderer):
        row = rows[index]
        if len(ids) > data.max_prompt_length:
            if data.filter_overlong_prompts:
                continue
            if data.truncation == "error":
                raise UserError(
                    f"{row.where}: the prompt has {len(ids):,} tokens, more than data.max_prompt_length="
                    f"{data.max_prompt_length}. Raise that, drop such rows with "
                    "data.filter_overlong_prompts=true, or cut them with data.truncation=left."
                )
            ids = renderer.truncate(ids, data.max_prompt_length, data.truncation)
            truncated += 1
        question = Question(row.data_source, row.prompt, row.ground_truth, row.extra_info, row.where)
        # An array takes a tenth of the memory of a list of integers.
        prompts.append(Prompt(index, question, array("i", ids)))
    return PromptSet(prompts, len(rows), len(chosen), truncated)


def _records(file: str) -> Iterator[Record]:
    if not file.startswith("builtin:"):
        return read_records(file)
    if file not in _BUILT_IN:
        raise UserError(f"There is no {file}. The built-in data is {' and '.join(_BUILT_IN)}.")
    return _BUILT_IN[file]()


def _text_row(record: Record, data: Data) -> Row:
    for column in (data.image_key, "videos"):
        if record.fields.get(column):
            raise UserError(
                f"{record.where}: the column {column} is not empty, but only text prompts are supported yet. "
                "Remove such rows, or the column if the text stands alone."
            )
    return parse_row(record, data.prompt_key, data.extra_keys)


def _encode(rows: list[Row], chosen: list[int], renderer: Renderer) -> Iterator[tuple[int, list[int]]]:
    for start in range(0, len(chosen), _ROWS_TOKENISED_AT_ONCE):
        part = chosen[start : start + _ROWS_TOKENISED_AT_ONCE]
        yield from zip(part, renderer.encode([rows[index] for index in part]), strict=True)


class PromptStream:
    """Endless batches of places among so many prompts. The epoch and the position are its whole state."""

    def __init__(self, prompts: int, shuffle_seed: int | None, epoch: int, position: int) -> None:
        self._prompts, self._shuffle_seed = prompts, shuffle_seed
        self.epoch, self.position = epoch, position
        self._order = self._epoch_order()

    def epoch_of_next(self, count: int) -> int:
        """What is left of an epoch is dropped if it does not fill the batch."""
        return self.epoch + (self.position + count > self._prompts)

    def take(self, count: int) -> list[int]:
        if self.epoch_of_next(count) > self.epoch:
            self.epoch, self.position = self.epoch + 1, 0
            self._order = self._epoch_order()
        self.position += count
        return self._order[self.position - count : self.position].tolist()

    def _epoch_order(self) -> np.ndarray:
        if self._shuffle_seed is None:
            return np.arange(self._prompts)
        return generator(self._shuffle_seed, Stream.ROW_ORDER, self.epoch).permutation(self._prompts)
