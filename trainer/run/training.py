"""One run from start to end: plan, claim the folder, load or resume, train, and write the final model.

When workers are lost, the run starts new ones and resumes from its last checkpoint, as a new job would.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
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
from trainer.loop.teaching import with_teacher_kl
from trainer.loop.validation import Validated, validate
from trainer.monitor import trackers
from trainer.monitor.reporting import Reporter
from trainer.rollout.buffer import BufferState
from trainer.rollout.continuous import ContinuousCollector
from trainer.rollout.episodes.engines import EpisodeEngines
from trainer.rollout.image_features import ImageFeatures
from trainer.rollout.lock_step import LockStepCollector
from trainer.rollout.scheduler import Scheduler
from trainer.rollout.scoring import Scorer
from trainer.run import disk, jobs, resume
from trainer.run.changes import code_digests, inputs_of
from trainer.run.monitoring import make_meter, make_reporter
from trainer.run.restarts import RestartLimit
from trainer.run.supervisor import NeverStop, StopRequest, Supervisor, how_to_continue, needs_validation
from trainer.setup.loop_settings import continuous_settings, loop_settings, scheduler_settings
from trainer.setup.plan import Plan, make_plan
from trainer.setup.plan_text import describe
from trainer.store import checkpoints, run_folder
from trainer.store.checkpoints import Checkpoint, Inputs, Origin, Progress
from trainer.store.saving import Saver
from workers.errors import WorkerLost
from workers.interfaces import ModelWorkers, RolloutEngines
from workers.placement.handle import Restarts, StartGroup
from workers.placement.launch import reserve_devices, start_workers
from workers.rollout.server import ServerEngine


def train(
    config: Config,
    warnings: Sequence[str] = (),
    console: Console | None = None,
    stop: StopRequest | None = None,
    *,
    in_sweep: bool = False,
) -> None:
    """Train as `config` says, resuming from the run folder if it has a checkpoint.

    Any thread may call this. It installs no signal handler: a caller that wants to stop a run passes `stop`.
    `warnings` are those from loading the config.
    """
    transformers.logging.disable_progress_bar()
    console = console or Console()
    console.hide_secrets(config.model_dump())
    code_at_start = code_digests(config)
    with ExitStack() as stack:
        with seeded_globally(config.trainer.seed, Stream.START):
            plan = make_plan(config, stack)
        console.say("Plan")
        console.table(describe(plan))
        for warning in (warnings := [*warnings, *plan.warnings]):
            console.warn(warning)
        stack.enter_context(explaining_memory(plan))
        jobs.require_models_survive(plan.config)
        folder = stack.enter_context(run_folder.claim(plan.config.trainer, console.say))
        checkpoint = resume.find_checkpoint(plan.config)
        inputs = inputs_of(plan.config, plan.reward, plan.training.fingerprint, plan.validation.fingerprint)
        if edited := [key for key, digest in code_at_start.items() if digest != inputs.code.get(key)]:
            raise UserError(f"The file of {edited[0]} was edited while the run started. Run again.")
        if jobs.has_finished(plan.config, inputs, plan.schedule.total_steps, checkpoint, in_sweep=in_sweep):
            console.say(nothing_to_do(folder))
        else:
            _Run(plan, folder, inputs, checkpoint, warnings, console, stack).execute(stop or NeverStop())


@dataclass
class _Run:
    """A planned run that holds its folder and has work to do."""

    plan: Plan
    folder: Path
    inputs: Inputs
    checkpoint: Checkpoint | None
    warnings: list[str]
    console: Console
    stack: ExitStack

    def __post_init__(self) -> None:
        plan = self.plan
        self.config, self.trainer = plan.config, plan.config.trainer
        self.settings = loop_settings(plan.config, plan.schedule.total_steps, plan.algorithm.has_critic)
        self.scorer = Scorer(plan.reward, plan.tokenizer, plan.end_ids)
        self.trackers: list[trackers.Tracker] = []
        self.restarts = RestartLimit(self.trainer.max_restarts, lambda text: self._warn([text]))
        # It exists once the folder is this run's, and lasts through restarts.
        self.reporter: Reporter | None = None
        self._began_training: float | None = None

    @property
    def continues(self) -> bool:
        """A checkpoint from another folder starts a new run, with new logs."""
        return self.checkpoint is not None and self.checkpoint.is_in(self.folder)

    @property
    def _keeps_logs(self) -> bool:
        """After a restart, the folder's logs are this run's, whatever checkpoint it goes back to."""
        return self.continues or self.reporter is not None

    def execute(self, stop: StopRequest) -> None:
        self._check_before_loading()
        self._start_trackers()  # A service may refuse, which should not have to wait for the weights.
        start_group = reserve(self.plan, self.stack)
        try:
            while loss := self._attempt(start_group, stop):
                # A scheduler's signal to all of a job's processes ends the workers too.
                if stop.signal_name:
                    stop.stop("Lost a worker", how_to_continue(self.trainer))
                self.restarts.allow("workers", "the workers", loss)
                stop.begin_restart()
                if self.reporter and (newest := checkpoints.newest_in(self.folder)):
                    remedy = f"Restore it, or write an earlier step into {self.folder / checkpoints.LATEST}."
                    self.checkpoint = checkpoints.read(newest, remedy)
                if not self.checkpoint:
                    self.console.say("There is no checkpoint yet, so the run begins again.")
        except BaseException:
            if self.reporter and not stop.has_stopped and (newest := checkpoints.newest_in(self.folder)):
                self.console.say(f"The last checkpoint is {newest}. {how_to_continue(self.trainer)}")
            raise

    def _attempt(self, start_group: StartGroup | None, stop: StopRequest) -> WorkerLost | None:
        """Start the workers, and do the rest of the run with them. Returns their loss, if that ends it."""
        try:
            with ExitStack() as stack:
                workers, engines = start(self.plan, self.folder, stack, start_group, self.restarts)
                self._train(workers, with_agents(self.plan, engines, stack), stop, stack)
        except WorkerLost as loss:
            return loss
        return None

    def _train(
        self, workers: ModelWorkers, engines: RolloutEngines, stop: StopRequest, stack: ExitStack
    ) -> None:
        origin = Origin(**vars(workers.fingerprints()), **self.inputs.model_dump())
        progress, buffer = self._restore(workers, origin)
        logs_again = self._must_log_again(progress, buffer)
        self._take_over_folder(origin, progress, logs_again)  # No earlier file changes before this line.
        reporter = self._start_reporting(progress.step, logs_again, stack)
        saver = Saver(
            self.trainer, self.config.model_dump(), workers, self.plan.tokenizer, self.folder, origin
        )
        supervisor = self._assemble(workers, engines, saver, reporter, progress, buffer, stack)
        validates_first = self.config.validates and not self.continues
        validates_first &= self.trainer.val_before_train or self.trainer.val_only
        # Before a restart, it may have been done.
        validates_first &= progress.step not in run_folder.logged_steps(self.folder)
        self._began_training = self._began_training or time.monotonic()
        with self.console.progress(progress.step, self.settings.total_steps):
            supervisor.run(stop, validates_first=validates_first, logs_again=logs_again)
        seconds = time.monotonic() - self._began_training
        # First, so that a restart during the export does not finish the run twice.
        model = saver.save_final_model() if run_folder.lacks_final_model(self.folder, self.trainer) else None
        reporter.before_and_after()
        self._say_finished(supervisor.progress.step, seconds)
        if model:
            self.console.say(f"Trained model: {model}")
        run_folder.mark_finished(self.folder, origin.prompts)

    def _warn(self, warnings: list[str]) -> None:
        for warning in warnings:
            if self.reporter:
                self.reporter.warn(warning)
            else:
                self.console.warn(warning)
                # It goes to warnings.jsonl once the folder is this run's.
                self.warnings.append(warning)

    def _check_before_loading(self) -> None:
        checkpoint = self.checkpoint
        require_within_schedule(self.plan, checkpoint)
        self._warn([] if checkpoint else jobs.unused_results(self.config))
        self._warn(disk.check_space(self.plan, self.folder, checkpoint.progress.step if checkpoint else 0))

    def _start_trackers(self) -> None:
        """Start those that last through restarts, which TensorBoard does not."""
        mlflow = partial(trackers.mlflow, warn=partial(self.console.warn, once="mlflow"))
        starts: dict[str, trackers.Start] = {
            "wandb": trackers.wandb,
            "mlflow": mlflow,
            "swanlab": trackers.swanlab,
        }
        for name, start_tracker in starts.items():
            if name in self.trainer.logger:
                tracker = start_tracker(self.trainer, self.config.model_dump(), self.folder, self.continues)
                self.trackers.append(self.stack.enter_context(tracker))

    def _restore(self, workers: ModelWorkers, origin: Origin) -> tuple[Progress, BufferState]:
        if not (checkpoint := self.checkpoint):
            return Progress(), BufferState()
        progress, buffer, warnings = resume.progress_to_continue(checkpoint, origin, self.config)
        self.console.say(f"Resuming after step {progress.step}, from {checkpoint.folder}")
        self._warn(warnings)
        for role in origin.roles:
            if role in checkpoint.origin.roles:
                workers.load(role, (checkpoint.folder / role).resolve())
        return progress, buffer

    def _must_log_again(self, progress: Progress, buffer: BufferState) -> bool:
        """Whether the resumed step lacks its validation or its line of metrics."""
        position = len(self.plan.training.prompts), progress.epoch, progress.position
        is_out_of_epochs = self.settings.collector.is_out_of_epochs(*position, buffer)
        is_last = progress.step >= self.settings.total_steps or is_out_of_epochs
        return self.continues and (
            needs_validation(self.trainer, progress, is_last=is_last)
            or progress.step not in run_folder.logged_steps(self.folder)
        )

    def _take_over_folder(self, origin: Origin, progress: Progress, logs_again: bool) -> None:
        """Archive what this run would overwrite, and record its config and inputs."""
        folder, say, limit = self.folder, self.console.say, self.trainer.max_actor_ckpt_to_keep
        if self.continues:
            checkpoints.point_to(folder, progress)
        continued_step = progress.step if self._keeps_logs else None
        run_folder.archive_earlier_run(folder, self.trainer, continued_step, say, logs_again=logs_again)
        run_folder.write_job(folder, self.config.model_dump(), self.inputs)
        if self.continues and (checkpoint := self.checkpoint):
            changed_metrics = resume.changed_metrics(checkpoint, origin, self.config)
            run_folder.mark_outdated(folder, progress.step, changed_metrics)
            former_best = checkpoint.progress.best
            if former_best and not progress.best and former_best.step != progress.step and limit:
                # It was the best by the earlier settings, and the limit would now remove it.
                run_folder.archive(folder, [checkpoints.folder_of(folder, former_best.step)], say)
        checkpoints.prune(folder, limit, progress.best)

    def _start_reporting(self, step: int, logs_again: bool, stack: ExitStack) -> Reporter:
        if "tensorboard" in self.trainer.logger:
            last_kept = step - 1 if logs_again else step
            tensorboard = trackers.tensorboard(self.folder, last_kept if self._keeps_logs else None)
            self.trackers.append(stack.enter_context(tensorboard))
            stack.callback(self.trackers.pop)
        if self.reporter:
            self.reporter.go_back_to(step)
        else:
            steps = self.settings.total_steps
            self.reporter = make_reporter(
                self.config, steps, self.folder, self.trackers, self.console, self.scorer, step
            )
            self._warn(self.warnings)
        return self.reporter

    def _assemble(
        self,
        workers: ModelWorkers,
        engines: RolloutEngines,
        saver: Saver,
        reporter: Reporter,
        progress: Progress,
        buffer: BufferState,
        stack: ExitStack,
    ) -> Supervisor:
        plan, config, settings, scorer = self.plan, self.config, self.settings, self.scorer
        scheduler = Scheduler(scheduler_settings(config), engines, scorer)
        shuffle_seed = config.data_seed if config.data.shuffle else None
        stream = PromptStream(len(plan.training.prompts), shuffle_seed, progress.epoch, progress.position)
        features = ImageFeatures(plan.workers, workers)
        parts = settings.collector, plan.algorithm, plan.training, stream, scheduler, scorer, features, buffer
        collector = (
            ContinuousCollector(continuous_settings(config, settings.total_steps), *parts)
            if config.is_continuous
            else LockStepCollector(*parts)
        )
        stack.callback(collector.close)
        meter = make_meter(plan, reporter)
        loop = Loop(settings, plan.algorithm, collector, workers, engines, reporter, meter, progress)

        add_kl = None
        if (distillation := plan.algorithm.objective.distillation) and settings.teachers:
            groups_at_once = config.data.train_batch_size
            add_kl = partial(with_teacher_kl, distillation, settings.teachers, workers, groups_at_once)

        def validate_step(step: int) -> Validated:
            prompts = list(plan.validation.prompts)
            with collector.paused():
                return validate(settings.validation, prompts, step, scheduler, scorer, add_kl)

        return Supervisor(
            self.trainer, loop, validate_step, workers, saver, reporter, self.console, self.restarts
        )

    def _say_finished(self, last_step: int, seconds: float) -> None:
        steps, metrics = self.settings.total_steps, self.folder / run_folder.METRICS
        done = f"all {steps:,} steps" if steps else "the validation (trainer.val_only)"
        if last_step < steps:
            done = f"all {self.trainer.total_epochs} epochs, which filtering made {last_step:,} steps,"
        count = self.restarts.total
        restarts = f", with {count} restart{'s' * (count > 1)}" if count else ""
        self.console.say(f"Finished {done} in {tqdm.format_interval(seconds)}{restarts}. Metrics: {metrics}")


def reserve(plan: Plan, stack: ExitStack) -> StartGroup | None:
    return stack.enter_context(reserve_devices(plan.workers, plan.reward_models.placed, plan.cluster))


def start(
    plan: Plan,
    folder: Path,
    stack: ExitStack,
    start_group: StartGroup | None = None,
    restarts: Restarts | None = None,
) -> tuple[ModelWorkers, RolloutEngines]:
    """Start the workers and the rollout engines, and load their weights. All of them must see `folder`.

    A caller that starts them more than once passes the result of `reserve`.
    """
    placement = plan.cluster, start_group or reserve(plan, stack), restarts
    started = stack.enter_context(start_workers(plan.workers, plan.reward_models.placed, *placement))
    with NamedTemporaryFile(dir=folder.resolve(), prefix=".probe") as probe:
        started.workers.require_file(Path(probe.name))
    plan.reward_models.scorers.update(started.rewards)
    plan.reward_models.generators.update(started.generators)
    plan.reward.check_loaded()
    if started.engines:
        return started.workers, started.engines
    assert plan.server is not None
    staging = folder.resolve() / ".weights"
    engine = ServerEngine(plan.server, plan.end_ids, staging, started.workers.write_weights)
    return started.workers, stack.enter_context(closing(engine))


def with_agents(plan: Plan, engines: RolloutEngines, stack: ExitStack) -> RolloutEngines:
    """Start the run's agents, if it has any, and return engines that also run their episodes."""
    return stack.enter_context(closing(EpisodeEngines(engines, plan.episodes))) if plan.episodes else engines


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
