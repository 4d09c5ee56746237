"""Show a run's progress in the caller's notebook or terminal."""

import html
import sys
import time
from typing import Any

_SHAPE = "{percentage:3.0f}%|{bar}| step {n_fmt}/{total_fmt}, {elapsed} so far, {remaining} left"


class Progress:
    """A bar that starts at the first `show`. Where output goes to a file, there is none."""

    def __init__(self) -> None:
        self._terminal_bar: Any = None
        self._notebook_bar: Any = None
        self._start: tuple[int, float] | None = None

    def show(self, step: int, steps: int) -> None:
        from tqdm import tqdm

        first_step, started = self._start = self._start or (step, time.monotonic())
        if _is_notebook():
            seconds = time.monotonic() - started
            self._display(
                tqdm.format_meter(step, steps, seconds, initial=first_step, bar_format=_SHAPE), step, steps
            )
        elif self._terminal_bar is not None:
            self._terminal_bar.update(step - self._terminal_bar.n)
        elif sys.stderr.isatty():
            self._terminal_bar = tqdm(
                initial=step, total=steps, bar_format=_SHAPE, leave=False, dynamic_ncols=True
            )

    def write(self, text: str, stream_name: str) -> None:
        """Write above the bar."""
        if self._terminal_bar is not None:
            self._terminal_bar.clear()
        if stream := getattr(sys, stream_name):
            encoding = getattr(stream, "encoding", None) or "utf-8"
            print(text.encode(encoding, "backslashreplace").decode(encoding), end="", file=stream, flush=True)
        if self._terminal_bar is not None and text.endswith("\n"):
            self._terminal_bar.refresh()

    def close(self) -> None:
        if self._terminal_bar is not None:
            self._terminal_bar.close()

    def _display(self, text: str, step: int, steps: int) -> None:
        """Unlike tqdm's bar for notebooks, this needs no widgets, and stays in the saved notebook."""
        caption = html.escape(text.rpartition("| ")[2])
        forms = {
            "text/plain": text,
            "text/html": f'<progress value="{step}" max="{steps}"></progress> {caption}',
        }
        if self._notebook_bar is None:
            self._notebook_bar = sys.modules["IPython.display"].display(forms, raw=True, display_id=True)
        else:
            self._notebook_bar.update(forms, raw=True)


def _is_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return "IPython.display" in sys.modules and hasattr(ipython and ipython.get_ipython(), "kernel")
