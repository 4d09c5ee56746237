"""Train one job in a process that is the job's own, where signals ask it to save and stop."""

from collections.abc import Sequence

from trainer.base.seeds import seed_globally
from trainer.cli import preemption
from trainer.cli.command import Job
from trainer.config.schema import Config


def train_job(job: Job, config: Config, warnings: Sequence[str]) -> None:
    in_sweep = job.sweep_name is not None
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
        train(config, warnings, job.console, stop, in_sweep=in_sweep)
    if in_sweep and stop.signal_name and not stop.under_submitit:
        stop.stop("Finished this job of the sweep", "Run again to go on.")
