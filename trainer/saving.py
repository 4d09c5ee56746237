"""When a run saves, and what."""

import json
import statistics
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from trainer import checkpoints
from trainer.checkpoints import Best, Origin, Progress
from trainer.collection import Carried
from trainer.config.secrets import find_secrets, scrub
from trainer.files import written_aside
from trainer.metric_names import core_means
from trainer.plan import Plan
from trainer.run_folder import FINAL_MODEL, config_text
from workers.placement.interface import Trainers
from workers.state import DESCRIPTION
from workers.tokenizer_files import save_tokenizer


def best_after(progress: Progress, metrics: Mapping[str, float]) -> Best | None:
    """A validation's score is the mean of its `val-core` means, over the data sources."""
    means = core_means(metrics).values()
    if means and (not progress.best or statistics.fmean(means) > progress.best.score):
        return Best(step=progress.step, score=statistics.fmean(means))
    return progress.best


class Saver:
    def __init__(self, plan: Plan, trainers: Trainers, folder: Path, origin: Origin) -> None:
        self._plan, self._trainers, self._folder, self._origin = plan, trainers, folder, origin

    def is_due(self, progress: Progress, *, is_last: bool) -> bool:
        frequency, step = self._plan.config.trainer.save_freq, progress.step
        is_best = progress.best is not None and progress.best.step == step
        return frequency > 0 and (step % frequency == 0 or is_last or is_best)

    def save_checkpoint(self, progress: Progress, carried: Carried) -> None:
        config = self._plan.config
        checkpoints.write(
            self._folder, progress, self._origin, config_text(config), partial(self._write, carried)
        )
        checkpoints.prune(self._folder, config.trainer.max_actor_ckpt_to_keep, progress.best)

    def save_final_model(self) -> Path:
        with written_aside(self._folder / FINAL_MODEL) as draft:
            self._trainers.save_pretrained(draft.resolve())
            save_tokenizer(self._plan.tokenizer, draft)
        return (self._folder / FINAL_MODEL).resolve()

    def _write(self, carried: Carried, checkpoint: Path) -> None:
        for role in self._origin.roles:
            self._trainers.save_checkpoint(role, (checkpoint / role).resolve())
        if carried.draws:
            fields, secrets = carried.model_dump(), list(find_secrets(self._plan.config.model_dump()))
            for failure in fields["tally"]["failures"]:
                failure["message"] = scrub(failure["message"], secrets)
            (checkpoint / checkpoints.BUFFER).write_text(json.dumps(fields), encoding="utf-8")
        folder = checkpoint / checkpoints.ACTOR
        if "hf_model" in self._plan.config.actor_rollout_ref.actor.checkpoint.save_contents:
            self._trainers.save_pretrained((folder / DESCRIPTION).resolve())
        save_tokenizer(self._plan.tokenizer, folder / DESCRIPTION)
