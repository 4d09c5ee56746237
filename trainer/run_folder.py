"""The files of a run. Nothing that another run wrote is ever overwritten."""

import fcntl
import itertools
import json
import math
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from trainer.config.schema import Config
from trainer.config.secrets import redact
from trainer.errors import UserError

FINAL_MODEL = "final_model"
_OWN_FILES = ("config.yaml", "metrics.jsonl", "tensorboard", FINAL_MODEL)


def saved_config(config: Config) -> dict[str, Any]:
    return redact(config.model_dump())


def beside_training(config: Config) -> Config:
    """A run that only validates takes a subfolder, if the folder holds a trained model."""
    folder = Path(config.trainer.default_local_dir)
    if config.trainer.val_only and (folder.expanduser() / FINAL_MODEL).exists():
        return config.replace({"trainer.default_local_dir": str(folder / "val_only")})
    return config


@contextmanager
def claim(config: Config, say: Callable[[str], None]) -> Iterator[Path]:
    """Hold the run folder against other runs, clear it and the dump folders, and write config.yaml."""
    trainer = config.trainer
    folder = _make_folder("trainer.default_local_dir", trainer.default_local_dir)
    for model in (config.actor_rollout_ref.model.path, config.reward.reward_model.model_path):
        if model and Path(model).expanduser().resolve() == (folder / FINAL_MODEL).resolve():
            raise UserError(
                f"The model {model} is the result of the run in {folder}, which this run would replace. "
                "Give this run another trainer.experiment_name or trainer.default_local_dir."
            )
    with (folder / ".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(
                f"Another run is writing to {folder}. Give this one another trainer.experiment_name or "
                "trainer.default_local_dir."
            ) from None
        except OSError as error:
            say(f"{folder} cannot be locked ({error.strerror}), so a second run in it would go unnoticed.")
        dumps = {
            "rollout_data_dir": None if trainer.val_only else trainer.rollout_data_dir,
            "validation_data_dir": trainer.validation_data_dir,
        }
        dump_folders = [_make_folder(f"trainer.{key}", path) for key, path in dumps.items() if path]
        _set_aside(folder, [folder / name for name in _OWN_FILES if (folder / name).exists()], say)
        for dump_folder in dump_folders:
            _set_aside(
                dump_folder, [file for file in dump_folder.glob("*.jsonl") if file.stem.isdigit()], say
            )
        text = yaml.safe_dump(saved_config(config), sort_keys=False, allow_unicode=True)
        (folder / "config.yaml").write_text(text, encoding="utf-8")
        (folder / "metrics.jsonl").touch()
        yield folder


def _make_folder(key: str, path: str) -> Path:
    folder = Path(path).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot make the folder {path} ({error.strerror}). Set {key} to another.") from None
    return folder


def _set_aside(folder: Path, files: list[Path], say: Callable[[str], None]) -> None:
    if files:
        places = (folder / "earlier_runs" / str(number) for number in itertools.count(1))
        place = next(place for place in places if not place.exists())
        place.mkdir(parents=True)
        for file in files:
            file.rename(place / file.name)
        say(f"The files of an earlier run in {folder} are now in {place}.")


def _json_line(fields: Mapping[str, Any]) -> str:
    # A row may hold dates or bytes, which JSON lacks.
    return json.dumps(_finite(fields), ensure_ascii=False, default=str) + "\n"


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, Mapping):
        return {str(name): _finite(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def append_metrics(folder: Path, step: int, metrics: Mapping[str, float]) -> None:
    with (folder / "metrics.jsonl").open("a", encoding="utf-8") as file:
        file.write(_json_line({"step": step, **metrics}))


def write_dump(folder: str, step: int, lines: Iterable[Mapping[str, Any]]) -> None:
    with (
        written_aside(Path(folder).expanduser() / f"{step}.jsonl") as path,
        path.open("w", encoding="utf-8", errors="backslashreplace") as file,
    ):
        file.writelines(map(_json_line, lines))


@contextmanager
def written_aside(target: Path) -> Iterator[Path]:
    """Yield a path for a file or folder that takes the target's name only once it is whole."""
    draft = target.with_name(f".{target.name}.partial")

    def discard() -> None:
        shutil.rmtree(draft) if draft.is_dir() else draft.unlink(missing_ok=True)

    discard()
    try:
        yield draft
        draft.rename(target)
    finally:
        discard()
