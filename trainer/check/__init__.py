"""Check a run before it is queued: python -m trainer.check [--model] key=value ..."""

import argparse
from collections.abc import Sequence

from data_prep.invocation import command_name

__all__ = ["main"]

_KEYS = """\
The keys are those of training, and so are these flags:
  --config-name NAME  start from NAME.yaml, such as the built-in quickstart
  --config-dir DIR    a folder with such files of your own
The exit status is 1 if the run has a problem."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Check a command line, by default the process's own. The exit status is 1 if it has a problem."""
    parser = argparse.ArgumentParser(
        prog=command_name("trainer.check"),
        usage="%(prog)s [--model] [--response-length N] [--zero-variance SHARE] key=value ...",
        description=__doc__,
        epilog=_KEYS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--model", action="store_true", help="load the model, and test it on this machine")
    parser.add_argument(
        "--response-length",
        type=int,
        metavar="N",
        help="the median that the model of the GPUs' use assumes (a quarter of data.max_response_length)",
    )
    parser.add_argument(
        "--zero-variance",
        type=float,
        default=0.0,
        metavar="SHARE",
        help="the share of groups with equal scores that it assumes (0)",
    )
    args, keys = parser.parse_known_args(arguments)
    if args.response_length is not None and args.response_length < 1:
        parser.error("--response-length must be at least 1")
    if not 0 <= args.zero_variance < 1:
        parser.error("--zero-variance must be at least 0 and below 1")
    # --help need not wait for torch.
    from trainer.check.findings import Options
    from trainer.check.job import check_job
    from trainer.cli.command import run_command
    from trainer.cli.command_line import without_launcher

    overrides, options = without_launcher(keys), Options(args.model, args.response_length, args.zero_variance)
    return run_command(lambda job: check_job(job, overrides, options), overrides)
