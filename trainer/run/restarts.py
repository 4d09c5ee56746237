"""Count a run's restarts, report each, and end the run when more would not help."""

import threading
from collections import Counter
from collections.abc import Callable
from typing import get_args

from workers.errors import WorkerError, WorkerLost
from workers.placement.handle import RestartKind

# Two losses in a row may be bad luck. So many, with no new step between them, are a fault that repeats.
_REPEATS = 3


class RestartLimit:
    """Implements `workers.placement.handle.Restarts`. The thread that generates may call it too."""

    def __init__(self, limit: int, warn: Callable[[str], None]) -> None:
        self._limit, self.warn = limit, warn
        self._counts = dict.fromkeys(get_args(RestartKind), 0)
        # The furthest step that was logged, and the losses since then, by name.
        self._furthest, self._losses = 0, Counter[str]()
        self._lock = threading.Lock()

    @property
    def total(self) -> int:
        return sum(self._counts.values())

    def metrics(self) -> dict[str, float]:
        return {f"perf/restarts/{kind}": count for kind, count in self._counts.items() if count}

    def note_step(self, step: int) -> None:
        """Steps that are trained again after a restart are no progress."""
        with self._lock:
            if step > self._furthest:
                self._furthest, self._losses = step, Counter()

    def allow(self, kind: RestartKind, name: str, loss: WorkerLost) -> None:
        with self._lock:
            self._losses[name] += 1
            if self._losses[name] == _REPEATS:
                where = f"past step {self._furthest}" if self._furthest else "a step done"
                raise WorkerError(
                    f"{loss}\nThe run has lost {name} {_REPEATS} times without getting {where}, so another "
                    "restart would not help. If memory is short, `cohort check` says what to lower."
                ) from loss
            if self.total >= self._limit:
                raise WorkerError(
                    f"{loss}\ntrainer.max_restarts={self._limit} allows no further restart."
                ) from loss
            self._counts[kind] += 1
            self.warn(f"Restart {self.total} of at most {self._limit}, of {name}. {loss}")
