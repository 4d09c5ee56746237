"""One run from start to end: plan, claim the folder, load or resume, loop, save."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile

import torch
import transformers
from tqdm import tqdm

from trainer.base.console import Console
from trainer.base.errors import UserError
from trainer.base.seeds import Stream, seeded_globally
from trainer.config.keys import ACTOR, MODEL, ROLLOUT
from trainer.config.schema import Config
from trainer.data.prompts import PromptStream
from trainer.loop.step import Loop
from trainer.loop.validation import validate
from trainer.monitor import trackers
from trainer.monitor.performance import Meter
from trainer.monitor.reporting import Reporter
from trainer.rollout.buffer import BufferState
from trainer.rollout.collector import Collector
from trainer.rollout.image_features import ImageFeatures
from trainer.rollout.scheduler import Scheduler
from trainer.rollout.scoring import Scorer
from trainer.run import disk, jobs
from trainer.run.supervisor import StopRequest, Supervisor, needs_validation
from trainer.setup.loop_settings import loop_settings, scheduler_settings
from trainer.setup.plan import Plan, make_plan
from trainer.setup.plan_text import describe
from trainer.store import checkpoints, resume, run_folder
from trainer.store.changes import code_digests, inputs_of
from trainer.store.checkpoints import Checkpoint, Inputs, Origin, Progress
from trainer.store.saving import Saver
from workers.interfaces import ModelWorkers
from workers.placement.launch import RolloutEngines, start_workers
from workers.rollout.server import ServerEngine


def train(
    config: Config, notes: Sequence[str], console: Console, stop: StopRequest, *, in_sweep: bool
) -> None:
    transformers.logging.disable_progress_bar()
    code = code_digests(config)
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
        inputs = inputs_of(plan.config, plan.reward, plan.training.fingerprint, plan.validation.fingerprint)
        if edited := [key for key in code if code[key] != inputs.code.get(key)]:
            raise UserError(f"The file of {edited[0]} was edited while the run started. Run again.")
        if jobs.has_finished(plan.config, inputs, plan.schedule.total_steps, checkpoint, in_sweep=in_sweep):
            console.say(nothing_to_do(folder))
            return
        require_within_schedule(plan, checkpoint)
        unused = [] if checkpoint else jobs.unused_results(plan.config)
        for note in unused + disk.check_space(plan, folder, checkpoint.progress.step if checkpoint else 0):
            console.warn(note)
            notes.append(note)
        _carry_out(plan, folder, inputs, checkpoint, notes, console, stop)


@contextmanager
def explaining_memory(plan: Plan) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        keys = f"{ACTOR}.ppo_max_token_len_per_gpu or {ROLLOUT}.gpu_memory_utilization"
        if plan.unpacked_reason:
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


def nothing_to_do(folder: Path) -> str:
    return f"Nothing to do: the run in {folder} has finished. trainer.resume_mode=disable repeats it."


def _carry_out(
    plan: Plan,
    folder: Path,
    inputs: Inputs,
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
        identity = trainers.fingerprints()
        origin = Origin(
            model=identity.model,
            adapter=identity.adapter,
            critic=identity.critic,
            **inputs.model_dump(),
        )
        progress, carried = Progress(), BufferState()
        if checkpoint:
            progress, carried, changes = _restore(plan, checkpoint, origin, trainers, console)
            notes = notes + changes
        # Only now that the run can start are an earlier one's files touched.
        continued_step = progress.step if continues else None
        if continues:
            checkpoints.point_to(folder, progress)
        settings = loop_settings(config, plan.schedule.total_steps, plan.algorithm.has_critic)
        position = len(plan.training.prompts), progress.epoch, progress.position
        is_last = progress.step >= settings.total_steps or settings.collector.is_out_of_epochs(
            *position, carried
        )
        logs_again = continues and (
            needs_validation(plan, progress, is_last=is_last)
            or progress.step not in run_folder.logged_steps(folder)
        )
        run_folder.prepare(folder, config, inputs, continued_step, console.say, logs_again=logs_again)
        if checkpoint and continues:
            run_folder.mark_outdated(
                folder, progress.step, resume.changed_metrics(checkpoint, origin, config)
            )
        former = checkpoint.progress.best if checkpoint and continues and not progress.best else None
        if former and former.step != progress.step and trainer.max_actor_ckpt_to_keep:
            # It was the best by the earlier settings, and the limit would now remove it.
            run_folder.archive(
                folder, list(folder.glob(checkpoints.folder_of(folder, former.step).name)), console.say
            )
        checkpoints.prune(folder, trainer.max_actor_ckpt_to_keep, progress.best)
        if "tensorboard" in trainer.logger:
            kept = None if continued_step is None else continued_step - logs_again
            sinks.append(stack.enter_context(trackers.tensorboard(folder, kept)))

        scorer = Scorer(plan.reward, plan.tokenizer, plan.end_ids)
        reporter = Reporter(config, plan.schedule.total_steps, folder, sinks, console, scorer, progress.step)
        for note in notes:
            reporter.warn(note)
        saver = Saver(plan, trainers, folder, origin)
        started = time.monotonic()
        scheduler = Scheduler(scheduler_settings(config), samplers, scorer)
        shuffle_seed = config.data_seed if config.data.shuffle else None
        stream = PromptStream(len(plan.training.prompts), shuffle_seed, progress.epoch, progress.position)
        features = ImageFeatures(plan.workers, trainers)
        collector = Collector(
            settings.collector, plan.algorithm, plan.training, stream, scheduler, scorer, features, carried
        )
        meter = Meter(plan, reporter.warn)
        loop = Loop(settings, plan.algorithm, collector, trainers, samplers, reporter, meter, progress)
        supervisor = Supervisor(
            plan,
            loop,
            lambda step: validate(
                settings.validation, list(plan.validation.prompts), step, scheduler, scorer
            ),
            trainers,
            saver,
            reporter,
            console,
        )
        with console.progress(progress.step, plan.schedule.total_steps):
            supervisor.run(stop, continues=continues, is_logged=not logs_again)
        reporter.before_and_after()
        _conclude(plan, folder, saver, loop.state.progress.step, time.monotonic() - started, console)
        run_folder.mark_finished(folder, origin.prompts)


def _conclude(plan: Plan, folder: Path, saver: Saver, last: int, seconds: float, console: Console) -> None:
    steps = plan.schedule.total_steps
    done = f"all {steps:,} steps" if steps else "the validation (trainer.val_only)"
    if last < steps:
        done = f"all {plan.config.trainer.total_epochs} epochs, which filtering made {last:,} steps,"
    console.say(f"Finished {done} in {tqdm.format_interval(seconds)}. Metrics: {folder / run_folder.METRICS}")
    if run_folder.lacks_final_model(folder, plan.config):
        console.say(f"Trained model: {saver.save_final_model()}")


def start(plan: Plan, folder: Path, stack: ExitStack) -> tuple[ModelWorkers, RolloutEngines]:
    started = stack.enter_context(start_workers(plan.workers, plan.reward_models.placed, plan.cluster))
    with NamedTemporaryFile(dir=folder.resolve(), prefix=".probe") as probe:
        started.trainers.require_file(Path(probe.name))
    plan.reward_models.scorers.update(started.rewards)
    plan.reward.check_loaded()
    if started.samplers:
        return started.trainers, started.samplers
    assert plan.server is not None
    staging = folder.resolve() / ".weights"
    sampler = ServerEngine(plan.server, plan.end_ids, staging, started.trainers.write_weights)
    return started.trainers, stack.enter_context(closing(sampler))


def _restore(
    plan: Plan, checkpoint: Checkpoint, origin: Origin, trainers: ModelWorkers, console: Console
) -> tuple[Progress, BufferState, list[str]]:
    progress, carried, notes = resume.progress_to_continue(checkpoint, origin, plan.config)
    console.say(f"Resuming after step {progress.step}, from {checkpoint.folder}")
    for note in notes:
        console.warn(note)
    for role in origin.roles:
        if role in checkpoint.origin.roles:
            trainers.load(role, (checkpoint.folder / role).resolve())
    return progress, carried, list(notes)
