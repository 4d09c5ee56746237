"""What a run would find in its folder, and do there. Nothing is written."""

import os
from collections.abc import Iterator
from functools import partial

from trainer.check.findings import Findings
from trainer.config.keys import MODEL, flatten
from trainer.config.schema import Config
from trainer.run import disk, jobs, resume, training
from trainer.run.changes import code_digests, inputs_of
from trainer.setup.adapters import adapted_meta_model
from trainer.setup.machine import from_anywhere
from trainer.setup.plan import Planner
from trainer.setup.worker_settings import critic_model
from trainer.store import checkpoints, run_folder
from trainer.store.checkpoints import Checkpoint, Origin
from workers.model import lora

_ADAPTER = f"{MODEL}.lora_adapter_path"


def check_places(config: Config, findings: Findings) -> None:
    for key, folder in run_folder.written_folders(config.trainer).items():
        existing = disk.nearest_existing(folder)
        if not existing.is_dir():
            findings.add(
                f"Cannot make the folder {folder}, as {existing} is no folder. Set {key} to another."
            )
        elif not os.access(existing, os.W_OK | os.X_OK):
            findings.add(f"Cannot write to {folder}, as {existing} is not writable. Set {key} to another.")
        elif run_folder.is_claimed(folder):
            findings.add(run_folder.in_use(key, folder))
    with findings.catching():
        jobs.require_models_survive(config)


def check_resuming(planner: Planner, findings: Findings, *, in_sweep: bool) -> None:
    config, say = planner.config, findings.console.say
    folder = run_folder.output_folder(config.trainer)
    checkpoint = resume.find_checkpoint(config, partial(checkpoints.read, checksums=False))
    findings.section("Start", {})
    if checkpoint:
        origin = _origin(planner, checkpoint, findings)
        progress, _, warnings = resume.progress_to_continue(checkpoint, origin, config)
        findings.warnings += warnings
        findings.unchecked.append("The checksums of the checkpoint's files. Their sizes are right.")
    rows = planner.optional("training")
    # From a sample of the rows, the number of steps is only an estimate.
    knows_last_step = config.trainer.total_training_steps or (
        rows and (not rows.is_sample or rows.max_length <= config.data.max_prompt_length)
    )
    prompts = _fingerprint(planner, "training")
    if rows and rows.is_sample and (checkpoint or (folder / run_folder.CONFIG).exists()):
        findings.unchecked += [
            "Whether the training rows are the earlier run's, as only a sample was tokenised. Start takes "
            "them to be. With others, the run is refused.",
            "Whether the run has already finished, which it has only with the same rows.",
        ]
    if plan := planner.optional("plan"):
        inputs = inputs_of(config, plan.reward, prompts, _fingerprint(planner, "validation"))
        if jobs.has_finished(config, inputs, plan.schedule.total_steps, checkpoint, in_sweep=in_sweep):
            say(f"  {training.nothing_to_do(folder)}")
            return
        if knows_last_step:
            training.require_within_schedule(plan, checkpoint)
        findings.warnings += disk.check_space(plan, folder, checkpoint.progress.step if checkpoint else 0)
    if not checkpoint:
        findings.warnings += jobs.unused_results(config)
    if checkpoint:
        say(f"  The run would resume after step {progress.step}, from {checkpoint.folder}.")
    elif (folder / run_folder.METRICS).exists() or checkpoints.steps_in(folder):
        say(f"  The run would start anew, and archive the files of an earlier one in {folder}.")
    else:
        say(f"  The run would start anew in {folder}.")


def _fingerprint(planner: Planner, name: str) -> str:
    """Empty, and so unknown, from a sample of the rows."""
    rows = planner.optional(name)
    return rows.fingerprint if rows and not rows.is_sample else ""


def _other_starts(planner: Planner, checkpoint: Checkpoint) -> Iterator[str]:
    saved, config = flatten(checkpoint.config), planner.config
    model, policy = config.actor_rollout_ref.model, saved[f"{MODEL}.path"]
    paths = {f"{MODEL}.path": (policy, model.path)}
    if model.lora_adapter_path and saved.get(_ADAPTER):
        paths[_ADAPTER] = (saved[_ADAPTER], model.lora_adapter_path)
    critic = saved.get("critic.model.path")
    if planner.has_critic and checkpoint.origin.critic and (critic or config.critic.model.path):
        paths["critic.model.path"] = (critic or policy, critic_model(config)[0])
    for key, (earlier, now) in paths.items():
        if from_anywhere(earlier) != from_anywhere(now):
            yield (
                f"The checkpoint's run started from {earlier}. Unless {key}={now} has the same weights, this "
                "run will be refused."
            )


def _origin(planner: Planner, checkpoint: Checkpoint, findings: Findings) -> Origin:
    """A fingerprint that takes weights, or all rows' tokens, is taken to be the saved one."""
    saved, model = checkpoint.origin, planner.config.actor_rollout_ref.model
    findings.warnings += _other_starts(planner, checkpoint)
    adapter = ""
    if planner.lora and planner.lora.start:
        adapter = saved.adapter if flatten(checkpoint.config).get(_ADAPTER) else "another"
    elif planner.lora:
        meta_model = adapted_meta_model(
            model.path, model.trust_remote_code, planner.lora, model.override_config
        )
        adapter = lora.describe_adapter(meta_model, planner.lora)
    return Origin(
        model=saved.model,
        adapter=adapter,
        critic=(saved.critic or "new") if planner.has_critic else "",
        prompts=_fingerprint(planner, "training") or saved.prompts,
        validation=_fingerprint(planner, "validation"),
        code=code_digests(planner.config),
    )
