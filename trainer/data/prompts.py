"""Choose prompts among the rows, hold them to the length limit, and deal them out in batches."""

import zlib
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from data_prep.rows.schema import ReadsTruth
from reward.records import DataRow
from trainer.base.errors import UserError
from trainer.base.seeds import Stream, generator
from trainer.config.schema import Data
from trainer.data.images.placeholders import ImageSpans, place_images
from trainer.data.long_prompts import hard_limit, is_huge
from trainer.data.rendering import Renderer
from trainer.data.rows import Rows
from trainer.data.tokenising import tokenise
from workers.records import Image, Response
from workers.rollout.engine import Request


@dataclass(frozen=True)
class Prompt:
    # The row's place among all rows of its files. With the step, it names the group.
    index: int
    data_row: DataRow
    token_ids: Sequence[int]
    # Reads them, since most who ask for a prompt do not need its images.
    images: Callable[[], Sequence[Image]] = field(default=tuple, compare=False)
    image_checksums: Sequence[int] = ()

    def request(self, seed: tuple[int, ...], begun: Sequence[Response] = ()) -> Request:
        return Request(list(self.token_ids), seed, begun, self.images())


class Prompts:
    """Each prompt is made when it is asked for. `spans` has its start and end in `ids`."""

    def __init__(
        self, rows: Rows, indices: np.ndarray, ids: np.ndarray, spans: np.ndarray, image_spans: ImageSpans
    ) -> None:
        self._rows, self._indices, self._ids, self._spans = rows, indices, ids, spans
        self._image_spans = image_spans

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, place: int) -> Prompt:
        index, (start, end) = int(self._indices[place]), self._spans[place].tolist()
        ids = array("i", self._ids[start:end].tobytes())
        checksums = [stored.checksum for stored in self._rows.images.get(index, ())]
        return Prompt(index, self._rows[index], ids, partial(self._images, index), checksums)

    def __iter__(self) -> Iterator[Prompt]:
        return map(self.__getitem__, range(len(self)))

    def data_rows(self) -> Iterator[DataRow]:
        return map(self._rows.__getitem__, self._indices.data)

    @property
    def most_images(self) -> int:
        images = self._rows.images
        return max((len(images[index]) for index in self._indices.data if index in images), default=0)

    def _images(self, index: int) -> list[Image]:
        pairs = zip(self._rows.images.get(index, ()), self._image_spans.get(index, ()), strict=True)
        return [Image(self._rows.image_column.read(stored), span) for stored, span in pairs]

    @cached_property
    def extremes(self) -> list[Prompt]:
        """The longest and the one with the highest token id: a model that can read these can read all."""
        if not self:
            return []
        bounds = self._spans.ravel()
        # Every other stretch is what lies between two prompts.
        highest = np.maximum.reduceat(self._ids[: bounds[-1]], bounds[:-1])[::2]
        return [self[int(np.diff(self._spans).argmax())], self[int(highest.argmax())]]


class DataRows:
    """The rows of several sets, for a reader that goes through them more than once."""

    def __init__(self, *sets: Prompts) -> None:
        self._sets = sets

    def __iter__(self) -> Iterator[DataRow]:
        for prompts in self._sets:
            yield from prompts.data_rows()


@dataclass(frozen=True)
class PromptSet:
    prompts: Prompts
    rows_read: int
    # After `*_max_samples`, before the length filter.
    rows_chosen: int
    truncated: int = 0
    cache_use: str = ""
    notes: Sequence[str] = ()
    # How many of the rows read have their ground truth in each column.
    truth_columns: Mapping[str | None, int] = field(default_factory=dict)

    @cached_property
    def fingerprint(self) -> str:
        checksum, separator, images = 0, array("i", [-1]), array("I")
        for prompt in self.prompts:
            checksum = zlib.crc32(separator + array("i", prompt.token_ids), checksum)
            data_row = prompt.data_row
            told = ascii((data_row.data_source, data_row.ground_truth, data_row.extra_info))
            checksum = zlib.crc32(told.encode(), checksum)
            images.extend(prompt.image_checksums)
        return f"{zlib.crc32(images, checksum):08x}"

    def describe(self) -> str:
        changes = {
            "left out by max_samples": self.rows_read - self.rows_chosen,
            "dropped as too long": self.rows_chosen - len(self.prompts),
            "truncated": self.truncated,
        }
        details = [f"{count:,} {what}" for what, count in changes.items() if count]
        kept = f"{len(self.prompts):,} of {self.rows_read:,} rows"
        return ", ".join(filter(None, [kept, *details, self.cache_use]))


