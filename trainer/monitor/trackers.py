"""wandb and TensorBoard. Each is imported only when asked for."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from data_prep.paths import local_path
from trainer.base.errors import UserError
from trainer.base.files import write_text
from trainer.base.secrets import redact
from trainer.config.schema import Trainer
from trainer.store.run_folder import WANDB_RUN

# The rows of each table of responses, by its name.
Tables = dict[str, list[dict[str, Any]]]
Tracker = Callable[[int, Mapping[str, float], Tables], None]

_STEP = "training/global_step"


class _WandbRun(BaseModel):
    id: str
    # The first of wandb's steps that is still free.
    next_step: int


@contextmanager
def _needing_package(name: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise UserError(
            f"trainer.logger={name} needs a package that is missing ({error}). Install it."
        ) from error


def _folder_from(variable: str) -> Path | None:
    return local_path(path) if (path := os.environ.get(variable)) else None


@contextmanager
def wandb(trainer: Trainer, config: Mapping[str, Any], folder: Path, continues: bool) -> Iterator[Tracker]:
    """Start a wandb run, or resume the folder's if this run `continues` it.

    wandb drops what is logged to a step that it has passed, as a resumed run's first steps may be. Its step
    count then runs ahead, so the charts go by ours. It cannot delete a step either, so it is not sent those
    again that a restart within this job repeats.
    """
    with _needing_package("wandb"):
        import wandb

    file = folder / WANDB_RUN
    try:
        earlier = _WandbRun.model_validate_json(file.read_bytes()) if continues and file.exists() else None
    except ValidationError:
        raise UserError(f"{file} does not name a wandb run. Remove it to start a new one.") from None
    try:
        run = wandb.init(
            id=earlier.id if earlier else None,
            resume="allow" if earlier else None,
            project=trainer.project_name,
            name=trainer.experiment_name,
            dir=_folder_from("WANDB_DIR") or folder,
            config=redact(config),
            # wandb would otherwise record the command line and all output, secrets included.
            settings=wandb.Settings(x_disable_meta=True, console="off"),
        )
    except wandb.Error as error:
        anew = f" If the run {earlier.id} is gone from wandb, remove {file}." if earlier else ""
        raise UserError(
            f"wandb did not start: {error}\nRun `wandb login`, set WANDB_MODE=offline, or take wandb out of "
            f"trainer.logger.{anew}"
        ) from error
    run.define_metric("*", step_metric=_STEP)
    state = _WandbRun(id=run.id, next_step=earlier.next_step if earlier else 0)
    last_step, last_names = -1, set[str]()

    def log(step: int, metrics: Mapping[str, float], tables: Tables) -> None:
        nonlocal last_step, last_names
        if step == last_step:
            # A step that was cut short gets its validation now.
            metrics = {name: value for name, value in metrics.items() if name not in last_names}
            tables = {name: rows for name, rows in tables.items() if name not in last_names}
        if step < last_step or not metrics:
            return
        last_step, last_names = step, {*metrics, *tables, *(last_names if step == last_step else ())}
        wandb_step = max(step, state.next_step)
        state.next_step = wandb_step + 1
        write_text(file, state.model_dump_json())
        media = {
            name: wandb.Table(columns=list(rows[0]), data=[list(row.values()) for row in rows])
            for name, rows in tables.items()
        }
        run.log({**metrics, **media, _STEP: step}, step=wandb_step, commit=True)

    exit_code = 1
    try:
        yield log
        exit_code = 0
    finally:
        run.finish(exit_code=exit_code)


@contextmanager
def tensorboard(folder: Path, continued_step: int | None) -> Iterator[Tracker]:
    """Open a TensorBoard log, and hide what an earlier run logged after `continued_step`."""
    with _needing_package("tensorboard"):
        from torch.utils.tensorboard import SummaryWriter

    purge_step = None if continued_step is None else continued_step + 1
    with SummaryWriter(
        _folder_from("TENSORBOARD_DIR") or folder / "tensorboard", purge_step=purge_step
    ) as writer:

        def log(step: int, metrics: Mapping[str, float], _: Tables) -> None:
            for name, value in metrics.items():
                writer.add_scalar(name, value, step)
            writer.flush()

        yield log
