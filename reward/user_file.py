"""Run a user's Python file as a module, as if it were a script in its own folder."""

import hashlib
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from reward.errors import RewardError, describe


def load_function(file: Path, name: str) -> Callable[..., Any]:
    if not file.is_file():
        raise RewardError(
            f"There is no file {file}. Set reward.custom_reward_function.path to a Python file."
        )
    module = _run_as_module(file)
    function = getattr(module, name, None)
    if not callable(function):
        defined = [
            key
            for key, value in vars(module).items()
            if callable(value) and getattr(value, "__module__", None) == module.__name__
        ]
        raise RewardError(
            f"{file} has no function {name} (it defines: {', '.join(defined) or 'none'}). "
            "Set reward.custom_reward_function.name to the one that scores."
        )
    return function


@contextmanager
def siblings_importable(file: Path) -> Iterator[None]:
    """Search the file's folder first, but only for now: it must not shadow what the trainer imports later."""
    folder = str(file.parent)
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        with suppress(ValueError):  # The user's code may have replaced the list.
            sys.path.remove(folder)


def locate(error: BaseException, file: Path) -> str:
    """The file, with the last of its lines that the error passed through."""
    frames = traceback.walk_tb(error.__traceback__)
    lines = [line for frame, line in frames if frame.f_code.co_filename == str(file)]
    return f"{file}, line {lines[-1]}" if lines else str(file)


def _run_as_module(file: Path) -> ModuleType:
    # A private name, so that a file called reward.py or json.py replaces nothing.
    module = ModuleType(f"_cohort_user_{hashlib.sha256(bytes(file)).hexdigest()[:12]}")
    module.__file__ = str(file)
    # Dataclasses and pickle look a class's module up by name.
    sys.modules[module.__name__] = module
    try:
        with siblings_importable(file):
            exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        sys.modules.pop(module.__name__, None)
        raise RewardError(
            f"Cannot load the reward function's file ({locate(error, file)}): {describe(error)}. "
            "Correct the file so that it can be imported."
        ) from error
    return module
