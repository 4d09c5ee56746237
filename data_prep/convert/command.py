"""What every preprocessor's command line shares: flags, the summary, and errors without a traceback."""

import argparse
import sys
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from data_prep.convert.output import Side, output_file, write_sides
from data_prep.errors import DataError, printable
from data_prep.invocation import command_name
from data_prep.paths import local_path

DEFAULT_TEST_FRACTION = 0.1
_HELP_WIDTH = 78


def command_parser(
    module: str, description: str | None, save_dir: str | None = None
) -> argparse.ArgumentParser:
    """The flags about output. `save_dir` is the default of verl's script, where it has one."""
    command = command_name(f"data_prep.{module}")
    parser = argparse.ArgumentParser(
        command,
        description=textwrap.fill(description or "", _HELP_WIDTH),
        epilog=f"example:\n  {command} --local_dataset_path raw.jsonl --local_save_dir data/{module}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--local_save_dir",
        metavar="DIR",
        default=save_dir,
        help=f"the folder to write to (default {save_dir})"
        if save_dir
        else "the folder to write to (required)",
    )
    parser.add_argument(
        "--test_fraction",
        metavar="F",
        type=_fraction,
        help="share of the rows to hold out for test.parquet; 0 writes none (default: keep the source's "
        "own split, else 0.1)",
    )
    parser.add_argument(
        "--local_dir", metavar="DIR", help="deprecated name of --local_save_dir; wins over it"
    )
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


def split_sizes(rows: int, test_fraction: float | None) -> dict[str, int]:
    """For a generated task."""
    fraction = DEFAULT_TEST_FRACTION if test_fraction is None else test_fraction
    least = 2 if fraction else 1
    if rows < least:
        raise DataError(f"--rows {rows} would leave a file empty. Ask for {least} or more.")
    test = min(max(1, round(rows * fraction)), rows - 1) if fraction else 0
    return {"train": rows - test, "test": test}


def save_and_report(folder: Path, rows: Iterable[tuple[Side, dict[str, Any]]], dropped: Counter[str]) -> None:
    """Write the rows and print the summary. `dropped` may fill up while the rows are being read."""
    counts = write_sides(folder, rows)
    print(f"Rows kept: {counts.total():,}")
    for side, count in sorted(counts.items(), reverse=True):
        print(printable(f"  {output_file(folder, side)}: {count:,}"))
    print(f"Dropped: {dropped.total():,}")
    for reason, count in dropped.most_common():
        print(printable(f"  {reason}: {count:,}"))


@contextmanager
def short_errors() -> Iterator[None]:
    """End the command with a message and a non-zero status in place of a traceback."""
    try:
        yield
    except (DataError, OSError) as error:
        sys.exit(printable(f"error: {error}"))
    except KeyboardInterrupt:
        sys.exit(130)


def _fraction(text: str) -> float:
    try:
        if 0 <= float(text) < 1:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to below 1, such as 0.1")
