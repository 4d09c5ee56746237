"""Score a model on data.val_files: python -m trainer.main_eval key=value ..."""

import sys
from collections.abc import Sequence

from trainer.base import shadowing
from trainer.cli.command import Job, run_command
from trainer.evaluation.command import evaluate_job

__all__ = ["main"]


@shadowing.imported_first
def _evaluate(job: Job) -> None:
    evaluate_job(job)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, by default that of the process, and return its exit status."""
    return run_command(_evaluate, sys.argv[1:] if arguments is None else arguments)


if __name__ == "__main__":
    sys.exit(main())
