"""Keep a user's trainer.py, reward.py or workers.py from shadowing Cohort's packages.

`python -m`, Ray's workers and submitit's jobs search the working folder first. So each process
imports the packages from beside this file, before anything asks for them by name.
"""

import importlib
import os
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, TypeVar

_ROOT = Path(__file__).resolve().parents[2]
_PACKAGES = ("data_prep", "reward", "trainer", "workers")

Function = TypeVar("Function", bound=Callable[..., Any])


def _importer(root: str) -> Callable[[], None]:
    """A nested function is pickled whole, so another process can run it before it has found this module."""

    def import_packages() -> None:
        sys.path.insert(0, root)
        try:
            for name in _PACKAGES:
                importlib.import_module(name)
        finally:
            sys.path.remove(root)

    return import_packages


import_packages = _importer(str(_ROOT))


class _ImportsWhenUnpickled:
    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        return import_packages, ()


def imported_first(work: Function) -> Function:
    """Protect a job that a launcher pickles. Hydra's task copies its attributes, which are loaded first."""
    vars(work)["import_packages"] = _ImportsWhenUnpickled()
    return work


def for_ray(options: Mapping[str, Any]) -> dict[str, Any]:
    """Add a setup hook to `ray.init`'s arguments, if a package is shadowed and the user has set no hook."""
    folders = [str(Path.cwd()), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    specs = (PathFinder.find_spec(name, [folder]) for name in _PACKAGES for folder in folders)
    if all(Path(spec.origin).resolve().parent.parent == _ROOT for spec in specs if spec and spec.origin):
        return dict(options)
    environment = {"worker_process_setup_hook": import_packages, **(options.get("runtime_env") or {})}
    return {**options, "runtime_env": environment}
