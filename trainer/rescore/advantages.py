"""The advantages that training would have given the new scores, where scores and lengths decide them."""

from collections.abc import Sequence

from trainer.config.keys import ACTOR, defaults
from trainer.config.schema import Config
from trainer.loop.experience import add_advantages, to_batch
from trainer.rescore.settings import is_read
from trainer.rollout.scoring import ScoredGroup
from trainer.setup.algorithm import choose_algorithm


class Advantages:
    def __init__(self, config: Config) -> None:
        # The loss, the filter and the critic of a run's config do not affect advantages.
        sections = (f"{ACTOR}.", "algorithm.", "critic.enable")
        unread = {
            key: value
            for key, value in defaults().items()
            if key.startswith(sections) and not is_read(key) and "${" not in str(value)
        }
        config = config.replace(unread)
        algorithm, self._name = choose_algorithm(config), config.algorithm.adv_estimator
        needs = {
            "the teacher's loss is the whole loss": config.distillation.replaces_rewards,
            f"algorithm.adv_estimator={self._name} needs a critic": algorithm.has_critic,
            f"algorithm.adv_estimator={self._name} needs a greedy response": algorithm.has_greedy_baseline,
            f"algorithm.adv_estimator={self._name} needs the policy": algorithm.reads_sum_pi_squared,
            "algorithm.use_kl_in_reward needs the policy": config.algorithm.use_kl_in_reward,
        }
        self.obstacle = next((reason for reason, holds in needs.items() if holds), None)
        self._algorithm, self._seed = algorithm, config.trainer.seed

    def describe(self) -> str:
        return f"none, as {self.obstacle}" if self.obstacle else self._name

    def of(self, step: int, batch: Sequence[ScoredGroup]) -> list[float]:
        tensors = add_advantages(to_batch(batch, self._algorithm), batch, self._algorithm, self._seed, step)
        assert tensors.advantages is not None
        return tensors.mean_by_response(tensors.advantages.double()).tolist()
