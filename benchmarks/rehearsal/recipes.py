"""Plan a recipe for GPUs, from the arguments that its script hands to the trainer."""

import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import hydra

from benchmarks.rehearsal.checks import Failure
from benchmarks.rehearsal.shapes import SHAPES, write_shape
from trainer.cli import command_line
from trainer.config.keys import CONF
from trainer.config.load import load
from trainer.data.diagnostics import Diagnostics
from trainer.setup.plan import Planner

_FOLDER = Path(__file__).resolve().parents[2] / "recipes"
_GPUS = ("trainer.device=cuda", "trainer.gpu_memory_gib=80")


def training_recipes() -> list[str]:
    return sorted(file.stem for file in _FOLDER.glob("*.sh") if "trainer.main_ppo" in file.read_text())


class _PlannerWithoutRows(Planner):
    """Without rows, every prompt is taken to be as long as `data.max_prompt_length`."""

    def optional(self, name: str) -> Any:
        return None if name in ("training", "validation") else super().optional(name)


@contextmanager
def planned(recipe: str, overrides: Sequence[str] = (), **variables: int) -> Iterator[Planner]:
    """Yield the recipe's planner, in a working folder where each model's hub name leads to its shape."""
    with TemporaryDirectory() as folder, chdir(folder), ExitStack() as stack:
        arguments = _arguments(recipe, [*_GPUS, *overrides], variables)
        with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
            tree = hydra.compose("ppo_trainer", command_line.for_hydra(arguments, folder))
        config = load(tree, list(map(command_line.key_of, arguments))).config
        models = [config.actor_rollout_ref.model.path, config.critic.model.path]
        models += (model.model_path for model in config.reward_models.values())
        models += (teacher.model_path for teacher in config.distillation.teachers.values())
        for name in set(filter(None, models)):
            if name not in SHAPES:
                raise Failure(f"{recipe} uses {name}, which has no shape in benchmarks/rehearsal/shapes.py")
            write_shape(SHAPES[name], Path(name))
        yield _PlannerWithoutRows(config, stack, Diagnostics(), runs_here=False)


def _arguments(recipe: str, overrides: Sequence[str], variables: dict[str, int]) -> list[str]:
    """Run the script with a `python` that only prints its arguments, and none of the user's variables."""
    printer = Path("print_arguments").resolve()
    printer.write_text("#!/bin/sh\nprintf '%s\\0' \"$@\"\n")
    printer.chmod(0o755)
    environment = {"PATH": os.environ["PATH"], "PYTHON": printer} | variables
    printed = subprocess.check_output(
        ["bash", str(_FOLDER / f"{recipe}.sh"), *overrides],
        env={name: str(value) for name, value in environment.items()},
        text=True,
    )
    _, _module, *arguments, _ = printed.split("\0")
    return arguments
