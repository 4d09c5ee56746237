"""Run a user's Python file as a script. This takes over the process, so only pool workers do it."""

import sys
import traceback
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from reward.errors import RewardError, describe

# What multiprocessing calls a script whose `__main__` block must not run. Under this name, the processes
# that the user's code spawns find its functions.
_MODULE_NAME = "__mp_main__"


def load_function(file: Path, name: str, section: str, texts: dict[str, bytes]) -> Callable[..., Any]:
    """The file, and the modules in its folder, come from `texts`. Those that it lacks are added to it."""
    if str(file) not in texts and not file.is_file():
        raise RewardError(
            f"There is no file {file}. Set {section}.custom_reward_function.path to a Python file."
        )
    module = _run_as_script(file, texts)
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
    """The file, with the last of its lines that the error passed through."""
    frames = traceback.walk_tb(error.__traceback__)
    lines = [line for frame, line in frames if frame.f_code.co_filename == str(file)]
    return f"{file}, line {lines[-1]}" if lines else str(file)


def _compile(file: Path, texts: dict[str, bytes]) -> CodeType:
    if str(file) not in texts:
        texts[str(file)] = file.read_bytes()
    return compile(texts[str(file)], file, "exec", dont_inherit=True)


def _import_from_texts(folder: Path, texts: dict[str, bytes]) -> None:
    from_disk = SourceFileLoader.get_code
    # The folder may hold an environment, whose libraries load much faster from their bytecode.
    libraries = [Path(entry) for entry in sys.path if folder in Path(entry).parents]

    def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        file = Path(loader.path)
        is_own = file.is_relative_to(folder) and not any(map(file.is_relative_to, libraries))
        return _compile(file, texts) if is_own else from_disk(loader, name)

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign,assignment]


def _run_as_script(file: Path, texts: dict[str, bytes]) -> ModuleType:
    _import_from_texts(file.parent, texts)
    module = ModuleType(_MODULE_NAME)
    module.__file__ = str(file)
    sys.modules["__main__"] = sys.modules[_MODULE_NAME] = module
    sys.argv = [str(file)]
    sys.path.insert(0, str(file.parent))
    # The user may have a module named like this package. The worker has imported all that it needs of ours.
    for name in [name for name in sys.modules if name.partition(".")[0] in ("data_prep", "reward")]:
        del sys.modules[name]
    try:
        exec(_compile(file, texts), vars(module))
    except BaseException as error:
        raise RewardError(
            f"Cannot load the reward function's file ({locate(error, file)}): {describe(error)}. "
            "Correct the file so that it can be imported."
        ) from error
    return module
