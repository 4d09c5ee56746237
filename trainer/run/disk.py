"""Whether the run folder's disk has room for what the run will save."""

import math
import os
import shutil
from pathlib import Path

from trainer.base.errors import UserError
from trainer.setup.adapters import meta_model_of
from trainer.setup.plan import Plan
from trainer.store import checkpoints
from workers.model.files.loading import load_meta_model

# A trained weight is saved with AdamW's two moments.
_COPIES = 3


def nearest_existing(folder: Path) -> Path:
    folder = folder.absolute()
    return next(path for path in (folder, *folder.parents) if os.path.lexists(path))


def check_space(plan: Plan, folder: Path, first_step: int) -> list[str]:
    """Refuse a run that could not save, and return a warning for one that would fill the disk later."""
    trainer, steps = plan.config.trainer, plan.schedule.total_steps - first_step
    if trainer.val_only:
        return []
    checkpoint, final_model = _sizes(plan)
    # A rollout server reads a copy of the weights, which stays in the folder in case it restarts.
    staged = final_model if plan.server else 0
    final_model *= trainer.save_final_model
    # A checkpoint goes only after its successor is whole.
    newest = checkpoints.newest_in(folder)
    at_once = min(steps, 1 if newest else 2) if trainer.saves_checkpoints else 0
    replaces_newest = first_step and newest and checkpoints.is_automatic(newest)
    left_at_end = 1 if at_once and not replaces_newest else 0
    needed = staged + max(at_once * checkpoint, left_at_end * checkpoint + final_model)
    free = shutil.disk_usage(nearest_existing(folder)).free
    # The run begins by removing what a kill left half written.
    free += sum(
        file.stat().st_size for draft in checkpoints.unfinished_in(folder) for file in draft.rglob("*")
    )
    sizes = f"{folder} has {_gib(free)} free, and a checkpoint takes {_gib(checkpoint)}"
    if free < needed:
        raise UserError(
            f"{sizes}. This run needs {_gib(needed)}. Set trainer.default_local_dir to a larger disk, or "
            "save less with trainer.save_interval_minutes=null, trainer.save_freq=-1 or "
            "trainer.save_final_model=false."
        )
    kept = math.ceil(steps / trainer.save_freq) if trainer.save_freq > 0 else 0
    kept = min(kept, (trainer.max_actor_ckpt_to_keep or kept) + 1)
    automatic = kept > 0 and trainer.save_interval_minutes is not None
    if free < (kept + automatic) * checkpoint + final_model + staged:
        return [f"{sizes}, so this run's {kept} will not fit. Lower trainer.max_actor_ckpt_to_keep."]
    return []


def _sizes(plan: Plan) -> tuple[int, int]:
    """The bytes of a checkpoint and of the final model."""
    settings, actor = plan.workers, plan.workers.actor
    weights = list(meta_model_of(actor).parameters())
    trained = sum(weight.numel() for weight in weights if weight.requires_grad)
    final_model = sum(weight.numel() for weight in weights) * settings.engine.dtype.itemsize
    if critic := settings.roles.get("critic"):
        body = load_meta_model(critic.path, critic.trust_remote_code, critic.overrides).base_model
        trained += sum(weight.numel() for weight in body.parameters())
    has_model = "hf_model" in plan.config.actor_rollout_ref.actor.checkpoint.save_contents
    return _COPIES * trained * settings.master_dtype.itemsize + has_model * final_model, final_model


def _gib(size: int) -> str:
    return f"{size / 2**30:.3g} GiB"
