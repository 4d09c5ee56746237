"""Steps that are computed on first use, and of which one failure loses only those that need it."""

from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

from trainer.data.diagnostics import Diagnostics

_Result = TypeVar("_Result")


class step(Generic[_Result]):
    """Like `cached_property`, but a failure is cached too, and raised again in every step that asks."""

    def __init__(self, compute: Callable[[Any], _Result]) -> None:
        self._compute, self._name = compute, compute.__name__

    def __get__(self, steps: "Steps", kind: type | None = None) -> _Result:
        if self._name not in steps.outcomes:
            try:
                steps.outcomes[self._name] = self._compute(steps)
            except Exception as error:
                steps.outcomes[self._name] = error
        if isinstance(outcome := steps.outcomes[self._name], Exception):
            raise outcome
        return outcome


class Steps:
    def __init__(self, diagnostics: Diagnostics) -> None:
        self.diagnostics = diagnostics
        # Each finished step's result or exception.
        self.outcomes: dict[str, Any] = {}
        self.warnings: list[str] = []

    def take_all_steps(self) -> None:
        for kind in reversed(type(self).__mro__):
            for name, member in vars(kind).items():
                if isinstance(member, step):
                    self.optional(name)

    def optional(self, name: str) -> Any:
        """Return a step's result, or None if it failed and the diagnostics go on past that."""
        with self.diagnostics.catching():
            return getattr(self, name)
        return None

    def warn(self, warnings: Iterable[str]) -> None:
        self.warnings += [text for text in warnings if text not in self.warnings]
