"""Report on runs in one HTML file that works offline: python -m trainer.report RUN... -o FILE.html"""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path

from data_prep.errors import DataError
from data_prep.invocation import command_name

__all__ = ["main"]


def _megabytes(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a size above 0")
    return float(text)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, by default sys.argv, and return its exit status."""
    parser = argparse.ArgumentParser(
        prog=command_name("trainer.report"), description=__doc__, allow_abbrev=False
    )
    parser.add_argument(
        "runs", nargs="+", metavar="RUN", help="the folder of a run, a sweep, an evaluation or dumps"
    )
    parser.add_argument(
        "-o", "--output", default="report.html", metavar="FILE", help="the page (default: %(default)s)"
    )
    parser.add_argument(
        "--max-mb",
        type=_megabytes,
        default=25,
        metavar="MB",
        help="room for responses in the page; with more, it holds a sample (default: %(default)s)",
    )
    args = parser.parse_args(arguments)
    # --help need not wait for these.
    from trainer.base.console import Console
    from trainer.base.errors import UserError
    from trainer.report.page import write_report

    console = Console()
    try:
        write_report(list(map(Path, args.runs)), Path(args.output), int(args.max_mb * 1e6), console)
    except (UserError, DataError, OSError) as error:
        console.error(str(error))
        return 1
    except KeyboardInterrupt:
        console.error("Interrupted.")
        return 130
    return 0
