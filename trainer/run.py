"""One run from start to end: plan, claim the folder, load, loop, save."""

import time
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers
from tqdm import tqdm

from trainer import run_folder
from trainer.config.keys import ACTOR, MODEL, ROLLOUT
from trainer.config.schema import Config
from trainer.console import Console
from trainer.errors import UserError
from trainer.loop import Loop
from trainer.plan import Plan, make_plan
from trainer.plan_text import describe
from trainer.reporting import Reporter
from trainer.scoring import Scorer
from trainer.seeds import Stream, seed_global_generators
from trainer.trackers import open_trackers
from workers.hybrid import HybridWorker


def train(config: Config, notes: Sequence[str], console: Console) -> None:
    transformers.logging.disable_progress_bar()
    seed_global_generators(config.trainer.seed, Stream.START, step=0)
    plan = make_plan(run_folder.beside_training(config))
    console.say("Plan")
    console.table(describe(plan))
    for note in (*notes, *plan.notes):
        console.warn(note)
    try:
        _carry_out(plan, console)
    except torch.OutOfMemoryError as error:
        keys = f"{ACTOR}.ppo_max_token_len_per_gpu or {ROLLOUT}.gpu_memory_utilization"
        if plan.plain_path:
            keys = f"{ROLLOUT}.max_num_seqs or data.max_response_length"
        raise UserError(
            f"The GPU ran out of memory. Lower {keys}, or set {MODEL}.enable_gradient_checkpointing=true. "
            f"Weights, gradients and AdamW alone take about 18 bytes a parameter.\n{error}"
        ) from error


def _carry_out(plan: Plan, console: Console) -> None:
    trainer = plan.config.trainer
    with run_folder.claim(plan.config, console.say) as folder, open_trackers(plan.config, folder) as trackers:
        if plan.reward_model:
            plan.reward_model.load()
        worker = HybridWorker(plan.workers)
        scorer = Scorer(plan.reward, plan.tokenizer, worker.end_ids)
        reporter = Reporter(plan, folder, trackers, console, scorer.prompt_text)
        started, steps = time.monotonic(), plan.schedule.total_steps
        with console.progress(steps):
            Loop(plan, worker, scorer, reporter).run()
        reporter.before_and_after()
        done = "the validation (trainer.val_only)" if trainer.val_only else f"all {steps:,} steps"
        elapsed = tqdm.format_interval(time.monotonic() - started)
        console.say(f"Finished {done} in {elapsed}. Metrics: {folder / 'metrics.jsonl'}")
        if trainer.save_final_model and not trainer.val_only:
            console.say(f"Trained model: {_save_model(plan, worker, folder)}")


def _save_model(plan: Plan, worker: HybridWorker, folder: Path) -> Path:
    target = folder / run_folder.FINAL_MODEL
    with run_folder.written_aside(target) as draft:
        worker.save_pretrained(draft)
        plan.tokenizer.save_pretrained(draft)
    return target.resolve()
