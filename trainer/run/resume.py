"""Choose the checkpoint that a run continues from, and say how the run differs from the one that saved it."""

from collections.abc import Callable
from pathlib import Path

from trainer.base.errors import UserError
from trainer.config.keys import ACTOR, MODEL, ROLLOUT, flatten
from trainer.config.schema import Config
from trainer.rollout.buffer import Buffer, BufferState
from trainer.rollout.stats import CollectionStats
from trainer.run.changes import ROWS, Change, find_changes
from trainer.store import checkpoints, run_folder
from trainer.store.buffer_file import read_buffer
from trainer.store.checkpoints import Checkpoint, Origin, Progress
from workers.model.families import reads_images
from workers.model.files.loading import load_config

_START_ANEW = "start anew with trainer.resume_mode=disable, which archives the folder's files"
_ADAPTER_KEYS = (f"{MODEL}.lora_*", f"{MODEL}.*_modules", f"{MODEL}.freeze_vision_tower")

# What a change can invalidate: a part of the saved state, or the curves that health checks follow, named by
# the start of their metrics' names. The best step goes with the validation curve.
_BUFFER, _KL_COEF = "buffer", "kl_coef"
_VALIDATION, _ENTROPY = "val-core/", "actor/entropy"
_TRUNCATION, _GAP = "response_length/clip_ratio", "training/rollout_logprobs_diff_mean"
_SCORES = ("critic/score/", "reward/", "training/flat_group_ratio")
_ROLLOUTS = (_BUFFER, *_SCORES)
# Each row has a section, patterns for its keys, and what a change of one of them invalidates.
_INVALIDATES = [
    ("", ROWS, (*_SCORES, _TRUNCATION, _ENTROPY)),
    ("reward.", "*", (*_ROLLOUTS, _VALIDATION)),
    ("data.", "max_response_length", (*_ROLLOUTS, _VALIDATION, _TRUNCATION, _ENTROPY)),
    ("data.", "mm_*", (*_ROLLOUTS, _VALIDATION)),
    ("data.", "val_* *_key extra_keys system_prompt text_as_* apply_chat_template_kwargs*", (_VALIDATION,)),
    ("data.", "max_prompt_length truncation filter_overlong_prompts", (_VALIDATION,)),
    ("data.", "train_batch_size", (_ENTROPY,)),
    (f"{MODEL}.", "custom_chat_template", (_VALIDATION,)),
    (f"{MODEL}.", "override_config", (*_ROLLOUTS, _VALIDATION, _ENTROPY)),
    (f"{ACTOR}.", "loss_agg_mode loss_scale_factor", (_ENTROPY,)),
    (f"{ACTOR}.", "fsdp_config.dtype", (_GAP,)),
    (f"{ROLLOUT}.", "n", (*_ROLLOUTS, _ENTROPY)),
    (f"{ROLLOUT}.", "temperature top_p top_k min_p", (*_ROLLOUTS, _ENTROPY, _GAP)),
    (f"{ROLLOUT}.", "ignore_eos stop stop_token_ids", (*_ROLLOUTS, _VALIDATION, _TRUNCATION, _ENTROPY)),
    (f"{ROLLOUT}.", "agent.* multi_turn.*", (*_ROLLOUTS, _VALIDATION, _TRUNCATION, _ENTROPY)),
    (f"{ROLLOUT}.", "partial_rollout", (*_ROLLOUTS, _GAP)),
    (f"{ROLLOUT}.", "name dtype server_url max_staleness scheduling", (_GAP,)),
    (f"{ROLLOUT}.", "val_kwargs.*", (_VALIDATION,)),
    ("", "actor_rollout_ref.hybrid_engine", (_GAP,)),
    ("algorithm.", "adv_estimator*", _ROLLOUTS),
    ("algorithm.filter_groups.", "enable metric path name kwargs*", _ROLLOUTS),
    ("distillation.", "enabled teacher_key *.key *.model_path", (_VALIDATION,)),
    ("distillation.distillation_loss.", "loss_mode topk log_prob_min_clamp use_task_rewards", (_VALIDATION,)),
    ("algorithm.kl_ctrl.", "kl_coef type", (_KL_COEF,)),
]


def find_checkpoint(
    config: Config, read: Callable[[Path, str], Checkpoint] = checkpoints.read
) -> Checkpoint | None:
    trainer = config.trainer
    if trainer.resume_mode == "disable":
        return None
    if trainer.resume_mode == "resume_path":
        assert trainer.resume_from_path is not None
        return read(Path(trainer.resume_from_path).expanduser(), "Check trainer.resume_from_path.")

    run = Path(trainer.default_local_dir).expanduser()
    steps, pointer = checkpoints.steps_in(run), run / checkpoints.LATEST
    if not steps and (run / run_folder.FINISHED).exists():
        # Its checkpoints may have been deleted since, to free the disk.
        return None
    if pointer.exists():
        text = pointer.read_text(errors="replace").strip()
        if not text.isdecimal():
            raise UserError(
                f"{pointer} does not hold a step. Write one of {steps} into it, or {_START_ANEW}."
            )
        step = int(text)
    elif steps:
        # The run was killed between its first checkpoint and that file.
        step = steps[-1]
    else:
        return None
    remedy = f"Restore it, or {_START_ANEW}."
    if others := [other for other in steps if other != step]:
        remedy = f"To go on from step {others[-1]}, write that number into {pointer}."
    return read(checkpoints.folder_of(run, step), remedy)


