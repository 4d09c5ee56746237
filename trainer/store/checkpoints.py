"""The `global_step_N` folders of a run: their format, and writing, checking and removing them."""

import json
import re
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final, Literal

import yaml
from pydantic import BaseModel

from trainer.base.errors import UserError
from trainer.base.files import discard, draft_of, write_text, written_atomically

FORMAT_VERSION = 1
LATEST = "latest_checkpointed_iteration.txt"
BEST = "best_checkpointed_iteration.txt"
ACTOR: Final = "actor"
CRITIC: Final = "critic"
BUFFER = "buffer.json"
_MANIFEST = "checkpoint.json"
_CONFIG = "config.yaml"


class Best(BaseModel):
    step: int
    score: float


class Progress(BaseModel):
    """All that changes over a run outside the workers. Random streams are derived, and need no saving."""

    step: int = 0
    epoch: int = 0
    position: int = 0
    # Updates without a finite gradient, by role.
    skipped_in_a_row: dict[str, int] = {}
    # The weight of the KL in the reward. With None, the configured one.
    kl_coef: float | None = None
    best: Best | None = None
    # The step's metrics, in case the run ends between saving and logging them.
    metrics: dict[str, int | float | None] = {}

    @property
    def known_metrics(self) -> dict[str, float]:
        """JSON has lost those that were not finite."""
        return {name: value for name, value in self.metrics.items() if value is not None}


class Inputs(BaseModel):
    """Fingerprints of what a job reads, beyond its saved config. Empty ones are unknown."""

    prompts: str
    validation: str = ""
    # By key: the SHA-256 of each Python file of the user's, and a salted digest of each value with a secret.
    code: dict[str, str] = {}
    secrets: dict[str, str] = {}
    # The SHA-256 of each module of the user's that a reward imports, by its path from the reward's folder.
    modules: dict[str, str] = {}
    # Of samples of the policy's weight files.
    weight_files: str = ""


class Origin(Inputs):
    """With fingerprints of the models that a run started from."""

    model: str
    # Empty where the run has none.
    adapter: str = ""
    critic: str = ""

    @property
    def roles(self) -> list[Literal["actor", "critic"]]:
        return [ACTOR, CRITIC] if self.critic else [ACTOR]


class _Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    progress: Progress
    origin: Origin
    # Each other file's size and CRC-32.
    files: dict[str, tuple[int, int]]
    # Saved only to resume from, so the next checkpoint replaces it.
    is_automatic: bool = False


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    progress: Progress
    origin: Origin
    config: dict[str, Any]

    def is_in(self, run: Path) -> bool:
        return self.folder.resolve().parent == run.resolve()


def folder_of(run: Path, step: int) -> Path:
    return run / f"global_step_{step}"


def steps_in(run: Path) -> list[int]:
    """Return the saved steps, oldest first. A folder gets its name only once it is whole."""
    names = (re.fullmatch(r"global_step_([1-9]\d*)", path.name) for path in run.glob("global_step_*"))
    return sorted(int(name[1]) for name in names if name)


def newest_in(run: Path) -> Path | None:
    steps = steps_in(run)
    return folder_of(run, steps[-1]) if steps else None


def is_automatic(folder: Path) -> bool:
    manifest = _manifest_if_untouched(folder)
    return manifest is not None and manifest.is_automatic


def unfinished_in(run: Path) -> list[Path]:
    return sorted(run.glob(draft_of(run / "global_step_*").name))


def write(
    run: Path,
    progress: Progress,
    origin: Origin,
    config: str,
    save: Callable[[Path], None],
    *,
    is_automatic: bool,
) -> None:
    with written_atomically(folder_of(run, progress.step)) as draft:
        draft.mkdir()
        save(draft)
        (draft / _CONFIG).write_text(config, encoding="utf-8")
        files = _measure(draft, _files_in(draft))
        manifest = _Manifest(progress=progress, origin=origin, files=files, is_automatic=is_automatic)
        (draft / _MANIFEST).write_text(manifest.model_dump_json(indent=1), encoding="utf-8")
    point_to(run, progress)


