"""wandb, TensorBoard, MLflow and SwanLab. Each is imported only when asked for."""

import os
import re
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any
from urllib.parse import quote

from pydantic import BaseModel, ValidationError

from data_prep.paths import local_path
from trainer.base.errors import UserError
from trainer.base.files import write_text
from trainer.base.secrets import find_secrets, redact, scrub
from trainer.config.keys import flatten
from trainer.config.schema import Trainer
from trainer.store.run_folder import MLFLOW_RUN, SWANLAB_RUN, WANDB_RUN

# The rows of each table of responses, by its name.
Tables = dict[str, list[dict[str, Any]]]
Tracker = Callable[[int, Mapping[str, float], Tables], None]
# It takes the `trainer` section, the whole config, the run folder, and whether this continues its run.
Start = Callable[[Trainer, Mapping[str, Any], Path, bool], AbstractContextManager[Tracker]]

_STEP = "training/global_step"
_MLFLOW_CLOSING_SECONDS = 120


class _Run(BaseModel):
    """What a resumed job needs to continue a tracker's run.

    It is written with each step: when a tracker starts, the folder may still hold an earlier run.
    """

    id: str
    # The first of wandb's steps that is still free.
    next_step: int = 0


@contextmanager
def _needing_package(name: str, requirement: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise UserError(
            f"trainer.logger={name} needs a package that is missing ({error}). "
            f"Install it with: pip install '{requirement}'"
        ) from error


def _folder_from(variable: str) -> Path | None:
    return local_path(path) if (path := os.environ.get(variable)) else None


def _earlier_run(name: str, file: Path, continues: bool) -> _Run | None:
    try:
        return _Run.model_validate_json(file.read_bytes()) if continues and file.exists() else None
    except ValidationError:
        raise UserError(f"{file} does not name a {name} run. Remove it to start a new one.") from None


def _each_step_once(send: Tracker) -> Tracker:
    """Leave out the steps that a restart within this job repeats, for a tracker that cannot delete any."""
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
        send(step, metrics, tables)

    return log


@contextmanager
def wandb(trainer: Trainer, config: Mapping[str, Any], folder: Path, continues: bool) -> Iterator[Tracker]:
    """Start a wandb run, or resume the folder's if this run `continues` it.

    wandb drops what is logged to a step that it has passed, as a resumed run's first steps may be. Its step
    count then runs ahead, so the charts go by ours.
    """
    with _needing_package("wandb", "wandb"):
        import wandb

    file = folder / WANDB_RUN
    earlier = _earlier_run("wandb", file, continues)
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
    state = _Run(id=run.id, next_step=earlier.next_step if earlier else 0)

    def log(step: int, metrics: Mapping[str, float], tables: Tables) -> None:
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
        yield _each_step_once(log)
        exit_code = 0
    finally:
        run.finish(exit_code=exit_code)


@contextmanager
def tensorboard(folder: Path, continued_step: int | None) -> Iterator[Tracker]:
    """Open a TensorBoard log, and hide what an earlier run logged after `continued_step`."""
    with _needing_package("tensorboard", "tensorboard"):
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


@contextmanager
def mlflow(
    trainer: Trainer, config: Mapping[str, Any], folder: Path, continues: bool, warn: Callable[[str], None]
) -> Iterator[Tracker]:
    """Start an MLflow run, or attach to MLFLOW_RUN_ID or to the folder's if this run `continues` it.

    Its client retries a lost server for minutes, so steps are sent from a thread, and a failure only warns.
    """
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    with _needing_package("mlflow", "cohort-rl[mlflow]"):
        from mlflow import MlflowClient
        from mlflow.entities import Metric

    file, secrets = folder / MLFLOW_RUN, list(find_secrets(config))
    earlier = _earlier_run("mlflow", file, continues)
    run_id = os.environ.get("MLFLOW_RUN_ID") or (earlier.id if earlier else None)
    uri, artifacts = os.environ.get("MLFLOW_TRACKING_URI"), None
    if not uri:
        (store := folder.resolve() / "mlflow").mkdir(exist_ok=True)
        uri, artifacts = f"sqlite:///{quote(str(store / 'mlflow.db'))}", store.as_uri()
    try:
        client = MlflowClient(uri)
        run_id = run_id or _new_mlflow_run(client, trainer, artifacts)
        _log_mlflow_config(client, run_id, redact(config))
        client.update_run(run_id, status="RUNNING")
    except Exception as error:  # Each kind of store has errors of its own.
        anew = f" If the run {earlier.id} is gone from MLflow, remove {file}." if earlier else ""
        raise UserError(
            f"MLflow did not start: {scrub(str(error), secrets)}\nCheck MLFLOW_TRACKING_URI and "
            f"MLFLOW_RUN_ID, install 'cohort-rl[mlflow]', or take mlflow out of trainer.logger.{anew}"
        ) from None
    calls, has_given_up = SimpleQueue[Callable[[], object] | None](), False

    def send_all() -> None:
        while (call := calls.get()) and not has_given_up:
            try:
                call()
            except Exception as error:
                warn(f"MLflow has missed some of this run's logs: {scrub(str(error), secrets)}")

    # Python would wait for an executor's thread on exit, and so for the client's retries.
    sender = threading.Thread(target=send_all, name="cohort-mlflow", daemon=True)
    sender.start()

    def log(step: int, metrics: Mapping[str, float], tables: Tables) -> None:
        write_text(file, _Run(id=run_id).model_dump_json())
        now = int(time.time() * 1000)
        batch = [Metric(_mlflow_name(name), value, now, step) for name, value in metrics.items()]
        calls.put(partial(client.log_batch, run_id, batch))
        for name, rows in tables.items():
            calls.put(partial(client.log_dict, run_id, rows, f"{name.partition('/')[0]}_step{step}.json"))

    status = "FAILED"
    try:
        yield _each_step_once(log)
        status = "FINISHED"
    finally:
        calls.put(partial(client.set_terminated, run_id, status))
        calls.put(None)
        sender.join(_MLFLOW_CLOSING_SECONDS)
        if has_given_up := sender.is_alive():
            warn("MLflow has not taken this run's last steps in time. They are in metrics.jsonl.")


def _new_mlflow_run(client: Any, trainer: Trainer, artifacts: str | None) -> str:
    """As in verl, a project is an MLflow experiment."""
    from mlflow.exceptions import MlflowException

    if client.get_experiment_by_name(trainer.project_name) is None:
        try:
            client.create_experiment(trainer.project_name, artifacts)
        except MlflowException as error:
            # Another job of a sweep may have been faster.
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
    experiment = client.get_experiment_by_name(trainer.project_name)
    return str(client.create_run(experiment.experiment_id, run_name=trainer.experiment_name).info.run_id)


def _log_mlflow_config(client: Any, run_id: str, config: Mapping[str, Any]) -> None:
    """Log each key as a parameter. Those cannot change, so a resumed job's other values become tags."""
    from mlflow.entities import Param, RunTag
    from mlflow.utils.validation import MAX_PARAM_VAL_LENGTH

    values = {_mlflow_name(key.replace(".", "/")): str(value) for key, value in flatten(config).items()}
    values = {key: value[:MAX_PARAM_VAL_LENGTH] for key, value in values.items()}
    logged = client.get_run(run_id).data
    params = [Param(key, value) for key, value in values.items() if key not in logged.params]
    current = logged.params | logged.tags
    tags = [RunTag(key, value) for key, value in values.items() if current.get(key, value) != value]
    client.log_batch(run_id, params=params, tags=tags)


def _mlflow_name(name: str) -> str:
    """MLflow takes a name for a relative path of at most 250 characters. `_at_` is verl's spelling."""
    name = re.sub(r"[^\w./ :-]", "_", name.replace("@", "_at_"))[-250:]
    return "/".join(re.sub(r"^\.", "_", part) for part in name.split("/") if part) or "_"


@contextmanager
def swanlab(trainer: Trainer, config: Mapping[str, Any], folder: Path, continues: bool) -> Iterator[Tracker]:
    """Start a SwanLab run, or resume the folder's if this run `continues` it.

    The library itself reads SWANLAB_MODE and SWANLAB_API_KEY, and drops the steps that it has had already.
    """
    with _needing_package("swanlab", "cohort-rl[swanlab]"):
        import swanlab

    file = folder / SWANLAB_RUN
    earlier = _earlier_run("swanlab", file, continues)
    on_interrupt = signal.getsignal(signal.SIGINT)
    try:
        run = swanlab.init(
            id=earlier.id if earlier else None,
            resume="allow" if earlier else None,
            project=trainer.project_name,
            name=trainer.experiment_name,
            log_dir=str(_folder_from("SWANLAB_LOG_DIR") or folder / "swanlog"),
            config=redact(config),
            # It would otherwise record the command line, git's remote and all output, secrets included.
            settings=swanlab.Settings(
                interactive=False, probe={"runtime": False, "git": False}, terminal={"proxy_type": "none"}
            ),
        )
    except Exception as error:  # It has no base class for its errors.
        raise UserError(
            f"SwanLab did not start: {scrub(str(error), list(find_secrets(config)))}\nCheck "
            "trainer.project_name, set SWANLAB_API_KEY, run `swanlab login`, set SWANLAB_MODE=offline, or "
            "take swanlab out of trainer.logger."
        ) from None
    if threading.current_thread() is threading.main_thread():
        # Its own handler would end the tracker's run before the trainer has logged its last step.
        signal.signal(signal.SIGINT, on_interrupt)

    def log(step: int, metrics: Mapping[str, float], tables: Tables) -> None:
        write_text(file, _Run(id=run.id).model_dump_json())
        values: dict[str, Any] = {re.sub(r"[\x00-\x1f\x7f]", "_", name): metrics[name] for name in metrics}
        for name, rows in tables.items():
            values[name] = swanlab.echarts.Table().add(list(rows[0]), [list(row.values()) for row in rows])
        run.log(values, step=step)

    state = "aborted"
    try:
        yield _each_step_once(log)
        state = "success"
    finally:
        run.finish(state)