def describe_truths(*sets: PromptSet) -> str:
    counts = sum((Counter(rows.truth_columns) for rows in sets), Counter[str | None]())
    if len(counts) < 2:
        return next(iter(counts), None) or "none (data.ground_truth_key)"
    return ", ".join(f"{name or 'none'} in {count:,} of the rows" for name, count in counts.most_common())


def load_prompts(
    files: Sequence[str],
    max_samples: int,
    data: Data,
    seed: int,
    renderer: Renderer | None,
    reads_truth: ReadsTruth = None,
) -> PromptSet:
    """Without a renderer, the prompts have no tokens and so no length limit. Images are not decoded."""
    rows = Rows(files, data, reads_truth)
    chosen = np.arange(len(rows))
    if 0 < max_samples < len(rows):
        order = generator(seed, Stream.ROW_CHOICE).permutation(chosen) if data.shuffle else chosen
        chosen = np.sort(order[:max_samples])
    notes = [
        f"The column {name} of {' or '.join(files)} does not reach the model. If it should, put it into the "
        "prompt's messages."
        for name in sorted(rows.unread_columns)
    ]
    if renderer is None:
        unplaced = {index: [range(0)] * len(images) for index, images in rows.images.items()}
        prompts = Prompts(rows, chosen, np.empty(0, np.int32), np.zeros((len(chosen), 2), int), unplaced)
        return PromptSet(prompts, len(rows), len(chosen), notes=notes, truth_columns=rows.truth_columns)

    if rows.has_chats:
        notes += renderer.check_template()
    found = tokenise(rows, chosen, renderer, data.cache_dir, hard_limit(data), data.filter_overlong_prompts)
    lengths, ids, image_spans = place_images(rows, chosen, found.tokens, renderer.images)
    limit = data.max_prompt_length
    starts = np.cumsum(lengths, dtype=np.int64) - lengths
    kept = lengths <= limit if data.filter_overlong_prompts else np.ones(len(chosen), bool)
    for place in found.tokens.faulty[kept[found.tokens.faulty]]:
        # This raises the fault, under the name that the row has now.
        renderer.encode([rows[chosen[place]]], hard_limit(data))
    overlong = np.flatnonzero(kept & (lengths > limit))
    for place in overlong:
        if data.truncation == "error":
            raise UserError(too_long(rows[chosen[place]], lengths[place], limit))
        own, index = ids[starts[place] : starts[place] + lengths[place]], int(chosen[place])
        own[:limit], image_spans[index] = renderer.truncate(
            own.tolist(), image_spans.get(index, []), limit, data.truncation, rows[index]
        )
    spans = np.column_stack([starts, starts + np.minimum(lengths, limit, dtype=np.int64)])
    prompts = Prompts(rows, chosen[kept], ids, spans[kept], image_spans)
    notes += found.notes
    return PromptSet(
        prompts, len(rows), len(chosen), len(overlong), found.cache_use, notes, rows.truth_columns
    )


def too_long(data_row: DataRow, length: int, limit: int) -> str:
    size = f"{length:,} tokens, more"
    if is_huge(data_row):
        size = f"about {len(str(data_row.prompt)):,} characters, and more tokens"
    return (
        f"{data_row.where}: the prompt has {size} than data.max_prompt_length={limit}. Raise that, "
        "drop such rows with data.filter_overlong_prompts=true, or cut them with data.truncation=left."
    )


class PromptStream:
    """Endless batches of places among so many prompts. The epoch and the position are its whole state."""

    def __init__(self, prompts: int, shuffle_seed: int | None, epoch: int, position: int) -> None:
        self._prompts, self._shuffle_seed = prompts, shuffle_seed
        self.epoch, self.position = epoch, position
        self._order = self._epoch_order()

    def take(self, count: int) -> list[int]:
        """What is left of an epoch is dropped if it does not fill the batch."""
        if self.position + count > self._prompts:
            self.epoch, self.position = self.epoch + 1, 0
            self._order = self._epoch_order()
        self.position += count
        return self._order[self.position - count : self.position].tolist()

    def take_across_epochs(self, count: int) -> list[int]:
        left = min(count, self._prompts - self.position)
        return self.take(left) + self.take(count - left)

    def _epoch_order(self) -> np.ndarray:
        if self._shuffle_seed is None:
            return np.arange(self._prompts)
        return generator(self._shuffle_seed, Stream.ROW_ORDER, self.epoch).permutation(self._prompts)
