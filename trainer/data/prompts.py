"""Choose prompts among the rows, hold them to the length limit, and draw them in batches."""

import zlib
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from data_prep.rows.schema import ReadsTruth
from reward.records import DataRow
from trainer.base.errors import UserError
from trainer.base.seeds import Stream, generator
from trainer.config.schema import Data
from trainer.data.diagnostics import AlreadyReported, Diagnostics
from trainer.data.images.placeholders import ImageSpans, place_images
from trainer.data.rendering import Renderer, is_huge
from trainer.data.row_sample import sample_rows
from trainer.data.rows import AgentChoice, Rows
from trainer.data.tokenising import hard_limit, tokenise, tokenise_cached
from workers.records import Image


@dataclass(frozen=True)
class Prompt:
    # The row's place among all rows of its files. With the step, it names the group.
    index: int
    data_row: DataRow
    token_ids: Sequence[int]
    # Reads them, since most who ask for a prompt do not need its images.
    images: Callable[[], Sequence[Image]] = field(default=tuple, compare=False)
    image_checksums: Sequence[int] = ()


class Prompts:
    """A compact sequence of prompts, each of which is made when it is asked for.

    `indices` [prompts] has each one's row, and `spans` [prompts, 2] its start and end in `ids`.
    """

    def __init__(
        self, rows: Rows, indices: np.ndarray, ids: np.ndarray, spans: np.ndarray, image_spans: ImageSpans
    ) -> None:
        self.rows, self.indices, self._ids, self._spans = rows, indices, ids, spans
        self._image_spans = image_spans

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, place: int) -> Prompt:
        index, (start, end) = int(self.indices[place]), self._spans[place].tolist()
        ids = array("i", self._ids[start:end].tobytes())
        checksums = [stored.checksum for stored in self.rows.images.get(index, ())]
        return Prompt(index, self.rows[index], ids, partial(self._images, index), checksums)

    def __iter__(self) -> Iterator[Prompt]:
        return map(self.__getitem__, range(len(self)))

    def data_rows(self) -> Iterator[DataRow]:
        return map(self.rows.__getitem__, self.indices.data)

    @property
    def most_images(self) -> int:
        places = self.rows.with_images(self.indices)
        return max((len(self.rows.images[self.indices[place]]) for place in places), default=0)

    def _images(self, index: int) -> list[Image]:
        pairs = zip(self.rows.images.get(index, ()), self._image_spans.get(index, ()), strict=True)
        return [Image(self.rows.image_column.read(stored), span) for stored, span in pairs]

    @cached_property
    def extremes(self) -> list[Prompt]:
        """The longest and the one with the highest token id: a model that can read these can read all."""
        if not self:
            return []
        bounds = self._spans.ravel()
        # Every other range is what lies between two prompts.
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
    """The training or validation prompts, and what became of the files' other rows.

    A check may tokenise only a sample. `prompts` then holds the sample, and the counts are scaled up to all.
    """

    prompts: Prompts
    rows_read: int
    # The number of usable rows, and of those that were dropped or cut as too long, or left out as bad.
    kept: int
    dropped: int = 0
    truncated: int = 0
    bad: int = 0
    is_sample: bool = False
    # Before any prompt is dropped or cut: the lengths of those drawn at random, and the longest of any tried.
    lengths: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    max_length: int = 0
    # Whether some of these lengths are only those of a huge prompt's start.
    is_understated: bool = False
    cache_use: str = ""
    warnings: Sequence[str] = ()
    # With `data.val_fraction`: what became of the rows in the other set, and their number.
    other_side: tuple[str, int] = ("", 0)

    @cached_property
    def fingerprint(self) -> str:
        checksum, separator, images = 0, array("i", [-1]), array("I")
        for prompt in self.prompts:
            checksum = zlib.crc32(separator + array("i", prompt.token_ids), checksum)
            data_row = prompt.data_row
            told = ascii((data_row.data_source, data_row.ground_truth, data_row.extra_info))
            told += ascii(sorted(data_row.columns.items())) if data_row.columns else ""
            told += data_row.agent or ""
            checksum = zlib.crc32(told.encode(), checksum)
            images.extend(prompt.image_checksums)
        return f"{zlib.crc32(images, checksum):08x}"

    def describe(self) -> str:
        fate, others = self.other_side
        changes = {
            fate: others,
            "left out by max_samples": self.rows_read - others - self.kept - self.dropped - self.bad,
            "bad": self.bad,
            "dropped as too long": self.dropped,
            "truncated": self.truncated,
        }
        details = [f"{count:,} {what}" for what, count in changes.items() if count]
        rows = f"{self.kept:,} of {self.rows_read:,} rows"
        if sources := self.prompts.rows.sources:
            rows += (
                f" in {' and '.join(sources)}"
                if len(sources) == len(self.prompts.rows.entries)
                else f", some in {' and '.join(sources)}"
            )
        text = ", ".join(filter(None, [rows, *details, self.cache_use]))
        return f"about {text} (from a sample of {len(self.lengths):,})" if self.is_sample else text


def describe_truths(*sets: PromptSet) -> str:
    """Say which columns the ground truths come from."""
    counts = sum(
        (rows.truth_columns for rows in dict.fromkeys(one.prompts.rows for one in sets)),
        Counter[str | None](),
    )
    if len(counts) < 2:
        return next(iter(counts), None) or "none (data.ground_truth_key)"
    return ", ".join(f"{name or 'none'} in {count:,} of the rows" for name, count in counts.most_common())


