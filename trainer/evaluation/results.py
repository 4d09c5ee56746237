"""An evaluation's folder, and its estimates as metrics and as text."""

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path

from trainer.base.console import Console
from trainer.config.schema import Config
from trainer.evaluation.estimates import Estimate, Summary
from trainer.store.run_folder import numbered_folder


def new_folder(config: Config, sweep_name: str | None) -> AbstractContextManager[Path]:
    parent = Path(config.eval.output_dir or Path(config.trainer.default_local_dir, "eval"), sweep_name or "")
    return numbered_folder(parent, "Set eval.output_dir to another.")


def as_metrics(summaries: Mapping[str, Summary]) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for source, summary in summaries.items():
        named = {
            f"{v}/{name}": estimates[name] for v, estimates in summary.variables.items() for name in estimates
        }
        for name, estimate in (named | summary.passes).items():
            key = f"eval/{source}/{name}"
            metrics |= {
                key: estimate.value,
                f"{key}/stderr": estimate.error,
                f"{key}/prompts": estimate.prompts,
            }
    return metrics


def show(summaries: Mapping[str, Summary], console: Console) -> None:
    for source, summary in summaries.items():
        console.say(f"Scores on {_one_line(source)}: {summary.prompts:,} prompts, +/- one standard error")
        rows = {
            _one_line(name): _lines(estimates, summary.prompts)
            for name, estimates in summary.variables.items()
        }
        passes = f"{_lines(summary.passes, summary.prompts)}\nA response passes if {summary.pass_rule}."
        console.table(rows | {"Passes": passes})


def _one_line(name: str) -> str:
    return name.replace("\n", "\\n")


def _lines(estimates: Mapping[str, Estimate], prompts: int) -> str:
    def line(name: str, estimate: Estimate) -> str:
        error = "" if math.isnan(estimate.error) else f" +/- {estimate.error:.4f}"
        fewer = f" ({estimate.prompts:,} prompts)" if estimate.prompts < prompts else ""
        return f"{name:<9} {estimate.value:.4f}{error}{fewer}"

    return "\n".join(line(*item) for item in estimates.items())
