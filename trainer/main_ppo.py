"""Train: python -m trainer.main_ppo key=value ..."""

import sys
from collections.abc import Sequence

from trainer.base import shadowing
from trainer.cli import preemption
from trainer.cli.command import Job, run_command
from trainer.cli.job_names import name_job
from trainer.cli.training import train_job
from trainer.config.load import load

__all__ = ["main"]


@shadowing.imported_first
def _train(job: Job) -> None:
    loaded = load(job.composed, job.typed_keys)
    job.console.hide_secrets(loaded.config.model_dump())
    train_job(job, name_job(job, loaded), loaded.warnings)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, by default that of the process, and return its exit status."""
    # This one stands if the process is killed.
    preemption.report_status(1)
    status = run_command(_train, sys.argv[1:] if arguments is None else arguments)
    preemption.report_status(status)
    return status


if __name__ == "__main__":
    sys.exit(main())
