"""The training loop."""

from contextlib import nullcontext, suppress

from reward.errors import RewardError
from trainer.checkpoints import Progress
from trainer.collection import Carried, Collector, HopelessFilter
from trainer.experience import Assessor
from trainer.image_features import ImageFeatures
from trainer.metrics import batch_metrics, policy_metrics
from trainer.performance import Meter
from trainer.plan import Plan
from trainer.preemption import Preempted, StopRequest
from trainer.prompts import PromptStream
from trainer.reporting import Reporter
from trainer.rollouts import Rollouts
from trainer.saving import Saver, best_after
from trainer.scoring import Scorer
from trainer.timing import Timings
from trainer.updates import Updater
from trainer.validation import validate
from workers.errors import WorkerError
from workers.placement.interface import Samplers, Trainers


class Loop:
    def __init__(
        self,
        plan: Plan,
        trainers: Trainers,
        samplers: Samplers,
        scorer: Scorer,
        reporter: Reporter,
        saver: Saver,
        progress: Progress,
        carried: Carried,
    ) -> None:
        self._plan, self._config, self.progress = plan, plan.config, progress
        self._trainers, self._scorer, self._reporter, self._saver = trainers, scorer, reporter, saver
        self._rollouts = Rollouts(plan.config, samplers, scorer)
        shuffle_seed = plan.config.data_seed if plan.config.data.shuffle else None
        prompts = PromptStream(len(plan.training.prompts), shuffle_seed, progress.epoch, progress.position)
        features = ImageFeatures(plan, trainers)
        self._collector = Collector(plan, self._rollouts, scorer, features, prompts, carried)
        self._assessor = Assessor(plan.config, plan.algorithm, trainers, features, progress.kl_coef)
        self._updater = Updater(plan, trainers, progress.skipped_in_a_row)
        self._meter = Meter(plan, reporter.warn)
        self._is_over = progress.step >= plan.schedule.total_steps or self._collector.is_out_of_epochs

    def run(self, stop: StopRequest, *, validate_first: bool) -> None:
        trainer, step = self._config.trainer, self.progress.step
        self._rollouts.samplers.sync_weights(version=step)
        if (
            validate_first
            and self._plan.validation.prompts
            and (trainer.val_before_train or trainer.val_only)
        ):
            self._reporter.metrics(step, self._validate(step))
        while not self._is_over:
            step += 1
            metrics = self._step(step)
            try:
                if failure := self._collector.failure:
                    self._keep_step(step, metrics, failure)
                if trainer.test_freq > 0 and (step % trainer.test_freq == 0 or self._is_over):
                    self._validate_trained(step, metrics, stop)
                stopping = stop.signal_name is not None and not self._is_over
                metrics |= self._checkpoint(step, metrics, forced=stopping)
            finally:
                self._reporter.metrics(step, metrics)
            if stopping:
                how = "" if trainer.resume_mode == "auto" else " with trainer.resume_mode=auto"
                raise Preempted(
                    f"Saved step {step} and stopped, as {stop.signal_name} asked. Run again{how} to go on."
                )

    def _step(self, step: int) -> dict[str, float]:
        config, timings = self._config, Timings()
        with timings.of("step"):
            collected = self._collector.take(step, timings)
            self._reporter.failures(step, collected.failures)
            self._is_over = collected.is_last or step == self._plan.schedule.total_steps
            # A run that saves may be given more steps later, and then goes on as an unbroken one would.
            ahead = (
                config.samples_ahead
                and not collected.is_last
                and (not self._is_over or config.trainer.save_freq > 0)
            )
            with self._collector.filling(step + 1, timings) if ahead else nullcontext():
                experience = self._assessor.assess(step, collected.batch, timings)
                self._reporter.training_responses(step, collected.batch, experience)
                critic = self._updater.update_critic(step, experience, timings)
                actor = self._updater.update_actor(step, experience, timings)
                self._trainers.rest()
            if not self._collector.failure:
                with timings.of("update_weights"):
                    self._rollouts.samplers.sync_weights(version=step)

        metrics = critic.metrics | batch_metrics(collected.batch, experience, config.data) | collected.metrics
        metrics |= actor.metrics | policy_metrics(experience, actor.old_scores, config) | timings.metrics()
        metrics["training/global_step"] = step
        passes = {"actor": actor.passes, "critic": critic.passes}
        usage = [] if self._collector.failure else self._trainers.usage()
        return metrics | self._meter.metrics(step, metrics["perf/total_num_tokens"], passes, timings, usage)

    def _keep_step(self, step: int, metrics: dict[str, float], failure: BaseException) -> None:
        """The step was trained, and collecting the next batch failed. After the last, nothing needs it."""
        if self._is_over and isinstance(failure, RewardError | HopelessFilter):
            self._reporter.warn(f"A batch for a step after the last could not be collected: {failure}", step)
            self._rollouts.samplers.sync_weights(version=step)
            return
        if self._config.trainer.save_freq > 0:
            self._rescue(step, metrics)
        raise failure

    def _validate_trained(self, step: int, metrics: dict[str, float], stop: StopRequest) -> None:
        try:
            metrics |= self._validate(step)
        except Exception as failure:
            # A worker that is stuck in a rollout would never answer the call to save.
            on_ray = self._config.is_hybrid and self._plan.cluster.address is not None
            is_stuck = on_ray and isinstance(failure.__context__, TimeoutError)
            if (self._config.trainer.save_freq > 0 or stop.signal_name) and not is_stuck:
                self._rescue(step, metrics)
            raise

    def _rescue(self, step: int, metrics: dict[str, float]) -> None:
        """Save a trained step before a failure ends the run. It may have stopped the trainers too."""
        with suppress(WorkerError):
            self._checkpoint(step, metrics, forced=True)

    def _validate(self, step: int) -> dict[str, float]:
        timings = Timings()
        with timings.of("testing"):
            validated = validate(
                self._config, list(self._plan.validation.prompts), step, self._rollouts, self._scorer
            )
        self._reporter.failures(step, validated.failures)
        self._reporter.validation_responses(step, validated.batch)
        return validated.metrics | timings.metrics()

    def _checkpoint(self, step: int, metrics: dict[str, float], *, forced: bool) -> dict[str, float]:
        self.progress = progress = Progress(
            step=step,
            epoch=self._collector.prompts.epoch,
            position=self._collector.prompts.position,
            skipped_in_a_row=self._updater.skipped_in_a_row,
            kl_coef=self._assessor.kl_coef,
            best=self.progress.best,
            metrics=dict(metrics),
        )
        # Without saving, a best step would have no checkpoint.
        if self._config.trainer.save_freq > 0:
            progress.best = best_after(progress, metrics)
        timings = Timings()
        if forced or self._saver.is_due(progress, is_last=self._is_over):
            with timings.of("save_checkpoint"):
                self._saver.save_checkpoint(progress, self._collector.carried)
        return timings.metrics()