def load_prompts(
    files: Sequence[str],
    max_samples: int,
    data: Data,
    seed: int,
    diagnostics: Diagnostics | None = None,
    reads_truth: ReadsTruth = None,
    keeps_columns: bool = False,
    for_validation: bool = False,
    agents: AgentChoice | None = None,
) -> PromptSet:
    """Read and check all rows, and choose `max_samples` of them. The prompts have no tokens yet."""
    rows = Rows(files, data, reads_truth, diagnostics or Diagnostics(), keeps_columns, for_validation, agents)
    return choose_prompts(rows, np.arange(len(rows)), max_samples, data, seed)


def choose_prompts(rows: Rows, chosen: np.ndarray, max_samples: int, data: Data, seed: int) -> PromptSet:
    """Keep `max_samples` of the rows whose indices are `chosen`."""
    if 0 < max_samples < len(chosen):
        order = generator(seed, Stream.ROW_CHOICE).permutation(chosen) if data.shuffle else chosen
        chosen = np.sort(order[:max_samples])
    warnings = [
        f"The column {name} of {' or '.join(rows.entries)} does not reach the model. If it should, "
        + ("set data.image_key=image." if name == "image" else "put it into the prompt's messages.")
        for name in sorted(rows.unread_columns)
    ]
    unplaced = {index: [range(0)] * len(images) for index, images in rows.images.items()}
    # A view, which takes no memory.
    no_tokens = np.broadcast_to(0, (len(chosen), 2))
    prompts = Prompts(rows, chosen, np.empty(0, np.int32), no_tokens, unplaced)
    return PromptSet(prompts, len(rows) + rows.bad, len(chosen), bad=rows.bad, warnings=warnings)


def tokenise_prompts(
    loaded: PromptSet, data: Data, renderer: Renderer, diagnostics: Diagnostics, row_limit: int | None = None
) -> PromptSet:
    """Give loaded prompts their tokens, and drop, cut or refuse those over `data.max_prompt_length`.

    With `row_limit`, only a sample of about so many is tokenised, and the cache is left alone.
    """
    rows, chosen, limit = loaded.prompts.rows, loaded.prompts.indices, data.max_prompt_length
    warnings = [*loaded.warnings, *(renderer.check_template() if rows.has_chats else ())]
    is_drawn = np.ones(len(chosen), bool)
    if row_limit:
        chosen, is_drawn = sample_rows(rows, chosen, row_limit, renderer)
    is_good = np.ones(len(chosen), bool)

    with diagnostics.row_errors() as report:

        def refuse(place: int, error: UserError) -> None:
            if is_good[place]:
                report(rows[chosen[place]].where, error)
            is_good[place] = False

        if row_limit:
            tokens, cache_use = tokenise(rows, chosen, data, renderer, refuse), ""
        else:
            tokens, cache_use = tokenise_cached(rows, chosen, data, renderer, refuse, warnings)
        lengths, ids, image_spans = place_images(rows, chosen, tokens, renderer.images, refuse)
        starts, is_long = np.cumsum(lengths, dtype=np.int64) - lengths, lengths > limit
        is_kept = ~(is_long & data.filter_overlong_prompts)
        for place in tokens.faulty[is_kept[tokens.faulty]]:
            try:
                # The cache holds no messages, since they name the file that the row is in now.
                renderer.encode([rows[chosen[place]]], hard_limit(data))
            except UserError as error:
                refuse(place, error)
        is_kept &= is_good
        for place in np.flatnonzero(is_kept & is_long):
            index, prompt_ids = int(chosen[place]), ids[starts[place] : starts[place] + lengths[place]]
            row = rows[index]
            if data.truncation == "error":
                report(row.where, UserError(_too_long(row, lengths[place], limit)))
            try:
                prompt_ids[:limit], image_spans[index] = renderer.truncate(
                    prompt_ids.tolist(), image_spans.get(index, []), limit, data.truncation, row
                )
            except UserError as error:
                report(row.where, error)
                is_kept[place] = False
    if len(chosen) and not is_good.any():
        raise AlreadyReported("No prompt can be tokenised.")

    spans = np.column_stack([starts, starts + np.minimum(lengths, limit, dtype=np.int64)])
    scale, is_counted = loaded.kept / max(1, int(is_drawn.sum())), is_drawn & is_good
    usable, overlong = (round(int(mask.sum()) * scale) for mask in (is_counted, is_counted & is_long))
    dropped = overlong if data.filter_overlong_prompts else 0
    has_cut_short = hard_limit(data) and rows.has_huge_prompts
    return PromptSet(
        Prompts(rows, chosen[is_kept], ids, spans[is_kept], image_spans),
        loaded.rows_read,
        kept=usable - dropped,
        dropped=dropped,
        truncated=0 if hard_limit(data) else overlong,
        bad=loaded.bad + loaded.kept - usable,
        is_sample=scale > 1,
        lengths=lengths[is_counted],
        max_length=int(lengths[is_good].max(initial=0)),
        is_understated=bool(has_cut_short and any(is_huge(rows[index]) for index in chosen[is_long])),
        cache_use=cache_use,
        warnings=warnings,
        other_side=loaded.other_side,
    )


def _too_long(data_row: DataRow, length: int, limit: int) -> str:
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
