"""The driver's CPU time in a DAPO-sized step: python -m benchmarks.driver [--against CHECKOUT]

The real loop, pools and Ray run steps of 512 prompts with 16 responses of 1,200 tokens on average, in 16
updates. Only the models are left out: workers answer with random numbers. Scores are made up too, and the
time to decode responses for a reward is measured by itself, on a sample of the groups.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch

import trainer
from benchmarks.support.instant_workers import VOCABULARY, InstantWorker
from benchmarks.support.measuring import ROOT, at_least, parser_for, peak_gib, print_row, replaced
from benchmarks.support.workloads import common_arguments, random_model
from reward.records import Score
from trainer.loop.step import Loop
from trainer.main_ppo import main as train
from trainer.rollout.scoring import Scorer

_N, _UPDATES, _PROMPT_TOKENS, _MAX_TOKENS = 16, 16, 256, 8192
_SAMPLED_GROUPS = 16
_PHASES = {
    "gen": "Requests and completions",
    "adv": "Advantages",
    "old_log_prob": "Old log-probs",
    "update_actor": "Updates",
}
_REST, _WHOLE = "The batch, metrics and the rest", "The whole step"


class Measurement:
    """Wraps the loop's step, and stands in for its scoring."""

    def __init__(self, steps: int) -> None:
        self._steps, self._train_step, self._score = steps, Loop.train_step, Scorer.score
        self._sample: list[Any] = []
        # By phase, each step's seconds.
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self.tokens: list[int] = []
        self.decoding_seconds = 0.0

    def score(self, scorer: Scorer, items: Sequence[Any]) -> list[list[Score]]:
        self._scorer = scorer
        self._sample += items[: _SAMPLED_GROUPS - len(self._sample)]
        return [[Score(float(sample % 2), {}) for sample in range(_N)] for _ in items]

    def train_step(self, loop: Loop) -> None:
        start = time.process_time()
        self._train_step(loop)
        whole, step, metrics = (
            time.process_time() - start,
            loop.state.progress.step,
            loop.state.progress.metrics,
        )
        # The first step also warms up Ray and the allocator.
        if step > 1:
            values = {name: value for name, value in metrics.items() if value is not None}
            phases = {label: values[f"timing_s/{phase}"] for phase, label in _PHASES.items()}
            for label, seconds in (phases | {_REST: whole - sum(phases.values()), _WHOLE: whole}).items():
                self.seconds[label].append(seconds)
            self.tokens.append(int(values["training/trained_tokens"]))
        if step == self._steps:
            self._time_decoding()

    def _time_decoding(self) -> None:
        """Groups that finish first are short, so the sample's time is scaled by tokens."""
        self._score(self._scorer, self._sample[:1])
        sampled = sum(len(r.token_ids) for _, _, group in self._sample for r in group.responses)
        start = time.process_time()
        self._score(self._scorer, self._sample)
        self.decoding_seconds = (time.process_time() - start) * self.tokens[-1] / sampled


def measure(folder: Path, prompts: int, workers: int, steps: int) -> dict[str, Any]:
    """Train in this process, with the Cohort that it imported."""
    model = random_model(folder / "model", VOCABULARY, max_position_embeddings=2 * _MAX_TOKENS)
    sizes = {"n": _N, "response_tokens": _MAX_TOKENS, "steps": steps}
    arguments = [
        *common_arguments(folder, model, prompts, _PROMPT_TOKENS, **sizes),
        f"trainer.n_gpus_per_node={workers}",
        f"actor_rollout_ref.actor.ppo_mini_batch_size={prompts // _UPDATES}",
        "actor_rollout_ref.actor.use_dynamic_bsz=true",
        "actor_rollout_ref.actor.ppo_max_token_len_per_gpu=32768",
        "actor_rollout_ref.rollout.ignore_eos=false",
        "algorithm.filter_groups.enable=true",
        "algorithm.filter_groups.metric=seq_reward",
    ]
    measurement = Measurement(steps)
    # Further threads would count the time that they spin.
    torch.set_num_threads(1)
    with (
        patch("workers.placement.launch.ModelWorker", InstantWorker),
        # The step's own timings then leave out the wait for workers.
        patch("trainer.base.timing.time", SimpleNamespace(perf_counter=time.process_time)),
        replaced("trainer.loop.step.Loop.train_step", measurement.train_step),
        replaced("trainer.rollout.scoring.Scorer.score", measurement.score),
        redirect_stdout(sys.stderr),
    ):
        if status := train(arguments):
            sys.exit(status)
    figures = {label: statistics.median(seconds) for label, seconds in measurement.seconds.items()}
    figures |= {"Decoding for rewards, not counted": measurement.decoding_seconds, "Peak GiB": peak_gib()}
    return {"code": str(Path(trainer.__file__).resolve().parents[1]), "tokens": measurement.tokens, **figures}


def measure_checkout(checkout: Path, folder: Path, sizes: list[str]) -> dict[str, Any]:
    """Run these benchmarks on another checkout's code. Ray's workers inherit the search path."""
    (folder / "benchmarks").symlink_to(ROOT / "benchmarks")
    path = os.pathsep.join(filter(None, [str(folder), str(checkout), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "benchmarks.driver", *sizes]
    output = subprocess.check_output(command, cwd=folder, env=os.environ | {"PYTHONPATH": path}, text=True)
    result: dict[str, Any] = json.loads(output.splitlines()[-1])["cohort"]
    if not checkout.samefile(result["code"]):
        sys.exit(f"The comparison ran the code in {result['code']}, and not that in {checkout}.")
    return result


def main(arguments: Sequence[str] | None = None) -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--against", type=Path, help="a folder with another commit of Cohort")
    parser.add_argument("--prompts", type=at_least(_UPDATES), default=512)
    parser.add_argument(
        "--workers", type=at_least(1), default=4, help="a lone one's time counts as the driver's"
    )
    parser.add_argument("--steps", type=at_least(2), default=3, help="of which the first is not counted")
    options = parser.parse_args(arguments)
    if options.against and not (options.against / "trainer/loop/step.py").is_file():
        parser.error("--against must name a checkout of Cohort that has trainer/loop/step.py")
    sizes = {name: getattr(options, name) for name in ("prompts", "workers", "steps")}
    results = {}
    with TemporaryDirectory() as theirs, TemporaryDirectory() as ours:
        if options.against:
            same = [f"--{name}={size}" for name, size in sizes.items()]
            results["against"] = measure_checkout(options.against.resolve(), Path(theirs), same)
        results["cohort"] = measure(Path(ours), **sizes)
    if any(result["tokens"] != results["cohort"]["tokens"] for result in results.values()):
        sys.exit("The two checkouts trained on different numbers of tokens, so their times do not compare.")

    print(f"{options.prompts * _N:,} responses, {results['cohort']['tokens'][-1]:,} tokens")
    print_row("The driver's CPU seconds", ["Against", "Cohort", "Ratio"] if options.against else ["Cohort"])
    for label in (label for label in results["cohort"] if label not in ("code", "tokens")):
        values = [result[label] for result in results.values()]
        ratio = [f"{values[0] / values[1]:.1f}"] if options.against else []
        print_row(label, [f"{value:.2f}" for value in values] + ratio)
    print(json.dumps(results))
    return 0


if __name__ == "__main__":
    sys.exit(main())
