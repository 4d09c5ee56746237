"""Where a run's results go: metrics to the file, trackers and console; responses to dumps and console."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from trainer.config.keys import ACTOR, ROLLOUT
from trainer.console import Console
from trainer.plan import Plan
from trainer.prompts import Prompt
from trainer.run_folder import append_metrics, dump_folders, write_dump
from trainer.scoring import ScoredGroup
from trainer.trackers import Tracker

# The mean log-prob gap between sampler and actor that rounding does not explain, by the lower precision.
_LARGE_GAP = {"float32": 0.01, "bfloat16": 0.1}


class Reporter:
    def __init__(
        self,
        plan: Plan,
        folder: Path,
        trackers: Sequence[Tracker],
        console: Console,
        prompt_text: Callable[[Prompt], str],
        steps_done: int,
    ) -> None:
        self._config, self._total_steps = plan.config, plan.schedule.total_steps
        self._folder, self._trackers, self._console, self._prompt_text = (
            folder,
            trackers,
            console,
            prompt_text,
        )
        self._started, self._steps_done = time.monotonic(), steps_done
        self._dump_folders = dump_folders(plan.config)
        # The first validation and the latest, by step.
        self._validations: list[tuple[int, Sequence[ScoredGroup]]] = []

    def metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        append_metrics(self._folder, step, metrics)
        for tracker in self._trackers:
            tracker(step, metrics)
        seconds_left = None
        if step == self._steps_done:
            self._started = time.monotonic()
        else:
            seconds_left = (
                (time.monotonic() - self._started) / (step - self._steps_done) * (self._total_steps - step)
            )
            self._warn(step, metrics)
        self._console.advance(step)
        if "console" in self._config.trainer.logger:
            self._console.step(step, metrics, seconds_left)

    def training_responses(
        self, step: int, batch: Sequence[ScoredGroup], advantages: Sequence[Tensor]
    ) -> None:
        trainer = self._config.trainer
        if dumps := self._dump_folders.get("trainer.rollout_data_dir"):
            flat = (advantage for group in advantages for advantage in group.tolist())
            lines = (line | {"advantage": next(flat)} for line in self._dump_lines(step, batch))
            write_dump(dumps, step, lines)
        self._show(f"Training responses at step {step}", batch, trainer.log_train_generations)

    def validation_responses(self, step: int, batch: Sequence[ScoredGroup]) -> None:
        trainer = self._config.trainer
        if dumps := self._dump_folders.get("trainer.validation_data_dir"):
            write_dump(dumps, step, self._dump_lines(step, batch))
        self._show(f"Validation responses at step {step}", batch, trainer.log_val_generations)
        self._validations[1:] = [(step, batch)]

    def before_and_after(self) -> None:
        if len(self._validations) < 2 or not self._config.trainer.log_val_generations:
            return
        (first_step, first), (last_step, last) = self._validations
        before, after = max(
            zip(first, last, strict=True),
            key=lambda pair: abs(pair[1].scores[0].value - pair[0].scores[0].value),
        )
        self._console.say("The validation answer whose score changed most")
        self._console.table(
            {
                "Prompt": self._last_message(before.prompt),
                f"Before (step {first_step}, score {before.scores[0].value:.3g})": before.texts[0],
                f"After (step {last_step}, score {after.scores[0].value:.3g})": after.texts[0],
            }
        )

    def _dump_lines(self, step: int, batch: Sequence[ScoredGroup]) -> Iterator[dict[str, Any]]:
        for item in batch:
            question, prompt_text = item.prompt.question, self._prompt_text(item.prompt)
            for response, text, score in zip(item.group.responses, item.texts, item.scores, strict=True):
                fields = {
                    "input": prompt_text,
                    "output": text,
                    "gts": question.ground_truth,
                    "score": score.value,
                    "step": step,
                    "uid": f"{step}-{item.prompt.index}",
                    "data_source": question.data_source,
                    "extra_info": question.extra_info,
                    "prompt_ids": item.group.prompt_ids,
                    "response_ids": response.token_ids,
                }
                taken = {*fields, "advantage"}
                parts = {name: part for name, part in score.parts.items() if name != "score"}
                yield fields | {f"reward/{k}" if k in taken else k: part for k, part in parts.items()}

    def _show(self, title: str, batch: Sequence[ScoredGroup], count: int) -> None:
        # Each prompt's first response, then each one's second, so that a few show the most variety.
        responses = [(item, sample) for sample in range(len(batch[0].texts)) for item in batch][:count]
        if responses:
            self._console.say(title)
        for item, sample in responses:
            self._console.table(
                {
                    "Prompt": self._last_message(item.prompt),
                    "Response": item.texts[sample],
                    "Score": f"{item.scores[sample].value:.4g}",
                }
            )

    @staticmethod
    def _last_message(prompt: Prompt) -> str:
        messages = prompt.question.prompt
        return messages if isinstance(messages, str) else str(messages[-1].get("content", ""))

    def _warn(self, step: int, metrics: Mapping[str, float]) -> None:
        workers = self._config.actor_rollout_ref
        gap = metrics["training/rollout_logprobs_diff_mean"]
        if gap > max(_LARGE_GAP[workers.actor.fsdp_config.dtype], _LARGE_GAP[workers.rollout.dtype]):
            advice = f"Try float32 for {ROLLOUT}.dtype and {ACTOR}.fsdp_config.dtype."
            if workers.actor.fsdp_config.dtype == workers.rollout.dtype == "float32":
                advice = (
                    f"The model's generation disagrees with its forward pass. Try {ROLLOUT}.max_num_seqs=1."
                )
            self._console.warn(
                f"At step {step}, the sampler's log-probs are {gap:.3g} from the actor's on average, so the "
                f"responses are not quite the policy's. {advice}",
                once="gap",
            )
        if skipped := metrics["actor/skipped_updates"]:
            self._console.warn(
                f"At step {step}, {skipped} updates were skipped, as their gradient was not finite."
            )
