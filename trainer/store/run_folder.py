"""The files of a run. Nothing that another run wrote is ever overwritten."""

from __future__ import annotations

import fcntl
import itertools
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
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
    from trainer.config.schema import Config

FINAL_MODEL = "final_model"
METRICS = "metrics.jsonl"
WARNINGS = "warnings.jsonl"
WANDB_RUN = "wandb_run.json"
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


def config_text(config: Config) -> str:
    return yaml.safe_dump(redact(config.model_dump()), sort_keys=False, allow_unicode=True)


def read_config(folder: Path) -> Flat:
    """Unchecked, as another version may have written it."""
    try:
        tree = yaml.load((folder / CONFIG).read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        if isinstance(tree, dict):
            return flatten(redact(tree))
    except OSError as error:
        raise UserError(f"{CONFIG} cannot be read ({error.strerror}).") from None
    except (yaml.YAMLError, ValueError, RecursionError):
        pass
    raise UserError(f"{CONFIG} is damaged, so the settings and the place of the dumps are unknown.")


def output_folder(config: Config) -> Path:
    """The run folder. A run that only validates takes a subfolder, if the folder holds a trained model."""
    folder = Path(config.trainer.default_local_dir).expanduser()
    trained = (folder / FINAL_MODEL).exists() or checkpoints.steps_in(folder)
    return folder / "val_only" if config.trainer.val_only and trained else folder


@contextmanager
def claim(config: Config, say: Say) -> Iterator[Path]:
    """Make the run's folders, and hold them against other runs."""
    folder = _make_folder(_FOLDER_KEY, output_folder(config))
    policy = config.actor_rollout_ref.model
    models = [policy.path, policy.lora_adapter_path, config.critic.model.path]
    models += [source.reward_model.model_path for source in config.reward.by_section.values()]
    for model in filter(None, models):
        if is_result_of(Path(model).expanduser().resolve(), folder.resolve()):
            raise UserError(
                f"The model {model} is the result of the run in {folder}, which this run would replace. "
                "Give this run another trainer.experiment_name or trainer.default_local_dir."
            )
    with ExitStack() as stack:
        for key, place in written_folders(config).items():
            lock = stack.enter_context((_make_folder(key, place) / LOCK).open("w"))
            try:
                _take(lock)
                if key != _FOLDER_KEY:
                    # Users list a folder of dumps, and expect only dumps in it.
                    stack.callback(discard, place / LOCK)
            except BlockingIOError:
                raise UserError(in_use(key, place)) from None
            except OSError as error:
                say(f"{place} cannot be locked ({error.strerror}), so a second run in it would go unnoticed.")
        yield folder


def written_folders(config: Config) -> dict[str, Path]:
    """The run folder and those of the dumps, each once, by their keys."""
    folders = {_FOLDER_KEY: output_folder(config)} | dump_folders(config)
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


def is_result_of(model: Path, folder: Path) -> bool:
    results = [
        folder / FINAL_MODEL,
        *(checkpoints.folder_of(folder, n) for n in checkpoints.steps_in(folder)),
    ]
    return any(map(model.is_relative_to, results))


def dump_folders(config: Config) -> dict[str, Path]:
    trainer = config.trainer
    paths = {
        "trainer.rollout_data_dir": None if trainer.val_only else trainer.rollout_data_dir,
        "trainer.validation_data_dir": trainer.validation_data_dir,
    }
    # The dumps follow the run into its subfolder, if it takes one.
    subfolder = output_folder(config).relative_to(Path(trainer.default_local_dir).expanduser())
    return {key: Path(path).expanduser() / subfolder for key, path in paths.items() if path}


def _make_folder(key: str, folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot make the folder {folder} ({error.strerror}). Set {key} to another."
        ) from None
    return folder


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
    """The run goes on after `step` with settings that change these metrics. Later resumes must know too."""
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
    return read_lines(
        folder / _OUTDATED,
        lambda line: _is_step(line.get("step")) and isinstance(line.get("prefix"), str),
        [],
    )


def mark_finished(folder: Path, prompts: str) -> None:
    """A run's last act. `prompts` is the fingerprint of its rows."""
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


def lacks_final_model(folder: Path, config: Config) -> bool:
    trainer = config.trainer
    return trainer.save_final_model and not trainer.val_only and not (folder / FINAL_MODEL).exists()


def prepare(
    folder: Path, config: Config, inputs: Inputs, continued_step: int | None, say: Say, *, logs_again: bool
) -> None:
    """Set aside what an earlier run left: all of it, or what came after the step that this run continues.

    If the run `logs_again` that step, its line of metrics is removed.
    """
    discard(folder / FINISHED)
    for draft in checkpoints.unfinished_in(folder):
        discard(draft)
        say(f"Removed {draft}, a checkpoint that was left incomplete.")
    kept = -1 if continued_step is None else continued_step
    names = [
        FINAL_MODEL,
        *(checkpoints.folder_of(folder, n).name for n in checkpoints.steps_in(folder) if n > kept),
    ]
    if continued_step is None:
        # The pointer goes first, so that it never names a checkpoint that has gone.
        names = [checkpoints.LATEST, checkpoints.BEST, *names, CONFIG, INPUTS, METRICS, WARNINGS]
        names += ["tensorboard", WANDB_RUN, _OUTDATED]
    else:
        lines = logged_steps(folder)
        if later := [line for step, line in lines.items() if step > kept]:
            write_text(folder / _LATER_METRICS, "".join(later))
        write_text(
            folder / METRICS, "".join(line for step, line in lines.items() if step <= kept - logs_again)
        )
        _split_warnings(folder, kept)
    names += [_LATER_METRICS, _LATER_WARNINGS]
    archive(folder, [folder / name for name in names if (folder / name).exists()], say)
    for dumps in dump_folders(config).values():
        archive(dumps, [file for step, file in files_in(dumps).items() if step > kept], say)
    write_text(folder / INPUTS, inputs.model_dump_json(indent=1))
    write_text(folder / CONFIG, config_text(config))
    (folder / METRICS).touch()


def _split_warnings(folder: Path, kept: int) -> None:
    """A line that cannot be read, as one that a kill cut off, goes with the later ones."""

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
    if files:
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
