"""When a run saves, and what."""

import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from trainer.base.files import written_atomically
from trainer.base.secrets import find_secrets, scrub_rows
from trainer.config.keys import ACTOR, flatten
from trainer.config.schema import Trainer
from trainer.rollout.buffer import BufferState
from trainer.store import checkpoints
from trainer.store.buffer_file import write_buffer
from trainer.store.checkpoints import Origin, Progress
from trainer.store.run_folder import FINAL_MODEL, config_text
from workers.interfaces import ModelWorkers
from workers.model.files.state import DESCRIPTION
from workers.model.files.tokenizer_files import save_tokenizer


@dataclass
class Saver:
    trainer: Trainer
    # The tree of values that each checkpoint records.
    config: dict[str, Any]
    workers: ModelWorkers
    tokenizer: PreTrainedTokenizerBase
    folder: Path
    origin: Origin
    # Of the latest save, whether or not it succeeded.
    attempted_step: int = 0

    def __post_init__(self) -> None:
        self._saved_at, self._secrets = time.monotonic(), list(find_secrets(self.config))
        self._config_text = config_text(self.config)

    def is_due(self, progress: Progress, *, is_last: bool) -> bool:
        minutes = self.trainer.save_interval_minutes
        is_time = minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes
        # With any checkpoint in the folder, a higher step limit resumes, and must do so from the last step.
        ends_resumable = is_last and bool(minutes or checkpoints.steps_in(self.folder))
        return is_time or ends_resumable or self._is_scheduled(progress, is_last)

    def save_checkpoint(self, progress: Progress, buffer: BufferState, *, is_last: bool) -> None:
        self.attempted_step = progress.step
        public, write = self._public(progress), partial(self._write, buffer)
        is_automatic = not self._is_scheduled(progress, is_last)
        checkpoints.write(
            self.folder, public, self.origin, self._config_text, write, is_automatic=is_automatic
        )
        checkpoints.prune(self.folder, self.trainer.max_actor_ckpt_to_keep, progress.best)
        self._saved_at = time.monotonic()

    def update_checkpoint(self, progress: Progress) -> None:
        checkpoints.update(self.folder, self._public(progress))
        checkpoints.prune(self.folder, self.trainer.max_actor_ckpt_to_keep, progress.best)

    def save_final_model(self) -> Path:
        with written_atomically(self.folder / FINAL_MODEL) as draft:
            self.workers.export(draft.resolve())
            save_tokenizer(self.tokenizer, draft)
        return (self.folder / FINAL_MODEL).resolve()

    def _public(self, progress: Progress) -> Progress:
        """Remove secrets from the metrics' names, some of which come from the reward."""
        return progress.model_copy(update={"metrics": scrub_rows(progress.metrics, self._secrets)})

    def _is_scheduled(self, progress: Progress, is_last: bool) -> bool:
        frequency, step = self.trainer.save_freq, progress.step
        is_best = progress.best is not None and progress.best.step == step
        return frequency > 0 and (step % frequency == 0 or is_last or is_best)

    def _write(self, buffer: BufferState, checkpoint: Path) -> None:
        for role in self.origin.roles:
            self.workers.save(role, (checkpoint / role).resolve())
        if buffer.rollouts:
            write_buffer(checkpoint / checkpoints.BUFFER, buffer, self._secrets)
        folder = checkpoint / checkpoints.ACTOR
        if "hf_model" in flatten(self.config)[f"{ACTOR}.checkpoint.save_contents"]:
            self.workers.export((folder / DESCRIPTION).resolve())
        save_tokenizer(self.tokenizer, folder / DESCRIPTION)
