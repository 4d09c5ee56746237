"""Evaluate one job in a process that is the job's own."""

import signal
import sys
from pathlib import Path

from trainer.cli.command import Job
from trainer.evaluation.settings import load_settings


def evaluate_job(job: Job) -> Path:
    """Return the folder with the results."""
    loaded = load_settings(job.composed, job.typed_keys)
    job.console.hide_secrets(loaded.config.model_dump())
    # transformers takes seconds to import, which a mistyped key should not have to wait for.
    from trainer.evaluation.run import evaluate

    # An exit that unwinds, so that a model exported for this evaluation is removed.
    earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        return evaluate(loaded.config, loaded.warnings, job.console, job.sweep_name)
    finally:
        signal.signal(signal.SIGTERM, earlier or signal.SIG_DFL)
