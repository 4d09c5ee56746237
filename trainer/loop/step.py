"""One training step, and one validation. `trainer.run.supervisor` decides when they run."""

from contextlib import nullcontext
from dataclasses import dataclass

from reward.errors import RewardError
from trainer.base.timing import Timings
from trainer.data.prompts import PromptStream
from trainer.loop.experience import AdvantageEstimator
from trainer.loop.metrics import batch_metrics, policy_metrics
from trainer.loop.updates import Updater
from trainer.loop.validation import validate
from trainer.monitor.performance import Meter
from trainer.monitor.reporting import Reporter
from trainer.rollout.collector import BufferState, Collector, HopelessFilter, is_out_of_epochs
from trainer.rollout.image_features import ImageFeatures
from trainer.rollout.scheduler import Scheduler
from trainer.rollout.scoring import Scorer
from trainer.setup.plan import Plan
from trainer.store.checkpoints import Progress
from workers.placement.launch import ModelWorkers, RolloutEngines


@dataclass(frozen=True)
class RunState:
    """What a checkpoint holds besides the models, as of the last whole step."""

    progress: Progress
    carried: BufferState
    # The optimizer updates that the workers had applied by then, since they started.
    updates: int


def is_over(plan: Plan, progress: Progress, carried: BufferState) -> bool:
    is_at_limit = progress.step >= plan.schedule.total_steps
    return is_at_limit or is_out_of_epochs(plan, progress.epoch, progress.position, carried)


class Loop:
    def __init__(
        self,
        plan: Plan,
        trainers: ModelWorkers,
        samplers: RolloutEngines,
        scorer: Scorer,
        reporter: Reporter,
        progress: Progress,
        carried: BufferState,
    ) -> None:
        self._plan, self._config = plan, plan.config
        self._trainers, self._samplers, self._scorer, self._reporter = trainers, samplers, scorer, reporter
        self._rollouts = Scheduler(plan.config, samplers, scorer)
        shuffle_seed = plan.config.data_seed if plan.config.data.shuffle else None
        prompts = PromptStream(len(plan.training.prompts), shuffle_seed, progress.epoch, progress.position)
        features = ImageFeatures(plan, trainers)
        self._collector = Collector(plan, self._rollouts, scorer, features, prompts, carried)
        self._assessor = AdvantageEstimator(plan.config, plan.algorithm, trainers, features, progress.kl_coef)
        self._updater = Updater(plan, trainers, progress.skipped_in_a_row)
        self._meter = Meter(plan, reporter.warn)
        self.state = RunState(progress, self._collector.snapshot(), 0)
        self.is_over = is_over(plan, progress, carried)

    def sync_weights(self) -> None:
        self._samplers.sync_weights(version=self.state.progress.step)

    def step(self) -> None:
        """Train the next step. `state` takes it, with its metrics, as soon as its updates are done."""
        config, timings, step = self._config, Timings(), self.state.progress.step + 1
        with timings.of("step"):
            collected = self._collector.take(step, timings)
            self._reporter.failures(step, collected.failures)
            is_last = collected.is_last or step == self._plan.schedule.total_steps
            # A run that saves may be given more steps later, and then goes on as an unbroken one would.
            ahead = (
                config.prefetches
                and not collected.is_last
                and (not is_last or config.trainer.saves_checkpoints)
            )
            with self._collector.filling(step + 1, timings) if ahead else nullcontext():
                experience = self._assessor.assess(step, collected.batch, timings)
                self._reporter.training_responses(step, collected.batch, experience)
                critic = self._updater.update_critic(step, experience, timings)
                actor = self._updater.update_actor(step, experience, timings)
                self._trainers.rest()
            metrics = critic.metrics | batch_metrics(collected.batch, experience, config.data)
            metrics |= (
                collected.metrics | actor.metrics | policy_metrics(experience, actor.old_scores, config)
            )
            self._record(step, metrics | {"training/global_step": step})
            self.is_over = is_last
            self._raise_prefetch_failure(step)
            with timings.of("update_weights"):
                self.sync_weights()

        passes, tokens = {"actor": actor.passes, "critic": critic.passes}, metrics["perf/total_num_tokens"]
        speeds = self._meter.metrics(step, tokens, passes, timings, self._trainers.usage())
        self.state.progress.metrics |= timings.metrics() | speeds

    def validate(self) -> dict[str, float]:
        timings, step = Timings(), self.state.progress.step
        with timings.of("testing"):
            validated = validate(
                self._config, list(self._plan.validation.prompts), step, self._rollouts, self._scorer
            )
        self._reporter.failures(step, validated.failures)
        self._reporter.validation_responses(step, validated.batch)
        return validated.metrics | timings.metrics()

    def _record(self, step: int, metrics: dict[str, float]) -> None:
        progress = Progress(
            step=step,
            epoch=self._collector.prompts.epoch,
            position=self._collector.prompts.position,
            skipped_in_a_row=self._updater.skipped_in_a_row,
            kl_coef=self._assessor.kl_coef,
            best=self.state.progress.best,
            metrics=dict(metrics),
        )
        self.state = RunState(progress, self._collector.snapshot(), self._updater.applied)

    def _raise_prefetch_failure(self, step: int) -> None:
        """After the last step, nothing needs the next batch."""
        if failure := self._collector.failure:
            if not (self.is_over and isinstance(failure, RewardError | HopelessFilter)):
                raise failure
            self._reporter.warn(f"A batch for a step after the last could not be collected: {failure}", step)
