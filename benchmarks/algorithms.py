"""Train the quickstart task with four algorithms, and plot them: python -m benchmarks.algorithms FOLDER

Runs that are finished in the folder are kept, so the command can be stopped and started again.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.support.workloads import SAVE_NOTHING

_ACTOR, _ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
ALGORITHMS = {
    "GRPO": [],
    "DAPO": [
        "algorithm.filter_groups.enable=true",
        "algorithm.filter_groups.metric=acc",
        f"{_ACTOR}.ppo_mini_batch_size=2",
        f"{_ACTOR}.clip_ratio_high=0.28",
        f"{_ACTOR}.clip_ratio_c=10",
        "reward.reward_kwargs.overlong_buffer_cfg.enable=true",
        "reward.reward_kwargs.overlong_buffer_cfg.len=4",
        "reward.reward_kwargs.overlong_buffer_cfg.penalty_factor=0.2",
    ],
    "PPO": ["algorithm.adv_estimator=gae", "critic.model.enable_gradient_checkpointing=false"],
    "GRPO, one step stale": [
        "actor_rollout_ref.hybrid_engine=false",
        f"{_ROLLOUT}.nnodes=1",
        f"{_ROLLOUT}.n_gpus_per_node=1",
        f"{_ROLLOUT}.max_staleness=1",
    ],
}
_ACCURACY = "val-core/json_output/acc/mean@1"


def curve(folder: Path, overrides: list[str]) -> dict[int, float]:
    """Held-out accuracy by step."""
    if not (folder / ".finished").exists():
        settings = ["trainer.device=cpu", f"trainer.default_local_dir={folder}", *SAVE_NOTHING]
        command = [sys.executable, "-m", "trainer.main_ppo", "--config-name", "quickstart"]
        subprocess.run([*command, *settings, *overrides], check=True)
    steps = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return {step["step"]: step[_ACCURACY] for step in steps if _ACCURACY in step}


def plot(curves: dict[str, list[dict[int, float]]], file: Path) -> None:
    figure = Figure(figsize=(6.5, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, seeds in curves.items():
        steps = list(seeds[0])
        (line,) = axes.plot(
            steps, [statistics.fmean(seed[s] for seed in seeds) for s in steps], "o-", label=name
        )
        for seed in seeds:
            axes.plot(steps, list(seed.values()), color=line.get_color(), alpha=0.3, linewidth=0.8)
    axes.set(xlabel="Step", ylabel="Held-out exact match", ylim=(0, 1), xticks=steps)
    axes.legend(loc="lower right")
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the runs and for curves.png")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--steps", type=int, default=6)
    args = parser.parse_args()
    common = [f"trainer.total_training_steps={args.steps}", "trainer.test_freq=2", "data.val_max_samples=32"]
    common.append(f"{_ACTOR}.optim.lr=2e-5")
    curves: dict[str, list[dict[int, float]]] = {name: [] for name in ALGORITHMS}
    for seed in args.seeds:
        for number, (name, overrides) in enumerate(ALGORITHMS.items()):
            curves[name].append(
                curve(args.folder / f"{number}-{seed}", [*common, *overrides, f"trainer.seed={seed}"])
            )
    plot(curves, args.folder / "curves.png")
    for name, seeds in curves.items():
        print(f"{name}: {', '.join(f'{seed[0]:.2f} -> {seed[args.steps]:.2f}' for seed in seeds)}")


if __name__ == "__main__":
    main()
