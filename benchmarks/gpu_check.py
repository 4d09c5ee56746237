"""Check exactness and speed on one GPU: python -m benchmarks.gpu_check --output FILE.json

It runs random models of real shapes in bfloat16, and needs no network. The exit status is 1 if a check fails
or gets no time, or if anything raises an error. A speed below its mark is stated, and is no failure.
"""

import json
import multiprocessing
import os
import signal
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarks.gpu.marks import marks_of
from benchmarks.measuring import at_least, parser_for

__all__ = ["main"]

FAMILIES = ("qwen3", "llama", "mistral", "gemma2", "qwen3_moe")
CHECKS = ("logprobs", "entropy", "gradient", "splitting", "sampler", "graphs", "update_syncs", "decode_syncs")
# The seconds that a task must have left to start, and the most that it may take, so that others get theirs.
_CHECK_SECONDS = (5, 90)
_SPEED_SECONDS = {
    "cohort": (20, 120),
    "without_sharing": (15, 90),
    "trl": (90, 240),
    "transformers": (50, 180),
    "profile": (30, 120),
    "compiled": (60, 240),
}
_OUT_OF_TIME = "out of time"


def _perform(*arguments: Any) -> dict[str, Any]:
    from benchmarks.gpu.tasks import perform

    return perform(*arguments)


class _Runner:
    """Tasks run in another process, which is replaced when one hangs, crashes or spoils the GPU's state."""

    def __init__(self, device: str, tiny: bool, seconds: float) -> None:
        self._bench, self._deadline = (device, tiny), time.monotonic() + seconds
        self._pool: ProcessPoolExecutor | None = None

    def run(self, subject: str, task: str, least: float, most: float) -> dict[str, Any]:
        start = time.monotonic()
        if (left := self._deadline - start) < least:
            return {"status": _OUT_OF_TIME, "reason": f"it needs {least} s, and {max(left, 0):.0f} were left"}
        if not self._pool:
            self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            self._process_id = self._pool.submit(os.getpid).result()
        try:
            found = self._pool.submit(_perform, *self._bench, subject, task).result(min(left, most))
        except TimeoutError:
            found = {"status": _OUT_OF_TIME, "reason": "it was stopped", "process_is_sound": False}
        except BrokenProcessPool:
            found, self._pool = {"status": "ERROR", "reason": "its process died"}, None
        except ImportError as error:
            found = {"status": "ERROR", "reason": str(error)}
        if not found.pop("process_is_sound", True):
            self.stop()
        return found | {"took_s": time.monotonic() - start}

    def stop(self) -> None:
        if self._pool:
            with suppress(ProcessLookupError):
                os.kill(self._process_id, signal.SIGKILL)
            self._pool.shutdown()
            self._pool = None


def _show(title: str, found: dict[str, Any]) -> None:
    details = [found[name] for name in ("what", "reason") if name in found]
    for name, own in found.items():
        if isinstance(own, str | float | int) and name not in (
            "what",
            "reason",
            "status",
            "traceback",
            "took_s",
        ):
            details.append(f"{name} {own:.3g}" if isinstance(own, float) else f"{name} {own}")
    print(f"{title:24} {found['status']:15} {', '.join(details)}", flush=True)
    for name, lines in found.items():
        if isinstance(lines, list) and lines:
            print(f"  {name}:", *lines, sep="\n    ", flush=True)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--output", type=Path, required=True, help="written again after every task")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--tiny", action="store_true", help="tiny models and lengths, to try the program")
    parser.add_argument("--families", nargs="*", choices=FAMILIES, default=FAMILIES, help="to check")
    parser.add_argument("--profile", action="store_true", help="also print the kernels that take the time")
    parser.add_argument("--no-compile", action="store_true", help="do not also time compiled layers")
    parser.add_argument("--seconds", type=at_least(1), default=570, help="the deadline (default 570)")
    args = parser.parse_args(arguments)
    if args.device == "cpu" and not args.tiny:
        parser.error("--device cpu needs --tiny")
    if not args.output.parent.is_dir() or args.output.is_dir():
        parser.error(f"--output must name a file in a folder that exists, and {args.output} does not")
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

    runner = _Runner(args.device, args.tiny, args.seconds)
    report: dict[str, Any] = {"tiny": args.tiny, "exactness": {}, "speed": {}}

    def record(part: dict[str, Any], name: str, found: dict[str, Any]) -> None:
        part[name] = found
        _show(name, found)
        args.output.write_text(json.dumps(report, indent=2))

    try:
        machine = runner.run("machine", "", 0, args.seconds)
        if machine["status"] != "done":
            parser.exit(2, f"Cannot start: {machine['reason']}\n")
        record(report, "machine", machine)
        for family in args.families:
            for check in CHECKS:
                record(report["exactness"], f"{family}/{check}", runner.run(family, check, *_CHECK_SECONDS))
        for task, seconds in _SPEED_SECONDS.items():
            has_baseline = "step_s" in report["speed"].get("trl", {})
            left_out = {
                "transformers": has_baseline,
                "profile": not args.profile,
                "compiled": args.no_compile,
            }
            if not left_out.get(task):
                record(report["speed"], task, runner.run("speed", task, *seconds))
    finally:
        runner.stop()

    if args.tiny or "H100" not in machine["device"]:
        print("The marks are meant for an H100 at full size, which this run was not.")
    for name, mark in marks_of(report["speed"]).items():
        record(report.setdefault("marks", {}), name, mark)
    failed = [
        name for name, own in report["exactness"].items() if own["status"] not in ("passed", "does not apply")
    ]
    failed += [name for name, own in report["speed"].items() if own["status"] == "ERROR"]
    print(f"Not passed: {', '.join(failed)}" if failed else "No check failed.")
    return 1 if failed else 0


if __name__ == "__main__":
    raise SystemExit(main())
