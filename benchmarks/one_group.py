"""What a second worker gains on a step with one group: python -m benchmarks.one_group

Whole steps of 16 responses are timed on one CPU worker and on two, with a core each. The model has random
weights and SmolLM2-135M's shape, with fewer layers. The gradients of the two runs are compared.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.utils._pytree import tree_flatten_with_path

from benchmarks.support.workloads import common_arguments, reduced_model

_RESPONSES, _PROMPT_TOKENS = 16, 128
_PHASES = ("step", "gen", "update_actor", "update_weights")


def run(
    folder: Path, model: str, cores: list[int], options: argparse.Namespace
) -> tuple[dict[str, float], torch.Tensor]:
    """Return the median seconds of each phase, and AdamW's running mean of all steps' gradients."""
    folder.mkdir()
    steps = options.steps
    sizes = {"n": _RESPONSES, "response_tokens": options.response_tokens, "steps": steps}
    arguments = common_arguments(folder, model, 1, _PROMPT_TOKENS, **sizes) + options.overrides
    # At a rate of 0 both runs keep the same weights, so that rounding cannot lead to other samples.
    arguments += ["actor_rollout_ref.actor.optim.lr=0", f"trainer.save_freq={steps}"]
    arguments += ["actor_rollout_ref.actor.optim.clip_grad=1e9", f"trainer.n_gpus_per_node={len(cores)}"]
    pinned = ["taskset", "--cpu-list", ",".join(map(str, cores))]
    subprocess.run(
        [*pinned, sys.executable, "-m", "trainer.main_ppo", *arguments],
        check=True,
        stdout=subprocess.DEVNULL,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    )
    _warm_up, *timed = map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines())
    seconds = {phase: statistics.median(step[f"timing_s/{phase}"] for step in timed) for phase in _PHASES}
    dcp_to_torch_save(folder / f"run/global_step_{steps}/actor", folder / "state.pt")
    state = {str(path): value for path, value in tree_flatten_with_path(torch.load(folder / "state.pt"))[0]}
    names = sorted(name for name in state if "exp_avg" in name and "exp_avg_sq" not in name)
    return seconds, torch.cat([state[name].flatten() for name in names])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--response-tokens", type=int, default=128)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="passed to both runs")
    options, cores = parser.parse_args(), sorted(os.sched_getaffinity(0))
    if len(cores) < 2 or options.steps < 2:
        parser.error("It needs two cores, and two steps or more.")
    with TemporaryDirectory() as scratch:
        model = reduced_model(Path(scratch, "model"), options.layers)
        (one, expected), (two, actual) = (
            run(Path(scratch, str(count)), model, cores[:count], options) for count in (1, 2)
        )
    for phase in _PHASES:
        print(f"{phase}: {one[phase]:.2f} s on one worker, {two[phase]:.2f} s on two")
    print(f"A step is {one['step'] / two['step']:.2f} times as fast on two workers")
    print(f"The gradients differ by {(actual - expected).norm() / expected.norm():.1e} of their norm")


if __name__ == "__main__":
    main()
