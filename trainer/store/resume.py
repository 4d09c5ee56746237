"""Choose the checkpoint that a run continues from, and say how the run differs from the one that saved it."""

from collections.abc import Callable
from pathlib import Path

from trainer.base.errors import UserError
from trainer.config.keys import ACTOR, MODEL, ROLLOUT, flatten
from trainer.config.schema import Config
from trainer.rollout.buffer import Buffer, BufferState, CollectionStats
from trainer.store import checkpoints, run_folder
from trainer.store.buffer_file import read_buffer
from trainer.store.changes import ROWS, Change, find_changes
from trainer.store.checkpoints import Checkpoint, Origin, Progress
from workers.model.families import reads_images
from workers.model.files.loading import load_config

_START_ANEW = "start anew with trainer.resume_mode=disable, which sets the folder's files aside"
_DECIDE_ADAPTER = (
    f"{MODEL}.lora_",
    f"{MODEL}.target_modules",
    f"{MODEL}.exclude_modules",
    f"{MODEL}.freeze_vision_tower",
)
_DECIDE_BUFFER = (
    *(
        f"{ROLLOUT}.{name}:"
        for name in (
            "n",
            "temperature",
            "top_p",
            "top_k",
            "min_p",
            "ignore_eos",
            "stop",
            "stop_token_ids",
            "partial_rollout",
        )
    ),
    *(f"algorithm.filter_groups.{name}" for name in ("enable", "metric", "path", "name", "kwargs")),
    *("reward.", "data.max_response_length", "data.mm_", "algorithm.adv_estimator"),
)
_DECIDE_VALIDATION = (
    *("reward.", "data.val_", "data.mm_", "data.max_", "data.apply_chat_template_kwargs"),
    *(
        "data.prompt_key",
        "data.image_key",
        "data.tools_key",
        "data.system_prompt",
        "data.ground_truth_key",
        "data.extra_keys",
        "data.truncation",
        "data.filter_overlong_prompts:",
    ),
    *(f"{ROLLOUT}.val_kwargs.", f"{ROLLOUT}.ignore_eos", f"{ROLLOUT}.stop", f"{MODEL}.custom_chat_template"),
)
_ROWS = f"{ROWS}:"
_DECIDE_LENGTHS = (_ROWS, "data.max_response_length", f"{ROLLOUT}.ignore_eos", f"{ROLLOUT}.stop")
# The metrics that warnings follow over steps, by the start of their names, and what makes them incomparable.
_DECIDE_METRICS = {
    ("critic/score/", "reward/", "training/flat_group_ratio"): (_ROWS, *_DECIDE_BUFFER),
    ("val-core/",): _DECIDE_VALIDATION,
    ("response_length/clip_ratio",): _DECIDE_LENGTHS,
    ("actor/entropy",): (
        *_DECIDE_LENGTHS,
        *(f"{ACTOR}.loss_agg_mode", f"{ACTOR}.loss_scale_factor", "data.train_batch_size"),
        *(f"{ROLLOUT}.{name}:" for name in ("n", "temperature", "top_p", "top_k", "min_p")),
    ),
    ("training/rollout_logprobs_diff_mean",): (
        *(
            f"{ROLLOUT}.{name}:"
            for name in ("name", "dtype", "temperature", "top_p", "top_k", "min_p", "server_url")
        ),
        *(f"{ROLLOUT}.partial_rollout", f"{ROLLOUT}.max_staleness", f"{ACTOR}.fsdp_config.dtype"),
        *("actor_rollout_ref.hybrid_engine", "trainer.overlap_stages"),
    ),
}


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


def _any_decides(changes: list[Change], prefixes: tuple[str, ...]) -> bool:
    return any(change.touches(*prefixes) for change in changes)


def changed_metrics(checkpoint: Checkpoint, origin: Origin, config: Config) -> list[str]:
    """The starts of the names of metrics that will not compare with the saved run's."""
    changes = find_changes(checkpoint.config, checkpoint.origin, config, origin)
    return [name for names, keys in _DECIDE_METRICS.items() if _any_decides(changes, keys) for name in names]


def progress_to_continue(
    checkpoint: Checkpoint, origin: Origin, config: Config
) -> tuple[Progress, BufferState, list[str]]:
    """Where to go on, and what the user should know about it."""
    if origin.model != checkpoint.origin.model:
        raise UserError(
            f"The run in {checkpoint.folder} started from {flatten(checkpoint.config)[f'{MODEL}.path']}, and "
            f"{MODEL}.path={config.actor_rollout_ref.model.path} has other weights. Give that run's model, "
            f"use another trainer.default_local_dir, or {_START_ANEW}."
        )
    changes = find_changes(checkpoint.config, checkpoint.origin, config, origin)
    if origin.adapter != checkpoint.origin.adapter:
        named = "; ".join(str(change) for change in changes if change.touches(*_DECIDE_ADAPTER))
        raise UserError(
            f"The run in {checkpoint.folder} had other LoRA settings or started from another adapter "
            f"({named or 'its files have changed'}). Give that run's, use another trainer.default_local_dir, "
            f"or {_START_ANEW}."
        )
    frozen = [change for change in changes if change.touches(f"{MODEL}.freeze_vision_tower:")]
    model = config.actor_rollout_ref.model
    if frozen and reads_images(load_config(model.path, model.trust_remote_code)):
        # One way the optimizer lacks its state, and the other the reference would read a trained tower.
        raise UserError(
            f"The run in {checkpoint.folder} cannot change what trains ({frozen[0]}). Keep that key, or "
            "export the checkpoint and start a new run from it."
        )
    progress = checkpoint.progress.model_copy(deep=True)
    notes = [
        f"Changed since the checkpoint, and applied: {change}" for change in changes if change.key != ROWS
    ]
    if origin.critic and not checkpoint.origin.critic:
        notes.append("The checkpoint has no critic, so a new one begins.")
    elif origin.critic and origin.critic != checkpoint.origin.critic:
        raise UserError(
            f"The critic in {checkpoint.folder} started from other weights than this run's "
            f"critic.model.path. Give that run's, use another trainer.default_local_dir, or {_START_ANEW}."
        )
    if _any_decides(changes, ("algorithm.kl_ctrl.kl_coef:", "algorithm.kl_ctrl.type:")):
        progress.kl_coef = None
    carried = read_buffer(checkpoint.folder / checkpoints.BUFFER, config.data.max_response_length)
    if carried.rollouts and _any_decides(changes, _DECIDE_BUFFER):
        carried.stats = CollectionStats(
            discarded=Buffer.restart(carried.rollouts), started=carried.stats.started
        )
        notes.append(
            f"The {carried.stats.discarded} responses in the buffer are sampled anew, under the changed "
            "settings."
        )
    if origin.prompts != checkpoint.origin.prompts and not config.trainer.val_only:
        progress.epoch, progress.position = progress.epoch + 1, 0
        carried = BufferState()
        notes.append(
            "The training prompts are not those of the saved run, so a new epoch begins, with an empty "
            "buffer."
        )
    run = Path(config.trainer.default_local_dir).expanduser()
    if checkpoint.folder.resolve().parent != run.resolve():
        progress.best = None
    rescored = _any_decides(changes, _DECIDE_VALIDATION)
    if progress.best and (rescored or progress.best.step not in checkpoints.steps_in(run)):
        why = "validation has changed" if rescored else "its checkpoint is gone"
        notes.append(f"Step {progress.best.step} no longer counts as the best, as {why}.")
        progress.best = None
    return progress, carried, notes
