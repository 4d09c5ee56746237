"""An algorithm is a choice of functions: an advantage estimator, a loss, and perhaps a filter."""

from dataclasses import dataclass

from trainer.algorithms.functions import Function
from trainer.algorithms.kl import KlPenalty
from trainer.algorithms.objective import Objective
from trainer.algorithms.resampling import Resampling


@dataclass(frozen=True)
class Algorithm:
    estimator: Function
    # Its keywords `gamma`, `lam`, `epsilon` and `normalize_by_std`.
    estimator_options: dict[str, float]
    objective: Objective
    group_filter: Function | None
    kl_penalty: KlPenalty | None
    has_reference: bool
    masks_truncated_responses: bool
    resampling: Resampling | None
    # Whether more than the loss reads the old log-probs, so that they need a pass before the advantages.
    needs_old_logprobs_first: bool
    # The divisor of the aggregation `seq-mean-token-sum-norm`.
    loss_scale_factor: float

    @property
    def has_critic(self) -> bool:
        return self.estimator.names("values")

    @property
    def has_greedy_baseline(self) -> bool:
        return self.estimator.names("baselines")

    @property
    def reads_sum_pi_squared(self) -> bool:
        return self.estimator.is_given("sum_pi_squared")

    @property
    def compares_within_groups(self) -> bool:
        return self.estimator.names("groups")
