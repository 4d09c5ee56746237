"""Say what the workers are to do, for a config that `fit_to_machine` gave."""

import math
from dataclasses import replace

import torch

from trainer.base.errors import UserError
from trainer.config.keys import ACTOR, REF, ROLLOUT
from trainer.config.schema import Config, Optim, ScoringPass
from trainer.setup.machine import cluster_of, from_anywhere, torch_dtype
from trainer.setup.parallel import actor_sharding, critic_sharding, reference_sharding
from workers.model.families import reads_images
from workers.model.files.loading import load_config
from workers.model.images import ImageSettings
from workers.model.layers.head import HeadSettings
from workers.model.lora import Lora
from workers.packing import TokenBudget
from workers.settings import CriticSettings, EngineSettings, Offload, WorkerSettings
from workers.training.optimizer import OptimizerSettings
from workers.training.sharding import Sharding


def worker_settings(
    config: Config,
    longest_prompt: int,
    engine: EngineSettings,
    lora: Lora | None,
    end_ids: frozenset[int],
    has_critic: bool = False,
    images: ImageSettings | None = None,
) -> WorkerSettings:
    workers, device = config.actor_rollout_ref, torch.device(config.trainer.device)
    actor, rollout, critic = workers.actor, workers.rollout, config.critic
    longest = longest_prompt + config.data.max_response_length
    # A CPU has no memory to spare for larger passes. The shorter a prompt, the cheaper a split group.
    usual_tokens = 16384 if device.type == "cuda" else longest_prompt + min(1024, 512 + 3 * longest_prompt)
    count = cluster_of(config).trainers.count
    sharding = actor_sharding(config, count)
    shardings = {ROLLOUT: sharding, REF: reference_sharding(config, sharding, count)}

    def by_tokens(key: str, tokens: int | None, model: Sharding) -> TokenBudget:
        least = math.ceil(longest / model.sequence_parallel)
        if tokens is not None and tokens < least:
            raise UserError(
                f"{key}={tokens} cannot hold the longest prompt ({longest_prompt} tokens) with a response of "
                f"data.max_response_length={config.data.max_response_length}. Set it to {least} or more."
            )
        return TokenBudget(tokens=tokens or max(least, usual_tokens))

    def actor_tokens(model: Sharding) -> TokenBudget:
        return by_tokens(f"{ACTOR}.ppo_max_token_len_per_gpu", actor.ppo_max_token_len_per_gpu, model)

    def scoring_budget(section: str, scoring: ScoringPass) -> TokenBudget:
        if responses := scoring.micro_batch_size(actor):
            return TokenBudget(sequences=responses)
        if tokens := scoring.log_prob_max_token_len_per_gpu:
            return by_tokens(f"{section}.log_prob_max_token_len_per_gpu", tokens, shardings[section])
        return actor_tokens(shardings[section])

    def critic_settings() -> CriticSettings:
        path, trusted = critic_model(config)
        own = critic_sharding(config, path, trusted, sharding, count)
        if responses := critic.micro_batch_size(actor):
            budget = TokenBudget(sequences=responses)
        elif tokens := critic.ppo_max_token_len_per_gpu:
            budget = by_tokens("critic.ppo_max_token_len_per_gpu", tokens, own)
        else:
            budget = actor_tokens(own)
        return CriticSettings(
            path,
            trusted,
            critic.model.enable_gradient_checkpointing,
            _optimizer(critic.optim),
            budget,
            own,
            # The policy's features would mean nothing to another model.
            replace(images, is_frozen=images.is_frozen and path == images.model_path)
            if images and reads_images(load_config(path, trusted))
            else None,
        )

    update_budget = (
        TokenBudget(sequences=actor.micro_batch_size) if actor.micro_batch_size else actor_tokens(sharding)
    )
    budgets = {
        section: scoring_budget(section, scoring) for section, scoring in config.scoring_passes.items()
    }
    assert actor.loss_chunk_size is not None
    return WorkerSettings(
        model_path=from_anywhere(workers.model.path),
        trust_remote_code=workers.model.trust_remote_code,
        end_ids=end_ids,
        device=device,
        master_dtype=torch_dtype(actor.fsdp_config.model_dtype),
        compute_dtype=torch_dtype(actor.fsdp_config.dtype),
        gradient_checkpointing=workers.model.enable_gradient_checkpointing,
        lora=lora,
        optimizer=_optimizer(actor.optim),
        head=HeadSettings(rollout.temperature, actor.loss_chunk_size),
        sharding=sharding,
        reference_sharding=shardings[REF],
        images=images,
        offload=Offload(
            actor.fsdp_config.param_offload and not sharding.on_host,
            actor.fsdp_config.optimizer_offload and not sharding.on_host,
            workers.ref.fsdp_config.param_offload and not shardings[REF].on_host,
            critic.fsdp.param_offload and not critic.fsdp.offload_policy,
            critic.fsdp.optimizer_offload and not critic.fsdp.offload_policy,
        ),
        engine=engine,
        colocated=config.is_colocated,
        bucket_bytes=rollout.checkpoint_engine.update_weights_bucket_megabytes * 2**20,
        update_budget=update_budget,
        old_budget=budgets.get(ROLLOUT, update_budget),
        reference_budget=budgets.get(REF),
        critic=critic_settings() if has_critic else None,
    )


def critic_model(config: Config) -> tuple[str, bool]:
    """Its path, and whether its code is trusted."""
    own, policy = config.critic.model, config.actor_rollout_ref.model
    trusted = policy.trust_remote_code if own.trust_remote_code is None else own.trust_remote_code
    return from_anywhere(own.path or policy.path), trusted


def _optimizer(optim: Optim) -> OptimizerSettings:
    return OptimizerSettings((optim.betas[0], optim.betas[1]), optim.eps, optim.weight_decay, optim.clip_grad)
