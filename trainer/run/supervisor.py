"""Run the loop's steps, and decide when to validate, save and stop.

One rule covers every bad ending: after a failure or a signal, save the last whole step if the workers
answer and their weights are still those of that step.
"""

import traceback
from collections.abc import Callable
from typing import NoReturn, Protocol

from trainer.base.console import Console
from trainer.base.metric_names import core_means
from trainer.base.timing import Timings
from trainer.loop.step import Loop
from trainer.loop.validation import Validated
from trainer.monitor.reporting import Reporter
from trainer.setup.plan import Plan
from trainer.store.checkpoints import Progress
from trainer.store.saving import Saver, best_after
from workers.interfaces import ModelWorkers


class StopRequest(Protocol):
    """How a caller asks a run to stop. The command line's listens for signals."""

    has_stopped: bool

    @property
    def signal_name(self) -> str | None:
        """What has asked for the stop, if anything has."""

    def begin_step(self) -> None: ...

    def stop(self, done: str, how_to_continue: str) -> NoReturn: ...


def needs_validation(plan: Plan, progress: Progress, *, is_last: bool) -> bool:
    """Whether that step is due for one and has not had it, as after one that failed."""
    frequency, step = plan.config.trainer.test_freq, progress.step
    is_due = frequency > 0 and step > 0 and (step % frequency == 0 or is_last)
    return is_due and not plan.config.trainer.val_only and not core_means(progress.known_metrics)


class Supervisor:
    def __init__(
        self,
        plan: Plan,
        loop: Loop,
        validate: Callable[[int], Validated],
        trainers: ModelWorkers,
        saver: Saver,
        reporter: Reporter,
        console: Console,
    ) -> None:
        self._plan, self._trainer = plan, plan.config.trainer
        self._loop, self._trainers, self._saver = loop, trainers, saver
        self._reporter, self._console, self._run_validation = reporter, console, validate
        self._first_step = self._logged_step = loop.state.progress.step

    def run(self, stop: StopRequest, *, continues: bool, is_logged: bool) -> None:
        """`continues` a run in its own folder, whose metrics may already have the checkpoint's step."""
        validates_first = self._trainer.val_before_train or self._trainer.val_only
        try:
            self._loop.sync_weights()
            if continues and not is_logged:
                self._finish_resumed_step()
            elif not continues and self._plan.validation.prompts and validates_first:
                self._reporter.metrics(self._first_step, self._validate())
            while not self._loop.is_over:
                stop.begin_step()
                self._loop.train_step()
                self._validate_if_due()
                is_stopping = stop.signal_name is not None and not self._loop.is_over
                if is_stopping or self._saver.is_due(self._progress, is_last=self._loop.is_over):
                    self._save()
                self._log()
                if is_stopping:
                    stop.stop(f"Saved step {self._progress.step}", self._how_to_continue())
        except BaseException as failure:
            if not stop.has_stopped:
                # Its frames may hold a whole pass's activations.
                traceback.clear_frames(failure.__traceback__)
                self._rescue()
            raise

    @property
    def _progress(self) -> Progress:
        return self._loop.state.progress

    def _finish_resumed_step(self) -> None:
        if self._validate_if_due():
            self._saver.update_checkpoint(self._progress)
        self._log()

    def _validate(self) -> dict[str, float]:
        timings, step = Timings(), self._progress.step
        with timings.of("testing"):
            validated = self._run_validation(step)
        self._reporter.failures(step, validated.failures)
        self._reporter.validation_responses(step, validated.batch)
        return validated.metrics | timings.metrics()

    def _validate_if_due(self) -> bool:
        progress = self._progress
        if not needs_validation(self._plan, progress, is_last=self._loop.is_over):
            return False
        progress.metrics |= (metrics := self._validate())
        # Without save_freq, a best step would have no checkpoint.
        if self._trainer.save_freq > 0:
            progress.best = best_after(progress, metrics)
        return True

    def _save(self) -> None:
        timings, state = Timings(), self._loop.state
        with timings.of("save_checkpoint"):
            self._saver.save_checkpoint(state.progress, state.buffer, is_last=self._loop.is_over)
        state.progress.metrics |= timings.metrics()

    def _log(self) -> None:
        self._logged_step = self._progress.step
        self._reporter.metrics(self._progress.step, self._progress.known_metrics)

    def _rescue(self) -> None:
        """Nothing that goes wrong here may hide the failure itself."""
        step, trainer = self._progress.step, self._trainer
        is_new = step > max(self._first_step, self._saver.attempted_step)
        try:
            if is_new and (trainer.saves_checkpoints or trainer.save_final_model):
                if self._trainers.abandon_step() == self._loop.state.updates:
                    self._save()
                else:
                    self._console.warn(
                        f"Step {step} cannot be saved, as the next one had changed the weights."
                    )
        except Exception as error:
            self._console.warn(f"Step {step} could not be saved: {error}")
        try:
            if step > self._logged_step:
                self._log()
            if newest := self._saver.newest_checkpoint():
                self._console.say(f"The last checkpoint is {newest}. {self._how_to_continue()}")
        except OSError as error:
            self._console.warn(f"Step {step} could not be logged: {error}")

    def _how_to_continue(self) -> str:
        how = "" if self._trainer.resume_mode == "auto" else " with trainer.resume_mode=auto"
        return f"Run again{how} to go on."
