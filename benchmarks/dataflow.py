"""What prefetching, partial rollouts and continuous scheduling save: python -m benchmarks.dataflow

Each is timed beside the same run without it, on a random Llama with long-tailed response lengths and two
CPU cores. Every step counts, the first and the last too, so work that is done ahead is never free.
"""

import json
import math
import os
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from benchmarks.support.measuring import at_least, parser_for
from benchmarks.support.workloads import common_arguments, random_model
from tests.local_ray import ray_environment

_ROLLOUT = "actor_rollout_ref.rollout"
_SHAPE: dict[str, Any] = {
    "hidden_size": 384,
    "intermediate_size": 1024,
    "num_hidden_layers": 6,
    "num_attention_heads": 6,
}
_MEDIAN_TOKENS, _MAX_TOKENS = 20, 256
# One rollout and one training worker, on a core each.
_SEPARATE = [
    "actor_rollout_ref.hybrid_engine=false",
    f"{_ROLLOUT}.nnodes=1",
    f"{_ROLLOUT}.n_gpus_per_node=1",
    "+ray_kwargs.ray_init.num_cpus=2",
]
_PARTIAL = [f"{_ROLLOUT}.{key}" for key in ("oversample_ratio=1", "partial_rollout=true", "max_staleness=4")]
# Each run's keys, and the run that it is compared with.
_RUNS: dict[str, tuple[list[str], str | None]] = {
    "synchronous": (_SEPARATE, None),
    "continuous": (
        [*_SEPARATE, f"{_ROLLOUT}.scheduling=continuous", f"{_ROLLOUT}.max_staleness=4"],
        "synchronous",
    ),
    "prefetching": ([*_SEPARATE, f"{_ROLLOUT}.max_staleness=1"], "synchronous"),
    "colocated": ([], "synchronous"),
    "partial": (_PARTIAL, "colocated"),
}


def counting_model(folder: Path, median: float, sigma: float, limit: int) -> str:
    """A random Llama with roughly log-normal response lengths. Its passes cost what its shape's do.

    Its tokens count 1, 2, 3, ... The embedding outweighs the layers, so the head sees the count, and gives
    the end token the chance that a log-normal length ends there. The layers still shift that chance, so
    `median` is nominal.
    """
    model: Any = AutoModelForCausalLM.from_pretrained(random_model(folder, **_SHAPE))
    embedding, head = model.get_input_embeddings().weight.data, model.get_output_embeddings().weight.data
    counts, first_count = torch.arange(limit), len(embedding) - limit
    # The share of responses with more than 0, 1, ... `limit` tokens.
    longer = torch.special.ndtr((math.log(median) - torch.arange(limit + 1.0).double().log()) / sigma)
    goes_on = longer[1:] / longer[:-1]
    embedding.zero_()
    head.zero_()
    embedding[:first_count, 0] = embedding[first_count + counts, counts + 1] = 1000
    # The last norm turns that 1000 into the root of the hidden size. Every other token has a logit of 0.
    for tokens, chances in ((first_count + counts, goes_on), (0, 1 - goes_on)):
        head[tokens, counts] = ((25 + chances.log()) / math.sqrt(head.shape[1])).float()
    model.save_pretrained(folder)
    return str(folder)


def mean_metrics(folder: Path, arguments: list[str]) -> dict[str, float]:
    command = [sys.executable, "-m", "trainer.main_ppo", *arguments]
    environment = os.environ | ray_environment(folder / "home")
    subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
    steps = list(map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines()))
    return {name: statistics.fmean(step[name] for step in steps if name in step) for name in steps[0]}


def describe(metrics: dict[str, float]) -> str:
    step, generating, training, sync = (
        metrics[f"timing_s/{phase}"] for phase in ("step", "gen", "update_actor", "update_weights")
    )
    return (
        f"{3600 / step:,.0f} steps an hour ({generating:.2f} s generating, {training:.2f} s training, "
        f"{sync:.2f} s weight sync); responses have {metrics['response_length/mean']:.1f} tokens, a step's "
        f"longest {metrics['response_length/max']:.0f}, and a staleness of "
        f"{metrics['rollout/staleness/mean']:.1f}"
    )


def main(arguments: Sequence[str] | None = None) -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--steps", type=at_least(1), default=30)
    parser.add_argument("--sigma", type=float, default=1.0, help="of the lengths' logarithm")
    parser.add_argument("--runs", nargs="+", choices=_RUNS, default=list(_RUNS))
    options, seconds = parser.parse_args(arguments), dict[str, float]()
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = counting_model(folder / "model", _MEDIAN_TOKENS, options.sigma, _MAX_TOKENS)
        common = common_arguments(folder, model, 4, 16, n=4, response_tokens=_MAX_TOKENS, steps=options.steps)
        # At a rate of 0, the lengths keep their distribution.
        common += [f"{_ROLLOUT}.ignore_eos=false", "actor_rollout_ref.actor.optim.lr=0"]
        for name in options.runs:
            keys, baseline = _RUNS[name]
            metrics = mean_metrics(folder, common + keys)
            seconds[name] = metrics["timing_s/step"]
            print(f"{name}: {describe(metrics)}", flush=True)
            if baseline in seconds:
                print(f"  {seconds[baseline] / seconds[name]:.2f} times as fast as {baseline}", flush=True)


if __name__ == "__main__":
    main()
