"""Time by phase and peak memory as the chat workload grows: python -m benchmarks.growth

The group size, the prompt's length and the prompts of a step each grow alone. Every point has a process of
its own, which warms up on the usual workload. A token is one of a prompt or response, in every sequence.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.support.measuring import at_least, in_fresh_process, parser_for, peak_gib, print_row
from benchmarks.support.rig import Rig, add_model_options
from benchmarks.support.workloads import WORKLOADS, Workload, reduced_model

__all__ = ["main"]

_SIZES = ("n", "prompt_tokens", "prompts")
_SHOWN = ("gen", "ref", "passes", "adamw")


def _measure(model: str, usual: Workload, work: Workload, repeats: int) -> dict[str, Any]:
    rig = Rig(model, work)
    rig.set_work(usual)
    rig.time()
    rig.set_work(work)
    runs = [rig.time() for _ in range(repeats)]
    phases = {phase: min(run[phase] for run in runs) for phase in _SHOWN}
    return {size: getattr(work, size) for size in _SIZES} | {
        "tokens": work.responses * (work.prompt_tokens + work.response_tokens),
        "step_s": sum(phases.values()),
        "phases_s": phases,
        "peak_gib": peak_gib(),
    }


def main(arguments: Sequence[str] | None = None) -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--sizes", nargs="+", choices=_SIZES, default=_SIZES, help="those that grow")
    parser.add_argument("--factors", nargs="+", type=at_least(2), default=[3, 10])
    parser.add_argument(
        "--repeats", type=at_least(1), default=1, help="timed steps, of which the best counts"
    )
    add_model_options(parser)
    args = parser.parse_args(arguments)
    usual = replace(WORKLOADS["chat"], dtype=args.dtype)
    points = {"usual": usual} | {
        f"{size} x {factor}": replace(usual, **{size: getattr(usual, size) * factor})
        for size in args.sizes
        for factor in args.factors
    }
    results = {}
    with TemporaryDirectory() as folder:
        model = args.model or reduced_model(Path(folder), args.layers)
        print_row("", ["Tokens", *(f"{phase} s" for phase in _SHOWN), "Step s", "us a token", "Peak GiB"], 18)
        for label, work in points.items():
            point = results[label] = in_fresh_process(_measure, model, usual, work, args.repeats)
            times = [f"{seconds:.2f}" for seconds in (*point["phases_s"].values(), point["step_s"])]
            each = 1e6 * point["step_s"] / point["tokens"]
            print_row(label, [f"{point['tokens']:,}", *times, f"{each:.0f}", f"{point['peak_gib']:.2f}"], 18)
    print(json.dumps(results))
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
