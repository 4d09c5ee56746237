"""wandb and TensorBoard. Each is imported only when asked for."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from trainer.config.schema import Config
from trainer.config.secrets import redact
from trainer.errors import UserError

Tracker = Callable[[int, Mapping[str, float]], None]


@contextmanager
def _needing_package(name: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise UserError(
            f"trainer.logger={name} needs a package that is missing ({error}). Install it."
        ) from error


@contextmanager
def wandb(config: Config, folder: Path) -> Iterator[Tracker]:
    with _needing_package("wandb"):
        import wandb

    try:
        run = wandb.init(
            project=config.trainer.project_name,
            name=config.trainer.experiment_name,
            dir=os.environ.get("WANDB_DIR") or folder,
            config=redact(config.model_dump()),
            # wandb would otherwise record the command line and all output, secrets included.
            settings=wandb.Settings(x_disable_meta=True, console="off"),
        )
    except wandb.Error as error:
        raise UserError(
            f"wandb did not start: {error}\nRun `wandb login`, set WANDB_MODE=offline, or take wandb out of "
            "trainer.logger."
        ) from error
    exit_code = 1
    try:
        yield lambda step, metrics: run.log(dict(metrics), step=step, commit=True)
        exit_code = 0
    finally:
        run.finish(exit_code=exit_code)


@contextmanager
def tensorboard(folder: Path, continued_step: int | None) -> Iterator[Tracker]:
    """What an earlier run logged after `continued_step` is hidden."""
    with _needing_package("tensorboard"):
        from torch.utils.tensorboard import SummaryWriter

    purge_step = None if continued_step is None else continued_step + 1
    with SummaryWriter(
        os.environ.get("TENSORBOARD_DIR") or folder / "tensorboard", purge_step=purge_step
    ) as writer:

        def log(step: int, metrics: Mapping[str, float]) -> None:
            for name, value in metrics.items():
                writer.add_scalar(name, value, step)
            writer.flush()

        yield log
