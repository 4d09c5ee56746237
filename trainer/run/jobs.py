"""Keep jobs apart: an unnamed job gets a separate folder, and a folder is refused to another job."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from data_prep.sources.parts import local_files
from trainer.base.errors import UserError
from trainer.base.secrets import redact
from trainer.config.keys import MODEL, ROLLOUT, Flat, defaults, is_under, nest
from trainer.config.schema import Config
from trainer.run.changes import (
    REWARD_PLACEMENT,
    ROWS,
    Change,
    by_key,
    code_digests,
    find_changes,
    sample_digest,
    weights_digest,
)
from trainer.store import checkpoints, run_folder
from trainer.store.checkpoints import Checkpoint, Inputs

_LIMITS = ("trainer.total_training_steps", "trainer.total_epochs")
# Where and how a job runs. The same job may differ in these, as after a lack of memory or on other nodes.
_PLACEMENT = re.compile(
    r"eval\.|ray_kwargs\.|data\.cache_dir"
    r"|trainer\.(project_name|experiment_name|default_local_dir|resume_|device|n_gpus_per_node|nnodes"
    r"|gpu_memory_gib|peak_tflops|overlap_stages|save_final_model|save_interval_minutes|max_restarts)"
    rf"|{ROLLOUT}\.(nnodes|n_gpus_per_node|server_url|max_server_outage|max_num_|free_cache_engine)"
    r"|.*(timeout|_per_gpu|_offload|offload_policy|fsdp_size|reshard_after_forward|parallel_size|ep_size"
    r"|defer_gradient_reduce"
    r"|gpu_memory_utilization|gradient_checkpointing|loss_chunk_size|use_torch_compile|bucket_megabytes)$"
)
# What a job measures and writes, which leaves its weights as they are.
_OUTPUTS = re.compile(
    rf"data\.val_(?!fraction)|{ROLLOUT}\.val_kwargs\.|.*\.save_contents"
    r"|trainer\.(val_|test_freq|log|save_freq|max_actor_ckpt_to_keep|rollout_data_dir|validation_data_dir)"
)
# A change of one of these makes another job, which must not continue this one's weights unasked.
_IDENTITY = (ROWS, "reward.*", "algorithm.adv_estimator", "algorithm.adv_estimator_path")
_AUTOMATIC_NAME = re.compile(r"(run-[0-9a-f]{8})-[0-9a-f]{6}")


def automatic_name(config: Config, swept_keys: set[str], *, is_requeued: bool) -> str:
    """Name a job after what decides its weights: a digest of the settings, then one of the files' content.

    Defaults are left out, so that a version with a new key finds the same folder.
    """

    def decides(key: str) -> bool:
        is_swept = any(is_under(swept, key) or is_under(key, swept) for swept in swept_keys)
        return not (is_swept or key in _LIMITS or _is_placement(key) or _OUTPUTS.match(key))

    def values(tree: dict[str, Any]) -> Flat:
        return {key: None if value == [] else value for key, value in by_key(tree).items()}

    default_values = values(nest(dict(defaults())))
    settings = {
        key: value
        for key, value in values(redact(config.model_dump())).items()
        if decides(key) and value != default_values.get(key)
    }
    files = {key: digest for key, digest in code_digests(config).items() if decides(key)}
    if decides("data.train_files"):
        # An edit that this misses is refused in the folder, by its prompts.
        files["rows"] = sample_digest(local_files(config.data.train_files))
    if decides(f"{MODEL}.path"):
        files["model"] = weights_digest(config.actor_rollout_ref.model.path)
    # A job's subfolder has only the last word of each swept key.
    settings["swept"] = sorted(swept_keys)
    stem = f"run-{_digest(settings)[:8]}"
    parent = Path(config.trainer.default_local_dir).expanduser().parent
    folder = parent / f"{stem}-{_digest(files)[:6]}"
    if start := config.trainer.resume_from_path:
        checkpoint = Path(start).expanduser().resolve()
        if not checkpoint.is_relative_to(folder.resolve()):
            return f"{stem}-{_digest([files, checkpoint])[:6]}"
    if is_requeued and not folder.exists() and (earlier := _with_settings(parent, stem)):
        # An edit while it waited must not make a requeued job start again unnoticed.
        return earlier[-1].name
    return folder.name


def _with_settings(parent: Path, stem: str) -> list[Path]:
    """The folders of unnamed jobs that differ only in their files, oldest first."""
    return sorted(parent.glob(f"{stem}-*"), key=lambda folder: folder.stat().st_mtime)


def unused_results(config: Config) -> list[str]:
    """Warnings for a job without a checkpoint, whose user may take it to go on from earlier training."""
    trainer, model = config.trainer, config.actor_rollout_ref.model.path
    folder = Path(trainer.default_local_dir).expanduser()
    if trainer.resume_mode != "auto":
        return []
    final_model, name = folder / run_folder.FINAL_MODEL, _AUTOMATIC_NAME.fullmatch(folder.name)
    if (
        trainer.val_only
        and final_model.exists()
        and final_model.resolve() != Path(model).expanduser().resolve()
    ):
        return [
            f"This validates {model}, as {folder} has no checkpoint. For that run's result, set "
            f"{MODEL}.path={final_model}."
        ]
    if trainer.val_only and name and any(map(checkpoints.steps_in, folder.parent.glob("run-*"))):
        return [
            f"This validates {model}, as no run with these settings has a checkpoint. For another run's, "
            f"set trainer.experiment_name to the name of its folder in {folder.parent}."
        ]
    for other in reversed(_with_settings(folder.parent, name[1]) if name else []):
        if (newest := checkpoints.newest_in(other)) and not (other / run_folder.FINISHED).exists():
            return [
                f"This job starts anew, as its rows, reward or model differ from those of the unfinished run "
                f"in {other}. To continue that one's weights, set trainer.resume_mode=resume_path "
                f"trainer.resume_from_path={newest}"
            ]
    return []


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def _is_placement(key: str) -> bool:
    return bool(_PLACEMENT.match(key) or REWARD_PLACEMENT.match(key))


def require_models_survive(config: Config) -> None:
    """Refuse a run that loads a model from among the results that it would replace."""
    folder, policy = run_folder.output_folder(config.trainer), config.actor_rollout_ref.model
    results = [checkpoints.folder_of(folder.resolve(), step) for step in checkpoints.steps_in(folder)]
    results.append(folder.resolve() / run_folder.FINAL_MODEL)
    models = [policy.path, policy.lora_adapter_path, config.critic.model.path]
    models += [source.reward_model.model_path for source in config.reward.by_section.values()]
    for model in filter(None, models):
        if any(map(Path(model).expanduser().resolve().is_relative_to, results)):
            raise UserError(
                f"The model {model} is the result of the run in {folder}, which this run would replace. "
                "Give this run another trainer.experiment_name or trainer.default_local_dir."
            )


def has_finished(
    config: Config, inputs: Inputs, last_step: int, checkpoint: Checkpoint | None, *, in_sweep: bool
) -> bool:
    """Whether this job has done all its work in its folder. It is refused if another job's work is there."""
    trainer, folder = config.trainer, run_folder.output_folder(config.trainer)
    earlier = run_folder.read_job(folder) or (checkpoint and (checkpoint.config, checkpoint.origin))
    if trainer.resume_mode != "auto" or not earlier:
        return False
    saved, saved_inputs = earlier
    if checkpoint and not saved_inputs.prompts:
        saved_inputs = checkpoint.origin
    changes = find_changes(saved, saved_inputs, config, inputs)
    settings = [change for change in changes if not _is_placement(change.key)]
    is_finished = (folder / run_folder.FINISHED).exists()
    if trainer.val_only:
        return in_sweep and is_finished and not settings
    steps = checkpoints.steps_in(folder)
    reached = max([0, *run_folder.logged_steps(folder), *steps])
    if saved["trainer"].get("val_only") and not steps:
        return False

    if reached and (others := [change for change in changes if change.touches(*_IDENTITY)]):
        raise _refusal(f"{folder} holds a run with other rows, reward or estimator", others, checkpoint)
    # A run with save_freq has saved its last step. An earlier checkpoint is a step to go back to.
    newest = reached if saved["trainer"].get("save_freq", 0) > 0 else max(steps, default=0)
    goes_back = checkpoint is not None and checkpoint.progress.step < newest
    is_extended = checkpoint and last_step > reached and any(change.key in _LIMITS for change in changes)
    if not is_finished or goes_back or is_extended:
        return False
    if settings:
        raise _refusal(f"The run in {folder} has finished, with other settings", settings, checkpoint)
    return not run_folder.lacks_final_model(folder, trainer)


def _refusal(problem: str, changes: list[Change], checkpoint: Checkpoint | None) -> UserError:
    named = [str(change)[:150] for change in changes[:3]]
    named += [f"{len(changes) - 3} more"] if len(changes) > 3 else []
    remedies = [
        "to keep both, set a new trainer.experiment_name or trainer.default_local_dir",
        "to start anew and move that run to earlier_runs/, set trainer.resume_mode=disable",
    ]
    if checkpoint:
        remedies.append(
            "to continue its weights on purpose, set trainer.resume_mode=resume_path "
            f"trainer.resume_from_path={checkpoint.folder}"
        )
    return UserError("\n  ".join([f"{problem} ({'; '.join(named)}). Nothing was changed:", *remedies]))
