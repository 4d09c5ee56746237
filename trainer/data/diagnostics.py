"""Where start-up functions report errors, so that training and `cohort check` can call the same ones."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from trainer.base.errors import UserError

# Takes a row's place in its file, and what is wrong with the row.
RowErrors = Callable[[str, Exception], None]


class AlreadyReported(UserError):
    """Ends a step that has nothing left to work on, after errors that the diagnostics have collected."""


class Diagnostics:
    """Stops at the first error, as training does. The check's `Findings` collects every error instead."""

    @contextmanager
    def catching(self) -> Iterator[None]:
        """Wrap a block after whose failure start-up could go on."""
        yield

    @contextmanager
    def row_errors(self) -> Iterator[RowErrors]:
        """Yield the function that reports a bad row. If it returns, the caller goes on without the row."""

        def stop(where: str, error: Exception) -> None:
            raise error

        yield stop
