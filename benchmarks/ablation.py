"""Turn each technique off in turn: python -m benchmarks.ablation [ROW ...]

Only the phases that a technique touches run again, and the others count as they were. The error is the
largest relative one, with the technique off: of the reference's log-probs, the gradient and AdamW's moments
against those with it on, and of the rollout engine's log-probs against the actor's.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.support.measuring import NotReached, at_least, in_fresh_process, parser_for, print_row
from benchmarks.support.rig import PHASES, Measured, Rig, add_model_options, relative_error
from benchmarks.support.techniques import ROWS
from benchmarks.support.workloads import WORKLOADS, Workload, reduced_model

__all__ = ["main"]

_TOLERANCES = {"float32": 1e-4, "bfloat16": 5e-2}


def _warm_rig(model: str, work: Workload) -> Rig:
    rig = Rig(model, work)
    rig.time()
    return rig


def _loaded_without(name: str, model: str, work: Workload, repeats: int) -> Measured:
    with ROWS[name].off():
        return _warm_rig(model, work).measure(ROWS[name].phases, repeats)


def _compare(on: Measured, off: Measured, tolerance: float) -> dict[str, Any]:
    errors = [relative_error(values, on.results[phase]) for phase, values in off.results.items() if values]
    errors.append(off.rollout_error)
    error = math.inf if any(map(math.isnan, errors)) else max(errors)
    return {
        "step_s": sum((on.seconds | off.seconds).values()),
        "phases_s": off.seconds,
        "peak_gib": max((on.peak_gib | off.peak_gib).values()),
        "error": error,
        "same": error <= tolerance,
    }


def ablate(model: str, work: Workload, names: Sequence[str], repeats: int) -> dict[str, Any]:
    rig = _warm_rig(model, work)
    on = rig.measure(PHASES, repeats)
    step, peak = sum(on.seconds.values()), max(on.peak_gib.values())
    phases = ", ".join(f"{phase} {seconds:.2f}" for phase, seconds in on.seconds.items() if phase != "old")
    print(f"With everything on, a step takes {step:.2f} s ({phases}) and {peak:.2f} GiB.")
    print_row("Turned off", ["Its phases", "Without", "Step", "Slower by", "Peak GiB", "Error", "Result"])
    rows: dict[str, Any] = {}
    for name in names:
        technique = ROWS[name]
        try:
            if technique.at_load:
                off = in_fresh_process(_loaded_without, name, model, work, repeats)
            else:
                with technique.off():
                    off = rig.measure(technique.phases, repeats)
        except NotReached as error:
            rows[name] = {"not_measured": str(error)}
            print_row(technique.label, [f"Not measured: {error}"])
            continue
        row = rows[name] = _compare(on, off, _TOLERANCES[work.dtype])
        times = (sum(on.seconds[phase] for phase in off.seconds), sum(off.seconds.values()), row["step_s"])
        cells = [*(f"{seconds:.2f} s" for seconds in times), f"{row['step_s'] / step:.2f}x"]
        cells += [f"{row['peak_gib']:.2f}", f"{row['error']:.0e}", "same" if row["same"] else "DIFFERS"]
        print_row(technique.label, cells)
    return {"step_s": step, "phases_s": on.seconds, "peak_gib": peak, "without": rows}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = parser_for(__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"by default all of: {', '.join(ROWS)}")
    fixed = [name for name, work in WORKLOADS.items() if work.ignore_eos]
    parser.add_argument("--workload", choices=fixed, default="chat")
    parser.add_argument("--repeats", type=at_least(1), default=2, help="timed runs, of which the best counts")
    add_model_options(parser)
    args = parser.parse_args(arguments)
    if unknown := [name for name in args.rows if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]}. Choose from: {', '.join(ROWS)}")
    with TemporaryDirectory() as folder:
        model = args.model or reduced_model(Path(folder), args.layers)
        work = replace(WORKLOADS[args.workload], dtype=args.dtype)
        result = ablate(model, work, args.rows or list(ROWS), args.repeats)
    print(json.dumps(result))
    return 0 if all(row.get("same") for row in result["without"].values()) else 1


if __name__ == "__main__":
    raise SystemExit(main())
