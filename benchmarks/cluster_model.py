"""How busy each recipe keeps 8 to 512 GPUs, in a model: python -m benchmarks.cluster_model

No GPU is used. Each recipe's own settings, and the code that plans a run's passes and assigns its engines,
meet drawn lengths and assumed rates. `cohort check` uses the same model. Keys after the options are passed
to every recipe.
"""

import argparse
from dataclasses import replace
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from benchmarks.rehearsal.recipes import planned
from trainer.check.cluster_model.assumptions import SIGMA, Hardware, Lengths
from trainer.check.cluster_model.simulation import Modelled, Simulation, actor_costs
from trainer.config.keys import ROLLOUT
from trainer.setup.memory.workload import Workloads

_GPUS = (8, 16, 32, 64, 128, 256, 512)
_GPUS_PER_NODE = 8


class Case(NamedTuple):
    median_prompt: int
    median_response: int
    zero_variance: float


CASES = {
    "run_gsm8k_grpo": Case(100, 250, 0.4),
    "run_dapo_math": Case(150, 1000, 0.4),
    "run_gspo_math": Case(150, 1000, 0.4),
    "run_mistral_nemo_12b_skyworkrm_fsdp": Case(150, 250, 0),
    "run_hh_ppo_reward_model": Case(150, 250, 0),
    "run_mixed_rewards_adaptive_kl": Case(150, 250, 0),
    "run_sharegpt_polar_lora": Case(200, 350, 0),
    "run_complex_json_lora": Case(1000, 250, 0),
}


def model_recipe(
    recipe: str, gpus: int, hardware: Hardware, overrides: list[str], updates: int, workloads: Workloads
) -> tuple[Modelled, str]:
    """Model a recipe on nodes of 8 GPUs, which it divides as it does by default. Also returns its layout."""
    case, quantiles = CASES[recipe], [NormalDist(0, SIGMA).inv_cdf((i + 0.5) / 200) for i in range(200)]
    with planned(recipe, [f"{ROLLOUT}.name=vllm", *overrides], NNODES=gpus // _GPUS_PER_NODE) as planner:
        limit = planner.config.data.max_prompt_length
        prompts = (case.median_prompt * np.exp(quantiles)).clip(1, limit).astype(int).tolist()
        planner.workloads, planner.outcomes["longest_prompt"] = workloads, max(prompts)
        lengths = Lengths(prompts, case.median_response, case.zero_variance)
        modelled = Simulation(planner, actor_costs(planner), lengths, hardware).run(updates, rounds=4)
        sharding = planner.workers.actor.sharding
    return modelled, f"fsdp_size {sharding.group_size}{', reduced once' * sharding.defers_reduce}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--recipes", nargs="+", choices=CASES, default=list(CASES), metavar="RECIPE")
    parser.add_argument("--gpus", nargs="+", type=int, choices=_GPUS, default=_GPUS)
    parser.add_argument("--updates", type=int, default=16, help="how many are drawn for each figure")
    parser.add_argument(
        "--network", type=float, default=Hardware.between_nodes / 1e9, help="GB/s a GPU between nodes"
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    options = parser.parse_args()
    hardware, workloads = replace(Hardware(), between_nodes=options.network * 1e9), Workloads()
    print(f"Modelled, not measured. Rates: {hardware.describe()}.")
    print(f"Lengths are log-normal, with a sigma of {SIGMA}.")
    for recipe in options.recipes:
        prompt, response, zero_variance = CASES[recipe]
        print(
            f"\n{recipe}: medians of {prompt} tokens a prompt and {response} a response, "
            f"{zero_variance:.0%} zero-variance groups\n"
            " GPUs  useful in the update  with traffic  engines busy  trainers used  engines used  layout"
        )
        for gpus in options.gpus:
            result, layout = model_recipe(
                recipe, gpus, hardware, options.overrides, options.updates, workloads
            )
            updates, rollout = result.updates, result.rollout
            training = f"{result.training_gpus_used}/{updates.gpus}"
            busy, generating = (
                (f"{rollout.share:.0%}", f"{result.rollout_gpus_used}/{rollout.gpus}")
                if rollout
                else ("", "")
            )
            print(
                f"{gpus:5}  {updates.share_without_traffic:20.1%}  {updates.share:12.1%}  {busy:>12}  "
                f"{training:>13}  {generating:>12}  {layout}",
                flush=True,
            )


if __name__ == "__main__":
    main()
