"""Load the actor, its reference and the critic, whole or in shards, and the torch engine's model."""

from dataclasses import dataclass

import torch

from workers.model import lora
from workers.model.files.state import fingerprint
from workers.model.layers.compiling import compile_blocks
from workers.model.policy import Policy
from workers.ranks import Ranks
from workers.settings import WorkerSettings
from workers.training.critic import Critic, ValueModel
from workers.training.optimizer import Optimizer
from workers.training.sharding import Sharding, load_unconverted, shard


@dataclass(frozen=True)
class Models:
    actor: Policy
    optimizer: Optimizer
    # None also with LoRA, where the actor serves as its own.
    reference: Policy | None
    # The torch engine's model, which the first sync fills.
    sampler: Policy | None
    # Fingerprints of the starting model and adapter.
    model: str
    adapter: str


def load_models(settings: WorkerSettings, ranks: Ranks) -> Models:
    path, trusted, sharded = settings.model_path, settings.trust_remote_code, settings.is_sharded(ranks.size)
    # Weights that do not train need no master copy.
    stored = settings.compute_dtype if settings.lora else settings.master_dtype
    actor = (
        load_unconverted(path, stored, trusted)
        if sharded
        else Policy.load(path, stored, settings.device, trusted)
    ).read_images(settings.images)
    actor.for_sequences_of(settings.engine.longest)
    model, adapter, has_reference = fingerprint(actor.model), "", settings.reference_budget is not None
    plain = actor.with_weights(actor.parameters())
    if settings.lora:
        lora.add_adapter(actor.model, settings.lora, settings.master_dtype, for_reference=has_reference)
        adapter = lora.describe_adapter(actor.model, settings.lora)

    reference = None
    if has_reference and not settings.lora:
        # Sharding copies what it keeps.
        reference = plain.with_weights(
            weight if sharded else weight.to(settings.compute_dtype, copy=True)
            for weight in plain.parameters()
        )
        _prepare(reference, settings, settings.reference_sharding, sharded, checkpointing=False)
    _prepare(actor, settings, settings.sharding, sharded, settings.gradient_checkpointing)
    optimizer = Optimizer(actor.model, settings.optimizer, settings.compute_dtype)
    sampler = (
        _sampler(plain, actor, settings) if settings.colocated and settings.engine.name == "torch" else None
    )
    return Models(actor, optimizer, reference, sampler, model, adapter)


def load_critic(settings: WorkerSettings, ranks: Ranks) -> tuple[Critic, str]:
    """Also gives the fingerprint of the model that it starts from."""
    own, sharded = settings.critic, settings.is_sharded(ranks.size)
    assert own is not None
    if sharded:
        model = load_unconverted(own.model_path, settings.master_dtype, own.trust_remote_code, ValueModel)
    else:
        model = ValueModel.load(own.model_path, settings.master_dtype, settings.device, own.trust_remote_code)
    identified = fingerprint(model.for_sequences_of(settings.engine.longest).model)
    _prepare(model.read_images(own.images), settings, own.sharding, sharded, own.gradient_checkpointing)
    optimizer = Optimizer(model.model, own.optimizer, settings.compute_dtype)
    return Critic(model, optimizer, own.budget, settings.head), identified


def _prepare(
    policy: Policy, settings: WorkerSettings, sharding: Sharding, sharded: bool, checkpointing: bool
) -> None:
    if sharded:
        shard(policy, settings.device, sharding, settings.master_dtype, settings.compute_dtype)
    if sharding.compiles:
        compile_blocks(policy.blocks())
    if checkpointing:
        policy.enable_gradient_checkpointing()


def _sampler(plain: Policy, actor: Policy, settings: WorkerSettings) -> Policy:
    """It reads the actor's own memory, wherever that holds the weight that it needs while it samples."""
    shared = {}
    if (
        not actor.sharded_on
        and not settings.offload.weights
        and settings.engine.dtype == settings.compute_dtype
    ):
        # The name of a weight under an adapter has changed, so it is not found here.
        shared = dict(actor.named_parameters())
    sampler = plain.with_weights(
        shared[name]
        if name in shared
        else torch.empty_like(weight, dtype=settings.engine.dtype, device=settings.device)
        for name, weight in plain.named_parameters()
    )
    return sampler.to(settings.device)
