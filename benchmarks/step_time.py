"""Time a GRPO or a distillation step of Cohort and of TRL on the same work.

    python -m benchmarks.step_time chat lora math --trl-python PEER/bin/python
    python -m benchmarks.step_time chat --teacher MODEL --trl-python PEER/bin/python

PEER is an environment with trl, peft and datasets. Neither trainer's own timer gives the step: the reward
function stamps the clock, and a step is the distance between the first stamps of two batches. The first
such distance is warm-up. Both keep float32 master weights, and neither checkpoints gradients by default.
"""

import argparse
import json
import shutil
import statistics
import sys
from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.matrix_rate import matrix_rate
from benchmarks.support.measuring import at_least, parser_for, print_row
from benchmarks.support.timed_runs import PHASES, Run, RunFailed, run_cohort, run_trl
from benchmarks.support.trl_run import ATTENTION, GENERATION, TrlSettings
from benchmarks.support.word_problems import chat_length, prompts_of
from benchmarks.support.workloads import DTYPES, SMOL, WORKLOADS, Workload, reduced_model
from trainer.setup.machine import torch_dtype
from workers.errors import WorkerError
from workers.model import flops, lora
from workers.model.files.loading import load_meta_model, load_tokenizer
from workers.model.flops import Costs
from workers.packing import GroupShape

__all__ = ["main"]

_TUNING_LAYERS = 3
_TRIALS: dict[str, Sequence[Any]] = {
    "keep_memory": (False, True),
    "micro_batch": (1, 2, 4, 8),
    "generation": GENERATION,
}
_ROWS = {
    "Step, s": "{step_s:.2f}",
    "  Sampling": "{gen_s:.2f}",
    "  Reference": "{ref_s:.2f}",
    "  Teacher, if timed apart": "{teacher_s:.2f}",
    "  Update": "{update_actor_s:.2f}",
    "  The rest": "{rest_s:.2f}",
    "Start to the first reward call, s": "{first_reward_s:.1f}",
    "  Less the first batch's work": "{start_up_s:.1f}",
    "Peak memory, GiB": "{peak_gib:.2f}",
    "  Its further processes, GiB": "{children_gib:.2f}",
    "Tokens a response": "{response_tokens:.1f}",
    "Necessary arithmetic, TFLOP": "{necessary_tflop:.2f}",
    "  At the matrix rate, s": "{limit_s:.2f}",
    "  Share of the matrix rate": "{share_of_rate:.1%}",
}


def necessary_operations(
    costs: Costs, work: Workload, run: Run, prompt_lengths: Sequence[int], teacher: Costs | None = None
) -> float:
    """Count the FLOPs that a timed step needs, on average."""
    total = 0
    for number, step in enumerate(run.steps):
        for index in range(work.prompts):
            rows = slice(index * work.n, (index + 1) * work.n)
            group = [GroupShape(prompt_lengths[number * work.prompts + index], step.lengths[rows])]
            if number in run.sampled:
                total += flops.forward(costs, group)
            if number in run.trained:
                total += flops.forward(costs, group)
                if work.kl_coef:
                    total += flops.forward(replace(costs, adapter=0), group)
                if teacher:
                    total += flops.forward(teacher, group)
                if work.kl_coef or teacher or len(set(step.scores[rows])) > 1:
                    total += flops.backward(costs, group)
    return total / len(run.trained)


def _figures(run: Run, operations: float, rate: float) -> dict[str, float]:
    phases = {f"{phase}_s": run.phase_s(phase) for phase in PHASES}
    return {
        "step_s": run.step_s,
        **phases,
        "rest_s": run.step_s - sum(phases.values()),
        "first_reward_s": run.stamps[0],
        "start_up_s": run.stamps[0] - run.steps[0].before_reward_s,
        "peak_gib": run.peak_gib,
        "children_gib": run.children_gib,
        "response_tokens": statistics.fmean(length for step in run.steps for length in step.lengths),
        "necessary_tflop": operations / 1e12,
        "limit_s": operations / rate,
        "share_of_rate": operations / rate / run.step_s,
    }


def _flags(settings: TrlSettings) -> str:
    named = {f"--trl-{name.replace('_', '-')}": value for name, value in asdict(settings).items() if value}
    return " ".join(flag if value is True else f"{flag} {value}" for flag, value in named.items())


def tune_trl(python: str, model: str, work: Workload, best: TrlSettings) -> TrlSettings:
    """Changes one setting at a time, and keeps a change that is faster. A trial is one step."""
    prompts = prompts_of(load_tokenizer(model, False), 2 * work.prompts, work.prompt_tokens)
    seconds: dict[TrlSettings, float] = {}
    for name, values in _TRIALS.items():
        for trial in [replace(best, **{name: value}) for value in values]:
            # In bfloat16, continuous batching rounds the master weights themselves.
            lowers_precision = trial.generation == "continuous" and work.dtype != "float32"
            is_offered = trial.generation != "continuous" or not work.teacher
            if trial in seconds or lowers_precision or not is_offered:
                continue
            try:
                run = run_trl(python, model, work, prompts, trial)
            except RunFailed as failure:
                print(f"TRL with {_flags(trial)}: failed. {str(failure).splitlines()[-1]}", flush=True)
                continue
            seconds[trial] = run.step_s
            print(f"TRL with {_flags(trial)}: {run.step_s:.2f} s, {run.peak_gib:.2f} GiB", flush=True)
        best = min(seconds, key=seconds.__getitem__, default=best)
    return best


