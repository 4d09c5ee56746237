"""Keep a user's trainer.py, reward.py or workers.py from shadowing our packages in other processes.

Ray's workers and submitit's jobs search the working folder and PYTHONPATH first, and get our code by name.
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


def _importer() -> Callable[[], None]:
    """A nested function is pickled whole, so it runs before any of our modules has to be found."""
    root = str(_ROOT)

    def import_own_packages() -> None:
        sys.path.insert(0, root)
        try:
            # It imports the others from beside itself.
            importlib.import_module("trainer")
        finally:
            sys.path.remove(root)

    return import_own_packages


class _ImportsWhenUnpickled:
    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        return _importer(), ()


def imported_first(work: Function) -> Function:
    """For a job that a launcher pickles. Hydra's task copies its attributes, which are loaded first."""
    vars(work)["own_packages"] = _ImportsWhenUnpickled()
    return work


def for_ray(options: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `ray.init`, with a hook for its workers where they need one and the user has none."""
    folders = [str(Path.cwd()), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    found = (PathFinder.find_spec(name, [folder]) for name in _PACKAGES for folder in folders)
    if all(Path(spec.origin).resolve().parent.parent == _ROOT for spec in found if spec and spec.origin):
        return dict(options)
    environment = {"worker_process_setup_hook": _importer(), **(options.get("runtime_env") or {})}
    return {**options, "runtime_env": environment}
