"""The steps of converting a data set: find the source, convert each record, split, write."""

import argparse
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path

from data_prep.convert.command import DEFAULT_TEST_FRACTION, save_and_report, save_folder
from data_prep.convert.output import SPLITS, Split, SplitRow, output_file
from data_prep.convert.sources import Part, Source, hub_source, local_source
from data_prep.convert.splitting import Conversation, hold_out, keep_split
from data_prep.errors import DataError, printable
from data_prep.rows.reader import Record

# Returns a record's rows, or None, and counts what it drops by reason.
Converter = Callable[[Record, Counter[str]], Conversation | None]


def convert_dataset(
    args: argparse.Namespace,
    convert: Converter,
    subfolder: str = "",
    default_fraction: float = DEFAULT_TEST_FRACTION,
) -> None:
    """Convert the files or the hub dataset that `command_parser`'s flags name."""
    folder, path, dataset = save_folder(args) / subfolder, args.local_dataset_path, args.hub_dataset
    source = hub_source(dataset) if path is None else local_source(path, dataset.config)
    convert_source(source, folder, convert, args.test_fraction, default_fraction)


def convert_source(
    source: Source,
    folder: Path,
    convert: Converter,
    test_fraction: float | None,
    default_fraction: float = DEFAULT_TEST_FRACTION,
) -> None:
    _refuse_to_overwrite(source, folder)
    if test_fraction is not None:
        # The source's test rows are often a benchmark: they are left out, never mixed into training.
        source = Source(source.train, [], source.test + source.unused)
    _print_source(source)

    dropped: Counter[str] = Counter()
    train = _conversations(source.train, convert, dropped)
    rows: Iterator[SplitRow]
    if source.test:
        rows = keep_split(train, _conversations(source.test, convert, dropped), dropped)
    elif test_fraction == 0:
        rows = (("train", row) for conversation in train for row in conversation.rows)
    else:
        rows = hold_out(train, test_fraction or default_fraction, folder)
    save_and_report(folder, _numbered(rows), dropped)


def _refuse_to_overwrite(source: Source, folder: Path) -> None:
    outputs = {output_file(folder, split).resolve() for split in SPLITS}
    for part in source.train + source.test + source.unused:
        if part.path is not None and part.path.resolve() in outputs:
            raise DataError(
                f"The output would replace the input {part.name}. Choose another --local_save_dir."
            )


def _print_source(source: Source) -> None:
    labelled = [
        ("Train from" if source.test else "Reading", source.train),
        ("Test from", source.test),
        ("Not reading", source.unused),
    ]
    for label, parts in labelled:
        for part in parts:
            print(printable(f"{label} {part.name}"), flush=True)


def _conversations(parts: list[Part], convert: Converter, dropped: Counter[str]) -> Iterator[Conversation]:
    empty = True
    for record in chain.from_iterable(part.records for part in parts):
        if (conversation := convert(record, dropped)) is not None:
            empty = False
            yield conversation
    if empty:
        reasons = "; ".join(f"{reason}: {count:,}" for reason, count in dropped.most_common())
        raise DataError(
            f"No usable rows in {', '.join(part.name for part in parts)} ({reasons or 'it is empty'}). "
            "Check that this is the right preprocessor for the data."
        )


def _numbered(rows: Iterable[SplitRow]) -> Iterator[SplitRow]:
    """Add verl's `split` and `index` to the rows that have an extra_info."""
    counts: Counter[Split] = Counter()
    for split, row in rows:
        if "extra_info" in row:
            row["extra_info"] = {"split": split, "index": counts[split], **row["extra_info"]}
        counts[split] += 1
        yield split, row
