"""Resolve a reward function's path (plain, `file://` or `pkg://`, as in verl) without importing it."""

import importlib.util
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

_PACKAGE, _FILE = "pkg://", "file://"
# Under verl, these names are free for the user's modules.
COHORT_PACKAGES = ("cohort_rl", "conf", "data_prep", "reward", "trainer", "workers")
COHORT_ROOT = Path(__file__).resolve().parents[2]


def without_scheme(path: str) -> str:
    return path.removeprefix(_PACKAGE if path.startswith(_PACKAGE) else _FILE)


def module_name(path: str) -> str | None:
    """Return the module that a `pkg://` path names, or None for a file."""
    return without_scheme(path).replace("/", ".") if path.startswith(_PACKAGE) else None


def source_file(path: str) -> Path | None:
    """Return the file to load, or None for a module without one. As in `__file__`, links are kept."""
    if (name := module_name(path)) is None:
        file = Path(without_scheme(path)).expanduser()
        return file.parent.resolve() / file.name
    top, *inner = name.split(".")
    spec = find_top_level(top)
    for part in inner:
        spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    return Path(spec.origin) if spec and spec.origin and spec.has_location else None


def search_path() -> list[str]:
    """Return sys.path with the working folder, which `python -m` searches and `cohort` does not."""
    return list(dict.fromkeys([*sys.path, f"{Path.cwd()}/"]))


def users_entries(name: str, entries: list[str]) -> list[str]:
    """Drop the entries in which `name` would resolve to one of Cohort's packages."""
    return [entry for entry in entries if name not in COHORT_PACKAGES or Path(entry).resolve() != COHORT_ROOT]


def find_top_level(name: str) -> ModuleSpec | None:
    entries = users_entries(name, search_path())
    if name in COHORT_PACKAGES:
        return PathFinder.find_spec(name, entries)
    # An editable install has a finder of its own.
    return PathFinder.find_spec(name, entries) or (importlib.util.find_spec(name) if name else None)
