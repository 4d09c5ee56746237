"""Check training, exactness and speed on a GPU: python -m benchmarks.gpu_check --output FILE.json

It runs random models in bfloat16, and needs no network. The exit status is 1 if a check fails or gets no
time, or if anything raises an error. What is skipped, or slower than its mark, is stated and is no failure.
"""

import json
import math
import multiprocessing
import os
import signal
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, closing, suppress
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.gpu.marks import marks_of
from benchmarks.gpu.training.cases import CASES, Case
from benchmarks.gpu.training.launch import run_case
from benchmarks.gpu.wheels import borrowed_wheels
from benchmarks.support.measuring import at_least, parser_for

__all__ = ["main"]

# The most valuable first.
PARTS = ("training", "exactness", "speed")
FAMILIES = ("qwen3", "llama", "mistral", "gemma2", "qwen3_moe", "qwen3_5_text", "gpt_oss")
CHECKS = ("logprobs", "entropy", "gradient", "splitting", "sampler", "graphs", "update_syncs", "decode_syncs")
# The seconds that a task must have left to start, and the most that it may take, so that others get theirs.
_CHECK_SECONDS = (5, 90)
_CASE_SECONDS = {"torch": (20, 240), "vllm": (60, 600)}
_SPEED_SECONDS = {
    "cohort": (20, 120),
    "without_sharing": (15, 90),
    "trl": (90, 240),
    "transformers": (50, 180),
    "profile": (30, 120),
    "compiled": (60, 240),
}
_START_SECONDS = 300
_OUT_OF_TIME, _SKIPPED = "out of time", "skipped"

Report = dict[str, Any]
# Each task's name and result, as soon as it is known.
Results = Generator[tuple[str, dict[str, Any]], None, None]


def _perform(*arguments: Any) -> dict[str, Any]:
    from benchmarks.gpu.tasks import perform

    return perform(*arguments)


class _Runner:
    """Tasks run in another process, which is replaced when one hangs, crashes or spoils the GPU's state."""

    def __init__(self, device: str, tiny: bool, seconds: float) -> None:
        self._bench, self._deadline = (device, tiny), time.monotonic() + seconds
        self._pool: ProcessPoolExecutor | None = None

    def within(self, least: float, most: float, task: Callable[[float], dict[str, Any]]) -> dict[str, Any]:
        """Call `task` with the seconds that it may take, unless fewer than `least` are left."""
        start = time.monotonic()
        if (left := self._deadline - start) < least:
            return {"status": _OUT_OF_TIME, "reason": f"it needs {least} s, and {max(left, 0):.0f} were left"}
        return task(min(left, most)) | {"took_s": time.monotonic() - start}

    def run(self, subject: str, task: str, least: float, most: float) -> dict[str, Any]:
        return self.within(least, most, partial(self._in_process, subject, task))

    def _in_process(self, subject: str, task: str, seconds: float) -> dict[str, Any]:
        if not self._pool:
            self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            self._process_id = self._pool.submit(os.getpid).result()
        try:
            result = self._pool.submit(_perform, *self._bench, subject, task).result(seconds)
        except TimeoutError:
            result = {"status": _OUT_OF_TIME, "reason": "it was stopped", "process_is_sound": False}
        except BrokenProcessPool:
            result, self._pool = {"status": "ERROR", "reason": "its process died"}, None
        except ImportError as error:
            result = {"status": "ERROR", "reason": str(error)}
        if not result.pop("process_is_sound", True):
            self.stop()
        return result

    def stop(self) -> None:
        if self._pool:
            with suppress(ProcessLookupError):
                os.kill(self._process_id, signal.SIGKILL)
            self._pool.shutdown()
            self._pool = None


def _show(title: str, result: dict[str, Any]) -> None:
    details = [result[name] for name in ("what", "reason") if name in result]
    for name, value in result.items():
        if isinstance(value, str | float | int) and name not in (
            "what",
            "reason",
            "status",
            "traceback",
        ):
            details.append(f"{name} {value:.3g}" if isinstance(value, float) else f"{name} {value}")
    print(f"{title:24} {result['status']:15} {', '.join(details)}", flush=True)
    for name, lines in result.items():
        if isinstance(lines, list) and lines:
            print(f"  {name}:", *lines, sep="\n    ", flush=True)


def _parse(arguments: Sequence[str] | None) -> tuple[ArgumentParser, Namespace]:
    parser = parser_for(__doc__)
    parser.add_argument("--output", type=Path, required=True, help="written again after every task")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--tiny", action="store_true", help="tiny models and lengths, to try the program")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="to run, in this order")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), help="of the training part")
    parser.add_argument("--families", nargs="*", choices=FAMILIES, default=FAMILIES, help="of exactness")
    parser.add_argument("--profile", action="store_true", help="also print the kernels that take the time")
    parser.add_argument("--no-compile", action="store_true", help="do not also time compiled layers")
    parser.add_argument("--seconds", type=at_least(1), help="a deadline for the whole check")
    parser.add_argument("--wheels", type=Path, help="a folder of wheels, for packages that are missing here")
    args = parser.parse_args(arguments)
    if args.device == "cpu" and not args.tiny:
        parser.error("--device cpu needs --tiny")
    if not args.output.parent.is_dir() or args.output.is_dir():
        parser.error(f"--output must name a file in a folder that exists, and {args.output} does not")
    if args.wheels and not any(args.wheels.glob("*.whl")):
        parser.error(f"--wheels must name a folder with wheels, and {args.wheels} has none")
    return parser, args


