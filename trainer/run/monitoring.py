"""Build the objects of `trainer.monitor` from a config."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from trainer.base.console import Console
from trainer.base.secrets import find_secrets
from trainer.config.schema import Config
from trainer.monitor.health import HealthSettings
from trainer.monitor.performance import Meter
from trainer.monitor.reporting import Reporter
from trainer.monitor.trackers import Tracker
from trainer.rollout.scoring import Scorer
from trainer.setup.adapters import adapted_meta_model
from trainer.setup.plan import Plan
from workers.errors import WorkerError
from workers.model import flops
from workers.model.files.loading import load_meta_model

# These compare a response with more than its group, so a zero-variance group still has advantages.
_NOT_BY_GROUP = ("gae", "reinforce_plus_plus", "remax")


def health_settings(config: Config) -> HealthSettings:
    actor, rollout = config.actor_rollout_ref.actor, config.actor_rollout_ref.rollout
    algorithm = config.algorithm
    return HealthSettings(
        rollout=rollout,
        actor_dtype=actor.fsdp_config.dtype,
        reward_sources=list(config.reward.sources),
        responses_per_step=config.data.train_batch_size * rollout.n,
        max_response_length=config.data.max_response_length,
        sums_over_tokens="token-sum" in actor.loss_agg_mode,
        compares_within_groups=not config.distillation.enabled
        and (bool(algorithm.adv_estimator_path) or algorithm.adv_estimator not in _NOT_BY_GROUP),
        may_be_stale=config.may_be_stale,
        has_importance_weights=config.importance_level is not None,
        trains_on_rewards=not config.distillation.replaces_rewards,
    )


def make_reporter(
    config: Config,
    total_steps: int,
    folder: Path,
    trackers: Sequence[Tracker],
    console: Console,
    scorer: Scorer,
    steps_done: int,
) -> Reporter:
    secrets, steps = list(find_secrets(config.model_dump())), range(steps_done, total_steps)
    return Reporter(
        config.trainer, health_settings(config), secrets, steps, folder, trackers, console, scorer
    )


def make_meter(plan: Plan, reporter: Reporter) -> Meter:
    actor, critic = plan.workers.actor, plan.workers.roles.get("critic")
    try:
        costs = {
            "actor": flops.costs_of(
                adapted_meta_model(actor.path, actor.trust_remote_code, actor.lora, actor.overrides)
            )
        }
        if critic:
            model = load_meta_model(critic.path, critic.trust_remote_code, critic.overrides)
            # Its head has one output.
            head = model.get_output_embeddings().weight.shape[-1]
            costs["critic"] = replace(flops.costs_of(model), head=head)
    except WorkerError as error:
        costs = {}
        reporter.warn(f"There is no perf/mfu, as the model's arithmetic cannot be counted. {error}")
    devices, peak_tflops = plan.cluster.policy_devices, plan.config.trainer.peak_tflops
    return Meter(costs, devices, plan.workers.compute_dtype, peak_tflops, reporter.warn)
