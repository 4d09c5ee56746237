"""Find the keys that would make a run fit, by estimating it again with each."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from trainer.check.findings import USER_ERRORS
from trainer.config import checks
from trainer.config.fields import Engine
from trainer.config.keys import ACTOR, MODEL, REF, ROLLOUT, Flat, flatten, shown
from trainer.setup.memory.estimate import Estimate, estimate, gib
from trainer.setup.plan import Planner

_SHARES = (0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1)
# A change that removes less of the excess is not worth its cost.
_LEAST_HELP = 0.02


@dataclass(frozen=True)
class Change:
    values: Flat
    result: Estimate

    def describe(self) -> str:
        keys = " ".join(f"{key}={shown(value)}" for key, value in self.values.items())
        verdict = "" if self.result.excess else ", which fits"
        phase, parts = max(self.result.phases.items(), key=lambda item: item[1].total())
        return f"{keys}: a peak of {gib(parts.total())} GiB ({phase.lower()}){verdict}"


def advise(planner: Planner, now: Estimate) -> tuple[list[Change], Change | None]:
    """The single changes that help and, where the mildest is not enough, several that fit together."""

    conflicts = set(checks.conflicts(planner.config))

    def tried(values: Flat) -> Change | None:
        """None for settings that a run would refuse."""
        try:
            other = planner.varied(values)
            if set(checks.conflicts(other.config)) <= conflicts:
                return Change(values, estimate(other.workloads.of(other)))
        except USER_ERRORS:
            pass
        return None

    def best(base: Change, choices: list[Flat]) -> Change | None:
        """The mildest choice beyond which the next gains little."""
        best_change = base
        for change in filter(None, (tried(base.values | choice) for choice in choices)):
            if change.result.excess < (1 - _LEAST_HELP) * best_change.result.excess:
                best_change = change
            if not best_change.result.excess:
                break
        return None if best_change is base else best_change

    def is_new(choice: Flat) -> bool:
        return any(key not in present or present[key] != value for key, value in choice.items())

    start, present = Change({}, now), flatten(planner.config.model_dump())
    options = [list(filter(is_new, choices)) for choices in _options(planner)]
    singles = list(filter(None, (best(start, choices) for choices in options)))
    together = start
    for choices in options:
        if together.result.excess:
            together = best(together, choices) or together
    if together.result.excess:
        return singles, None
    for key in together.values:
        fewer = tried({other: value for other, value in together.values.items() if other != key})
        together = fewer if fewer and not fewer.result.excess else together
    return singles, together if len(together.values) > 1 else None


def _options(planner: Planner) -> Iterator[list[Flat]]:
    """Each option's choices, the mildest first. Options that change the run least come first too."""
    config, settings = planner.config, planner.workers
    longest = planner.longest_prompt + config.data.max_response_length
    least = math.ceil(longest / settings.actor.sharding.sequence_parallel)

    def smaller(key: str, value: int | None, least: int = 1) -> list[Flat]:
        halves = (max(least, (value or 0) >> times) for times in range(1, 8))
        return [{key: half} for half in dict.fromkeys(halves) if value and half < value]

    yield [{f"{MODEL}.enable_gradient_checkpointing": True}]
    yield [{"critic.model.enable_gradient_checkpointing": True}]
    budgets = {
        f"{ACTOR}.ppo": settings.actor.update_budget,
        f"{ROLLOUT}.log_prob": settings.actor.score_budget,
        f"{REF}.log_prob": reference.score_budget if (reference := settings.roles.get("reference")) else None,
        "critic.ppo": critic.update_budget if (critic := settings.roles.get("critic")) else None,
    }
    for prefix, budget in budgets.items():
        if budget:
            yield smaller(f"{prefix}_max_token_len_per_gpu", budget.tokens, least)
            yield smaller(f"{prefix}_micro_batch_size_per_gpu", budget.unshared_sequences)
    yield smaller(f"{ACTOR}.loss_chunk_size", settings.head.chunk_size, 128)
    yield [{f"{ACTOR}.fsdp_config.defer_gradient_reduce": False}]
    yield [{f"{ACTOR}.fsdp_config.fsdp_size": -1}]
    yield [{f"{ACTOR}.fsdp_config.reshard_after_forward": True}]
    engines: dict[str, Engine] = {ROLLOUT: config.actor_rollout_ref.rollout}
    engines |= {f"{section}.rollout": model.rollout for section, model in config.reward_models.items()}
    for section, engine in engines.items():
        yield [{f"{section}.free_cache_engine": True}]
        shares = sorted(_SHARES, key=lambda share: abs(share - engine.gpu_memory_utilization))
        yield [{f"{section}.gpu_memory_utilization": share} for share in shares]
        if engine.name != "vllm":
            yield smaller(f"{section}.max_num_seqs", engine.max_num_seqs)
        yield smaller(f"{section}.max_num_batched_tokens", engine.max_num_batched_tokens, 512)
        size = engine.tensor_model_parallel_size
        yield [{f"{section}.tensor_model_parallel_size": size * times} for times in (2, 4, 8)]
    for section in (f"{ACTOR}.fsdp_config", "critic.fsdp"):
        yield [{f"{section}.optimizer_offload": True}]
        yield [{f"{section}.param_offload": True}]
    yield [{f"{REF}.fsdp_config.param_offload": True}]
    if settings.teachers:
        yield smaller(
            "distillation.max_token_len_per_gpu", settings.teachers[0].role.score_budget.tokens, least
        )
        yield [{"distillation.fsdp_config.param_offload": True}]
    sizes = (2, 4, 8)
    yield [{f"{ACTOR}.fsdp_config.ep_size": size} for size in sizes]
    yield [
        {
            f"{ACTOR}.fsdp_config.ulysses_sequence_parallel_size": size,
            f"{ACTOR}.ppo_max_token_len_per_gpu": math.ceil(longest / size),
        }
        for size in sizes
    ]
    if settings.device.type == "cuda":
        yield [{f"{ACTOR}.fsdp_config.dtype": "bfloat16", f"{ROLLOUT}.dtype": "bfloat16"}]
        gpus_per_node, nodes = planner.cluster.training_pool.gpus_per_node, config.trainer.nnodes
        yield [{"trainer.n_gpus_per_node": count} for count in (2, 4, 8) if count > gpus_per_node]
        yield [{"trainer.nnodes": nodes * times} for times in (2, 4, 8) if gpus_per_node >= 8 or nodes > 1]
        for section in (
            f"{REF}.fsdp_config",
            "distillation.fsdp_config",
            "critic.fsdp",
            f"{ACTOR}.fsdp_config",
        ):
            yield [{f"{section}.offload_policy": True}]
    if not settings.actor.lora:
        yield [{f"{MODEL}.lora_rank": 32}]
