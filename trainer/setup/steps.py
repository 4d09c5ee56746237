"""Steps that ask for each other's results, so that a failure stops only those that need the failed one."""

import copy
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

_Result = TypeVar("_Result")


class Steps:
    def __init__(self) -> None:
        self.outcomes: dict[str, Any] = {}

    @classmethod
    def step_names(cls) -> list[str]:
        """In the order in which they are written."""
        members = (member for kind in reversed(cls.__mro__) for member in vars(kind).values())
        return list(dict.fromkeys(member.name for member in members if isinstance(member, step)))

    def has_taken(self, name: str) -> bool:
        """Whether the step has been taken, and did not fail."""
        return name in self.outcomes and not isinstance(self.outcomes[name], Exception)

    def redone(self, *names: str, **results: Any) -> Self:
        """A copy that takes the named steps again, and has other results for some."""
        other = copy.copy(self)
        other.outcomes = {name: own for name, own in self.outcomes.items() if name not in names} | results
        return other


class step(Generic[_Result]):
    """As `cached_property`, but a failure is kept too, and raised again to all who ask."""

    def __init__(self, take: Callable[[Any], _Result]) -> None:
        self._take, self.name = take, take.__name__

    def __get__(self, steps: Steps, kind: type | None = None) -> _Result:
        if self.name not in steps.outcomes:
            try:
                steps.outcomes[self.name] = self._take(steps)
            except Exception as error:
                steps.outcomes[self.name] = error
        if isinstance(outcome := steps.outcomes[self.name], Exception):
            raise outcome
        return outcome
