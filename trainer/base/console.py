"""What a run prints. Text from users and models is printed as text, and secrets are not printed at all.

Only a message's first line starts at the margin, so that nothing quoted in it can pass for another message.
"""

import re
import shutil
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TextIO

from tqdm import tqdm

from trainer.base.metric_names import TEACHER_KL, core_means
from trainer.base.secrets import find_secrets, scrub

# Control codes but tab and newline, other line breaks, overrides of the writing direction, and surrogates.
_NOT_TEXT = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# The items of a list are left at the margin.
_FURTHER_LINE = re.compile(r"(?<=.)\n(?![ \n]|- |\Z)", re.DOTALL)
_LONGEST_SAMPLE = 1200

_STEP_LINE = (
    "critic/score/mean",
    "response_length/mean",
    "actor/entropy",
    "actor/kl_loss",
    "actor/distillation/loss",
    "actor/grad_norm",
    "critic/vf_loss",
    "timing_s/step",
)
# A line in a log file is also read by people.
_LOG_WIDTH = 199
# A step's line has as many of these as fit. Of the memories, it has the first that the run logs.
_SPEEDS = ("perf/throughput", "perf/mfu/actor")
_MEMORIES = ("perf/max_memory_allocated_gb", "perf/cpu_memory_used_gb")


class Console:
    def __init__(self) -> None:
        self._secrets = list(find_secrets(None))
        self._warned: set[str] = set()
        self._bar: tqdm[Any] | None = None
        # Whether set-up is over, so that the settings are no longer the likely cause of an error.
        self.has_started = False

    def hide_secrets(self, config: Any) -> None:
        self._secrets += find_secrets(config)

    def say(self, text: str) -> None:
        self._write(text, sys.stdout)

    def warn(self, text: str, *, once: str | None = None) -> None:
        """Of the warnings that share a name in `once`, only the first is shown."""
        if (once or text) not in self._warned:
            self._warned.add(once or text)
            self._write(f"Warning: {text}", sys.stderr)

    def error(self, text: str) -> None:
        self._write(f"Error: {text}", sys.stderr)

    def crash(self) -> None:
        self._write(traceback.format_exc(), sys.stderr)

    def table(self, rows: Mapping[str, str]) -> None:
        labels = list(map(_one_line, rows))
        width = max(map(len, labels)) + 4
        for label, text in zip(labels, rows.values(), strict=True):
            # Before the cut, which could fall inside a secret.
            text = scrub(text, self._secrets)
            if len(text) > _LONGEST_SAMPLE:
                text = f"{text[: _LONGEST_SAMPLE // 2]} [...] {text[-_LONGEST_SAMPLE // 2 :]}"
            self.say(f"  {label}".ljust(width) + text.strip().replace("\n", "\n" + " " * width))

    @contextmanager
    def progress(self, done: int, steps: int) -> Iterator[None]:
        """A bar on a terminal. In a log file, each step's line has the time left."""
        shape = "{percentage:3.0f}%|{bar}| step {n_fmt}/{total_fmt}, {elapsed} so far, {remaining} left"
        with tqdm(
            initial=done, total=steps, bar_format=shape, disable=None, leave=False, dynamic_ncols=True
        ) as self._bar:
            yield
        self._bar = None

    def advance(self, step: int) -> None:
        if self._bar is not None:
            self._bar.update(step - self._bar.n)

    def step(self, step: int, metrics: Mapping[str, float], seconds_left: float | None) -> None:
        """verl's line, cut down to what a reader follows. Every metric is in metrics.jsonl."""
        names = [name for name in _STEP_LINE if name in metrics]
        names += core_means(metrics)
        names += (name for name in metrics if f"/{TEACHER_KL}/mean@" in name)
        fields = [f"step:{step}", *(f"{_one_line(name)}:{metrics[name]:.4g}" for name in names)]
        left = [] if seconds_left is None else [f"left:{tqdm.format_interval(seconds_left)}"]
        width = shutil.get_terminal_size().columns if sys.stdout.isatty() else _LOG_WIDTH
        memories = [name for name in _MEMORIES if name in metrics]
        for name in [*filter(metrics.__contains__, _SPEEDS), *memories[:1]]:
            field = f"{name}:{metrics[name]:.4g}"
            if len(" - ".join([*fields, field, *left])) <= width:
                fields.append(field)
        self.say(" - ".join(fields + left))

    def printable(self, text: str) -> str:
        """Hide secrets, and spell out control codes."""
        return _NOT_TEXT.sub(lambda match: ascii(match[0])[1:-1], scrub(text, self._secrets))

    def _write(self, text: str, stream: TextIO) -> None:
        text = _FURTHER_LINE.sub("\n  ", self.printable(text))
        encoding = stream.encoding or "utf-8"
        tqdm.write(text.encode(encoding, "backslashreplace").decode(encoding), file=stream)
        stream.flush()


def _one_line(name: str) -> str:
    return name.replace("\n", "\\n")
