"""The sources of a run's reward: which rows each one covers, their start-up checks, and closing them."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from reward.errors import RewardError, quote
from reward.functions.source import FunctionReward
from reward.functions.trl import RunLength
from reward.records import DataRow, Source


@dataclass(frozen=True)
class Term:
    """A source, its weight in the sum, and the rows that it scores."""

    source: Source
    name: str | None = None  # its key under `reward.sources`; None for a run's single unnamed source
    weight: float = 1.0
    data_sources: Collection[str] | None = None  # None covers every row
    # For a run that needs no reward: whether it can score a data source. Other rows then go without.
    knows: Callable[[str], bool] | None = None

    def covers(self, data_row: DataRow) -> bool:
        if self.knows:
            return self.knows(data_row.data_source)
        return self.data_sources is None or data_row.data_source in self.data_sources

    def prefixed(self, message: str) -> str:
        return message if self.name is None else f"reward.sources.{self.name}: {message}"

    def __str__(self) -> str:
        if self.name is None:
            return self.source.name + (", for the rows that have one" if self.knows else "")
        rows = "" if self.data_sources is None else f", on {', '.join(sorted(self.data_sources))}"
        return f"{self.weight:g} x {self.name} ({self.source.name}{rows})"


class Terms:
    """Everything that a `Mix` does with its sources before and after scoring."""

    def __init__(self, terms: Sequence[Term]) -> None:
        for term in terms:
            if term.name is not None and not re.fullmatch(r"[\w-]+", term.name):
                raise RewardError(
                    f"reward.sources has the name {quote(term.name)}, which cannot be part of a metric's "
                    "name. Use letters, digits, _ and -."
                )
        self.name = " + ".join(map(str, terms))
        self._terms = terms
        self._functions = [term.source for term in terms if isinstance(term.source, FunctionReward)]

    @property
    def terms(self) -> Sequence[Term]:
        return self._terms

    def check(self, data_rows: Iterable[DataRow]) -> list[str]:
        """Refuse rows that cannot be scored, probe servers, and return warnings for the user."""
        # Rows that can be iterated again are not copied, since there may be millions.
        data_rows = list(data_rows) if isinstance(data_rows, Iterator) else data_rows
        examples: dict[str, DataRow] = {}
        for data_row in data_rows:
            examples.setdefault(data_row.data_source, data_row)
        for data_row in examples.values():
            self.require_covered(data_row)
        warnings = self.coverage_warnings(examples)
        for term in self._terms:
            term.source.check(filter(term.covers, data_rows))
            warnings += term.source.warnings()
        return warnings

    def require_covered(self, data_row: DataRow) -> None:
        if not any(term.knows or term.covers(data_row) for term in self._terms):
            keys = " or ".join(f"reward.sources.{term.name}.data_sources" for term in self._terms)
            raise RewardError(
                f"{data_row.where}: no reward source covers data_source {quote(data_row.data_source)}. "
                f"Add it to {keys}, or remove its rows."
            )

    def coverage_warnings(self, examples: Mapping[str, DataRow]) -> list[str]:
        """Warn of `data_sources` entries that match no row. `examples` has one row of each data source."""
        warnings = []
        for term in self._terms:
            covered = any(map(term.covers, examples.values()))
            absent = sorted(set(term.data_sources or ()) - examples.keys())
            if term.name is not None and (absent or not covered):
                why = f"has no rows of {quote(absent)}" if covered else "matches no row, so it scores nothing"
                warnings.append(
                    f"reward.sources.{term.name}.data_sources {why}. The data has {quote(sorted(examples))}."
                )
        return warnings

    def require_keywords(self, lacking: Mapping[str, str]) -> None:
        """Refuse a function that takes a keyword in `lacking`, which says why each one has no value."""
        for function in self._functions:
            function.require_keywords(lacking)

    def set_run_length(self, total_steps: int, steps_per_epoch: float) -> None:
        """For the `trainer_state` that a function for TRL gets."""
        for function in self._functions:
            function.run_length = RunLength(total_steps, steps_per_epoch)

    def imported_texts(self) -> dict[str, bytes]:
        """Return the source code of the modules that users' reward files imported, by path."""
        return {
            path: text for function in self._functions for path, text in function.imported_texts().items()
        }

    def check_loaded(self) -> None:
        for term in self._terms:
            term.source.check_loaded()

    def close(self) -> None:
        with ExitStack() as closers:
            for term in self._terms:
                closers.callback(term.source.close)
