"""Record chosen steps of a worker with torch's profiler, as Chrome traces."""

import os
import platform
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity

from workers.settings import Profiling, TraceSettings

ROLLOUT = "rollout"


class Profiler:
    """A process records one trace at a time, which lasts until a stage belongs to another."""

    def __init__(self, settings: Profiling | None, rank: int, device: torch.device) -> None:
        self._settings, self._rank, self._device = settings, rank, device
        self._step: int | None = None
        # In this step: how often each stage has run, and how many traces are written.
        self._calls, self._written = Counter[str](), 0
        self._open: tuple[str, torch.profiler.profile] | None = None

    def begin_step(self, step: int | None) -> None:
        """Write what is recorded, and go on to that step, or with None to no step."""
        self._close()
        self._step = step if self._settings and step in self._settings.steps else None
        self._calls, self._written = Counter(), 0

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        self.enter(name)
        with torch.profiler.record_function(name) if self._open else nullcontext():
            yield

    def enter(self, stage: str) -> None:
        if self._settings is None or self._step is None:
            return
        trace = self._settings.rollout if stage == ROLLOUT else self._settings.training
        self._calls[stage] += 1
        if not trace or not self._records(trace, stage):
            self._close()
            return
        name = stage if trace.is_discrete or stage == ROLLOUT else "training"
        if not self._open or self._open[0] != name:
            self._close()
            on_gpu = self._device.type == "cuda" and (not trace.contents or "cuda" in trace.contents)
            profile = torch.profiler.profile(
                activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu],
                record_shapes="shapes" in trace.contents,
                profile_memory="memory" in trace.contents,
                with_stack="stack" in trace.contents,
            )
            profile.start()
            self._open = name, profile

    def _records(self, trace: TraceSettings, stage: str) -> bool:
        if trace.ranks is not None and self._rank not in trace.ranks:
            return False
        if not trace.schedule or not stage.startswith("update_"):
            return True
        return trace.schedule.includes(self._calls[stage] - 1)

    def _close(self) -> None:
        if self._open:
            assert self._settings is not None
            (name, profile), self._open = self._open, None
            profile.stop()
            # Separate engines each have a rank 0.
            process = f"rank{self._rank}_{platform.node()}_{os.getpid()}"
            folder = Path(self._settings.folder)
            folder.mkdir(parents=True, exist_ok=True)
            file = folder / f"step{self._step}_{self._written}_{name}_{process}.pt.trace.json.gz"
            profile.export_chrome_trace(str(file))
            self._written += 1
