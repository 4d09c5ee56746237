"""GRPO or distillation with TRL, timed by phase. It imports nothing of Cohort, for TRL's own environment."""

import json
import math
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.support.stamp_reward import compute_score
from benchmarks.support.workloads import LEARNING_RATE, Workload

# One of transformers' two caches for `generate`, or its continuous batching, which shares prefixes.
GENERATION = ("dynamic", "static", "continuous")
ATTENTION = ("sdpa", "eager")
_PAGE_TOKENS = 32


@dataclass(frozen=True)
class TrlSettings:
    micro_batch: int = 2
    # Has glibc keep freed memory, through the environment.
    keep_memory: bool = False
    generation: str = GENERATION[0]
    attention: str = ATTENTION[0]
    gradient_checkpointing: bool = False


class _LastBatchScored(Exception):
    pass


def _generation_options(work: Workload, kind: str) -> dict[str, Any]:
    if kind == "continuous":
        tokens = work.prompt_tokens + work.response_tokens
        return {
            "use_transformers_continuous_batching": True,
            # It would otherwise take most of the machine's memory.
            "transformers_continuous_batching_config": {
                "page_size": _PAGE_TOKENS,
                "num_blocks": 2 * work.responses * math.ceil(tokens / _PAGE_TOKENS),
                "max_batch_tokens": 1024,
            },
            "generation_kwargs": {"eos_token_id": -1} if work.ignore_eos else None,
        }
    return {
        "cache_implementation": kind if kind == "static" else None,
        "generation_kwargs": {"min_new_tokens": work.response_tokens} if work.ignore_eos else None,
    }


def common_options(work: Workload, settings: TrlSettings) -> dict[str, Any]:
    """`GRPOConfig`'s options for one update a step, on rows in their order, with nothing saved."""
    return {
        "gradient_checkpointing": settings.gradient_checkpointing,
        "per_device_train_batch_size": settings.micro_batch,
        "gradient_accumulation_steps": work.responses // settings.micro_batch,
        "num_generations": work.n,
        "max_completion_length": work.response_tokens,
        "beta": work.kl_coef,
        "optim": "adamw_torch_fused",
        "shuffle_dataset": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        **_generation_options(work, settings.generation),
    }


def train(
    model: Any,
    tokenizer: Any,
    prompts: Sequence[str],
    work: Workload,
    settings: TrlSettings,
    folder: Path,
    score: Callable[[str], float],
) -> list[dict[str, Any]]:
    """Gives each step's seconds by phase, lengths and scores. It stops when the last batch is scored."""
    import torch
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    steps: list[dict[str, Any]] = []
    on_gpu = not isinstance(model, str) and model.device.type == "cuda"

    def now() -> float:
        if on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def reward(completions: list[Any], completion_ids: list[list[int]], **_: object) -> list[float | None]:
        step = steps[-1]
        step["scored_at"] = now()
        # TRL runs the reference before it asks for rewards.
        if work.kl_coef:
            step["phases_s"]["ref"] = step["scored_at"] - step["began_at"] - step["phases_s"]["gen"]
        step["lengths"] = list(map(len, completion_ids))
        step["scores"] = [score(completion[0]["content"]) for completion in completions]
        if len(steps) * work.prompts == len(prompts):
            raise _LastBatchScored
        return step["scores"]

    class Timed(GRPOTrainer):
        def _generate_and_score_completions(self, inputs: Any) -> Any:
            began = now()
            if steps:
                steps[-1]["phases_s"]["update_actor"] = began - steps[-1]["assessed_at"]
            steps.append(step := dict[str, Any](began_at=began, phases_s={}))
            batch = super()._generate_and_score_completions(inputs)
            step["assessed_at"] = now()
            return batch

        def _generate(self, prompts: Any) -> Any:
            generated = super()._generate(prompts)
            steps[-1]["phases_s"]["gen"] = now() - steps[-1]["began_at"]
            return generated

    loading = {"dtype": "float32", "attn_implementation": settings.attention}
    config = GRPOConfig(
        output_dir=str(folder),
        use_cpu=not on_gpu,
        bf16=work.dtype == "bfloat16",
        model_init_kwargs=loading if isinstance(model, str) else None,
        learning_rate=LEARNING_RATE,
        max_steps=len(prompts) // work.prompts,
        **common_options(work, settings),
    )
    rows = Dataset.from_list([{"prompt": [{"role": "user", "content": prompt}]} for prompt in prompts])
    with suppress(_LastBatchScored):
        Timed(model, reward, config, rows, processing_class=tokenizer, peft_config=_adapter(work)).train()
    return steps


def distil(
    model: str, prompts: Sequence[str], work: Workload, settings: TrlSettings, folder: Path
) -> list[dict[str, Any]]:
    """As `train`, on a CPU. This trainer runs its teacher within the update, and has no reward or groups."""
    from datasets import Dataset
    from trl import DistillationConfig, DistillationTrainer

    steps: list[dict[str, Any]] = []

    class Timed(DistillationTrainer):
        def _generate_and_score_completions(self, inputs: Any) -> Any:
            began = time.perf_counter()
            if steps:
                steps[-1]["phases_s"]["update_actor"] = began - steps[-1]["scored_at"]
            batch = super()._generate_and_score_completions(inputs)
            ended, lengths = time.perf_counter(), batch["completion_mask"].sum(1).tolist()
            # It stamps the clock where Cohort's reward does.
            scores = [compute_score("") for _ in lengths]
            times = {"began_at": began, "scored_at": ended, "phases_s": {"gen": ended - began}}
            steps.append(times | {"lengths": lengths, "scores": scores})
            if len(steps) * work.prompts == len(prompts):
                raise _LastBatchScored
            return batch

    options: dict[str, Any] = common_options(work, settings) | {"beta": 1.0}  # The reverse KL.
    del options["num_generations"]
    config = DistillationConfig(
        output_dir=str(folder),
        use_cpu=True,
        bf16=work.dtype == "bfloat16",
        model_init_kwargs={"dtype": "float32", "attn_implementation": settings.attention},
        teacher_model_init_kwargs={"dtype": work.dtype, "attn_implementation": settings.attention},
        learning_rate=LEARNING_RATE,
        max_steps=len(prompts) // work.prompts,
        **options,
    )
    rows = [{"prompt": [{"role": "user", "content": prompt}]} for prompt in prompts for _ in range(work.n)]
    with suppress(_LastBatchScored):
        Timed(model, work.teacher, config, Dataset.from_list(rows), peft_config=_adapter(work)).train()
    return steps


def _adapter(work: Workload) -> Any:
    if not work.lora_rank:
        return None
    from peft import LoraConfig

    return LoraConfig(r=work.lora_rank, target_modules="all-linear")


if __name__ == "__main__":
    task_file = Path(sys.argv[1])
    task = json.loads(task_file.read_text())
    asked = Workload(**task["work"]), TrlSettings(**task["settings"])
    if asked[0].teacher:
        done = distil(task["model"], task["prompts"], *asked, task_file.parent / "run")
    else:
        done = train(task["model"], None, task["prompts"], *asked, task_file.parent / "run", compute_score)
    task_file.with_name("steps.json").write_text(json.dumps(done))
