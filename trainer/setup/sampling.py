"""The sampling settings of training and of validation."""

from dataclasses import replace

from trainer.config.schema import Config
from trainer.setup.machine import from_anywhere
from workers.rollout.engine import SamplingParams
from workers.rollout.stop_strings import StopStrings


def training_sampling(config: Config) -> SamplingParams:
    rollout, model = config.actor_rollout_ref.rollout, config.actor_rollout_ref.model
    stop = (
        StopStrings(tuple(rollout.stop), from_anywhere(model.path), model.trust_remote_code)
        if rollout.stop
        else None
    )
    return SamplingParams(
        rollout.n,
        config.data.max_response_length,
        rollout.temperature,
        rollout.top_p,
        rollout.top_k,
        rollout.ignore_eos,
        min_p=rollout.min_p,
        stop_token_ids=tuple(rollout.stop_token_ids),
        stop=stop,
    )


def validation_sampling(config: Config) -> SamplingParams:
    """Responses end as in training."""
    own = config.actor_rollout_ref.rollout.val_kwargs
    return replace(
        training_sampling(config),
        n=own.n,
        temperature=own.temperature if own.do_sample else 0.0,
        top_p=own.top_p,
        top_k=own.top_k,
        min_p=own.min_p,
    )
