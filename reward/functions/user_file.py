"""Load a user's Python file or module. This takes over the process, so only pool workers do it."""

import importlib
import multiprocessing.spawn
import sys
import traceback
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from reward.errors import RewardError, describe
from reward.functions.path import COHORT_PACKAGES, COHORT_ROOT, find_top_level, search_path, users_entries

# What multiprocessing calls a script whose `__main__` block must not run. Under this name, the processes
# that the user's code spawns find its functions.
_MODULE_NAME = "__mp_main__"
_START_OF_A_CHILD = """\
import sys
sys.path.insert(0, root)
from reward.functions.user_file import _install_finder
del sys.path[0]
_install_finder(folders)
"""


def load_function(
    file: Path, module_name: str | None, name: str, section: str, texts: dict[str, bytes]
) -> Callable[..., Any]:
    """Load the function `name`. The user's files are read from `texts`, or from disk and added to it."""
    if module_name is None and str(file) not in texts and not file.is_file():
        raise RewardError(
            f"There is no file {file}. Set {section}.custom_reward_function.path to a Python file."
        )
    try:
        module = _run_as_script(file, texts) if module_name is None else _import(module_name, texts)
    except BaseException as error:
        raise RewardError(
            f"Cannot load the reward function's file ({locate(error, file)}): {describe(error)}. "
            "Correct the file so that it can be imported."
        ) from error
    function = getattr(module, name, None)
    if not callable(function):
        defined = [
            key
            for key, value in vars(module).items()
            if callable(value) and getattr(value, "__module__", None) == module.__name__
        ]
        raise RewardError(
            f"{file} has no function {name} (it defines: {', '.join(defined) or 'none'}). "
            f"Set {section}.custom_reward_function.name to the one that scores."
        )
    return function


def locate(error: BaseException, file: Path) -> str:
    """Name the file, with the last of its lines that the traceback passes through."""
    frames = traceback.walk_tb(error.__traceback__)
    lines = [line for frame, line in frames if frame.f_code.co_filename == str(file)]
    return f"{file}, line {lines[-1]}" if lines else str(file)


def _compile(file: Path, texts: dict[str, bytes]) -> CodeType:
    if str(file) not in texts:
        texts[str(file)] = file.read_bytes()
    return compile(texts[str(file)], file, "exec", dont_inherit=True)


def _import_from_texts(places: Sequence[Path], texts: dict[str, bytes]) -> None:
    from_disk = SourceFileLoader.get_code
    # A folder may hold an environment, whose libraries load much faster from their bytecode.
    libraries = [entry for entry in map(Path, sys.path) if not set(places).isdisjoint(entry.parents)]
    # The working folder and the file's folder are not libraries, though one may lie in the other.
    libraries = [entry for entry in libraries if entry not in (*places, Path.cwd())]

    def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        file = Path(loader.path)
        is_users = any(map(file.is_relative_to, places)) and not any(map(file.is_relative_to, libraries))
        return _compile(file, texts) if is_users else from_disk(loader, name)

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign,assignment]


class _Finder:
    """Finds the user's modules before Cohort's, and those in `folders` only after all others."""

    def __init__(self, folders: list[str]) -> None:
        self._folders = folders

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if path is not None:
            return None
        sibling = PathFinder.find_spec(name, self._folders)
        if sibling is None:
            return find_top_level(name) if name in COHORT_PACKAGES else None
        # The file may have added to the search path, and an editable install's finder comes after all of it.
        entries = [entry for entry in users_entries(name, sys.path) if entry not in self._folders]
        usual = PathFinder.find_spec(name, entries)
        # Two folders without an __init__.py are one package, which the usual search puts together.
        if usual and (usual.origin or (sibling.origin and _holds_code(usual))):
            return usual
        if name in COHORT_PACKAGES:
            return find_top_level(name)
        later = sys.meta_path[sys.meta_path.index(PathFinder) + 1 :]
        return next(filter(None, (finder.find_spec(name, None) for finder in later)), None)


def _holds_code(namespace: ModuleSpec) -> bool:
    """Tell a namespace package from a data folder. The search is shallow, as the folder may be huge."""
    folders = map(Path, namespace.submodule_search_locations or ())
    return any(any(folder.glob("*/" * depth + "*.py")) for folder in folders for depth in range(3))


class _FinderInChild:
    """Installs the finder when it is unpickled."""

    def __init__(self, folders: list[str]) -> None:
        self._folders = folders

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (_START_OF_A_CHILD, {"root": str(COHORT_ROOT), "folders": self._folders})


def _install_finder(folders: list[str]) -> None:
    # The process has imported all that it needs of ours.
    for name in [name for name in sys.modules if name.partition(".")[0] in COHORT_PACKAGES]:
        del sys.modules[name]
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder(folders))
    # A spawned child inherits the search path but no finder, and reads this before it runs the user's file.
    usual = multiprocessing.spawn.get_preparation_data
    multiprocessing.spawn.get_preparation_data = lambda name: usual(name) | {"": _FinderInChild(folders)}


def arrange_imports(folders: Sequence[Path]) -> None:
    """Search `folders` last. verl does not search them, and its imports must resolve alike here."""
    # With the slash, a file that puts its folder first "unless it is in sys.path" still does so.
    last = [f"{folder}/" for folder in folders]
    sys.path[:] = [*search_path(), *last]
    _install_finder(last)


def _import(name: str, texts: dict[str, bytes]) -> ModuleType:
    arrange_imports([])
    if top := find_top_level(name.partition(".")[0]):
        _import_from_texts(list(map(Path, top.submodule_search_locations or [str(top.origin)])), texts)
    return importlib.import_module(name)


def _run_as_script(file: Path, texts: dict[str, bytes]) -> ModuleType:
    folders = [file.parent, file.resolve().parent]
    arrange_imports(folders)
    _import_from_texts(folders, texts)
    module = ModuleType(_MODULE_NAME)
    module.__file__ = str(file)
    sys.modules["__main__"] = sys.modules[_MODULE_NAME] = module
    sys.argv = [str(file)]
    exec(_compile(file, texts), vars(module))
    return module
