"""What a check has found so far."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from data_prep.errors import DataError
from reward.errors import RewardError
from trainer.base.console import Console
from trainer.base.errors import UserError
from trainer.data.diagnostics import AlreadyReported, Diagnostics, RowErrors
from workers.errors import WorkerError

USER_ERRORS = (UserError, DataError, RewardError, WorkerError, OSError)
_ROWS_NAMED = 5


class Options(NamedTuple):
    """The check's own flags."""

    with_model: bool
    response_length: int | None
    zero_variance: float


def kind_of(message: str, where: str) -> str:
    """A message without its row, numbers and quotations."""
    return re.sub(r"""(?<!\w)'[^']*'|"[^"]*"|\d[\d,.]*""", "", message.replace(where, ""))


class Findings(Diagnostics):
    """Diagnostics that go on past every error, and print all at the end."""

    def __init__(self, console: Console) -> None:
        self.console = console
        self.problems: list[str] = []
        self.warnings: list[str] = []
        self.unchecked: list[str] = []
        self._config_is_wrong = False

    def add(self, *problems: str) -> None:
        """List each problem once, though every step that needs a failed one fails with its message."""
        for text in problems:
            several = re.match(r"\d+ problems:\n- ", text)
            for problem in text.split("\n- ")[1:] if several else [text]:
                if problem not in self.problems:
                    self.problems.append(problem)

    def add_config_problems(self, *problems: str) -> None:
        self._config_is_wrong = True
        self.add(*problems)

    @contextmanager
    def row_errors(self) -> Iterator[RowErrors]:
        """Collect the block's bad rows. Those whose messages are alike make one problem."""
        alike: dict[str, list[tuple[str, str]]] = {}
        yield lambda row, error: alike.setdefault(kind_of(str(error), row), []).append((row, str(error)))
        for (_, first), *others in alike.values():
            places = "; ".join(where for where, _ in others[:_ROWS_NAMED])
            more = f"; and {len(others) - _ROWS_NAMED:,} more" if len(others) > _ROWS_NAMED else ""
            self.add(f"{first}\n  Likewise: {places}{more}." if others else first)

    @contextmanager
    def catching(self, skipped: str | None = None) -> Iterator[None]:
        """Record a user's error in the block as a problem, and go on. `skipped` names the block."""
        try:
            yield
            return
        except AlreadyReported:
            pass
        except USER_ERRORS as error:
            self.add(str(error))
        except Exception:
            # The code of a run may count on what the config's own checks have just refused.
            if not self._config_is_wrong:
                raise
        if skipped:
            self.unchecked.append(f"{skipped}, until the problems below are fixed.")

    def section(self, title: str, lines: Mapping[str, str]) -> None:
        self.console.say(f"\n{title}")
        if lines:
            self.console.table(lines)

    def conclude(self) -> None:
        """Print what was not checked and the warnings, and raise if there is a problem."""
        if self.unchecked:
            self.console.say("\nNot checked")
            for text in dict.fromkeys(self.unchecked):
                self.console.say(f"  - {text}")
        self.console.say("")
        for text in self.warnings:
            self.console.warn(text)
        if self._config_is_wrong:
            self.console.warn(
                "The check went on past mistakes in the config, so other problems may follow from them."
            )
        if self.problems:
            raise UserError(*self.problems)
        self.console.say("No problem found.")
