"""The advantages that training would have given the new scores, where scores and lengths decide them."""

from collections.abc import Sequence
from typing import cast

from trainer.base.timing import Timings
from trainer.config.keys import ACTOR, defaults
from trainer.config.schema import Config
from trainer.loop.experience import AdvantageEstimator
from trainer.monitor.reporting import mean_advantages
from trainer.rescore.settings import is_read
from trainer.rollout.scoring import ScoredGroup
from trainer.setup.algorithm import choose_algorithm
from workers.placement.launch import ModelWorkers


class Advantages:
    def __init__(self, config: Config) -> None:
        # The loss, the filter and the critic of a run's config are none of its business.
        sections = (f"{ACTOR}.", "algorithm.", "critic.enable")
        unread = {
            key: value
            for key, value in defaults().items()
            if key.startswith(sections) and not is_read(key) and "${" not in str(value)
        }
        config = config.replace(unread)
        algorithm, self._name = choose_algorithm(config), config.algorithm.adv_estimator
        needs = {
            f"algorithm.adv_estimator={self._name} needs a critic": algorithm.has_critic,
            f"algorithm.adv_estimator={self._name} needs a greedy response": algorithm.has_greedy_baseline,
            "algorithm.use_kl_in_reward needs the policy": config.algorithm.use_kl_in_reward,
        }
        self.obstacle = next((reason for reason, holds in needs.items() if holds), None)
        # Without those needs, it asks nothing of the workers.
        self._assessor = AdvantageEstimator(config, algorithm, cast(ModelWorkers, None), None, None)

    def describe(self) -> str:
        return f"none, as {self.obstacle}" if self.obstacle else self._name

    def of(self, step: int, batch: Sequence[ScoredGroup]) -> list[float]:
        return mean_advantages(self._assessor.assess(step, batch, Timings()))