def _training(args: Namespace, runner: _Runner, report: Report) -> Results:
    installed = {name for case in CASES.values() for name in case.modules if find_spec(name)}
    # A CPU serves any number of workers.
    devices = report["machine"]["gpus"] if args.device == "cuda" else sys.maxsize
    with TemporaryDirectory() as inputs:
        write_inputs = cache(lambda: runner.run("inputs", inputs, 0, _START_SECONDS))

        def run(case: Case, seconds: float) -> dict[str, Any]:
            return run_case(case, Path(inputs), args.device, args.tiny, seconds)

        for name in args.cases:
            if reason := CASES[name].reason_to_skip(installed, devices):
                yield name, {"status": _SKIPPED, "reason": reason}
            elif write_inputs()["status"] != "done":
                yield name, write_inputs()
            else:
                least, most = _CASE_SECONDS[CASES[name].engine]
                yield name, runner.within(least, most, partial(run, CASES[name]))


def _exactness(args: Namespace, runner: _Runner, report: Report) -> Results:
    for family in args.families:
        for check in CHECKS:
            yield f"{family}/{check}", runner.run(family, check, *_CHECK_SECONDS)


def _speed(args: Namespace, runner: _Runner, report: Report) -> Results:
    for task, seconds in _SPEED_SECONDS.items():
        has_baseline = "step_s" in report["speed"].get("trl", {})
        left_out = {"transformers": has_baseline, "profile": not args.profile, "compiled": args.no_compile}
        if not left_out.get(task):
            yield task, runner.run("speed", task, *seconds)


def _skipped(args: Namespace, report: Report) -> dict[str, str]:
    """The reason for each part, case, family, check or rule that did not run."""
    skipped = {part: "not among --parts" for part in PARTS if part not in args.parts}
    for part, option, every in (("training", "cases", CASES), ("exactness", "families", FAMILIES)):
        if part in args.parts:
            left_out = (name for name in every if name not in getattr(args, option))
            skipped |= {f"{part}/{name}": f"not among --{option}" for name in left_out}
    for part in PARTS:
        for name, result in report[part].items():
            if result["status"] in (_SKIPPED, "does not apply", _OUT_OF_TIME):
                skipped[f"{part}/{name}"] = result["reason"]
            for what, _, reason in (line.partition(": ") for line in result.get("skipped", ())):
                skipped[f"{part}/{name}: {what}"] = reason
    return skipped


def _failed(report: Report) -> list[str]:
    checks = report["training"] | report["exactness"]
    acceptable = ("passed", "does not apply", _SKIPPED)
    failed = [name for name, result in checks.items() if result["status"] not in acceptable]
    return failed + [name for name, result in report["speed"].items() if result["status"] == "ERROR"]


def main(arguments: Sequence[str] | None = None) -> int:
    parser, args = _parse(arguments)
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    runner = _Runner(args.device, args.tiny, args.seconds or math.inf)
    report: Report = {"tiny": args.tiny} | {part: {} for part in PARTS}

    def record(part: dict[str, Any], name: str, result: dict[str, Any]) -> None:
        part[name] = result
        _show(name, result)
        report["skipped"] = _skipped(args, report)
        args.output.write_text(json.dumps(report, indent=2))

    with ExitStack() as stack:
        if args.wheels:
            record(report, "wheels", stack.enter_context(borrowed_wheels(args.wheels)))
        stack.callback(runner.stop)
        machine = runner.run("machine", "", 0, _START_SECONDS)
        if machine["status"] != "done":
            parser.exit(2, f"Cannot start: {machine['reason']}\n")
        record(report, "machine", machine)
        parts = {"training": _training, "exactness": _exactness, "speed": _speed}
        for part in dict.fromkeys(args.parts):
            if part == "training" and (report["exactness"] or report["speed"]):
                # The runner's process would hold on to their models.
                runner.stop()
            for name, result in stack.enter_context(closing(parts[part](args, runner, report))):
                record(report[part], name, result)

    if "speed" in args.parts:
        if args.tiny or "H100" not in machine["device"]:
            print("The marks are meant for an H100 at full size, which this run was not.")
        for name, mark in marks_of(report["speed"]).items():
            record(report.setdefault("marks", {}), name, mark)
    for reason in dict.fromkeys(report["skipped"].values()):
        print(
            f"Skipped ({reason}):",
            ", ".join(name for name, why in report["skipped"].items() if why == reason),
        )
    failed = _failed(report)
    print(f"Not passed: {', '.join(failed)}" if failed else "No check failed.")
    return 1 if failed else 0


if __name__ == "__main__":
    # Unwind as after Ctrl-C, which ends the processes that were started.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    raise SystemExit(main())
