"""Read all rows, go on past the bad ones, and tokenise as many as a few seconds allow."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from data_prep.errors import DataError
from data_prep.rows.reader import read_records
from data_prep.rows.schema import ReadsTruth
from reward.records import DataRow
from trainer.base.errors import UserError
from trainer.check.findings import MISTAKES, Findings
from trainer.config.schema import Data
from trainer.data.images.column import ImageColumn, Stored
from trainer.data.images.placeholders import image_size, unreadable_image
from trainer.data.long_prompts import hard_limit, is_huge
from trainer.data.prompts import Prompt, Prompts, PromptSet, load_prompts, too_long
from trainer.data.rendering import Renderer
from trainer.data.rows import parse_prompt_row
from trainer.data.tokenizer_check import Alphabet
from workers.records import Image

# Up to both, all rows are tokenised. Beyond, so many are drawn, and the longest texts are added.
SAMPLED_ROWS = 4_000
_SAMPLED_CHARACTERS = 3_000_000
_FEWEST_SAMPLED = 200
_LONGEST_SHARE = 0.05
_MOST_UNUSUAL = 1_000
_ROWS_AT_ONCE = 256


class Listed(Prompts):
    """Prompts that are held as objects."""

    def __init__(self, prompts: list[Prompt]) -> None:
        self._prompts = prompts
        by_length = max(prompts, key=lambda prompt: len(prompt.token_ids), default=None)
        by_id = max(prompts, key=lambda prompt: max(prompt.token_ids, default=0), default=None)
        self.extremes = [by_length, by_id] if by_length and by_id else []

    def __len__(self) -> int:
        return len(self._prompts)

    def __getitem__(self, place: int) -> Prompt:
        return self._prompts[place]

    @property
    def most_images(self) -> int:
        return max((len(prompt.image_checksums) for prompt in self._prompts), default=0)

    def data_rows(self) -> Iterator[DataRow]:
        return (prompt.data_row for prompt in self._prompts)


@dataclass(frozen=True)
class Reading:
    """Rows without tokens, after `*_max_samples`."""

    prompts: Prompts
    rows_read: int
    truth_columns: Mapping[str | None, int]
    notes: Sequence[str] = ()
    bad: int = 0


@dataclass(frozen=True)
class RowSample(PromptSet):
    """`prompts` are those that were tokenised and kept. With `is_whole` off, the counts are scaled up."""

    kept: int = 0
    bad: int = 0
    is_whole: bool = True
    # In tokens, before any is dropped or cut: of the rows drawn at random, and the most of any row tried.
    lengths: Sequence[int] = field(default_factory=list)
    most_tokens: int = 0
    # Whether some of these lengths are only those of a huge prompt's start.
    is_understated: bool = False

    def describe(self) -> str:
        about = "" if self.is_whole else "about "
        changes = {
            "left out by max_samples": self.rows_read - self.rows_chosen - self.bad,
            "bad": self.bad,
            "dropped as too long": self.rows_chosen - self.kept,
            "truncated": self.truncated,
        }
        details = [f"{count:,} {what}" for what, count in changes.items() if count]
        sampled = "" if self.is_whole else f" (from a sample of {len(self.lengths):,})"
        return ", ".join([f"{about}{self.kept:,} of {self.rows_read:,} rows", *details]) + sampled


def read_rows(
    files: Sequence[str],
    max_samples: int,
    data: Data,
    seed: int,
    findings: Findings,
    reads_truth: ReadsTruth = None,
) -> Reading:
    """Raises if no row can be read."""
    try:
        rows = load_prompts(files, max_samples, data, seed, None, reads_truth)
        return Reading(rows.prompts, rows.rows_read, rows.truth_columns, rows.notes)
    except MISTAKES as error:
        first = error
    good: list[Prompt] = []
    faults: list[tuple[str, str]] = []
    truths = Counter[str | None]()
    for file in files:
        with findings.noting():
            for prompt in _good_rows(file, data, faults, truths, reads_truth):
                good.append(replace(prompt, index=len(good)))
    findings.add_for_rows(faults)
    if not any(message == str(first) for _, message in faults):
        findings.add(str(first))
    if not good:
        raise UserError(findings.problems[-1])
    chosen = Listed(good[:max_samples] if max_samples > 0 else good)
    return Reading(chosen, len(good) + len(faults), truths, bad=len(faults))


def _good_rows(
    file: str, data: Data, faults: list[tuple[str, str]], truths: Counter[str | None], reads_truth: ReadsTruth
) -> Iterator[Prompt]:
    if file.startswith("builtin:"):
        rows = load_prompts([file], -1, data, 0, None)
        truths.update(rows.truth_columns)
        yield from rows.prompts
        return
    column = ImageColumn(data.image_key)

    def read(images: list[Stored]) -> list[Image]:
        return [Image(column.read(stored), range(0)) for stored in images]

    for record in read_records(file):
        try:
            images = column.add(record, file)
            row = parse_prompt_row(record, data, bool(images), reads_truth)
        except (DataError, UserError) as error:
            faults.append((record.where, str(error)))
        else:
            truths[row.truth_column] += 1
            data_row = DataRow(
                row.data_source, row.prompt, row.ground_truth, row.extra_info, row.where, row.tools
            )
            yield Prompt(0, data_row, [], partial(read, images), [own.checksum for own in images])


def sample_rows(reading: Reading, data: Data, renderer: Renderer, findings: Findings) -> RowSample:
    """As `load_prompts` does for all rows."""
    rows, limit = reading.prompts, data.max_prompt_length
    drawn, longest = _choose(rows)
    places = sorted(drawn | longest | (_unusual(rows, renderer) if len(drawn) < len(rows) else set()))
    tried, notes = [rows[place] for place in places], list(reading.notes)
    if any(not isinstance(prompt.data_row.prompt, str) for prompt in tried):
        notes += renderer.check_template()
    faults: list[tuple[str, str]] = []
    kept, lengths, most = [], [], 0
    for place, prompt in zip(places, _tokenised(tried, data, renderer, faults), strict=True):
        if not prompt:
            continue
        length, where = len(prompt.token_ids), prompt.data_row.where
        most = max(most, length)
        if place in drawn:
            lengths.append(length)
        if length <= limit:
            kept.append(prompt)
        elif not data.filter_overlong_prompts:
            if data.truncation == "error":
                faults.append((where, too_long(prompt.data_row, length, limit)))
            ids, spans = list(prompt.token_ids), [image.span for image in prompt.images()]
            try:
                kept.append(
                    _with_tokens(
                        prompt, *renderer.truncate(ids, spans, limit, data.truncation, prompt.data_row)
                    )
                )
            except UserError as error:
                faults.append((where, str(error)))
    findings.add_for_rows(faults)
    if tried and not most:
        raise UserError(findings.problems[-1])

    scale = len(rows) / max(1, len(drawn))
    usable, overlong = round(len(lengths) * scale), round(sum(own > limit for own in lengths) * scale)
    return RowSample(
        prompts=Listed(kept),
        rows_read=reading.rows_read,
        rows_chosen=usable,
        notes=notes,
        truth_columns=reading.truth_columns,
        truncated=0 if data.filter_overlong_prompts or data.truncation == "error" else overlong,
        kept=usable - overlong * data.filter_overlong_prompts,
        bad=reading.bad + len(rows) - usable,
        is_whole=len(drawn) == len(rows),
        lengths=lengths,
        most_tokens=most,
        is_understated=most > limit and bool(hard_limit(data)) and any(is_huge(p.data_row) for p in tried),
    )


def is_dropped(prompt: Prompt, data: Data, renderer: Renderer) -> bool:
    if not data.filter_overlong_prompts:
        return False
    (tokenised,) = _tokenised([prompt], data, renderer, [])
    return tokenised is not None and len(tokenised.token_ids) > data.max_prompt_length


def _choose(rows: Prompts) -> tuple[set[int], set[int]]:
    """The places of a random sample, and of the longest texts, which are the likeliest to stop a run."""
    sizes = np.fromiter((len(str(data_row.prompt)) for data_row in rows.data_rows()), int, len(rows))
    affordable = _SAMPLED_CHARACTERS * len(rows) // max(1, int(sizes.sum()))
    count = _FEWEST_SAMPLED if rows.most_images else min(SAMPLED_ROWS, max(affordable, _FEWEST_SAMPLED))
    if count >= len(rows):
        return set(range(len(rows))), set()
    drawn = np.random.default_rng(0).choice(len(rows), count, replace=False)
    longest = np.argsort(-sizes, kind="stable")[: max(1, int(count * _LONGEST_SHARE))]
    longest = longest[: 1 + np.searchsorted(np.cumsum(sizes[longest]), _SAMPLED_CHARACTERS // 2)]
    return set(drawn.tolist()), set(longest.tolist())


def _unusual(rows: Prompts, renderer: Renderer) -> set[int]:
    """Those that a template or tokenizer may fail on, though it takes all rows before them."""
    places, alphabet = set[int](), Alphabet()
    # Of each kind, the one that is least likely to be dropped as too long.
    shortest: dict[Hashable, tuple[int, int]] = {}
    for place, data_row in enumerate(rows.data_rows()):
        prompt = data_row.prompt
        text = prompt if isinstance(prompt, str) else "".join(message["content"] for message in prompt)
        known = shortest.get(kind := renderer.kind_of(data_row))
        if not known or len(text) < known[0]:
            shortest[kind] = len(text), place
        if not known or not alphabet.covers(text) or renderer.special_token_in(data_row):
            places.add(place)
            alphabet.add(text)
            if len(places) == _MOST_UNUSUAL:
                break
    return places | {place for _, place in shortest.values()}


def _tokenised(
    prompts: list[Prompt],
    data: Data,
    renderer: Renderer,
    faults: list[tuple[str, str]],
    at_once: int = _ROWS_AT_ONCE,
) -> Iterator[Prompt | None]:
    """None stands for a prompt that cannot be rendered."""
    for start in range(0, len(prompts), at_once):
        part = prompts[start : start + at_once]
        found: dict[int, UserError] = {}
        try:
            encoded = renderer.encode([prompt.data_row for prompt in part], hard_limit(data), found)
            placed = [_placed(prompt, ids, data, renderer) for prompt, ids in zip(part, encoded, strict=True)]
        except UserError as error:
            if len(part) > 1:
                yield from _tokenised(part, data, renderer, faults, 1)
            else:
                faults.append(
                    (
                        part[0].data_row.where,
                        str(error if data.filter_overlong_prompts else found.get(0, error)),
                    )
                )
                yield None
        else:
            for place, prompt in enumerate(placed):
                is_kept = not data.filter_overlong_prompts or len(prompt.token_ids) <= data.max_prompt_length
                if is_kept and place in found:
                    faults.append((prompt.data_row.where, str(found[place])))
                yield None if is_kept and place in found else prompt


def _placed(prompt: Prompt, ids: list[int], data: Data, renderer: Renderer) -> Prompt:
    where, images = prompt.data_row.where, prompt.images()
    names = [f"{where}: {data.image_key}[{index}]" for index in range(len(images))]
    if not renderer.images:
        if images:
            raise unreadable_image(names[0])
        return replace(prompt, token_ids=ids)
    sizes = [image_size(image.data, name) for image, name in zip(images, names, strict=True)]
    return _with_tokens(prompt, *renderer.images.expand(ids, sizes, where))


def _with_tokens(prompt: Prompt, ids: list[int], spans: list[range]) -> Prompt:
    def images() -> list[Image]:
        return [replace(image, span=span) for image, span in zip(prompt.images(), spans, strict=True)]

    return replace(prompt, token_ids=ids, images=images)
