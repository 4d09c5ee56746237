"""One run from start to end: plan, claim the folder, load or resume, loop, save."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile

import torch
import transformers
from tqdm import tqdm

from trainer import checkpoints, resume, run_folder, trackers
from trainer.checkpoints import Checkpoint, Origin, Progress
from trainer.collection import Carried
from trainer.config.keys import ACTOR, MODEL, ROLLOUT
from trainer.config.schema import Config
from trainer.console import Console
from trainer.errors import UserError
from trainer.loop import Loop
from trainer.plan import Plan, make_plan
from trainer.plan_text import describe
from trainer.preemption import StopRequest
from trainer.reporting import Reporter
from trainer.saving import Saver
from trainer.scoring import Scorer
from trainer.seeds import Stream, seeded_globally
from workers.placement.interface import Samplers, Trainers, start_workers
from workers.rollout.server import ServerSampler


def train(
    config: Config, notes: Sequence[str], console: Console, stop: StopRequest, *, in_sweep: bool
) -> None:
    transformers.logging.disable_progress_bar()
    with ExitStack() as stack:
        with seeded_globally(config.trainer.seed, Stream.START):
            plan = make_plan(config, stack)
        console.say("Plan")
        console.table(describe(plan))
        for note in (notes := [*notes, *plan.notes]):
            console.warn(note)
        stack.enter_context(explaining_memory(plan))
        folder = stack.enter_context(run_folder.claim(plan.config, console.say))
        checkpoint = resume.find_checkpoint(plan.config)
        require_within_schedule(plan, checkpoint)
        if is_done(plan.config, folder, checkpoint, plan.training.fingerprint, in_sweep=in_sweep):
            console.say(nothing_to_do(folder))
        else:
            _carry_out(plan, folder, checkpoint, notes, console, stop)


@contextmanager
def explaining_memory(plan: Plan) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        keys = f"{ACTOR}.ppo_max_token_len_per_gpu or {ROLLOUT}.gpu_memory_utilization"
        if plan.plain_path:
            keys = f"{ROLLOUT}.max_num_seqs or data.max_response_length"
        raise UserError(
            f"The GPU ran out of memory. Lower {keys}, or set {MODEL}.enable_gradient_checkpointing=true. "
            f"Weights, gradients and AdamW alone take about 18 bytes a parameter.\n{error}"
        ) from error


def require_within_schedule(plan: Plan, checkpoint: Checkpoint | None) -> None:
    last, trainer = plan.schedule.total_steps, plan.config.trainer
    if checkpoint and checkpoint.progress.step > last and not trainer.val_only:
        raise UserError(
            f"The checkpoint {checkpoint.folder} is past this run's last step, {last}. Raise "
            "trainer.total_training_steps, or start anew with trainer.resume_mode=disable."
        )


def is_done(
    config: Config, folder: Path, checkpoint: Checkpoint | None, prompts: str | None, *, in_sweep: bool
) -> bool:
    """A run that left no checkpoint is skipped only in a sweep. Started by itself, it runs again.

    `prompts` is the fingerprint of the rows. With None, they are taken to be the finished run's.
    """
    trainer = config.trainer
    skips = trainer.resume_mode == "auto" and (in_sweep or (checkpoint is not None and not trainer.val_only))
    # With saving on, a finished run has its last step saved. An earlier checkpoint is a step to go back to.
    reached = max([0, *run_folder.logged_steps(folder), *checkpoints.steps_in(folder)]) if checkpoint else 0
    goes_back = checkpoint is not None and checkpoint.progress.step < reached and trainer.save_freq > 0
    return skips and not goes_back and run_folder.has_finished(folder, config, prompts)


def nothing_to_do(folder: Path) -> str:
    return f"Nothing to do: the run in {folder} has finished. trainer.resume_mode=disable repeats it."


def _carry_out(
    plan: Plan,
    folder: Path,
    checkpoint: Checkpoint | None,
    notes: list[str],
    console: Console,
    stop: StopRequest,
) -> None:
    config, trainer = plan.config, plan.config.trainer
    continues = checkpoint is not None and checkpoint.folder.resolve().parent == folder.resolve()
    with ExitStack() as stack:
        sinks = []
        if "wandb" in trainer.logger:
            # wandb may refuse, which should not have to wait for the weights.
            sinks.append(stack.enter_context(trackers.wandb(config, folder, continues=continues)))
        trainers, samplers = start(plan, folder, stack)
        identity = trainers.identity()
        origin = Origin(
            model=identity.model,
            adapter=identity.adapter,
            critic=identity.critic,
            prompts=plan.training.fingerprint,
        )
        progress, carried = Progress(), Carried()
        if checkpoint:
            progress, carried, changes = _restore(plan, checkpoint, origin, trainers, console)
            notes = notes + changes
        # Only now that the run can start are an earlier one's files touched.
        continued_step = progress.step if continues else None
        if continues:
            checkpoints.point_to(folder, progress)
        run_folder.prepare(folder, config, continued_step, console.say)
        if checkpoint and continues:
            run_folder.mark_outdated(
                folder, progress.step, resume.changed_metrics(checkpoint, origin, config)
            )
        former = checkpoint.progress.best if checkpoint and continues and not progress.best else None
        if former and former.step != progress.step and trainer.max_actor_ckpt_to_keep:
            # It was the best by the earlier settings, and the limit would now remove it.
            run_folder.set_aside(
                folder, list(folder.glob(checkpoints.folder_of(folder, former.step).name)), console.say
            )
        checkpoints.prune(folder, trainer.max_actor_ckpt_to_keep, progress.best)
        if "tensorboard" in trainer.logger:
            sinks.append(stack.enter_context(trackers.tensorboard(folder, continued_step)))

        scorer = Scorer(plan.reward, plan.tokenizer, plan.end_ids)
        reporter = Reporter(config, plan.schedule.total_steps, folder, sinks, console, scorer, progress.step)
        for note in notes:
            reporter.warn(note)
        saver = Saver(plan, trainers, folder, origin)
        if continues and progress.step not in run_folder.logged_steps(folder):
            reporter.metrics(progress.step, {k: v for k, v in progress.metrics.items() if v is not None})
        started = time.monotonic()
        loop = Loop(plan, trainers, samplers, scorer, reporter, saver, progress, carried)
        with console.progress(progress.step, plan.schedule.total_steps):
            loop.run(stop, validate_first=not continues)
        reporter.before_and_after()
        _conclude(plan, folder, saver, loop.progress.step, time.monotonic() - started, console)
        run_folder.mark_finished(folder, origin.prompts)


def _conclude(plan: Plan, folder: Path, saver: Saver, last: int, seconds: float, console: Console) -> None:
    steps = plan.schedule.total_steps
    done = f"all {steps:,} steps" if steps else "the validation (trainer.val_only)"
    if last < steps:
        done = f"all {plan.config.trainer.total_epochs} epochs, which filtering made {last:,} steps,"
    console.say(f"Finished {done} in {tqdm.format_interval(seconds)}. Metrics: {folder / run_folder.METRICS}")
    if run_folder.lacks_final_model(folder, plan.config):
        console.say(f"Trained model: {saver.save_final_model()}")


def start(plan: Plan, folder: Path, stack: ExitStack) -> tuple[Trainers, Samplers]:
    started = stack.enter_context(start_workers(plan.workers, plan.reward_models.placed, plan.cluster))
    with NamedTemporaryFile(dir=folder.resolve(), prefix=".probe") as probe:
        started.trainers.require_file(Path(probe.name))
    plan.reward_models.scorers.update(started.rewards)
    plan.reward.check_loaded()
    if started.samplers:
        return started.trainers, started.samplers
    assert plan.server is not None
    staging = folder.resolve() / ".weights"
    return started.trainers, ServerSampler(plan.server, plan.end_ids, staging, started.trainers.write_weights)


def _restore(
    plan: Plan, checkpoint: Checkpoint, origin: Origin, trainers: Trainers, console: Console
) -> tuple[Progress, Carried, list[str]]:
    progress, carried, notes = resume.progress_to_continue(checkpoint, origin, plan.config)
    console.say(f"Resuming after step {progress.step}, from {checkpoint.folder}")
    for note in notes:
        console.warn(note)
    for role in origin.roles:
        if role in checkpoint.origin.roles:
            trainers.load_checkpoint(role, (checkpoint.folder / role).resolve())
    return progress, carried, list(notes)
