"""Reward functions that a program passed to the Python API, which have no file of their own."""

import pickle
from collections.abc import Callable
from typing import Any

from reward.errors import RewardError, describe
from reward.functions.user_file import arrange_imports

_PREFIX = "memory:"
_by_path: dict[str, bytes] = {}


def register(pickled: bytes, digest: str) -> str:
    """Return a value for `custom_reward_function.path` that stands for the function in this process."""
    _by_path[path := f"{_PREFIX}{digest}"] = pickled
    return path


def find(path: str, section: str) -> bytes | None:
    """Return the function that a path stands for, or None for a file or a module."""
    if path.startswith(_PREFIX) and path not in _by_path:
        raise RewardError(
            f"{section}.custom_reward_function.path={path} stands for a function that was passed to "
            "cohort_rl.train, and that a run does not store. Pass it again, or set the key to a file."
        )
    return _by_path.get(path)


def load(pickled: bytes, name: str) -> Callable[..., Any]:
    """Unpickle a function. This imports the user's modules, so only pool workers do it."""
    arrange_imports([])
    try:
        return pickle.loads(pickled)
    except BaseException as error:
        raise RewardError(
            f"Cannot load the reward function {name} in a process of its own: {describe(error)}. Check that "
            "a new Python process can import the modules that it uses."
        ) from error