def update(run: Path, progress: Progress) -> None:
    """Record a validation that came after its step's checkpoint. As the best, that one is then kept."""
    file = folder_of(run, progress.step) / _MANIFEST
    manifest = _Manifest.model_validate_json(file.read_bytes())
    manifest.progress = progress
    manifest.is_automatic &= not (progress.best and progress.best.step == progress.step)
    write_text(file, manifest.model_dump_json(indent=1))
    point_to(run, progress)


def point_to(run: Path, progress: Progress) -> None:
    write_text(run / LATEST, str(progress.step))
    if progress.best:
        write_text(run / BEST, str(progress.best.step))
    else:
        discard(run / BEST)


def prune(run: Path, keep: int | None, best: Best | None) -> None:
    """Remove automatic checkpoints that have a successor, and of the others all but the newest `keep`.

    The best stays, and so does a folder with a file that Cohort did not write.
    """
    manifests = {
        step: manifest for step in steps_in(run) if (manifest := _manifest_if_untouched(folder_of(run, step)))
    }
    replaced = [step for step in manifests if manifests[step].is_automatic and step < max(manifests)]
    others = [step for step in manifests if not manifests[step].is_automatic]
    for step in replaced + (others[:-keep] if keep else []):
        if not best or step != best.step:
            # Renamed first, so that a kill cannot leave part of it under a checkpoint's name.
            folder = folder_of(run, step)
            discard(folder.rename(draft_of(folder)))


def read(folder: Path, remedy: str = "", *, checksums: bool = True) -> Checkpoint:
    """Read a checkpoint, and check every file against its manifest, so that damage is never loaded."""

    def refuse(problem: str) -> UserError:
        return UserError(f"The checkpoint {folder} {problem}. {remedy}".strip())

    if not folder.is_dir():
        raise refuse("does not exist")
    if not (folder / _MANIFEST).exists():
        raise refuse(
            f"has no {_MANIFEST}, so it is damaged or is not a global_step_N folder that Cohort wrote"
        )
    try:
        fields = json.loads((folder / _MANIFEST).read_bytes())
        if fields["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"The checkpoint {folder} has format {fields['format_version']}, and this version of Cohort "
                f"reads up to {FORMAT_VERSION}. Upgrade Cohort."
            )
        manifest = _Manifest.model_validate(fields)
    except (ValueError, KeyError, TypeError):
        raise refuse(f"is damaged: its {_MANIFEST} cannot be read") from None
    present = [name for name in manifest.files if (folder / name).is_file()]
    # Checksums take minutes on a large model, so `cohort check` compares only the sizes.
    # The config is small, and is parsed below.
    measured = _measure(folder, [name for name in present if checksums or name == _CONFIG])
    for name, expected in manifest.files.items():
        if name not in present:
            raise refuse(f"is damaged: {name} is missing")
        if (folder / name).stat().st_size != expected[0] or measured.get(name, expected) != expected:
            raise refuse(f"is damaged: {name} has changed")
    config = yaml.safe_load((folder / _CONFIG).read_text(encoding="utf-8"))
    return Checkpoint(folder, manifest.progress, manifest.origin, config)


def _files_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in sorted(folder.rglob("*")) if path.is_file()]


def _manifest_if_untouched(folder: Path) -> _Manifest | None:
    try:
        manifest = _Manifest.model_validate_json((folder / _MANIFEST).read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    return manifest if set(_files_in(folder)) <= {*manifest.files, _MANIFEST} else None


def _measure(folder: Path, names: list[str]) -> dict[str, tuple[int, int]]:
    def size_and_checksum(name: str) -> tuple[int, int]:
        checksum = 0
        with (folder / name).open("rb") as file:
            while block := file.read(2**22):
                checksum = zlib.crc32(block, checksum)
            return file.tell(), checksum

    with ThreadPoolExecutor(8) as pool:
        return dict(zip(names, pool.map(size_and_checksum, names), strict=True))
