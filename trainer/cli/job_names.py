"""Give a job of the command line its name and its folder."""

import copy
import os

from omegaconf import OmegaConf

from trainer.cli import preemption, sweeps
from trainer.cli.command import Job
from trainer.config.keys import defaults
from trainer.config.load import Loaded, load
from trainer.config.schema import Config
from trainer.run.jobs import automatic_name


def name_job(job: Job, loaded: Loaded) -> Config:
    """Return the job's config, with an automatic name if it has none, and its subfolder in a sweep."""
    config = loaded.config
    if is_unnamed(job):
        named = copy.deepcopy(job.composed)
        name = automatic_name(config, job.swept_keys, is_requeued=preemption.is_requeued())
        named.trainer.experiment_name = name
        # Loaded again, since other keys may be made of the name. Any problem has been reported already.
        config = load(named, job.typed_keys, report=lambda *_: None).config
    return sweeps.for_job(config, job.sweep_name) if job.sweep_name else config


def is_unnamed(job: Job) -> bool:
    given = OmegaConf.to_container(job.composed.trainer, resolve=False)
    assert isinstance(given, dict)
    return (
        given.get("experiment_name") == defaults()["trainer.experiment_name"]
        and "WANDB_NAME" not in os.environ
        and "${trainer.experiment_name}" in str(given.get("default_local_dir"))
    )