def _invalidated_by(changes: list[Change]) -> set[str]:
    return {
        name
        for section, keys, names in _INVALIDATES
        if any(change.touches(section + key) for change in changes for key in keys.split())
        for name in names
    }


def changed_metrics(checkpoint: Checkpoint, origin: Origin, config: Config) -> list[str]:
    """Return the starts of the names of the metrics that will not compare with the saved run's."""
    changes = find_changes(checkpoint.config, checkpoint.origin, config, origin)
    return sorted(_invalidated_by(changes) - {_BUFFER, _KL_COEF})


def progress_to_continue(
    checkpoint: Checkpoint, origin: Origin, config: Config
) -> tuple[Progress, BufferState, list[str]]:
    """Return the saved state without what the changed settings invalidate, and warnings that say so."""
    changes = find_changes(checkpoint.config, checkpoint.origin, config, origin)
    _require_same_models(checkpoint, origin, config, changes)
    progress, invalidated = checkpoint.progress.model_copy(deep=True), _invalidated_by(changes)
    warnings = [f"Changed since the checkpoint, and applied: {c}" for c in changes if c.key != ROWS]
    if origin.critic and not checkpoint.origin.critic:
        warnings.append("The checkpoint has no critic, so a new one begins.")
    if _KL_COEF in invalidated:
        progress.kl_coef = None
    buffer = read_buffer(checkpoint.folder / checkpoints.BUFFER, config.data.max_response_length)
    if buffer.rollouts and _BUFFER in invalidated:
        discarded = Buffer.restart(buffer.rollouts)
        buffer.stats = CollectionStats(discarded=discarded, started=buffer.stats.started)
        warnings.append(
            f"The {discarded} responses in the buffer are sampled anew, under the changed settings."
        )
    if origin.prompts != checkpoint.origin.prompts and not config.trainer.val_only:
        progress.epoch, progress.position, buffer = progress.epoch + 1, 0, BufferState()
        warnings.append(
            "The training prompts are not those of the saved run, so a new epoch begins, with an empty "
            "buffer."
        )
    run = Path(config.trainer.default_local_dir).expanduser()
    if not checkpoint.is_in(run):
        progress.best = None
    if progress.best and (_VALIDATION in invalidated or progress.best.step not in checkpoints.steps_in(run)):
        why = "validation has changed" if _VALIDATION in invalidated else "its checkpoint is gone"
        warnings.append(f"Step {progress.best.step} no longer counts as the best, as {why}.")
        progress.best = None
    return progress, buffer, warnings


def _require_same_models(
    checkpoint: Checkpoint, origin: Origin, config: Config, changes: list[Change]
) -> None:
    if origin.model != checkpoint.origin.model:
        raise UserError(
            f"The run in {checkpoint.folder} started from {flatten(checkpoint.config)[f'{MODEL}.path']}, and "
            f"{MODEL}.path={config.actor_rollout_ref.model.path} has other weights. Give that run's model, "
            f"use another trainer.default_local_dir, or {_START_ANEW}."
        )
    model = config.actor_rollout_ref.model
    named = "; ".join(str(change) for change in changes if change.touches(*_ADAPTER_KEYS))
    # The same keys make the same new adapter, although a stored one may reach into an unused tower.
    is_same_new = origin.adapter and checkpoint.origin.adapter and not (named or model.lora_adapter_path)
    if origin.adapter != checkpoint.origin.adapter and not is_same_new:
        raise UserError(
            f"The run in {checkpoint.folder} had other LoRA settings or started from another adapter "
            f"({named or 'its files have changed'}). Give that run's, use another trainer.default_local_dir, "
            f"or {_START_ANEW}."
        )
    frozen = [change for change in changes if change.touches(f"{MODEL}.freeze_vision_tower")]
    if frozen and reads_images(load_config(model.path, model.trust_remote_code)):
        # One way the optimizer lacks its state, and the other the reference would read a trained tower.
        raise UserError(
            f"The run in {checkpoint.folder} cannot change what trains ({frozen[0]}). Keep that key, or "
            "export the checkpoint and start a new run from it."
        )
    if origin.critic and checkpoint.origin.critic not in ("", origin.critic):
        raise UserError(
            f"The critic in {checkpoint.folder} started from other weights than this run's "
            f"critic.model.path. Give that run's, use another trainer.default_local_dir, or {_START_ANEW}."
        )
