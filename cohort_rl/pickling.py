"""Pickle a caller's data, reward functions and agents for the processes that use them."""

import functools
import hashlib
import io
import numbers
import operator
import pickle
import re
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from cohort_rl.errors import ConfigError, DataError, RewardError

# cloudpickle has one list of the modules to pickle by value.
_REGISTRY = threading.Lock()
_CACHED_FUNCTION = type(functools.cache(print))
_PLAIN = (str, bytes, int, float, tuple)
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


def pickled_data(data: Any, label: str) -> bytes:
    rows = list(data) if isinstance(data, Iterator) else data
    try:
        return _with_users_code(lambda _: _dumps(rows))
    except Exception as error:
        raise DataError(f"{label} cannot be sent to the run's process: {error}.") from error


def pickled_rewards(reward: Any, weights: Iterable[float] | None) -> list[dict[str, Any]]:
    """Return the fields of a `trainer.api.arguments.Function` for each callable."""
    functions = [] if reward is None else list(reward) if isinstance(reward, list | tuple) else [reward]
    if (reward is not None and not functions) or not all(map(_is_function, functions)):
        raise ConfigError(
            "reward must be a function, or a list of functions. For a file, set "
            "reward.custom_reward_function.path, and for a model, the keys under reward.reward_model."
        )
    # One function without a weight is the run's single source, whose metrics have no prefix.
    is_single = callable(reward) and weights is None
    names = _distinct(list(map(_name, functions)))
    return [
        {"name": name, "weight": None if is_single else weight, **_pickled_function(function, name)}
        for function, name, weight in zip(functions, names, _weights(weights, len(functions)), strict=True)
    ]


def pickled_agents(agent: Any, tools: Any, factory: Any) -> dict[str, dict[str, Any]]:
    """Return the pickle and the digest of each agent, by its section under `rollout.agent`."""
    factories = list(factory.values()) if isinstance(factory, Mapping) else [factory]
    if agent is not None and not _is_function(agent):
        raise ConfigError(
            "agent must be a function. For a file, set actor_rollout_ref.rollout.agent.function.path."
        )
    if tools is not None and not (isinstance(tools, list | tuple) and all(map(callable, tools))):
        raise ConfigError("tools must be a list of functions.")
    if factory is not None and not (factories and all(map(callable, factories))):
        raise ConfigError(
            "environment_factory must be a class or a function that builds an environment, or a dict of them."
        )
    given = {"function": agent} if agent else {}
    given |= {"environment": {"tools": tools, "environment_factory": factory}} if tools or factory else {}
    try:
        return {section: _pickled_with_digest(value) for section, value in given.items()}
    except Exception as error:
        raise ConfigError(
            f"An agent, a tool or an environment cannot be sent to the run's process: {error}. Make clients, "
            "locks and open files in its own code, or in a helper under functools.cache."
        ) from error


def _is_function(value: Any) -> bool:
    # A transformers model is callable too.
    return callable(value) and not hasattr(value, "save_pretrained")


def _weights(weights: Iterable[float] | None, count: int) -> list[float]:
    if weights is None:
        return [1.0] * count
    given = list(weights) if isinstance(weights, Iterable) else [None]
    if len(given) != count or not all(isinstance(weight, numbers.Real) for weight in given):
        raise ConfigError(f"reward_weights must list one number for each reward function: {count} in all.")
    return [float(weight or 0) for weight in given]


def _name(function: Any) -> str:
    while isinstance(function, functools.partial) and not hasattr(function, "__name__"):
        function = function.func
    name = str(getattr(function, "__name__", type(function).__name__))
    return re.sub(r"[^\w-]", "", name) or "function"


def _distinct(names: list[str]) -> list[str]:
    distinct: list[str] = []
    for name in names:
        candidates = (name, *(f"{name}_{number}" for number in range(2, len(names) + 2)))
        distinct.append(next(candidate for candidate in candidates if candidate not in distinct))
    return distinct


