"""Compare trainer.check's memory estimate with the peak of a real run, on random models.

python -m benchmarks.memory_estimate [--device cuda]

The peak is the process's resident memory on a CPU, and what torch has allocated on a GPU.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.support.workloads import common_arguments

_TOLERANCE = 0.25
# All in processes of their own, since a child's peak memory starts from its parent's.
_SAVE_MODEL = """
import json, sys
from pathlib import Path
from transformers import AutoConfig, AutoModelForCausalLM, logging
from benchmarks.support.workloads import random_model

logging.disable_progress_bar()
random_model(Path(sys.argv[1]))
model = AutoModelForCausalLM.from_config(AutoConfig.for_model(eos_token_id=0, **json.loads(sys.argv[2])))
model.bfloat16().save_pretrained(sys.argv[1])
print(model.num_parameters())
"""
_TRAIN = """
import sys
import torch
from trainer.main_ppo import main
from workers.runtime.usage import usage_of

if status := main(sys.argv[2:]):
    sys.exit(status)
usage = usage_of(torch.device(sys.argv[1]))
print(usage.allocated or usage.resident)
"""
# Most of the models' tokens have no text. With equal scores, a group would get no backward pass.
_REWARD = "import random\n\ndef compute_score(**_):\n    return random.random()\n"


@dataclass(frozen=True)
class Case:
    model: dict[str, Any]
    # Prompts a step, their tokens, responses to each, and their tokens.
    sizes: tuple[int, int, int, int]
    overrides: tuple[str, ...]


def _shape(kind: str, layers: int, hidden: int, inner: int, vocabulary: int, **more: Any) -> dict[str, Any]:
    heads = {"num_attention_heads": hidden // 64, "num_key_value_heads": hidden // 256, "head_dim": 64}
    widths = {"hidden_size": hidden, "intermediate_size": inner, "vocab_size": vocabulary}
    return {"model_type": kind, "num_hidden_layers": layers} | widths | heads | more


_CASES = {
    "All weights, long prompts, no checkpointing": Case(
        _shape("llama", 5, 1024, 2816, 4096),
        (3, 700, 4, 16),
        ("actor_rollout_ref.actor.ppo_max_token_len_per_gpu=1600",),
    ),
    "LoRA, checkpointing, a KL term, a large tied vocabulary": Case(
        _shape("qwen3", 3, 1024, 3072, 100_000, tie_word_embeddings=True),
        (2, 32, 8, 24),
        (
            "actor_rollout_ref.model.lora_rank=16",
            "actor_rollout_ref.model.enable_gradient_checkpointing=true",
            "actor_rollout_ref.actor.use_kl_loss=true",
        ),
    ),
    "PPO with a critic and a reference, on a mixture of experts": Case(
        _shape("mixtral", 2, 768, 1536, 8192, num_local_experts=8),
        (2, 48, 2, 16),
        ("algorithm.adv_estimator=gae", "algorithm.use_kl_in_reward=true"),
    ),
    "bfloat16 on float32 masters": Case(
        _shape("gemma3_text", 4, 1024, 4096, 32_000),
        (2, 12, 2, 6),
        ("actor_rollout_ref.actor.fsdp_config.dtype=bfloat16",),
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument(
        "--cases", type=int, nargs="+", choices=range(1, len(_CASES) + 1), help="default: all"
    )
    args = parser.parse_args()

    print("| Run | Parameters | Estimate, GiB | Peak, GiB | Error |\n|---|---|---|---|---|")
    errors = []
    for number, (name, case) in enumerate(_CASES.items(), 1):
        if number in (args.cases or [number]):
            with tempfile.TemporaryDirectory() as folder:
                parameters, estimate, peak = _measure(case, Path(folder), args.device)
            errors.append(estimate / peak - 1)
            print(
                f"| {name} | {parameters / 1e6:.0f}M | {estimate:.1f} | {peak:.2f} | {errors[-1]:+.0%} |",
                flush=True,
            )
    if max(map(abs, errors)) > _TOLERANCE:
        sys.exit(f"An estimate is off by more than {_TOLERANCE:.0%}.")


def _measure(case: Case, folder: Path, device: str) -> tuple[int, float, float]:
    parameters = int(_python("-c", _SAVE_MODEL, str(folder / "model"), json.dumps(case.model)))
    prompts, prompt, n, response = case.sizes
    arguments = common_arguments(
        folder, str(folder / "model"), prompts, prompt, n=n, response_tokens=response, steps=2
    )
    (folder / "reward.py").write_text(_REWARD)
    arguments += [
        f"trainer.device={device}",
        "trainer.n_gpus_per_node=1",
        "actor_rollout_ref.rollout.name=torch",
    ]
    arguments += case.overrides
    table = _python("-m", "trainer.check", *arguments).partition("\nMemory of")[2].partition("\n\n")[0]
    phases = re.findall(r"  ([\d.]+) \(.*runtime ([\d.]+)", table)
    # torch does not count CUDA's own memory.
    estimate = max(float(total) - float(runtime) * (device == "cuda") for total, runtime in phases)
    return parameters, estimate, int(_python("-c", _TRAIN, device, *arguments).split()[-1]) / 2**30


def _python(*arguments: str) -> str:
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"A process ended with status {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


if __name__ == "__main__":
    main()
