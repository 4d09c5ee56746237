"""What each function of the Python API does in the driver."""

from typing import Any

from omegaconf import OmegaConf

from trainer.base.console import Console
from trainer.cli.command import compose_job
from trainer.config.keys import Flat, flatten
from trainer.config.load import load


def load_config(console: Console, arguments: list[str], values: dict[str, Any]) -> Flat:
    job = compose_job(arguments, values, console)
    rows = "data.val_files" if OmegaConf.select(job.composed, "trainer.val_only") else "data.train_files"
    # The rows may come later, as an argument of `train`.
    if lacks_rows := not OmegaConf.select(job.composed, rows):
        OmegaConf.update(job.composed, rows, "rows")
    loaded = load(job.composed, job.typed_keys)
    console.hide_secrets(loaded.config.model_dump())
    for warning in loaded.warnings:
        console.warn(warning)
    return flatten(loaded.config.model_dump()) | ({rows: []} if lacks_rows else {})
