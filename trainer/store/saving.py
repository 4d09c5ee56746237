"""When a run saves, and what."""

import statistics
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from trainer.base.files import written_atomically
from trainer.base.metric_names import core_means
from trainer.base.secrets import find_secrets, scrub_rows
from trainer.rollout.buffer import BufferState
from trainer.setup.plan import Plan
from trainer.store import checkpoints
from trainer.store.buffer_file import write_buffer
from trainer.store.checkpoints import Best, Origin, Progress
from trainer.store.run_folder import FINAL_MODEL, config_text
from workers.interfaces import ModelWorkers
from workers.model.files.state import DESCRIPTION
from workers.model.files.tokenizer_files import save_tokenizer


def best_after(progress: Progress, metrics: Mapping[str, float]) -> Best | None:
    """A validation's score is the mean of its `val-core` means, over the data sources."""
    means = core_means(metrics).values()
    if means and (not progress.best or statistics.fmean(means) > progress.best.score):
        return Best(step=progress.step, score=statistics.fmean(means))
    return progress.best


class Saver:
    def __init__(self, plan: Plan, trainers: ModelWorkers, folder: Path, origin: Origin) -> None:
        self._plan, self._trainers, self._folder, self._origin = plan, trainers, folder, origin
        self._trainer, self._saved_at = plan.config.trainer, time.monotonic()
        # Of the latest save, whether or not it succeeded.
        self.attempted_step = 0

    def is_due(self, progress: Progress, *, is_last: bool) -> bool:
        minutes = self._trainer.save_interval_minutes
        is_time = minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes
        # With any checkpoint in the folder, a higher step limit resumes, and must do so from the last step.
        ends_resumable = is_last and bool(minutes or checkpoints.steps_in(self._folder))
        return is_time or ends_resumable or self._is_scheduled(progress, is_last)

    def save_checkpoint(self, progress: Progress, carried: BufferState, *, is_last: bool) -> None:
        self.attempted_step = progress.step
        checkpoints.write(
            self._folder,
            self._public(progress),
            self._origin,
            config_text(self._plan.config),
            partial(self._write, carried),
            is_automatic=not self._is_scheduled(progress, is_last),
        )
        checkpoints.prune(self._folder, self._trainer.max_actor_ckpt_to_keep, progress.best)
        self._saved_at = time.monotonic()

    def update_checkpoint(self, progress: Progress) -> None:
        checkpoints.update(self._folder, self._public(progress))
        checkpoints.prune(self._folder, self._trainer.max_actor_ckpt_to_keep, progress.best)

    def newest_checkpoint(self) -> Path | None:
        steps = checkpoints.steps_in(self._folder)
        return checkpoints.folder_of(self._folder, steps[-1]) if steps else None

    def save_final_model(self) -> Path:
        with written_atomically(self._folder / FINAL_MODEL) as draft:
            self._trainers.export(draft.resolve())
            save_tokenizer(self._plan.tokenizer, draft)
        return (self._folder / FINAL_MODEL).resolve()

    def _public(self, progress: Progress) -> Progress:
        """The reward names some of the metrics."""
        secrets = list(find_secrets(self._plan.config.model_dump()))
        return progress.model_copy(update={"metrics": scrub_rows(progress.metrics, secrets)})

    def _is_scheduled(self, progress: Progress, is_last: bool) -> bool:
        frequency, step = self._trainer.save_freq, progress.step
        is_best = progress.best is not None and progress.best.step == step
        return frequency > 0 and (step % frequency == 0 or is_last or is_best)

    def _write(self, carried: BufferState, checkpoint: Path) -> None:
        for role in self._origin.roles:
            self._trainers.save(role, (checkpoint / role).resolve())
        if carried.rollouts:
            write_buffer(
                checkpoint / checkpoints.BUFFER, carried, list(find_secrets(self._plan.config.model_dump()))
            )
        folder = checkpoint / checkpoints.ACTOR
        if "hf_model" in self._plan.config.actor_rollout_ref.actor.checkpoint.save_contents:
            self._trainers.export((folder / DESCRIPTION).resolve())
        save_tokenizer(self._plan.tokenizer, folder / DESCRIPTION)
