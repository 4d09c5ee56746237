"""What each function of the Python API does in the driver."""

import json
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from trainer.api.arguments import Function, set_agents, set_data, set_rewards
from trainer.base.console import Console
from trainer.base.errors import UserError
from trainer.cli import preemption
from trainer.cli.command import Job, compose_job
from trainer.cli.job_names import is_unnamed
from trainer.cli.training import train_job
from trainer.config.keys import Flat, flatten
from trainer.config.load import load
from trainer.evaluation.command import evaluate_job
from trainer.store import checkpoints, run_folder


def load_config(console: Console, arguments: list[str], values: Flat) -> Flat:
    job = compose_job(arguments, values, console)

    def given(key: str) -> Any:
        return OmegaConf.select(job.composed, key, throw_on_resolution_failure=False)

    # The rows may come later, as arguments of `train`.
    validates = given("trainer.val_only") or (
        str(given("trainer.test_freq")).isdigit() and given("trainer.test_freq")
    )
    needed = {"data.train_files": True, "data.val_files": validates and not given("data.val_fraction")}
    stand_ins = [key for key, is_needed in needed.items() if is_needed and not given(key)]
    for key in stand_ins:
        OmegaConf.update(job.composed, key, "rows")
    loaded = load(job.composed, job.typed_keys)
    console.hide_secrets(loaded.config.model_dump())
    for warning in loaded.warnings:
        console.warn(warning)
    return flatten(loaded.config.model_dump()) | {key: [] for key in stand_ins}


def train(console: Console, **request: Any) -> dict[str, Any]:
    """Return the fields of a `cohort_rl.TrainResult`."""
    with _job(console, **request) as job:
        if is_new := is_unnamed(job):
            job.composed.trainer.experiment_name = _new_name()
        loaded = load(job.composed, job.typed_keys)
        console.hide_secrets(loaded.config.model_dump())
        trainer = loaded.config.trainer
        try:
            train_job(job, loaded.config, loaded.warnings)
        except BaseException:
            if is_new and checkpoints.steps_in(run_folder.output_folder(trainer)):
                console.say(
                    "A call without a name starts a new run. To go on with this one, add "
                    f"trainer.experiment_name={trainer.experiment_name} to the settings."
                )
            raise
    folder = run_folder.output_folder(trainer).resolve()
    metrics, model = _metrics(folder), folder / run_folder.FINAL_MODEL
    # From a checkpoint, the first validation has that checkpoint's step, and not 0.
    validated_first = bool(metrics) and "training/global_step" not in metrics[0]
    return {
        "initial_metrics": metrics.pop(0) if validated_first else {},
        "metrics": metrics,
        "model_path": model if model.exists() else None,
        "folder": folder,
    }


def evaluate(console: Console, **request: Any) -> dict[str, Any]:
    """Return the fields of a `cohort_rl.EvalResult`."""
    with _job(console, **request) as job:
        folder = evaluate_job(job).resolve()
    (metrics,) = _metrics(folder)
    return {"metrics": metrics, "folder": folder}


@contextmanager
def _job(
    console: Console,
    arguments: list[str],
    values: Flat,
    data: dict[str, bytes],
    rewards: list[Function],
    agents: dict[str, dict[str, Any]],
) -> Iterator[Job]:
    job = compose_job(arguments, values, console)
    set_rewards(job.composed, rewards)
    set_agents(job.composed, agents)
    with ExitStack() as stack:
        set_data(job.composed, data, stack)
        yield job


def _new_name() -> str:
    """Unlike a command, a call is not named after its settings: a function may read anything at all."""
    if preemption.is_requeued():
        raise UserError(
            "SLURM has requeued this job, and a call without a name would repeat its work from the start. "
            "Set trainer.experiment_name, to the earlier run's name to go on with it."
        )
    return f"run-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


def _metrics(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for _, line in sorted(run_folder.logged_steps(folder).items())]
