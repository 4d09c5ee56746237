"""The files of a run. Nothing that another run wrote is ever overwritten."""

from __future__ import annotations

import fcntl
import itertools
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import yaml

from trainer.base.errors import UserError
from trainer.base.files import discard, json_line, write_text, written_atomically
from trainer.base.json_lines import number, read_lines
from trainer.base.secrets import redact
from trainer.config.keys import Flat, flatten
from trainer.store import checkpoints
from trainer.store.checkpoints import Inputs
from trainer.store.dumps import files_in

if TYPE_CHECKING:
    # It imports torch, which a report does without.
    from trainer.config.schema import Trainer

FINAL_MODEL = "final_model"
METRICS = "metrics.jsonl"
WARNINGS = "warnings.jsonl"
WANDB_RUN = "wandb_run.json"
MLFLOW_RUN = "mlflow_run.json"
SWANLAB_RUN = "swanlab_run.json"
CONFIG = "config.yaml"
INPUTS = "inputs.json"
FINISHED = ".finished"
LOCK = ".lock"
_FOLDER_KEY = "trainer.default_local_dir"
_LATER_METRICS = "metrics_after_the_checkpoint.jsonl"
_LATER_WARNINGS = "warnings_after_the_checkpoint.jsonl"
_OUTDATED = ".outdated_metrics.jsonl"

Say = Callable[[str], None]
# Values by step. None stands for one that is not finite.
Curve = dict[int, float | None]


def config_text(config: Mapping[str, Any]) -> str:
    return yaml.safe_dump(redact(config), sort_keys=False, allow_unicode=True)


def read_config(folder: Path) -> Flat:
    """Read a run's config without validating it, as another version may have written it."""
    try:
        tree = yaml.load((folder / CONFIG).read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        if isinstance(tree, dict):
            return flatten(redact(tree))
    except OSError as error:
        raise UserError(f"{CONFIG} cannot be read ({error.strerror}).") from None
    except (yaml.YAMLError, ValueError, RecursionError):
        pass
    raise UserError(f"{CONFIG} is damaged, so the settings and the place of the dumps are unknown.")


def output_folder(trainer: Trainer) -> Path:
    """The run folder. A run that only validates takes a subfolder, if the folder holds a trained model."""
    folder = Path(trainer.default_local_dir).expanduser()
    trained = (folder / FINAL_MODEL).exists() or checkpoints.steps_in(folder)
    return folder / "val_only" if trainer.val_only and trained else folder


@contextmanager
def claim(trainer: Trainer, say: Say) -> Iterator[Path]:
    """Make the run's folders, and hold them against other runs."""
    with ExitStack() as stack:
        for key, place in written_folders(trainer).items():
            try:
                place.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise UserError(
                    f"Cannot make the folder {place} ({error.strerror}). Set {key} to another."
                ) from None
            lock = stack.enter_context((place / LOCK).open("w"))
            try:
                _take(lock)
                if key != _FOLDER_KEY:
                    # Users list a folder of dumps, and expect only dumps in it.
                    stack.callback(discard, place / LOCK)
            except BlockingIOError:
                raise UserError(in_use(key, place)) from None
            except OSError as error:
                say(f"{place} cannot be locked ({error.strerror}), so a second run in it would go unnoticed.")
        yield output_folder(trainer)


def written_folders(trainer: Trainer) -> dict[str, Path]:
    """The run folder and those of the dumps, each once, by their keys."""
    folders = {_FOLDER_KEY: output_folder(trainer)} | dump_folders(trainer)
    first_keys = {folder.resolve(): key for key, folder in reversed(folders.items())}
    return {key: folder for key, folder in folders.items() if key in first_keys.values()}


def in_use(key: str, folder: Path) -> str:
    keys = f"trainer.experiment_name or {key}" if key == _FOLDER_KEY else key
    return f"Another run is writing to {folder}. Give this one another {keys}."


def _take(lock: IO[str]) -> None:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        # `is_claimed` holds it for a moment.
        time.sleep(0.2)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    if not os.fstat(lock.fileno()).st_nlink:
        # The run that held it has just removed it, so it would keep nobody out.
        raise BlockingIOError


def is_claimed(folder: Path) -> bool:
    """Whether a run is writing to the folder, as far as its file system tells."""
    try:
        with (folder / LOCK).open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def dump_folders(trainer: Trainer) -> dict[str, Path]:
    paths = {
        "trainer.rollout_data_dir": None if trainer.val_only else trainer.rollout_data_dir,
        "trainer.validation_data_dir": trainer.validation_data_dir,
    }
    # The dumps follow the run into its subfolder, if it takes one.
    subfolder = output_folder(trainer).relative_to(Path(trainer.default_local_dir).expanduser())
    return {key: Path(path).expanduser() / subfolder for key, path in paths.items() if path}


@contextmanager
def numbered_folder(parent: Path, advice: str) -> Iterator[Path]:
    """Make a folder that no other job has, even one that starts at the same time. If left empty, it goes."""
    try:
        parent.expanduser().mkdir(parents=True, exist_ok=True)
        for index in itertools.count(1):
            with suppress(FileExistsError):
                (folder := parent.expanduser() / str(index)).mkdir()
                break
    except OSError as error:
        raise UserError(f"Cannot make a folder in {parent} ({error.strerror}). {advice}") from None
    try:
        yield folder
    finally:
        with suppress(OSError):
            folder.rmdir()


def require_new(folder: Path, advice: str) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} exists and is not an empty folder. {advice}")


