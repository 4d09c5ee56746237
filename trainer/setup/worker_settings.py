"""Build the workers' settings from a config whose `auto` values have been decided."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from trainer.base.errors import UserError
from trainer.config.keys import ACTOR, REF, ROLLOUT
from trainer.config.model_schema import Optim
from trainer.config.schema import Config
from trainer.setup.machine import cluster_of, from_anywhere, torch_dtype
from trainer.setup.parallel import ModelSource, actor_sharding, critic_sharding, reference_sharding
from trainer.setup.profiling import profiling
from workers.interfaces import Role
from workers.model.families import reads_images
from workers.model.files.loading import load_config
from workers.model.sharing import unpacked_reason_for
from workers.packing import TokenBudget
from workers.settings import (
    EngineSettings,
    HeadSettings,
    ImageSettings,
    Lora,
    OptimizerSettings,
    RoleSpec,
    Sharding,
    WorkerSettings,
)


def worker_settings(
    config: Config,
    longest_prompt: int,
    engine: EngineSettings,
    lora: Lora | None,
    end_ids: frozenset[int],
    has_critic: bool = False,
    images: ImageSettings | None = None,
    shares_prompt: bool = True,
) -> WorkerSettings:
    workers, device = config.actor_rollout_ref, torch.device(config.trainer.device)
    actor, rollout, critic = workers.actor, workers.rollout, config.critic
    longest = longest_prompt + config.data.max_response_length
    # A CPU has no memory to spare for larger passes. The shorter a prompt, the cheaper a split group.
    usual_tokens = 16384 if device.type == "cuda" else longest_prompt + min(1024, 512 + 3 * longest_prompt)
    count = cluster_of(config).training_pool.count
    sharding = actor_sharding(config, count)
    shardings = {ROLLOUT: sharding, REF: reference_sharding(config, sharding, count)}

    def budget_of(
        prefix: str,
        responses: int | None,
        tokens: int | None,
        model: Sharding,
        is_packed: bool = shares_prompt,
    ) -> TokenBudget:
        """Take a pass's micro-batch size, else its limit on tokens, else the actor's limit on tokens."""
        if not is_packed:
            return TokenBudget(sequences=1)
        if responses:
            return TokenBudget(unshared_sequences=responses)
        if not tokens:
            prefix, tokens = f"{ACTOR}.ppo", actor.ppo_max_token_len_per_gpu
        least = math.ceil(longest / model.sequence_parallel)
        if tokens is not None and tokens < least:
            raise UserError(
                f"{prefix}_max_token_len_per_gpu={tokens} cannot hold the longest prompt ({longest_prompt} "
                f"tokens) with a response of data.max_response_length={config.data.max_response_length}. "
                f"Set it to {least} or more."
            )
        return TokenBudget(tokens=tokens or max(least, usual_tokens))

    def critic_spec() -> RoleSpec:
        path, trusted, overrides = critic_model(config)
        spread = critic_sharding(config, (path, trusted, overrides), sharding, count)
        limits = critic.micro_batch_size(actor), critic.ppo_max_token_len_per_gpu
        is_packed = not unpacked_reason_for(load_config(path, trusted, overrides))
        budget = budget_of("critic.ppo", *limits, spread, is_packed)
        return RoleSpec(
            path,
            trusted,
            spread,
            score_budget=budget,
            update_budget=budget,
            optimizer=_optimizer(critic.optim),
            predicts_values=True,
            overrides=overrides,
            # The policy's features would mean nothing to another model.
            images=replace(images, is_frozen=images.is_frozen and path == images.model_path)
            if images and reads_images(load_config(path, trusted))
            else None,
            gradient_checkpointing=critic.model.enable_gradient_checkpointing,
            offloads_weights=critic.fsdp.param_offload and not spread.on_host,
            offloads_optimizer=critic.fsdp.optimizer_offload and not spread.on_host,
        )

    update_budget = budget_of(f"{ACTOR}.ppo", actor.micro_batch_size, None, sharding)
    budgets = {}
    for section, keys in config.scoring_passes.items():
        limits = keys.micro_batch_size(actor), keys.log_prob_max_token_len_per_gpu
        budgets[section] = budget_of(f"{section}.log_prob", *limits, shardings[section])
    path, trusted = from_anywhere(workers.model.path), workers.model.trust_remote_code
    roles: dict[Role, RoleSpec] = {
        "actor": RoleSpec(
            path,
            trusted,
            sharding,
            score_budget=budgets.get(ROLLOUT, update_budget),
            update_budget=update_budget,
            optimizer=_optimizer(actor.optim),
            lora=lora,
            overrides=workers.model.override_config,
            images=images,
            gradient_checkpointing=workers.model.enable_gradient_checkpointing,
            offloads_weights=actor.fsdp_config.param_offload and not sharding.on_host,
            offloads_optimizer=actor.fsdp_config.optimizer_offload and not sharding.on_host,
        )
    }
    if budget := budgets.get(REF):
        offloads = workers.ref.fsdp_config.param_offload and not shardings[REF].on_host
        roles["reference"] = RoleSpec(
            path,
            trusted,
            shardings[REF],
            budget,
            budget,
            images=images,
            offloads_weights=offloads,
            overrides=workers.model.override_config,
        )
    if has_critic:
        roles["critic"] = critic_spec()
    assert actor.loss_chunk_size is not None
    return WorkerSettings(
        roles,
        device,
        master_dtype=torch_dtype(actor.fsdp_config.model_dtype),
        compute_dtype=torch_dtype(actor.fsdp_config.dtype),
        head=HeadSettings(rollout.temperature, actor.loss_chunk_size),
        engine=engine,
        end_ids=end_ids,
        colocated=config.is_colocated,
        bucket_bytes=rollout.checkpoint_engine.update_weights_bucket_megabytes * 2**20,
        profiling=profiling(config),
    )


def critic_model(config: Config) -> ModelSource:
    critic, policy = config.critic.model, config.actor_rollout_ref.model
    trusted = policy.trust_remote_code if critic.trust_remote_code is None else critic.trust_remote_code
    return from_anywhere(critic.path or policy.path), trusted, critic.override_config


def _optimizer(optim: Optim) -> OptimizerSettings:
    return OptimizerSettings((optim.betas[0], optim.betas[1]), optim.eps, optim.weight_decay, optim.clip_grad)


def worker_warnings(config: Config) -> Iterator[str]:
    actor, workers = config.actor_rollout_ref.actor, cluster_of(config).training_pool.count
    responses = actor.ppo_mini_batch_size * config.actor_rollout_ref.rollout.n
    if responses < workers // actor.fsdp_config.ulysses_sequence_parallel_size:
        yield (
            f"An update has {responses} responses, so some of the {workers} workers are idle. Raise "
            f"{ACTOR}.ppo_mini_batch_size or {ROLLOUT}.n."
        )
    if (actor.fsdp_config.fsdp_size or 0) > workers > 1:
        yield (
            f"{ACTOR}.fsdp_config.fsdp_size is more than the {workers} workers, so all hold one copy "
            "together."
        )
    if not (config.trainer.saves_checkpoints or config.trainer.save_final_model):
        yield (
            "This run saves no weights, as trainer.save_final_model, trainer.save_interval_minutes and "
            "trainer.save_freq are all off."
        )
