"""Time the phases of a GRPO step on one GPU, beside plain transformers doing the same work.

    python -m benchmarks.gpu_step [--output FILE.json] [--profile]

The model has the shape of Qwen3-1.7B and random weights, so no network is needed.
"""

import argparse
import gc
import json
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel, Qwen3Config

from trainer.algorithms.aggregation import Totals
from trainer.algorithms.objective import Objective
from trainer.algorithms.policy_losses import Clipping
from workers.actor import Actor
from workers.head import HeadSettings
from workers.optimizer import Optimizer, OptimizerSettings
from workers.packing import Budget
from workers.policy import Policy
from workers.records import Group, TrainingGroup
from workers.rollout.engine import Request, Sampling
from workers.rollout.torch_engine import EngineLimits, TorchEngine

PROMPTS, N, PROMPT_TOKENS, RESPONSE_TOKENS = 8, 8, 2048, 512
VOCABULARY = 151936
BUDGET = Budget(tokens=16384)
HEAD = HeadSettings(temperature=1.0, chunk_size=2048)
ADAMW = OptimizerSettings(betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01, clip_grad=1.0)
# So that every timed update sees the same weights, while the optimizer still does all its work.
RATE = 0.0


def random_model() -> PreTrainedModel:
    config = Qwen3Config(
        vocab_size=VOCABULARY,
        hidden_size=2048,
        intermediate_size=6144,
        num_hidden_layers=28,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def measure(work: Callable[[], object], profile: bool, repeats: int = 2) -> dict[str, float]:
    """The median of `repeats` runs after one to warm up."""
    seconds = []
    torch.cuda.reset_peak_memory_stats()
    for _ in range(repeats + 1):
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    if profile:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            work()
        for kernel in sorted(profiler.key_averages(), key=lambda kernel: -kernel.device_time_total)[:16]:
            print(f"{kernel.device_time_total / 1e3:7.0f} ms {kernel.count:7d} x {kernel.key[:140]}")
    peak = torch.cuda.max_memory_allocated() / 2**30
    return {"seconds": round(statistics.median(seconds[1:]), 3), "peak_gib": round(peak, 1)}


def training_batch(groups: Sequence[Group]) -> list[TrainingGroup]:
    advantages = iter(torch.linspace(-1, 1, PROMPTS * N).tolist())
    return [
        TrainingGroup(
            group, [torch.full((RESPONSE_TOKENS,), next(advantages)) for _ in group.responses], None, None
        )
        for group in groups
    ]


def time_cohort(prompts: list[list[int]], profile: bool) -> tuple[dict[str, Any], list[Group]]:
    policy = Policy(random_model())
    actor = Actor(policy, Optimizer(policy, ADAMW, torch.bfloat16), BUDGET, HEAD)
    engine = TorchEngine(
        policy.with_weights(policy.parameters()), frozenset(), EngineLimits(256, 8192, 2**35)
    )
    policy.enable_gradient_checkpointing()
    requests = [Request(prompt, (0, index)) for index, prompt in enumerate(prompts)]
    generate = partial(engine.generate, requests, Sampling(N, RESPONSE_TOKENS))
    totals = Totals(PROMPTS * N * RESPONSE_TOKENS, PROMPTS * N, RESPONSE_TOKENS)
    loss = partial(Objective(Clipping(0.2, 0.2, 3.0), "token-mean"), totals)
    norms = {}

    def update(name: str, groups: list[Group]) -> None:
        actor.backward(training_batch(groups), loss)
        norms[name] = actor.optimizer.step(RATE)

    groups = generate()
    apart = [Group(group.prompt_ids, [response]) for group in groups for response in group.responses]
    actors = torch.cat([score.logprobs for group in policy.score(groups, BUDGET, HEAD) for score in group])
    samplers = torch.tensor([response.logprobs for group in groups for response in group.responses]).flatten()
    return {
        "update": measure(partial(update, "shared", groups), profile),
        "update_without_sharing": measure(partial(update, "apart", apart), profile=False),
        "generate": measure(generate, profile),
        "gradient_norms": norms,
        "sampler_logprob_gap": (actors - samplers).abs().mean().item(),
    }, groups


def time_transformers(groups: Sequence[Group]) -> dict[str, Any]:
    """The same precision, checkpointing and tokens a pass, with `generate` and SDPA attention."""
    model: Any = random_model()
    optimizer = Optimizer(model, ADAMW, torch.bfloat16)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    rows = torch.tensor([g.prompt_ids + r.token_ids for g in groups for r in g.responses], device="cuda")
    advantages = torch.linspace(-1, 1, len(rows), device="cuda")[:, None]
    at_once = 16384 // rows.shape[1]
    norms = {}

    def update() -> None:
        model.train()
        for ids, advantage in zip(rows.split(at_once), advantages.split(at_once), strict=True):
            logits = model(ids[:, :-1], use_cache=False, logits_to_keep=RESPONSE_TOKENS).logits
            logprobs = logits.float().log_softmax(-1).gather(-1, ids[:, PROMPT_TOKENS:, None])[..., 0]
            (-(advantage * logprobs).sum() / (len(rows) * RESPONSE_TOKENS)).backward()
        norms["plain"] = optimizer.step(RATE)

    def generate() -> None:
        prompts = rows[:, :PROMPT_TOKENS]
        model.eval().generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            do_sample=True,
            top_k=0,
            max_new_tokens=RESPONSE_TOKENS,
        )

    return {
        "update": measure(update, profile=False),
        "generate": measure(generate, profile=False, repeats=1),
        "gradient_norms": norms,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", type=Path, help="also write the result to this file")
    parser.add_argument("--profile", action="store_true", help="print the kernels that take Cohort's time")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    prompts = torch.randint(VOCABULARY, (PROMPTS, PROMPT_TOKENS), generator=torch.Generator().manual_seed(0))
    cohort, groups = time_cohort(prompts.tolist(), args.profile)
    gc.collect()
    result = {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "cohort": cohort,
        "transformers": time_transformers(groups),
    }
    print(json.dumps(result))
    if args.output:
        args.output.write_text(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