def logged_steps(folder: Path) -> dict[int, str]:
    """The whole lines of metrics.jsonl, by step. A kill may have cut the last one off."""
    lines = {}
    file = folder / METRICS
    for line in file.read_text(encoding="utf-8", errors="replace").split("\n")[:-1] if file.exists() else []:
        try:
            lines[int(json.loads(line)["step"])] = f"{line}\n"
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{file} has a line that is not a step's metrics. Remove that line.") from None
    return lines


def read_curves(folder: Path, gaps: list[str]) -> dict[str, Curve]:
    """What can be read of metrics.jsonl, by name."""
    curves: dict[str, Curve] = {}
    if (folder / METRICS).exists():
        for line in read_lines(folder / METRICS, lambda line: _is_step(line.get("step")), gaps):
            step = line.pop("step")
            for name, value in line.items():
                if isinstance(value, int | float | None):
                    curves.setdefault(name, {})[step] = number(value)
    return curves


def _is_step(value: Any) -> bool:
    return isinstance(value, int) and 0 <= value < 2**53


def given_warnings(folder: Path) -> set[str]:
    """The names in warnings.jsonl."""
    lines = read_lines(folder / WARNINGS, lambda line: isinstance(line.get("name"), str), [])
    return {line["name"] for line in lines}


def mark_outdated(folder: Path, step: int, prefixes: Iterable[str]) -> None:
    """Record that the settings behind these metrics change after `step`, for this and later resumes."""
    lines = [line for line in _outdated_lines(folder) if line["step"] < step]
    lines += [{"step": step, "prefix": prefix} for prefix in prefixes]
    if lines:
        write_text(folder / _OUTDATED, "".join(map(json_line, lines)))
    else:
        discard(folder / _OUTDATED)


def outdated_metrics(folder: Path) -> dict[str, int]:
    """For the start of a metric's name, the last step that had other settings for it."""
    return {line["prefix"]: line["step"] for line in _outdated_lines(folder)}


def _outdated_lines(folder: Path) -> Iterator[dict[str, Any]]:
    lines = read_lines(folder / _OUTDATED, lambda line: _is_step(line.get("step")), [])
    return (line for line in lines if isinstance(line.get("prefix"), str))


def mark_finished(folder: Path, prompts: str) -> None:
    """Mark the run as finished, after all else is written. `prompts` is the fingerprint of its rows."""
    write_text(folder / FINISHED, prompts)


def read_job(folder: Path) -> tuple[dict[str, Any], Inputs] | None:
    """The config and the inputs of the job that last ran in the folder."""
    if not (folder / CONFIG).exists():
        return None
    try:
        config = yaml.safe_load((folder / CONFIG).read_bytes())
        if not all(isinstance(config[section], dict) for section in ("trainer", "reward")):
            raise TypeError
        if (folder / INPUTS).exists():
            return config, Inputs.model_validate_json((folder / INPUTS).read_bytes())
    except (yaml.YAMLError, ValueError, LookupError, TypeError):
        raise UserError(
            f"{folder} has a {CONFIG} or an {INPUTS} that is damaged or is not a run's. Use another "
            "trainer.default_local_dir, or move the file away."
        ) from None
    # Format 1 has no such file.
    finished = folder / FINISHED
    return config, Inputs(prompts=finished.read_text(encoding="utf-8") if finished.exists() else "")


