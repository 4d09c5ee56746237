"""The check's section on how busy the GPUs will be, and the keys that would raise that."""

import math
from collections.abc import Iterator

from trainer.check.cluster_model.assumptions import Hardware, Lengths
from trainer.check.cluster_model.simulation import Modelled, Simulation, actor_costs
from trainer.check.findings import USER_ERRORS, Findings
from trainer.config import checks
from trainer.config.keys import ACTOR, ROLLOUT, Flat, shown
from trainer.setup.memory.estimate import estimate
from trainer.setup.plan import Planner

# No key is suggested above this share, nor for a smaller gain than that.
_GOOD_SHARE, _LEAST_GAIN = 0.85, 0.05
# Small updates and rounds are repeated, up to so many times, until they have had so many responses.
_REPEATS, _RESPONSES = 8, 1024


def check_gpu_use(planner: Planner, findings: Findings, lengths: Lengths) -> None:
    costs, hardware, config = actor_costs(planner), Hardware(), planner.config

    def model(other: Planner) -> Modelled:
        workers = other.config.actor_rollout_ref
        groups = workers.actor.ppo_mini_batch_size, other.config.data.train_batch_size
        updates, rounds = (min(_REPEATS, math.ceil(_RESPONSES / (g * workers.rollout.n))) for g in groups)
        return Simulation(other, costs, lengths, hardware).run(updates, rounds)

    now, conflicts = model(planner), set(checks.conflicts(config))
    excess = estimate(planner.workloads.of(planner)).excess

    def helping(phase: str, options: Iterator[list[Flat]]) -> Iterator[str]:
        """For each option, the mildest choice beyond which the next gains little, if it fits in memory."""
        for choices in options if getattr(now, phase).share < _GOOD_SHARE else ():
            best, text = getattr(now, phase).share, ""
            for values in choices:
                try:
                    other = planner.varied(values)
                    is_refused = not set(checks.conflicts(other.config)) <= conflicts
                    if is_refused or estimate(other.workloads.of(other)).excess > excess:
                        continue
                except USER_ERRORS:
                    continue
                if (share := getattr(model(other), phase).share) >= best + _LEAST_GAIN:
                    keys = " ".join(f"{key}={shown(value)}" for key, value in values.items())
                    best, text = share, f"{share:.0%} with {keys}"
                if best >= _GOOD_SHARE:
                    break
            if text:
                yield text

    updates = now.updates
    text = f"useful work {updates.share:.0%} of the time on {updates.gpus} GPUs"
    if updates.share_without_traffic >= updates.share + _LEAST_GAIN:
        text += f", or {updates.share_without_traffic:.0%} if the traffic between them took none"
    lines = {"Actor's update": "\n".join([text, *helping("updates", _for_updates(planner))])}
    if rollout := now.rollout:
        texts = [f"engines on {rollout.gpus} GPUs have requests {rollout.share:.0%} of the time"]
        if planner.buffer.oversample_ratio or config.is_continuous:
            texts[0] += " in a round that waits for every response, which this run need not do"
        else:
            texts += helping("rollout", _for_rollouts(planner))
            if rollout.share < _GOOD_SHARE:
                texts.append(
                    f"{ROLLOUT}.partial_rollout or {ROLLOUT}.scheduling=continuous would not wait for the "
                    "longest response"
                )
        lines["Rollout"] = "\n".join(texts)
    lines["Assumed"] = (
        f"responses with a median of {lengths.median_response:,} tokens (--response-length), "
        f"{lengths.zero_variance:.0%} zero-variance groups (--zero-variance)\n{hardware.describe()}"
    )
    findings.section("Use of the GPUs, modelled and not measured", lines)


def _for_updates(planner: Planner) -> Iterator[list[Flat]]:
    """Each option's choices, the mildest first."""
    config, actor = planner.config, planner.workers.actor
    size, batch = config.actor_rollout_ref.actor.ppo_mini_batch_size, config.data.train_batch_size
    yield [
        {f"{ACTOR}.ppo_mini_batch_size": size * times}
        | ({"data.train_batch_size": size * times} if size * times > batch else {})
        for times in (2, 4, 8)
    ]
    splits = actor.sharding.sequence_parallel
    yield [{f"{ACTOR}.fsdp_config.ulysses_sequence_parallel_size": splits * times} for times in (2, 4)]
    if count := actor.update_budget.unshared_sequences:
        yield [{f"{ACTOR}.ppo_micro_batch_size_per_gpu": count * times} for times in (2, 4)]
    elif tokens := actor.update_budget.tokens:
        yield [{f"{ACTOR}.ppo_max_token_len_per_gpu": tokens * times} for times in (2, 4)]
    yield [{f"{ACTOR}.fsdp_config.reshard_after_forward": False}]
    yield [{f"{ACTOR}.fsdp_config.fsdp_size": None}]
    yield _fewer_nodes("trainer", config.trainer.nnodes)


def _for_rollouts(planner: Planner) -> Iterator[list[Flat]]:
    yield [{"data.train_batch_size": planner.config.data.train_batch_size * times} for times in (2, 4)]
    pool = planner.cluster.rollout_pool or planner.cluster.training_pool
    yield _fewer_nodes(pool.section, pool.nodes)


def _fewer_nodes(section: str, nodes: int) -> list[Flat]:
    return [{f"{section}.nnodes": nodes // times} for times in (2, 4, 8) if nodes >= times]
