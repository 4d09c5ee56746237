"""What prefetching, partial rollouts and continuous scheduling save: python -m benchmarks.dataflow

Each is timed beside the same run without it, on a random Llama and two CPU cores.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.support.workloads import common_arguments, random_model

_ROLLOUT = "actor_rollout_ref.rollout"
_SHAPE = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 6, "num_attention_heads": 6}
# Without the warm-up, and the last step: that samples no further batch, so it would flatter prefetching.
_STEADY = slice(2, -1)
# One rollout and one training worker, on a core each.
_APART = [
    "actor_rollout_ref.hybrid_engine=false",
    f"{_ROLLOUT}.nnodes=1",
    f"{_ROLLOUT}.n_gpus_per_node=1",
    "+ray_kwargs.ray_init.num_cpus=2",
]


def means(folder: Path, arguments: list[str], timed: slice = _STEADY) -> dict[str, float]:
    subprocess.run(
        [sys.executable, "-m", "trainer.main_ppo", *arguments], check=True, stdout=subprocess.DEVNULL
    )
    steps = list(map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines()))[timed]
    return {name: statistics.fmean(step[name] for step in steps if name in step) for name in steps[0]}


def prefetching(folder: Path, steps: int) -> None:
    model = random_model(folder / "model", **_SHAPE)
    arguments = common_arguments(folder, model, 2, 16, n=4, response_tokens=96, steps=steps)
    arguments += _APART
    # Checkpointing brings training near to the length of sampling.
    arguments += ["actor_rollout_ref.model.enable_gradient_checkpointing=true"]
    in_turn, ahead = (means(folder, [*arguments, f"{_ROLLOUT}.max_staleness={limit}"]) for limit in (0, 1))
    for name, metrics in (("In turn", in_turn), ("One step stale", ahead)):
        step, sampling, training = (metrics[f"timing_s/{phase}"] for phase in ("step", "gen", "update_actor"))
        print(
            f"{name}: {3600 / step:,.0f} steps an hour ({sampling:.2f} s sampling, {training:.2f} s training)"
        )
    print(f"Sampling ahead is {in_turn['timing_s/step'] / ahead['timing_s/step']:.2f} times as fast")


def long_tailed(folder: Path, steps: int) -> list[str]:
    """One token in 32 is an end token, so lengths are about geometric. At a rate of 0 they stay so."""
    model = random_model(folder / "model", **_SHAPE)
    (Path(model) / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(0, 512, 32))}))
    arguments = common_arguments(folder, model, 4, 16, n=4, response_tokens=256, steps=steps)
    return [*arguments, f"{_ROLLOUT}.ignore_eos=false", "actor_rollout_ref.actor.optim.lr=0"]


def partial_rollouts(folder: Path, steps: int) -> None:
    arguments = long_tailed(folder, steps)
    carrying = [
        f"{_ROLLOUT}.{key}" for key in ("oversample_ratio=1", "partial_rollout=true", "max_staleness=3")
    ]
    whole, partial = means(folder, arguments), means(folder, [*arguments, *carrying])
    for name, metrics in (("Whole rollouts", whole), ("Partial rollouts", partial)):
        print(
            f"{name}: {metrics['timing_s/gen']:.2f} s sampling a step; responses have "
            f"{metrics['response_length/mean']:.1f} tokens, and a step's longest "
            f"{metrics['response_length/max']:.0f}"
        )
    print(f"Partial rollouts cut the time by {1 - partial['timing_s/gen'] / whole['timing_s/gen']:.0%}")


def continuous(folder: Path, steps: int) -> None:
    """Every step counts, the first and the last too, so each run generates and trains on the same prompts."""
    arguments = long_tailed(folder, steps)
    runs = {
        "Synchronous, on the same workers": _APART,
        "Synchronous, one colocated worker on both cores": [],
        "Continuous": [*_APART, f"{_ROLLOUT}.scheduling=continuous", f"{_ROLLOUT}.max_staleness=4"],
    }
    results = {name: means(folder, [*arguments, *keys], slice(None)) for name, keys in runs.items()}
    for name, metrics in results.items():
        step, sampling, training, sync = (
            metrics[f"timing_s/{phase}"] for phase in ("step", "gen", "update_actor", "update_weights")
        )
        print(
            f"{name}: {3600 / step:,.0f} steps an hour ({sampling:.2f} s sampling, {training:.2f} s "
            f"training, {sync:.2f} s weight sync); responses have {metrics['response_length/mean']:.1f} "
            f"tokens, a step's longest {metrics['response_length/max']:.0f}, and a staleness of "
            f"{metrics['rollout/staleness/mean']:.1f}"
        )
    apart, colocated, ours = (metrics["timing_s/step"] for metrics in results.values())
    print(f"Continuous is {apart / ours:.2f} and {colocated / ours:.2f} times as fast as those")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=23)
    measures = {measure.__name__: measure for measure in (prefetching, partial_rollouts, continuous)}
    parser.add_argument("--only", choices=list(measures))
    options = parser.parse_args()
    for name in [options.only] if options.only else measures:
        with TemporaryDirectory() as scratch:
            measures[name](Path(scratch), options.steps)


if __name__ == "__main__":
    main()
