"""wandb and TensorBoard. Each is imported only when asked for."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from trainer.config.schema import Config
from trainer.errors import UserError
from trainer.run_folder import saved_config

Tracker = Callable[[int, Mapping[str, float]], None]


@contextmanager
def open_trackers(config: Config, folder: Path) -> Iterator[list[Tracker]]:
    openers = {"wandb": _wandb, "tensorboard": _tensorboard}
    with ExitStack() as stack:
        try:
            trackers = [
                stack.enter_context(openers[name](config, folder))
                for name in openers
                if name in config.trainer.logger
            ]
        except ImportError as error:
            raise UserError(
                f"trainer.logger needs a package that is missing ({error}). Install it."
            ) from error
        yield trackers


@contextmanager
def _wandb(config: Config, folder: Path) -> Iterator[Tracker]:
    import wandb

    try:
        run = wandb.init(
            project=config.trainer.project_name,
            name=config.trainer.experiment_name,
            dir=os.environ.get("WANDB_DIR") or folder,
            config=saved_config(config),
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
def _tensorboard(config: Config, folder: Path) -> Iterator[Tracker]:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(os.environ.get("TENSORBOARD_DIR") or folder / "tensorboard") as writer:

        def log(step: int, metrics: Mapping[str, float]) -> None:
            for name, value in metrics.items():
                writer.add_scalar(name, value, step)
            writer.flush()

        yield log
