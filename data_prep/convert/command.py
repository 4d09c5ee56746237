"""What every preprocessor's command line shares: flags, the summary, and errors without a traceback."""

import argparse
import sys
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from data_prep.convert.output import Split, SplitRow, output_file, write_splits
from data_prep.convert.sources import HubDataset
from data_prep.errors import DataError, printable
from data_prep.invocation import command_name
from data_prep.paths import local_path

DEFAULT_TEST_FRACTION = 0.1
_HELP_WIDTH = 78


def command_parser(
    module: str, description: str | None, hub_dataset: HubDataset | None = None, save_dir: str | None = None
) -> argparse.ArgumentParser:
    """Build the shared flags. `hub_dataset` is the default input, and `save_dir` verl's default output."""
    command = command_name(f"data_prep.{module}")
    source = " --local_dataset_path raw.jsonl" if hub_dataset else ""
    parser = argparse.ArgumentParser(
        command,
        description=textwrap.fill(description or "", _HELP_WIDTH),
        epilog=f"example:\n  {command}{source} --local_save_dir data/{module}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    if hub_dataset:
        help_text = f"the raw data, as parquet or JSON (default: download {hub_dataset.name})"
        parser.add_argument("--local_dataset_path", metavar="FILE_OR_DIR", help=help_text)
        parser.set_defaults(hub_dataset=hub_dataset)
    help_text = f"the folder to write to ({f'default {save_dir}' if save_dir else 'required'})"
    parser.add_argument("--local_save_dir", metavar="DIR", default=save_dir, help=help_text)
    parser.add_argument(
        "--test_fraction",
        metavar="F",
        type=_fraction,
        help="share of the rows to hold out for test.parquet; 0 writes none (default: keep the source's "
        "own split, else 0.1)",
    )
    parser.add_argument("--local_dir", metavar="DIR", help="deprecated name that overrides --local_save_dir")
    parser.add_argument("--hdfs_dir", help=argparse.SUPPRESS)
    return parser


def save_folder(args: argparse.Namespace) -> Path:
    if args.hdfs_dir is not None:
        raise DataError(
            "--hdfs_dir is not supported. Write to --local_save_dir, then copy the files to HDFS."
        )
    if args.local_dir is not None:
        print("--local_dir is deprecated: use --local_save_dir.", file=sys.stderr)
    folder = args.local_save_dir if args.local_dir is None else args.local_dir
    if not folder:
        raise DataError("Pass --local_save_dir DIR, the folder to write to.")
    return local_path(folder)


def save_generated(
    args: argparse.Namespace, rows: int, generate: Callable[[Split, int], Iterable[dict[str, Any]]]
) -> None:
    """Divide `rows` between the splits, and write what `generate(split, count)` yields for each."""
    fraction = DEFAULT_TEST_FRACTION if args.test_fraction is None else args.test_fraction
    least = 2 if fraction else 1
    if rows < least:
        raise DataError(f"--rows {rows} would leave a file empty. Ask for {least} or more.")
    test = min(max(1, round(rows * fraction)), rows - 1) if fraction else 0
    sizes: dict[Split, int] = {"train": rows - test, "test": test}
    split_rows = ((split, row) for split, size in sizes.items() for row in generate(split, size))
    save_and_report(save_folder(args), split_rows, dropped=Counter())


def save_and_report(folder: Path, rows: Iterable[SplitRow], dropped: Counter[str]) -> None:
    """Write the rows and print the summary. `dropped` may fill up while the rows are being read."""
    counts = write_splits(folder, rows)
    print(f"Rows kept: {counts.total():,}")
    for split, count in sorted(counts.items(), reverse=True):
        print(printable(f"  {output_file(folder, split)}: {count:,}"))
    print(f"Dropped: {dropped.total():,}")
    for reason, count in dropped.most_common():
        print(printable(f"  {reason}: {count:,}"))


@contextmanager
def exit_without_traceback() -> Iterator[None]:
    """End the command with a message and a non-zero status in place of a traceback."""
    try:
        yield
    except (DataError, OSError) as error:
        sys.exit(printable(f"error: {error}"))
    except KeyboardInterrupt:
        sys.exit(130)


def _fraction(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to below 1, such as 0.1")
