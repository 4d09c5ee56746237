"""A run's algorithm: the functions that its config chooses, and the models and passes that they need."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from trainer.algorithms import advantages, filters, policy_losses
from trainer.algorithms.aggregation import Totals
from trainer.algorithms.algorithm import Algorithm
from trainer.algorithms.covariance import CovarianceWithin, LargestCovariance
from trainer.algorithms.distillation import no_advantages
from trainer.algorithms.functions import Function, UserCode
from trainer.algorithms.importance import Importance, read_threshold
from trainer.algorithms.kl import KlPenalty
from trainer.algorithms.objective import Objective
from trainer.algorithms.resampling import Resampling
from trainer.algorithms.schedules import Schedule
from trainer.base.errors import UserError
from trainer.config.keys import ACTOR, ROLLOUT, shown
from trainer.config.model_schema import Optim
from trainer.config.schema import Config
from trainer.setup.teachers import distillation_of
from workers.records import Batch, Group, Response, TokenOutputs


def choose_algorithm(config: Config) -> Algorithm:
    settings, control = config.algorithm, config.algorithm.kl_ctrl
    target = control.target_kl if control.type == "adaptive" else None
    chosen = Algorithm(
        estimator=_estimator(config),
        estimator_options={
            "gamma": settings.gamma,
            "lam": settings.lam,
            "epsilon": settings.adv_epsilon,
            "normalize_by_std": settings.norm_adv_by_std_in_grpo,
        },
        objective=_objective(config),
        group_filter=_group_filter(config),
        kl_penalty=KlPenalty(settings.kl_penalty, control.kl_coef, target, control.horizon)
        if settings.use_kl_in_reward
        else None,
        has_reference=config.has_reference,
        masks_truncated_responses=settings.mask_truncated_responses,
        resampling=Resampling(settings.pf_ppo.reweight_method, settings.pf_ppo.weight_pow)
        if settings.use_pf_ppo and settings.adv_estimator == "gae"
        else None,
        needs_old_logprobs_first=config.needs_old_logprobs_first,
        loss_scale_factor=config.actor_rollout_ref.actor.loss_scale_factor or config.data.max_response_length,
    )
    if config.distillation.replaces_rewards:
        objective = replace(chosen.objective, kl_coef=None, choose=None, distillation=distillation_of(config))
        return replace(
            chosen, estimator=Function(no_advantages), objective=objective, kl_penalty=None, resampling=None
        )
    if chosen.objective.policy_loss.names("ref_logprobs") and not config.has_reference:
        raise UserError(
            f"The loss {chosen.objective.policy_loss} reads ref_logprobs, but the run has no reference. "
            f"Set {ACTOR}.use_kl_loss=true, with kl_loss_coef=0 if the loss has its own term."
        )
    enabled = config.critic.enable
    if enabled is not None and enabled != chosen.has_critic:
        raise UserError(
            f"algorithm.adv_estimator={config.algorithm.adv_estimator} "
            f"{'needs a' if chosen.has_critic else 'uses no'} critic, but critic.enable={shown(enabled)}. "
            "Leave that key out, or choose another estimator."
        )
    if chosen.has_greedy_baseline and config.is_continuous:
        raise UserError(
            f"algorithm.adv_estimator={settings.adv_estimator} needs a greedy response to each prompt, which "
            f"{ROLLOUT}.scheduling=continuous does not generate. Use lock_step, or another estimator."
        )
    _try_loss(chosen.objective)
    return replace(chosen, objective=replace(chosen.objective, distillation=distillation_of(config)))


def algorithm_warnings(config: Config, algorithm: Algorithm, steps: int) -> Iterator[str]:
    """Warn of settings that run, but are unlikely to learn."""
    workers, critic = config.actor_rollout_ref, config.critic
    if workers.rollout.n == 1 and algorithm.compares_within_groups:
        yield (
            f"{ROLLOUT}.n=1 leaves algorithm.adv_estimator={config.algorithm.adv_estimator} nothing to "
            "compare: each raw score stands with no baseline. Set it to 2 or more."
        )
    optimizers = {ACTOR: workers.actor.optim} | ({"critic": critic.optim} if algorithm.has_critic else {})
    for section, optim in optimizers.items():
        if (warmup := schedule_of(optim, steps).warmup_steps) >= steps:
            yield (
                f"The warm-up of {warmup} steps lasts the whole run, so the rate never reaches "
                f"{section}.optim.lr."
            )
    if algorithm.has_critic and config.trainer.critic_warmup > steps:
        yield (
            f"trainer.critic_warmup={config.trainer.critic_warmup} is past the last step, so the actor never "
            "trains."
        )
    if algorithm.has_critic and (critic.ppo_mini_batch_size or 0) > config.data.train_batch_size:
        yield (
            "critic.ppo_mini_batch_size is more than data.train_batch_size, so an update takes the whole "
            "batch."
        )
    if algorithm.has_critic and not critic.optim.lr:
        yield "critic.optim.lr=0, so the critic will not change."


def _estimator(config: Config) -> Function:
    settings = config.algorithm
    if not settings.adv_estimator_path:
        estimator, names = advantages.ESTIMATORS[settings.adv_estimator], settings.gdpo_reward_keys
        if estimator is not advantages.gdpo:
            return Function(estimator)
        weights = settings.gdpo_reward_weights or [1.0] * len(names)
        return Function(estimator, {"weights": dict(zip(names, weights, strict=True))})
    code = UserCode.read(settings.adv_estimator_path, settings.adv_estimator, "algorithm.adv_estimator_path")
    function = Function(code, settings.adv_estimator_kwargs)
    function.check(advantages.KEYWORDS, "algorithm.adv_estimator_kwargs")
    return function


def schedule_of(optim: Optim, steps: int) -> Schedule:
    warmup = optim.lr_warmup_steps or 0
    if warmup < 1:
        warmup = math.floor(optim.lr_warmup_steps_ratio * steps)
    return Schedule(optim.lr_scheduler_type, warmup, steps, optim.min_lr_ratio, optim.num_cycles)


def _objective(config: Config) -> Objective:
    actor, correction = config.actor_rollout_ref.actor, config.algorithm.rollout_correction
    loss_keys = actor.policy_loss
    if loss_keys.path:
        loss = Function(
            UserCode.read(loss_keys.path, loss_keys.loss_mode, f"{ACTOR}.policy_loss.path"), loss_keys.kwargs
        )
        loss.check(policy_losses.KEYWORDS, f"{ACTOR}.policy_loss.kwargs")
    else:
        settings: dict[str, dict[str, Any]] = {
            "dro": {"beta": loss_keys.dro_beta},
            "sapo": {"tau_pos": actor.tau_pos, "tau_neg": actor.tau_neg},
            "kl_cov": {"coef": loss_keys.ppo_kl_coef},
        }
        loss = Function(policy_losses.LOSSES[config.loss_mode], settings.get(config.loss_mode, {}))
    low, high = (
        actor.clip_ratio if side is None else side for side in (actor.clip_ratio_low, actor.clip_ratio_high)
    )
    clipping, level = policy_losses.Clipping(low, high, actor.clip_ratio_c), config.importance_level
    choices: dict[object, LargestCovariance | CovarianceWithin] = {
        policy_losses.kl_cov: LargestCovariance(loss_keys.kl_cov_ratio),
        policy_losses.clip_cov: CovarianceWithin(
            loss_keys.clip_cov_ratio, loss_keys.clip_cov_lb, loss_keys.clip_cov_ub, clipping
        ),
    }
    return Objective(
        clipping=clipping,
        aggregation=actor.loss_agg_mode,
        entropy_coeff=actor.entropy_coeff,
        kl_coef=actor.kl_loss_coef if actor.use_kl_loss else None,
        kl_estimator=actor.kl_loss_type,
        policy_loss=loss,
        importance=level and Importance(level, *read_threshold(correction.rollout_is_threshold)),
        rejection=correction.criteria(),
        bypass_mode=correction.bypass_mode,
        normalizes_importance=correction.rollout_is_batch_normalize,
        choose=choices.get(loss.code),
    )


def _try_loss(objective: Objective) -> None:
    """Run the loss on made-up values, so that a user's mistake shows before any weights load."""
    logprobs, entropy, reference, advantages = -torch.rand(4, 6, generator=torch.Generator().manual_seed(0))
    batch = Batch.of([Group([0], [Response.of([0] * 3, row.tolist()) for row in logprobs.split(3)])])
    batch = replace(batch, ref_logprobs=reference, advantages=advantages, chosen=batch.loss_mask)
    objective(Totals.of(batch, 1), TokenOutputs(logprobs.clone().requires_grad_(), -entropy), batch)


def _group_filter(config: Config) -> Function | None:
    settings = config.algorithm.filter_groups
    if not settings.enable:
        return None
    if not settings.path:
        return Function(filters.metric_varies, {"metric": settings.metric})
    function = Function(
        UserCode.read(settings.path, settings.name, "algorithm.filter_groups.path"), settings.kwargs
    )
    function.check(filters.KEYWORDS, "algorithm.filter_groups.kwargs")
    return function
