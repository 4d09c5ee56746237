"""Check one job of a command line."""

import signal
import sys
from collections.abc import Sequence

from omegaconf import OmegaConf

from trainer.check.findings import Findings, Options
from trainer.cli import command_line, sweeps
from trainer.cli.command import Job
from trainer.cli.job_names import name_job
from trainer.config.load import load

_TASK_KEYS = ("hydra.launcher.nodes", "hydra.launcher.tasks_per_node")


def check_job(job: Job, arguments: Sequence[str], options: Options) -> None:
    findings = Findings(job.console)
    if job.sweep_name is not None:
        tasks = [text.lstrip("+") for text in arguments if command_line.key_of(text) in _TASK_KEYS]
        with findings.catching():
            if tasks:
                sweeps.require_one_task(OmegaConf.from_dotlist(tasks).hydra)
    with findings.catching():
        loaded = load(job.composed, job.typed_keys, report=findings.add_config_problems)
        job.console.hide_secrets(loaded.config.model_dump())
        config = name_job(job, loaded)
        findings.warnings += loaded.warnings
        # transformers takes seconds to import, which a missing key should not have to wait for.
        from trainer.check.survey import survey

        # An exit that unwinds, so that the self-test's files are removed.
        earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        try:
            survey(config, findings, options, in_sweep=job.sweep_name is not None)
        finally:
            signal.signal(signal.SIGTERM, earlier or signal.SIG_DFL)
    findings.conclude()
