"""The training loop."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trainer.algorithms.advantages import grpo
from trainer.checkpoints import Progress
from trainer.metrics import batch_metrics, policy_metrics
from trainer.plan import Plan
from trainer.preemption import Preempted, StopRequest
from trainer.prompts import Prompt, PromptStream
from trainer.reporting import Reporter
from trainer.saving import Saver, best_after
from trainer.scoring import ScoredGroup, Scorer
from trainer.seeds import Stream, seed_global_generators
from trainer.timing import Timings
from trainer.updates import Updater
from trainer.validation import validation_metrics
from workers.placement.interface import Workers
from workers.records import Group
from workers.rollout.engine import Request, Sampling


class Loop:
    def __init__(
        self,
        plan: Plan,
        worker: Workers,
        scorer: Scorer,
        reporter: Reporter,
        saver: Saver,
        progress: Progress,
    ) -> None:
        self._plan, self._config, self._progress = plan, plan.config, progress
        self._worker, self._scorer, self._reporter, self._saver = worker, scorer, reporter, saver
        self._updater = Updater(plan.config, worker, progress.skipped_in_a_row)
        shuffle_seed = plan.config.data_seed if plan.config.data.shuffle else None
        self._prompts = PromptStream(plan.training.prompts, shuffle_seed, progress.epoch, progress.position)

    def run(self, stop: StopRequest, *, validate_first: bool) -> None:
        trainer, done, last = self._config.trainer, self._progress.step, self._plan.schedule.total_steps
        if (
            validate_first
            and self._plan.validation.prompts
            and (trainer.val_before_train or trainer.val_only)
        ):
            self._reporter.metrics(done, self._validate(done))
        for step in range(done + 1, last + 1):
            metrics = self._step(step)
            try:
                if trainer.test_freq > 0 and (step % trainer.test_freq == 0 or step == last):
                    metrics |= self._validate(step)
                stopping = stop.signal_name is not None and step < last
                metrics |= self._checkpoint(step, metrics, forced=stopping)
            finally:
                self._reporter.metrics(step, metrics)
            if stopping:
                how = "" if trainer.resume_mode == "auto" else " with trainer.resume_mode=auto"
                raise Preempted(
                    f"Saved step {step} and stopped, as {stop.signal_name} asked. Run again{how} to go on."
                )

    def _step(self, step: int) -> dict[str, float]:
        timings, updater = Timings(), self._updater
        lr = self._config.actor_rollout_ref.actor.optim.lr * self._plan.schedule.multiplier(step - 1)
        with timings.of("step"):
            prompts = self._prompts.take(self._config.data.train_batch_size)
            with timings.of("gen"):
                groups = self._generate(prompts, Stream.ROLLOUT, step)
            with timings.of("reward"):
                batch = self._score(prompts, groups, Stream.ROLLOUT, step)
            with timings.of("adv"):
                advantages = self._advantages(batch)
            self._reporter.training_responses(step, batch, advantages)
            updated = updater.update(step, groups, advantages, lr, timings)
            self._worker.sync_weights(version=step)

        metrics = batch_metrics(batch, advantages, self._config.data) | updated.metrics | timings.metrics()
        metrics |= policy_metrics(
            groups, updated.old_scores, updater.objective.aggregation, updater.totals(groups)
        )
        return metrics | {
            "training/global_step": step,
            "training/epoch": self._prompts.epoch,
            "perf/time_per_step": timings.seconds["step"],
            "perf/throughput": metrics["perf/total_num_tokens"]
            / timings.seconds["step"]
            / self._plan.cluster.trainers.count,
        }

    def _validate(self, step: int) -> dict[str, float]:
        timings, prompts = Timings(), self._plan.validation.prompts
        with timings.of("testing"):
            groups = self._generate(prompts, Stream.VALIDATION, step)
            batch = self._score(prompts, groups, Stream.VALIDATION, step)
        self._reporter.validation_responses(step, batch)
        return validation_metrics(batch) | timings.metrics()

    def _checkpoint(self, step: int, metrics: dict[str, float], *, forced: bool) -> dict[str, float]:
        self._progress = progress = Progress(
            step=step,
            epoch=self._prompts.epoch,
            position=self._prompts.position,
            skipped_in_a_row=self._updater.skipped_in_a_row,
            best=self._progress.best,
            metrics=dict(metrics),
        )
        # Without saving, a best step would have no checkpoint.
        if self._config.trainer.save_freq > 0:
            progress.best = best_after(progress, metrics)
        timings = Timings()
        if forced or self._saver.is_due(progress):
            with timings.of("save_checkpoint"):
                self._saver.save_checkpoint(progress)
        return timings.metrics()

    def _generate(self, prompts: Sequence[Prompt], stream: Stream, step: int) -> list[Group]:
        rollout, limit = self._config.actor_rollout_ref.rollout, self._config.data.max_response_length
        chosen = rollout.val_kwargs if stream == Stream.VALIDATION else rollout
        greedy = stream == Stream.VALIDATION and not rollout.val_kwargs.do_sample
        temperature = 0.0 if greedy else chosen.temperature
        sampling = Sampling(chosen.n, limit, temperature, chosen.top_p, chosen.top_k, rollout.ignore_eos)
        seed = self._config.trainer.seed
        requests = [Request(list(prompt.token_ids), (seed, stream, step, prompt.index)) for prompt in prompts]
        return self._worker.generate(requests, sampling)

    def _score(
        self, prompts: Sequence[Prompt], groups: Sequence[Group], stream: Stream, step: int
    ) -> list[ScoredGroup]:
        seed_global_generators(self._config.trainer.seed, stream, step)
        return self._scorer.score(prompts, groups)

    def _advantages(self, batch: Sequence[ScoredGroup]) -> Sequence[Tensor]:
        """One [responses] tensor for each group."""
        algorithm = self._config.algorithm
        scores = torch.tensor([score.value for item in batch for score in item.scores], dtype=torch.float64)
        groups = [index for index, item in enumerate(batch) for _ in item.scores]
        advantages = grpo(
            scores, groups, normalize_by_std=algorithm.norm_adv_by_std_in_grpo, epsilon=algorithm.adv_epsilon
        )
        return advantages.float().split([len(item.scores) for item in batch])
