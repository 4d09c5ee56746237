"""The type and range of the `algorithm` keys."""

from typing import Annotated, Literal

from pydantic import AfterValidator, NonNegativeFloat, PositiveFloat

from trainer.algorithms import importance, kl, rejection, resampling
from trainer.config.fields import FreeForm, OneOrMore, Section, Share, Text, Texts


def _threshold(value: float | str) -> float | str:
    importance.read_threshold(value)
    return value


class KlControl(Section):
    type: Literal["fixed", "adaptive"]
    kl_coef: NonNegativeFloat
    horizon: float
    target_kl: PositiveFloat


class RolloutCorrection(Section):
    rollout_is: Literal[importance.Level, "none"] | None
    rollout_is_threshold: Annotated[float | str, AfterValidator(_threshold)]
    rollout_is_batch_normalize: bool
    rollout_rs: Text | None
    rollout_rs_threshold: float | str | None
    bypass_mode: bool
    loss_type: Literal["ppo_clip", "reinforce"]

    @property
    def reinforces(self) -> bool:
        return self.bypass_mode and self.loss_type == "reinforce"

    def criteria(self) -> tuple[rejection.Criterion, ...]:
        if not self.rollout_rs:
            return ()
        if self.rollout_rs_threshold is None:
            raise ValueError("it needs a threshold")
        return rejection.read_criteria(self.rollout_rs, self.rollout_rs_threshold)


class PolicyFiltration(Section):
    reweight_method: resampling.Method
    weight_pow: NonNegativeFloat


class GroupFilter(Section):
    enable: bool
    metric: Text | None
    max_num_gen_batches: int
    path: Text | None
    name: Text
    kwargs: FreeForm


class Algorithm(Section):
    adv_estimator: Text
    adv_estimator_path: Text | None
    adv_estimator_kwargs: FreeForm
    gamma: Share
    lam: Share
    use_kl_in_reward: bool
    kl_penalty: kl.Estimator
    kl_ctrl: KlControl
    mask_truncated_responses: bool
    rollout_correction: RolloutCorrection
    filter_groups: GroupFilter
    norm_adv_by_std_in_grpo: bool
    adv_epsilon: PositiveFloat
    gdpo_reward_keys: Texts
    gdpo_reward_weights: Annotated[list[float], OneOrMore]
    use_pf_ppo: bool
    pf_ppo: PolicyFiltration

    @property
    def reads_sum_pi_squared(self) -> bool:
        return not self.adv_estimator_path and self.adv_estimator.endswith("optimal_token_baseline")