def compare(work: Workload, args: argparse.Namespace, settings: TrlSettings) -> dict[str, Any]:
    tokenizer, meta_model = load_tokenizer(args.model, False), load_meta_model(args.model, False)
    if work.lora_rank:
        lora.add_layers(meta_model, lora.new_config(work.lora_rank, 1, "all-linear", None))
    trl_steps = args.trl_steps or args.steps
    prompts = prompts_of(tokenizer, work.prompts * max(args.steps, trl_steps), work.prompt_tokens)
    lengths = [chat_length(tokenizer, prompt) for prompt in prompts]

    rate = matrix_rate(torch_dtype(work.dtype))
    runs = {"cohort": run_cohort(args.model, work, prompts[: work.prompts * args.steps], args.override)}
    if args.trl_python:
        runs["trl"] = run_trl(
            args.trl_python, args.model, work, prompts[: work.prompts * trl_steps], settings
        )
    # Again, in case something else had the processor the first time.
    rate = max(rate, matrix_rate(torch_dtype(work.dtype)))
    result: dict[str, Any] = {"matrix_gflops": rate / 1e9, "prompt_tokens": statistics.fmean(lengths)}
    teacher = flops.costs_of(load_meta_model(work.teacher, False)) if work.teacher else None
    for side, run in runs.items():
        result[side] = _figures(
            run, necessary_operations(flops.costs_of(meta_model), work, run, lengths, teacher), rate
        )
    if args.trl_python:
        result |= {"trl_settings": asdict(settings), "speedup": runs["trl"].step_s / runs["cohort"].step_s}
    return result


def _show(result: dict[str, Any]) -> None:
    sides = {title: result[title.lower()] for title in ("Cohort", "TRL") if title.lower() in result}
    print_row(f"{result['workload']}, {result['dtype']}", list(sides))
    for label, cell in _ROWS.items():
        print_row(label, [cell.format(**side) for side in sides.values()])
    print(f"The matrix rate is {result['matrix_gflops']:.0f} GFLOP/s.")
    if "speedup" in result:
        flags = _flags(TrlSettings(**result["trl_settings"]))
        print(f"Cohort is {result['speedup']:.2f} times as fast as TRL with {flags}.")
    print(json.dumps(result), flush=True)


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser, usual = parser_for(__doc__), TrlSettings()
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--dtype", choices=DTYPES, default=DTYPES[0])
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--teacher", help="distil this model by the exact reverse KL, in place of GRPO")
    parser.add_argument("--steps", type=at_least(3), default=4, help="all but two are timed (default 4)")
    parser.add_argument("--override", action="append", default=[], metavar="KEY=VALUE", help="for Cohort")
    parser.add_argument("--trl-python", help="without it, only Cohort runs")
    parser.add_argument("--trl-steps", type=at_least(3), help="by default as --steps")
    parser.add_argument("--trl-micro-batch", type=int, choices=(1, 2, 4, 8, 16), default=usual.micro_batch)
    parser.add_argument("--trl-keep-memory", action="store_true", help="have glibc keep freed memory")
    parser.add_argument("--trl-generation", choices=GENERATION, default=usual.generation)
    parser.add_argument("--trl-attention", choices=ATTENTION, default=usual.attention)
    parser.add_argument("--trl-gradient-checkpointing", action="store_true")
    parser.add_argument(
        "--tune-trl",
        action="store_true",
        help=f"first find TRL's fastest settings, for the default model on {_TUNING_LAYERS} random layers",
    )
    args = parser.parse_args(arguments)
    if (args.trl_python or args.tune_trl) and not shutil.which(args.trl_python or ""):
        parser.error("--trl-python must name the Python of an environment with TRL")
    if args.teacher and args.trl_generation == "continuous":
        parser.error("TRL's DistillationTrainer has no continuous batching")
    return args


def main(arguments: Sequence[str] | None = None) -> int:
    args = _parse(arguments)
    settings = TrlSettings(**{key.name: getattr(args, f"trl_{key.name}") for key in fields(TrlSettings)})
    try:
        for name in args.workloads:
            work, tuned = replace(WORKLOADS[name], dtype=args.dtype), settings
            if args.teacher:
                work = replace(work, teacher=args.teacher, kl_coef=0.0)
            if args.tune_trl:
                with TemporaryDirectory() as folder:
                    small = reduced_model(Path(folder), _TUNING_LAYERS) if args.model == SMOL else args.model
                    on_small = replace(work, teacher=work.teacher and small)
                    tuned = tune_trl(args.trl_python, small, on_small, settings)
            _show({"workload": name, "dtype": args.dtype} | compare(work, args, tuned))
    except (RunFailed, WorkerError) as error:
        print(error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
