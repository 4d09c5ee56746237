"""Score a model on data.val_files: python -m trainer.main_eval key=value ..."""

import signal
import sys
from collections.abc import Sequence

from trainer.base import shadowing
from trainer.cli.command import Job, run_command
from trainer.evaluation.settings import load_settings

__all__ = ["main"]


@shadowing.imported_first
def _evaluate(job: Job) -> None:
    loaded = load_settings(job.composed, job.typed_keys)
    job.console.hide_secrets(loaded.config.model_dump())
    # transformers takes seconds to import, which a mistyped key should not have to wait for.
    from trainer.evaluation.run import evaluate

    # An exit that unwinds, so that a model exported for this evaluation is removed.
    earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        evaluate(loaded.config, loaded.warnings, job.console, job.sweep_name)
    finally:
        signal.signal(signal.SIGTERM, earlier or signal.SIG_DFL)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, by default that of the process, and return its exit status."""
    return run_command(_evaluate, sys.argv[1:] if arguments is None else arguments)


if __name__ == "__main__":
    sys.exit(main())
