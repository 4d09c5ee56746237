"""Train the quickstart's task in Cohort and in TRL, and plot held-out accuracy against steps and time.

    python -m benchmarks.learning FOLDER

Runs that are finished in the folder are kept, so the command can be stopped and started again. A run's clock
starts with its process, and stands still during evaluation. The target is the lowest of TRL's final
accuracies, and a trainer reaches it at the first evaluation where the mean of its seeds is at least that.
"""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.support.learning_run import Task
from benchmarks.support.measuring import KEEPING_FREED_MEMORY, at_least, parser_for, print_row
from benchmarks.support.timed_runs import RunFailed, child_environment
from benchmarks.support.trl_run import GENERATION, TrlSettings
from benchmarks.support.workloads import SMOL

__all__ = ["main"]

# One run's evaluations, as in `learning_run.Curve`.
Points = list[dict[str, float]]
_CLOCKS = {"wall_s": "wall", "cpu_s": "CPU"}


def run(folder: Path, task: Task, trl: TrlSettings | None) -> Points:
    """Train in a new process, with TRL if its settings are given, unless the folder has that run."""
    asked = {"task": asdict(task), "trl": asdict(trl) if trl else None}
    if not (folder / "curve.json").exists():
        print(f"Training in {folder}", flush=True)
        folder.mkdir(exist_ok=True)
        (folder / "task.json").write_text(json.dumps(asked))
        environment = child_environment(KEEPING_FREED_MEMORY if trl and trl.keep_memory else {})
        command = [sys.executable, "-m", "benchmarks.support.learning_run", str(folder), str(time.time())]
        with (folder / "log").open("w") as log:
            if status := subprocess.call(command, env=environment, stdout=log, stderr=log):
                raise RunFailed(f"The run ended with status {status}. See {folder / 'log'}.")
    elif (found := json.loads((folder / "task.json").read_text())) != asked:
        raise RunFailed(f"{folder} holds a run with other settings: {found}. Name another folder.")
    points: Points = json.loads((folder / "curve.json").read_text())
    return points


def mean_of(seeds: Sequence[Points]) -> Points:
    return [
        {name: statistics.fmean(point[name] for point in points) for name in points[0]}
        for points in zip(*seeds, strict=True)
    ]


def compare(curves: dict[str, list[Points]]) -> dict[str, Any]:
    finals = {name: [seed[-1]["accuracy"] for seed in seeds] for name, seeds in curves.items()}
    means = {name: mean_of(seeds) for name, seeds in curves.items()}
    # A mean of equal values can round to just beside them.
    low, high = min(finals["TRL"]) - 1e-9, max(finals["TRL"]) + 1e-9
    reached = {
        name: next((point for point in mean if point["accuracy"] >= low), None)
        for name, mean in means.items()
    }
    final, ours, theirs = means["Cohort"][-1]["accuracy"], reached["Cohort"], reached["TRL"]
    # A target that the untrained model meets would time only the start-up.
    has_ratio = ours and theirs and min(ours["step"], theirs["step"]) > 0
    return {
        "finals": finals,
        "means": means,
        "target": min(finals["TRL"]),
        "reached": reached,
        "against_spread": "below" if final < low else "above" if final > high else "within",
        "sooner": {c: theirs[c] / ours[c] for c in _CLOCKS} if ours and theirs and has_ratio else None,
    }


def plot(curves: dict[str, list[Points]], target: float, file: Path) -> None:
    figure = Figure(figsize=(8.5, 3.6), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    for axes, x in ((by_step, "step"), (by_time, "wall_s")):
        for number, (name, seeds) in enumerate(curves.items()):
            thick: dict[str, Any] = {"marker": "o", "label": name}
            thin: dict[str, Any] = {"alpha": 0.35, "linewidth": 0.8}
            for points, style in [*((seed, thin) for seed in seeds), (mean_of(seeds), thick)]:
                axes.plot([p[x] for p in points], [p["accuracy"] for p in points], f"C{number}", **style)
        axes.axhline(target, color="gray", linestyle=":", label="TRL's lowest final accuracy")
    steps = [point["step"] for point in curves["TRL"][0]]
    by_step.set(xlabel="Step", ylabel="Held-out exact match", ylim=(0, 1), xticks=steps)
    by_time.set(xlabel="Seconds, without evaluation", xlim=(0, None))
    by_step.legend(loc="lower right")
    figure.savefig(file, dpi=110)


def _show(result: dict[str, Any]) -> None:
    for name, finals in result["finals"].items():
        print(f"{name}'s final accuracies:", ", ".join(f"{accuracy:.3f}" for accuracy in finals))
    means, reached = (result[part].values() for part in ("means", "reached"))
    print_row("", list(result["finals"]))
    print_row("Their mean", [f"{mean[-1]['accuracy']:.3f}" for mean in means])
    print_row(
        f"Step that reaches {result['target']:.3f}", [f"{p['step']:.0f}" if p else "none" for p in reached]
    )
    for clock, name in _CLOCKS.items():
        print_row(f"Start-up, {name} s", [f"{mean[0][clock]:.1f}" for mean in means])
        print_row(f"To the target, {name} s", [f"{point[clock]:.1f}" if point else "" for point in reached])
        print_row(f"The whole run, {name} s", [f"{mean[-1][clock]:.1f}" for mean in means])
    print(f"Cohort's mean final accuracy is {result['against_spread']} the range of TRL's seeds.")
    if sooner := result["sooner"]:
        print(
            "It reaches the target {wall_s:.2f} times as soon, or {cpu_s:.2f} in CPU time.".format(**sooner)
        )
    else:
        print("There is no time to compare: the target is met before training, or Cohort never meets it.")
    print(json.dumps(result))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = parser_for(__doc__)
    parser.add_argument("folder", type=Path, help="for the runs and for learning.png")
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument(
        "--repeats", type=at_least(1), default=3, help="Cohort's runs on each seed's prompts (default 3)"
    )
    parser.add_argument("--steps", type=at_least(1), default=6)
    parser.add_argument("--test-freq", type=at_least(1), default=2, help="steps between evaluations")
    parser.add_argument("--held-out", type=at_least(1), default=32, help="prompts in an evaluation")
    parser.add_argument("--trl-micro-batch", type=int, choices=(1, 2, 4, 8, 16, 32), default=4)
    parser.add_argument("--trl-generation", choices=GENERATION, default=GENERATION[0])
    args = parser.parse_args(arguments)
    args.folder.mkdir(parents=True, exist_ok=True)
    trl = TrlSettings(args.trl_micro_batch, keep_memory=True, generation=args.trl_generation)
    curves: dict[str, list[Points]] = {"Cohort": [], "TRL": []}
    try:
        # A seed's runs follow each other, so that they meet much the same load on the machine.
        for seed in args.seeds:
            task = Task(args.model, seed, args.steps, args.test_freq, args.held_out)
            for repeat in range(args.repeats):
                folder = args.folder / f"cohort-{seed}-{repeat}"
                curves["Cohort"].append(run(folder, replace(task, repeat=repeat), None))
            curves["TRL"].append(run(args.folder / f"trl-{seed}", task, trl))
    except RunFailed as failure:
        print(failure, file=sys.stderr)
        return 1
    result = compare(curves)
    plot(curves, result["target"], args.folder / "learning.png")
    _show(result)
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
