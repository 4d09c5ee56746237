"""Wall-clock time by phase."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Timings:
    """Workers return their results on the CPU, so a phase's work is over when its call returns."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        # In the phase `gen`.
        self.sampled_tokens = 0

    @contextmanager
    def of(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.add(phase, time.perf_counter() - start)

    def add(self, phase: str, seconds: float) -> None:
        self.seconds[phase] = self.seconds.get(phase, 0) + seconds

    def metrics(self) -> dict[str, float]:
        return {f"timing_s/{phase}": seconds for phase, seconds in self.seconds.items()}
