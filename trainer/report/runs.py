"""Find runs, and read all that they hold but their responses."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from data_prep.paths import local_path
from trainer.base.errors import UserError
from trainer.base.json_lines import number, read_lines
from trainer.base.secrets import find_secrets, scrub
from trainer.config.keys import Flat
from trainer.store import dumps
from trainer.store.run_folder import (
    CONFIG,
    FINISHED,
    LOCK,
    METRICS,
    WARNINGS,
    Curve,
    is_claimed,
    read_config,
    read_curves,
)

# A sweep of evaluations, in a project's folder, is this far down.
_DEPTH = 3
_NOT_RUNS = re.compile(r"earlier_runs|global_step_\d+|val_only|wandb|mlflow|swanlog|\..*")


@dataclass
class Run:
    name: str
    folder: Path
    status: str = "finished"
    config: Flat = field(default_factory=dict)
    curves: dict[str, Curve] = field(default_factory=dict)
    warnings: list[dict[str, Any]] = field(default_factory=list)
    # The files of each kind of dump, by step.
    dump_files: dict[str, dict[int, Path]] = field(default_factory=dict)
    # Why the report on it is partial.
    gaps: list[str] = field(default_factory=list)

    @property
    def last_step(self) -> int | None:
        return max(map(max, self.curves.values()), default=None)


def read_runs(paths: Sequence[Path]) -> list[Run]:
    folders: dict[Path, None] = {}
    for path in paths:
        if not (folder := local_path(path)).is_dir():
            problem = "is a file" if folder.exists() else "does not exist"
            raise UserError(f"{path} {problem}. Give a run's folder, which is its trainer.default_local_dir.")
        folders |= dict.fromkeys(run.resolve() for run in list(_runs_in(folder, _DEPTH)) or [folder])
    shared = Path(os.path.commonpath([folder.parent for folder in folders]))
    return [_read(Run(str(folder.relative_to(shared)), folder)) for folder in folders]


def _is_run(folder: Path) -> bool:
    if any(os.path.lexists(folder / name) for name in (METRICS, CONFIG)):
        return True
    # A run that is starting has only its lock. So has a folder of dumps, until the first is written.
    is_locked, is_in_a_run = (os.path.lexists(place / LOCK) for place in (folder, folder.parent))
    return is_locked and not is_in_a_run and not dumps.files_in(folder)


def _runs_in(folder: Path, depth: int) -> Iterator[Path]:
    if _is_run(folder):
        yield folder
        # A sweep's jobs may lie in the folder of a lone run, but its evaluations are not among them.
        depth = min(depth, 1)
    if depth and os.access(folder, os.R_OK | os.X_OK):
        for inner in sorted(folder.iterdir()):
            if inner.is_dir() and not _NOT_RUNS.fullmatch(inner.name):
                yield from _runs_in(inner, depth - 1)


def _read(run: Run) -> Run:
    folder = run.folder
    if not (folder / METRICS).exists() and (files := dumps.files_in(folder)):
        run.status, run.dump_files = "dumps", {dumps.kind_of(next(iter(files.values()))): files}
        return run
    # Before the files, so that a run that ends meanwhile does not pass for whole.
    is_running, is_marked = is_claimed(folder), (folder / FINISHED).exists()
    try:
        run.config = read_config(folder)
    except UserError as error:
        run.gaps.append(str(error))
    run.curves = read_curves(folder, run.gaps)
    if (folder / WARNINGS).exists():
        lines = read_lines(folder / WARNINGS, lambda line: isinstance(line.get("text"), str), run.gaps)
        # A resumed run repeats those of its start.
        steps = {line["text"]: line.get("step") for line in lines}
        secrets = list(find_secrets(None))
        run.warnings = [{"step": number(step), "text": scrub(text, secrets)} for text, step in steps.items()]
    _find_dumps(run)
    _set_status(run, is_running, is_marked)
    return run


def _find_dumps(run: Run) -> None:
    for kind, folder in dumps.folders_of(run.folder, run.config).items():
        if folder is None:
            key = dumps.KEYS[kind]
            run.gaps.append(f"The {kind} dumps were not found. The run had {key}={run.config[key]}.")
        elif files := dumps.files_in(folder):
            run.dump_files[kind] = files


def _set_status(run: Run, is_running: bool, is_marked: bool) -> None:
    last, total = run.last_step, number(run.config.get("trainer.total_training_steps"))
    reached = "before its first step" if last is None else f"at step {last:,}"
    reached += f" of {total:,.0f}" if total and last is not None else ""
    # An evaluation leaves no mark, and a copy may have lost it.
    is_done = is_marked or run.config.get("trainer.val_only") or (total and last == total)
    if is_running:
        run.status, gap = "running", f"The run is still being written, and is {reached}."
    elif last is None:
        run.status, gap = "empty", f"The folder is empty of metrics: no step is in {METRICS}."
    elif not is_done:
        run.status, gap = "unfinished", f"The run has not finished. Its metrics end {reached}."
    else:
        return
    run.gaps.insert(0, gap)
