"""Load each role's model as its `RoleSpec` says, whole or in shards, and offload it between its phases."""

import torch

from workers.interfaces import Fingerprints, Role
from workers.model import lora
from workers.model.files.state import fingerprint, list_end_ids
from workers.model.layers.compiling import compile_blocks
from workers.model.policy import Policy
from workers.model.value_model import ValueModel, VisionValueModel
from workers.ranks import Ranks
from workers.runtime.offload import Offloader
from workers.settings import RoleSpec, WorkerSettings
from workers.training.learner import Learner
from workers.training.optimizer import Optimizer
from workers.training.sharding import load_unconverted, shard


class Roles:
    """The models on one rank."""

    def __init__(self, settings: WorkerSettings, ranks: Ranks) -> None:
        self._settings, self._is_sharded = settings, settings.is_sharded(ranks.size)
        # With LoRA there is no reference here: the actor without its adapter serves as one.
        self.models: dict[Role, Policy] = {}
        self.learners: dict[Role, Learner] = {}
        self._weights: dict[Role, list[Offloader]] = {}
        self._moments: dict[Role, list[Offloader]] = {}

        actor, spec = self._load(settings.actor), settings.actor
        model, adapter, critic = fingerprint(actor.model), "", ""
        base = actor.with_weights(actor.parameters())
        if spec.lora:
            lora.add_adapter(
                actor.model, spec.lora, settings.master_dtype, for_reference="reference" in settings.roles
            )
            adapter = lora.describe_adapter(actor.model, spec.lora)
        elif "reference" in settings.roles:
            # Sharding copies what it keeps.
            weights = (
                weight if self._is_sharded else weight.to(settings.compute_dtype, copy=True)
                for weight in base.parameters()
            )
            self._add("reference", base.with_weights(weights))
        self._add("actor", actor)
        list_end_ids(actor.model, settings.end_ids)
        # For a colocated torch engine. The first weight sync fills it.
        is_needed = settings.colocated and settings.engine.name == "torch"
        self.rollout_model = self._rollout_model(base, actor) if is_needed else None
        del base
        self.use()
        if "critic" in settings.roles:
            value_model = self._load(settings.roles["critic"])
            critic = fingerprint(value_model.model)
            self._add("critic", value_model)
            self.use()
        self.fingerprints = Fingerprints(model, adapter, critic)

    def use(self, role: Role | None = None, *, with_optimizer: bool = False) -> None:
        """Of all that may be offloaded, have only this role on the device."""
        needed = self._weights.get(role, []) if role else []
        if role and with_optimizer:
            needed = needed + self._moments.get(role, [])
        for offloaders in (*self._weights.values(), *self._moments.values()):
            for offloader in offloaders:
                if offloader not in needed:
                    offloader.offload()
        for offloader in needed:
            offloader.onload()

    def mark_changed(self, role: Role) -> None:
        """After a checkpoint is loaded, even frozen weights must be copied to the host again."""
        for offloader in self._weights.get(role, ()):
            offloader.mark_changed()

    def _load(self, spec: RoleSpec) -> Policy:
        critic = VisionValueModel if spec.images else ValueModel
        kind, settings = critic if spec.predicts_values else Policy, self._settings
        # Weights that do not train need no master copy.
        dtype = settings.compute_dtype if spec.lora else settings.master_dtype
        if self._is_sharded:
            policy = load_unconverted(spec.path, dtype, spec.trust_remote_code, kind, spec.overrides)
        else:
            policy = kind.load(spec.path, dtype, settings.device, spec.trust_remote_code, spec.overrides)
        return policy.read_images(spec.images).for_sequences_of(settings.engine.longest)

    def _add(self, role: Role, policy: Policy) -> None:
        settings, spec = self._settings, self._settings.roles[role]
        if self._is_sharded:
            shard(policy, settings.device, spec.sharding, settings.master_dtype, settings.compute_dtype)
        if spec.sharding.compiles:
            compile_blocks(policy.blocks())
        if spec.gradient_checkpointing:
            policy.enable_gradient_checkpointing()
        self.models[role] = policy
        if not spec.optimizer:
            self._weights[role] = [Offloader(policy.parameters, frozen=True)] if spec.offloads_weights else []
            return
        optimizer = Optimizer(policy.model, spec.optimizer, settings.compute_dtype)
        self.learners[role] = Learner(policy, optimizer, spec.update_budget, settings.head, spec.sharding)
        if spec.offloads_weights:
            tensors = (*policy.parameters(), *optimizer.masters)
            trained, frozen = ([t for t in tensors if t.requires_grad == kind] for kind in (True, False))
            self._weights[role] = [Offloader(lambda: trained), Offloader(lambda: frozen, frozen=True)]
        if spec.offloads_optimizer:
            self._moments[role] = [Offloader(optimizer.moments)]

    def _rollout_model(self, base: Policy, actor: Policy) -> Policy:
        """Copy the model, but share each of the actor's weights that is whole, resident and in its dtype."""
        settings, shared = self._settings, {}
        is_resident = not actor.sharded_on and not settings.actor.offloads_weights
        if is_resident and settings.engine.dtype == settings.compute_dtype:
            # The name of a weight under an adapter has changed, so it is not found here.
            shared = dict(actor.named_parameters())
        return base.with_weights(
            shared[name]
            if name in shared
            else torch.empty_like(weight, dtype=settings.engine.dtype, device=settings.device)
            for name, weight in base.named_parameters()
        ).to(settings.device)
