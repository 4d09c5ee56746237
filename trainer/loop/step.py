"""One training step. `trainer.run.supervisor` calls it, and handles validation, saving and failures."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

from trainer.algorithms.algorithm import Algorithm
from trainer.base.timing import Timings
from trainer.loop.experience import add_advantages, add_model_outputs, resampled_rows, to_batch
from trainer.loop.metrics import batch_metrics
from trainer.loop.settings import LoopSettings
from trainer.loop.teaching import add_teacher_outputs
from trainer.loop.updates import Updater
from trainer.monitor.performance import Meter
from trainer.monitor.reporting import Reporter
from trainer.rollout.buffer import BufferState
from trainer.rollout.collector import Collector
from trainer.store.checkpoints import Progress
from workers.interfaces import ModelWorkers, RolloutEngines
from workers.records import Batch


@dataclass(frozen=True)
class RunState:
    """What a checkpoint holds besides the models, as of the last whole step."""

    progress: Progress
    buffer: BufferState
    # The optimizer updates that the workers had applied by then, since they started.
    updates: int = 0


class Loop:
    def __init__(
        self,
        settings: LoopSettings,
        algorithm: Algorithm,
        collector: Collector,
        workers: ModelWorkers,
        engines: RolloutEngines,
        reporter: Reporter,
        meter: Meter,
        progress: Progress,
    ) -> None:
        self._settings, self._algorithm, self._collector = settings, algorithm, collector
        self._workers, self._engines, self._reporter, self._meter = workers, engines, reporter, meter
        self._updater = Updater(settings, algorithm, workers, progress.skipped_in_a_row)
        self._kl_penalty = algorithm.kl_penalty
        if self._kl_penalty and progress.kl_coef is not None:
            self._kl_penalty = replace(self._kl_penalty, coef=progress.kl_coef)
        self.state = RunState(progress, collector.snapshot())
        self.is_over = progress.step >= settings.total_steps or collector.is_out_of_epochs

    def train_step(self) -> None:
        """Train the next step. `state` takes it, with its metrics, as soon as its updates are done."""
        settings, algorithm, timings = self._settings, self._algorithm, Timings()
        step = self.state.progress.step + 1
        self._workers.profile(step)
        with timings.of("step"):
            scored, failures, metrics = self._collector.next_batch(step, timings)  # Generate, score, filter.
            self._reporter.failures(step, failures)
            is_last = step == settings.total_steps or self._collector.is_out_of_epochs
            with self._prefetching(step + 1, is_last, timings):
                batch = to_batch(scored, algorithm)
                # Old log-probs, the reference's log-probs and the critic's values, as needed.
                batch = add_model_outputs(batch, algorithm, self._workers, timings)
                if settings.teachers:
                    with timings.of("teacher"):
                        batch = add_teacher_outputs(batch, scored, settings.teachers, self._workers)
                with timings.of("adv"):
                    batch, kl_metrics = self._subtract_kl(batch)
                    batch = add_advantages(batch, scored, algorithm, settings.seed, step)
                self._reporter.training_responses(step, scored, batch)
                drawn = resampled_rows(scored, algorithm, settings.seed, step)
                critic = self._updater.update_critic(batch, step, timings, drawn)
                actor = self._updater.update_actor(batch, step, timings, drawn)
                self._workers.release_memory()
            metrics |= critic.metrics | batch_metrics(scored, batch, settings) | kl_metrics | actor.metrics
            with timings.of("update_weights"):
                metrics |= self._collector.pause(timings)
            self._snapshot(step, metrics, is_last)
            if warning := self._collector.check_failure(is_needed=not is_last):
                self._reporter.warn(warning, step)
            with timings.of("update_weights"):
                self.sync_weights()
        self._workers.profile(None)
        tokens, usage = metrics["perf/total_num_tokens"], self._workers.usage()
        passes = {"actor": actor.passes, "critic": critic.passes}
        speeds = self._meter.metrics(step, tokens, passes, timings, usage)
        self.state.progress.metrics |= timings.metrics() | speeds

    def sync_weights(self) -> None:
        self._engines.sync_weights(version=self.state.progress.step)
        if not self.is_over:
            self._collector.resume(self.state.progress.step + 1)

    def _prefetching(self, step: int, is_past_end: bool, timings: Timings) -> AbstractContextManager[None]:
        is_wanted = self._settings.prefetches and (
            not is_past_end or self._settings.prefetches_after_last_step
        )
        if is_wanted and not self._collector.is_out_of_epochs:
            return self._collector.prefetching(step, timings)
        return nullcontext()

    def _subtract_kl(self, batch: Batch) -> tuple[Batch, dict[str, float]]:
        if not (penalty := self._kl_penalty):
            return batch, {}
        batch, kl = penalty.apply(batch)
        self._kl_penalty = penalty.adapted(kl, len(batch.lengths))
        return batch, {"actor/reward_kl_penalty": kl, "actor/reward_kl_penalty_coeff": penalty.coef}

    def _snapshot(self, step: int, metrics: dict[str, float], is_last: bool) -> None:
        progress = Progress(
            step=step,
            epoch=self._collector.stream.epoch,
            position=self._collector.stream.position,
            skipped_in_a_row=self._updater.skipped_in_a_row,
            kl_coef=self._kl_penalty.coef if self._kl_penalty else None,
            best=self.state.progress.best,
            metrics={**metrics, "training/global_step": step},
        )
        self.state = RunState(progress, self._collector.snapshot(), self._updater.applied)
        self.is_over = is_last
