"""How actor, reference and critic are spread over the workers, checked against their models."""

import math
from dataclasses import replace

from trainer.base.errors import UserError
from trainer.config.keys import ACTOR, REF
from trainer.config.schema import Config
from workers.model.files.loading import load_config, load_meta_model
from workers.model.files.overrides import Overrides
from workers.model.layers.experts import expert_modules
from workers.model.sharing import anatomy_of, unpacked_reason_for
from workers.settings import Sharding

# A model's path, whether its code is trusted, and its `override_config`.
ModelSource = tuple[str, bool, Overrides]

_SEQUENCE = "ulysses_sequence_parallel_size"


def actor_sharding(config: Config, workers: int) -> Sharding:
    """Keys that are null get the value that needs least memory, until `layout.py` finds room for better."""
    actor, model = config.actor_rollout_ref.actor, config.actor_rollout_ref.model
    keys, section = actor.fsdp_config, f"{ACTOR}.fsdp_config"
    size = min(keys.fsdp_size, workers) if keys.fsdp_size and keys.fsdp_size > 0 else workers
    if workers % size:
        raise UserError(
            f"{section}.fsdp_size={size} does not divide the {workers} workers. Choose from "
            f"{_divisors(workers)}."
        )
    sharding = Sharding(
        group_size=size,
        reshard_after_forward=keys.reshard_after_forward,
        defers_reduce=bool(keys.defer_gradient_reduce) and workers > 1,
        sequence_parallel=keys.ulysses_sequence_parallel_size,
        expert_parallel=keys.ep_size,
        on_host=keys.offload_policy,
        compiles=actor.use_torch_compile,
        timeout=config.actor_rollout_ref.nccl_timeout,
    )
    return _checked(sharding, section, (model.path, model.trust_remote_code, model.override_config), workers)


def reference_sharding(config: Config, actor: Sharding, workers: int) -> Sharding:
    model, keys = config.actor_rollout_ref.model, config.actor_rollout_ref.ref
    if model.uses_lora or not config.has_reference:
        return actor
    sharding = replace(
        actor,
        sequence_parallel=keys.fsdp_config.ulysses_sequence_parallel_size or actor.sequence_parallel,
        on_host=keys.fsdp_config.offload_policy,
        compiles=actor.compiles if keys.use_torch_compile is None else keys.use_torch_compile,
    )
    return _checked(
        sharding, f"{REF}.fsdp_config", (model.path, model.trust_remote_code, model.override_config), workers
    )


def critic_sharding(config: Config, source: ModelSource, actor: Sharding, workers: int) -> Sharding:
    keys = config.critic.fsdp
    follows = keys.ep_size is None and actor.expert_parallel > 1 and _experts(source)
    sharding = replace(
        actor,
        sequence_parallel=keys.ulysses_sequence_parallel_size or actor.sequence_parallel,
        expert_parallel=actor.expert_parallel if follows else keys.ep_size or 1,
        on_host=keys.offload_policy,
        compiles=actor.compiles if keys.use_torch_compile is None else keys.use_torch_compile,
    )
    return _checked(sharding, "critic.fsdp", source, workers)


def _checked(sharding: Sharding, section: str, source: ModelSource, workers: int) -> Sharding:
    path = source[0]
    if (size := sharding.sequence_parallel) > 1:
        model = load_config(*source)
        if reason := unpacked_reason_for(model):
            raise UserError(f"{section}.{_SEQUENCE}={size} cannot split {path}, as {reason}. Set it to 1.")
        if (anatomy := anatomy_of(model)).states:
            raise UserError(
                f"{section}.{_SEQUENCE}={size} cannot split {path}, whose convolutions or scans carry a "
                "state from token to token. Set it to 1."
            )
        heads = math.gcd(*(shape.heads for shape in anatomy.attention))
        if size not in (fitting := _divisors(workers, heads)):
            raise UserError(
                f"{section}.{_SEQUENCE}={size} must divide the {workers} workers and the {heads} attention "
                f"heads of {path}. Choose from {fitting}."
            )
    if (size := sharding.expert_parallel) > 1:
        if not (experts := _experts(source)):
            raise UserError(f"{section}.ep_size={size}, but {path} has no experts to split. Set it to 1.")
        holders = sharding.group_size or workers
        if size not in (fitting := _divisors(holders, *experts)):
            raise UserError(
                f"{section}.ep_size={size} must divide the {holders} workers that hold one copy of the "
                f"model, and the {min(experts)} experts in a layer of {path}. Choose from {fitting}."
            )
    return sharding


def _experts(source: ModelSource) -> set[int]:
    return {module.num_experts for module in expert_modules(load_meta_model(*source))}


def _divisors(*numbers: int) -> list[int]:
    return [size for size in range(1, min(numbers) + 1) if not any(number % size for number in numbers)]
