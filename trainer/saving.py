"""When a run saves, and what."""

import statistics
from collections.abc import Mapping
from pathlib import Path

from trainer import checkpoints
from trainer.checkpoints import Best, Origin, Progress
from trainer.files import written_aside
from trainer.plan import Plan
from trainer.run_folder import FINAL_MODEL, config_text
from workers.placement.interface import Workers
from workers.state import DESCRIPTION


def best_after(progress: Progress, metrics: Mapping[str, float]) -> Best | None:
    """A validation's score is the mean of its `val-core` means, over the data sources."""
    means = [value for name, value in metrics.items() if name.startswith("val-core/") and "/mean@" in name]
    if means and (not progress.best or statistics.fmean(means) > progress.best.score):
        return Best(step=progress.step, score=statistics.fmean(means))
    return progress.best


class Saver:
    def __init__(self, plan: Plan, worker: Workers, folder: Path, origin: Origin) -> None:
        self._plan, self._worker, self._folder, self._origin = plan, worker, folder, origin

    def is_due(self, progress: Progress) -> bool:
        frequency, step = self._plan.config.trainer.save_freq, progress.step
        is_best = progress.best is not None and progress.best.step == step
        return frequency > 0 and (step % frequency == 0 or step == self._plan.schedule.total_steps or is_best)

    def save_checkpoint(self, progress: Progress) -> None:
        config = self._plan.config
        checkpoints.write(self._folder, progress, self._origin, config_text(config), self._save_actor)
        checkpoints.prune(self._folder, config.trainer.max_actor_ckpt_to_keep, progress.best)

    def save_final_model(self) -> Path:
        with written_aside(self._folder / FINAL_MODEL) as draft:
            self._worker.save_pretrained(draft.resolve())
            self._plan.tokenizer.save_pretrained(draft)
        return (self._folder / FINAL_MODEL).resolve()

    def _save_actor(self, folder: Path) -> None:
        self._worker.save_checkpoint(folder.resolve())
        if "hf_model" in self._plan.config.actor_rollout_ref.actor.checkpoint.save_contents:
            self._worker.save_pretrained((folder / DESCRIPTION).resolve())
        self._plan.tokenizer.save_pretrained(folder / DESCRIPTION)
