"""A loss, an estimator or a filter, built in or a user's, called with the keywords that it names."""

import hashlib
import inspect
import sys
import traceback
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

from workers.errors import WorkerError


@dataclass(frozen=True)
class UserCode:
    """It carries the file's text, so a worker needs no copy, and an edit during the run changes nothing."""

    file: Path
    source: bytes
    name: str

    @classmethod
    def read(cls, path: str, name: str, key: str) -> "UserCode":
        file = Path(path).expanduser().resolve()
        if not file.is_file():
            raise WorkerError(f"There is no file {file}. Set {key} to a Python file.")
        return cls(file, file.read_bytes(), name)

    def module(self) -> ModuleType:
        """Run the file, the first time."""
        return _run(self.file, self.source)


@dataclass(frozen=True)
class Function:
    code: Callable[..., Any] | UserCode
    # Further keywords: a user's kwargs, or a built-in function's settings.
    settings: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_built_in(self) -> bool:
        return not isinstance(self.code, UserCode)

    def __str__(self) -> str:
        if isinstance(self.code, UserCode):
            return f"{self.code.name} of {self.code.file}"
        return getattr(self.code, "__name__", type(self.code).__name__)

    def names(self, keyword: str) -> bool:
        return keyword in inspect.signature(self._loaded).parameters

    def is_given(self, keyword: str) -> bool:
        """For a keyword that only built-in functions get, so that its name stays free for users' own."""
        return self.is_built_in and self.names(keyword)

    def takes(self, keyword: str) -> bool:
        """Whether a call would pass it on, by its name or through `**kwargs`."""
        return keyword in self._arguments({keyword: None})

    def check(self, offered: Collection[str], settings_key: str) -> None:
        if taken := sorted(self.settings.keys() & offered):
            raise WorkerError(f"{settings_key} sets {taken[0]}, which the trainer supplies. Rename it.")
        try:
            inspect.signature(self._loaded).bind(**self._arguments(dict.fromkeys(offered)))
        except TypeError as error:
            raise WorkerError(
                f"The function {self} cannot be called: {error}. Its parameters can be any of "
                f"{', '.join(offered)}, and the names in {settings_key}."
            ) from None

    def __call__(self, **offered: Any) -> Any:
        function, arguments = self._loaded, self._arguments(offered)
        if not isinstance(self.code, UserCode):
            return function(**arguments)
        try:
            return function(**arguments)
        except (Exception, SystemExit) as error:
            raise WorkerError(
                f"The function {self.code.name} failed: {_describe(error, self.code.file)}"
            ) from error

    def bound(self, **offered: Any) -> Callable[[], Any]:
        """Return the call, for a caller who decides where it runs and what its exceptions mean."""
        return partial(self._loaded, **self._arguments(offered))

    def describe(self, error: BaseException) -> str:
        """Describe its exception, with the last of its own lines that the traceback passes through."""
        code = getattr(inspect.unwrap(self._loaded), "__code__", None)
        return _describe(error, Path(code.co_filename if code else str(self)))

    @property
    def _loaded(self) -> Callable[..., Any]:
        return _load(self.code) if isinstance(self.code, UserCode) else self.code

    def _arguments(self, offered: Mapping[str, Any]) -> dict[str, Any]:
        parameters = inspect.signature(self._loaded).parameters
        takes_all = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
        return {name: value for name, value in offered.items() if takes_all or name in parameters} | dict(
            self.settings
        )


def _load(code: UserCode) -> Callable[..., Any]:
    module = code.module()
    if not callable(function := getattr(module, code.name, None)):
        defined = [
            name
            for name, value in vars(module).items()
            if getattr(value, "__module__", None) == module.__name__
        ]
        raise WorkerError(
            f"{code.file} has no function {code.name} (it defines: {', '.join(defined) or 'none'})."
        )
    return function


@cache
def _run(file: Path, source: bytes) -> ModuleType:
    # A private name, so that a file called trainer.py or json.py replaces nothing.
    module = ModuleType(f"_cohort_user_{hashlib.sha256(bytes(file) + source).hexdigest()[:12]}")
    module.__file__ = str(file)
    sys.modules[module.__name__] = module
    # The modules beside it come first, but only for now: they must not shadow what is imported later.
    search_path = sys.path[:]
    sys.path.insert(0, str(file.parent))
    try:
        exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise WorkerError(f"Cannot load {_describe(error, file)}") from error
    finally:
        sys.path[:] = search_path
    return module


def _describe(error: BaseException, file: Path) -> str:
    lines = [
        line
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_code.co_filename == str(file)
    ]
    return f"{file}{f', line {lines[-1]}' if lines else ''}: {type(error).__name__}: {str(error)[:300]}"
