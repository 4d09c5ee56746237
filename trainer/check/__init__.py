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
        usage="%(prog)s [--model] key=value ...",
        description=__doc__,
        epilog=_KEYS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--model", action="store_true", help="load the model, and test it on this machine")
    args, keys = parser.parse_known_args(arguments)
    # --help need not wait for torch.
    from trainer.check.job import check_job
    from trainer.cli.command import run_command
    from trainer.cli.command_line import without_launcher

    overrides = without_launcher(keys)
    return run_command(lambda job: check_job(job, overrides, args.model), overrides)