def lacks_final_model(folder: Path, trainer: Trainer) -> bool:
    return trainer.save_final_model and not trainer.val_only and not (folder / FINAL_MODEL).exists()


def archive_earlier_run(
    folder: Path, trainer: Trainer, continued_step: int | None, say: Say, *, logs_again: bool
) -> None:
    """Archive what an earlier run left: all of it, or what came after the step that this run continues.

    If the run `logs_again` that step, its line of metrics is removed.
    """
    discard(folder / FINISHED)
    for draft in checkpoints.unfinished_in(folder):
        discard(draft)
        say(f"Removed {draft}, a checkpoint that was left incomplete.")
    kept = -1 if continued_step is None else continued_step
    later_steps = [step for step in checkpoints.steps_in(folder) if step > kept]
    names = [FINAL_MODEL, *(checkpoints.folder_of(folder, step).name for step in later_steps)]
    if continued_step is None:
        # The pointer goes first, so that it never names a checkpoint that has gone.
        names = [checkpoints.LATEST, checkpoints.BEST, *names, CONFIG, INPUTS, METRICS, WARNINGS]
        names += ["tensorboard", WANDB_RUN, MLFLOW_RUN, SWANLAB_RUN, _OUTDATED]
    else:
        lines = logged_steps(folder)
        if later := [line for step, line in lines.items() if step > kept]:
            write_text(folder / _LATER_METRICS, "".join(later))
        last_logged = kept - 1 if logs_again else kept
        write_text(folder / METRICS, "".join(line for step, line in lines.items() if step <= last_logged))
        _split_warnings(folder, kept)
    names += [_LATER_METRICS, _LATER_WARNINGS]
    archive(folder, [folder / name for name in names], say)
    for dumps in dump_folders(trainer).values():
        archive(dumps, [file for step, file in files_in(dumps).items() if step > kept], say)


def write_job(folder: Path, config: Mapping[str, Any], inputs: Inputs) -> None:
    write_text(folder / INPUTS, inputs.model_dump_json(indent=1))
    write_text(folder / CONFIG, config_text(config))
    (folder / METRICS).touch()


def _split_warnings(folder: Path, kept: int) -> None:
    """Move the warnings after step `kept`, and lines that a kill cut off, to a separate file."""

    def stays(line: str) -> bool:
        try:
            return line.endswith("\n") and (json.loads(line)["step"] or 0) <= kept
        except (ValueError, KeyError, TypeError):
            return False

    if (folder / WARNINGS).exists():
        with (folder / WARNINGS).open(encoding="utf-8", errors="replace") as file:
            lines = list(file)
        if later := list(itertools.filterfalse(stays, lines)):
            write_text(folder / _LATER_WARNINGS, "".join(later))
            write_text(folder / WARNINGS, "".join(filter(stays, lines)))


def archive(folder: Path, files: list[Path], say: Say) -> None:
    """Move those of the files that exist into a new folder under `earlier_runs/`."""
    if files := [file for file in files if file.exists()]:
        places = (folder / "earlier_runs" / str(n) for n in itertools.count(1))
        place = next(place for place in places if not place.exists())
        place.mkdir(parents=True)
        for file in files:
            file.rename(place / file.name)
        say(f"The files of an earlier run in {folder} that this one would replace are now in {place}.")


def append_metrics(folder: Path, step: int, metrics: Mapping[str, float]) -> None:
    with (folder / METRICS).open("a", encoding="utf-8") as file:
        file.write(json_line({"step": step, **metrics}))


def append_warning(folder: Path, step: int | None, name: str | None, text: str) -> None:
    with (folder / WARNINGS).open("a", encoding="utf-8", errors="backslashreplace") as file:
        file.write(json_line({"step": step, "name": name, "text": text}))


def write_dump(folder: Path, step: int, lines: Iterable[Mapping[str, Any]]) -> None:
    with (
        written_atomically(folder / f"{step}.jsonl") as path,
        path.open("w", encoding="utf-8", errors="backslashreplace") as file,
    ):
        file.writelines(map(json_line, lines))
