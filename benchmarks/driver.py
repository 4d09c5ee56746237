"""What the driver adds to a step on two CPU workers: python -m benchmarks.driver

The driver's time is a step's wall time less, for each call, the time that its slowest worker spent in it.
So it holds the driver's own work, the reward function, serialising and Ray's transfers.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from benchmarks.support.workloads import SMOL, common_arguments, random_model

_STEPS = 3


def measure(arguments: list[str]) -> dict[str, float]:
    """Train in this process, and return the means over all steps but the first."""
    from trainer.loop.step import Loop
    from trainer.main_ppo import main as train
    from workers.placement import ray_actors

    class TimedHost(ray_actors._RayHost):
        def call(self, *arguments: Any) -> Any:
            start = time.perf_counter()
            return {"result": super().call(*arguments), "busy": time.perf_counter() - start}

    results, step = ray_actors._results, Loop.train_step
    busy: list[float] = []
    steps: list[tuple[float, float, int]] = []

    def timed_results(*arguments: Any) -> list[Any]:
        replies = results(*arguments)
        if not replies or not isinstance(replies[0], dict):
            return replies
        busy.append(max(reply["busy"] for reply in replies))
        return [reply["result"] for reply in replies]

    def timed_step(loop: Loop) -> None:
        busy.clear()
        before, start = psutil.Process().memory_info().rss, time.perf_counter()
        step(loop)
        steps.append((time.perf_counter() - start, sum(busy), before))

    for owner, name, timed in (
        (ray_actors, "_RayHost", TimedHost),
        (ray_actors, "_results", timed_results),
        (Loop, "train_step", timed_step),
    ):
        setattr(owner, name, timed)
    if train(arguments):
        sys.exit(1)
    seconds, workers = (statistics.fmean(step[column] for step in steps[1:]) for column in (0, 1))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {"step_s": seconds, "driver_s": seconds - workers, "driver_mib": (peak - steps[0][2]) / 2**20}


def run(folder: Path, model: str, prompts: int, prompt_tokens: int) -> dict[str, float]:
    arguments = common_arguments(folder, model, prompts, prompt_tokens, n=8, response_tokens=64, steps=_STEPS)
    done = subprocess.run(
        [sys.executable, "-m", __spec__.name, "--measure", *arguments, "trainer.n_gpus_per_node=2"],
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--responses", type=int, nargs="*", default=[256, 1280, 2560], help="sizes of a step")
    parser.add_argument("--measure", nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        print(json.dumps(measure(args.measure)))
        return
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        real = run(folder, SMOL, prompts=2, prompt_tokens=256)
        share = real["driver_s"] / real["step_s"]
        print(f"{SMOL}: the driver takes {real['driver_s']:.3f} s of {real['step_s']:.1f} s, or {share:.2%}")
        # The driver's work does not depend on the model, so a tiny one keeps large steps short.
        tiny = random_model(folder / "tiny")
        for responses in args.responses:
            figures = run(folder, tiny, prompts=responses // 8, prompt_tokens=256)
            seconds, memory = figures["driver_s"], figures["driver_mib"]
            print(
                f"{responses:6,} responses: {seconds:.3f} s ({1000 * seconds / responses:.3f} ms each), "
                f"{memory:.0f} MiB more than before the first step"
            )


if __name__ == "__main__":
    main()