def _pickled_with_digest(value: Any) -> dict[str, Any]:
    def dump(imported: dict[str, ModuleType]) -> dict[str, Any]:
        pickled = _dumps(value)
        _Describer(description := io.BytesIO(), imported).dump(value)
        return {"pickled": pickled, "digest": hashlib.sha256(description.getbuffer()).hexdigest()[:16]}

    return _with_users_code(dump)


def _pickled_function(function: Callable[..., Any], name: str) -> dict[str, Any]:
    try:
        return _pickled_with_digest(function)
    except Exception as error:
        raise RewardError(
            f"The reward function {name} runs in a process of its own, and cannot be sent there: {error}. "
            "Make clients, locks and open files in a helper under functools.cache, which the function calls."
        ) from error


def _with_users_code(dump: Callable[[dict[str, ModuleType]], Any]) -> Any:
    """Pickle the user's modules as they are now, since a program may have changed their variables.

    If they hold what cannot be pickled, such as a client, they are named instead, to be imported afresh.
    `dump` gets the modules that are named.
    """
    modules = {name: module for name, module in sys.modules.copy().items() if _is_users(name, module)}
    with _REGISTRY:
        with suppress(Exception), _by_value(modules):
            return dump({})
        return dump(modules)


def _is_users(name: str, module: Any) -> bool:
    # Not getattr, which makes a lazy module import things.
    fields = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
    file = fields.get("__file__")
    if name == "__main__" or fields.get("__name__") != name or not isinstance(file, str):
        return False
    # A copy of `ToolError` would not be the class that the run catches.
    if name.partition(".")[0] == "cohort_rl":
        return False
    if "site-packages" in file or "dist-packages" in file or Path(file).is_relative_to(_STANDARD_LIBRARY):
        return False
    # One with a version is a library that is installed from its checkout.
    return file.endswith(".py") and not hasattr(sys.modules.get(name.partition(".")[0]), "__version__")


@contextmanager
def _by_value(modules: dict[str, ModuleType]) -> Iterator[None]:
    with ExitStack() as stack:
        for name in modules.keys() - cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(modules[name])
            stack.callback(cloudpickle.unregister_pickle_by_value, modules[name])
        yield


@dataclass
class _Call:
    """Is unpickled as the result of the call."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # cloudpickle would name a cached function, though no other process can import a notebook's.
        if isinstance(value, _CACHED_FUNCTION):
            module = sys.modules.get(value.__module__)
            by_value = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
            if value.__module__ in by_value or getattr(module, value.__qualname__, None) is not value:
                parameters = value.cache_parameters()
                decorator = _Call(functools.lru_cache, (parameters["maxsize"], parameters["typed"]))
                return operator.call, (decorator, value.__wrapped__)
        return super().reducer_override(value)


def _dumps(value: Any) -> bytes:
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


class _Describer(_Pickler):
    """Writes the same bytes for the same function in any process, so that a run can tell it from another.

    A pickle also holds a notebook cell's temporary file, the order of a set, and a random id for each class.
    """

    def __init__(self, file: io.BytesIO, imported: dict[str, ModuleType]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._imported = imported

    def persistent_id(self, value: Any) -> Any:
        if type(value) is str:
            return sys.intern(value)  # Equal texts are written once, whether or not they are one object.
        if isinstance(value, CodeType):
            return [value.co_code, list(value.co_consts), list(value.co_names), list(value.co_varnames)]
        if isinstance(value, set | frozenset) and all(isinstance(item, _PLAIN) for item in value):
            return sorted(value, key=repr)
        if isinstance(value, FunctionType | type | ModuleType):
            name = value.__name__ if isinstance(value, ModuleType) else value.__module__
            if name in self._imported and "<locals>" not in getattr(value, "__qualname__", ""):
                return [value.__name__, Path(str(self._imported[name].__file__)).read_bytes()]
        return None

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if not isinstance(value, type | FunctionType) or reduced is NotImplemented or len(reduced) == 2:
            return reduced
        # A class's last arguments have its id, and a function's its file. The rest has the content.
        make, arguments, *rest = reduced
        return make, arguments[:-2] if isinstance(value, type) else arguments[:1], *rest
