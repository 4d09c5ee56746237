"""Train: python -m trainer.main_ppo key=value ..."""

import sys
from collections.abc import Sequence

from trainer.base import shadowing
from trainer.base.seeds import seed_globally
from trainer.cli import preemption
from trainer.cli.command import Job, run_command
from trainer.cli.job_names import name_job
from trainer.config.load import load

__all__ = ["main"]


@shadowing.imported_first
def _train(job: Job) -> None:
    loaded, in_sweep = load(job.composed, job.typed_keys), job.sweep_name is not None
    job.console.hide_secrets(loaded.config.model_dump())
    config = name_job(job, loaded)
    preemption.require_resuming_if_requeued(config.trainer.resume_mode)
    stop = preemption.StopRequest(
        config.trainer.saves_checkpoints or config.trainer.save_final_model, job.console.say
    )
    job.when_preempted.callback(stop.hand_back)
    with stop.listening():
        # transformers takes seconds to import, which a mistyped key should not have to wait for.
        from trainer.run.training import train

        # For a user's loss that draws random numbers in this process.
        seed_globally(config.trainer.seed)
        train(config, loaded.warnings, job.console, stop, in_sweep=in_sweep)
    if in_sweep and stop.signal_name and not stop.under_submitit:
        stop.stop("Finished this job of the sweep", "Run again to go on.")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, by default that of the process, and return its exit status."""
    # This one stands if the process is killed.
    preemption.report_status(1)
    status = run_command(_train, sys.argv[1:] if arguments is None else arguments)
    preemption.report_status(status)
    return status


if __name__ == "__main__":
    sys.exit(main())
