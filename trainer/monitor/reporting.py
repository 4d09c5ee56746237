"""Where a run's results go: metrics to the file, trackers and console; responses to dumps and console."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from reward.prefill import ends_with_assistant, opens_thought
from reward.records import Failure
from trainer.base.console import Console
from trainer.base.secrets import scrub, scrub_rows, scrub_state
from trainer.config.schema import Trainer
from trainer.data.prompts import Prompt
from trainer.monitor.health import HealthChecks, HealthSettings
from trainer.monitor.trackers import Tables, Tracker
from trainer.rollout.episodes.records import Episode
from trainer.rollout.scoring import ScoredGroup, Scorer
from trainer.store import run_folder
from trainer.store.dumps import (
    COLUMNS,
    EPISODE,
    IN_THOUGHT,
    KEYS,
    PREFILL,
    TOOLS,
    TRAINING,
    VALIDATION,
    image_fields,
    part_fields,
)
from workers.records import Batch, Response
from workers.sequences import Sequences


class Reporter:
    def __init__(
        self,
        trainer: Trainer,
        health: HealthSettings,
        secrets: list[str],
        steps: range,
        folder: Path,
        trackers: Sequence[Tracker],
        console: Console,
        scorer: Scorer,
    ) -> None:
        """`steps` goes from the step that the run starts after to its last."""
        self._trainer, self._secrets, self._steps = trainer, secrets, steps
        self._folder, self._trackers, self._console, self._scorer = folder, trackers, console, scorer
        self._health_settings, self._dump_folders = health, run_folder.dump_folders(trainer)
        # The step of each warning that was given, by its name or text.
        self._warned: dict[str, int] = {}
        # The first validation and the latest, by step.
        self._validations: list[tuple[int, Sequence[ScoredGroup]]] = []
        self.go_back_to(steps.start)

    def go_back_to(self, step: int) -> None:
        """Go on from the folder's files, which end with that step, and forget the later steps."""
        self._steps, self._started = range(step, self._steps.stop), time.monotonic()
        self._health = HealthChecks(self._health_settings, run_folder.outdated_metrics(self._folder))
        logged = map(json.loads, run_folder.logged_steps(self._folder).values())
        self._health.recall(logged, run_folder.given_warnings(self._folder))
        self._warned = {key: given for key, given in self._warned.items() if given <= step}
        self._validations = [validation for validation in self._validations if validation[0] <= step]
        # They go to the trackers with their step's metrics.
        self._tables: Tables = {}

    def metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        # Names come from rows and from the reward.
        metrics = scrub_rows(metrics, self._secrets)
        run_folder.append_metrics(self._folder, step, metrics)
        for tracker in self._trackers:
            tracker(step, metrics, self._tables)
        self._tables = {}
        seconds_left = None
        if steps_done := step - self._steps.start:
            seconds_left = (time.monotonic() - self._started) / steps_done * (self._steps.stop - step)
        else:
            self._started = time.monotonic()
        for name, warning in self._health.warnings(step, metrics):
            self.warn(warning, step, name)
        self._console.advance(step)
        if "console" in self._trainer.logger:
            self._console.step(step, metrics, seconds_left)

    def warn(self, text: str, step: int | None = None, name: str | None = None) -> None:
        """Print and log a warning, unless one with that name or text has been already."""
        if (name or text) not in self._warned:
            self._warned[name or text] = step or 0
            self._console.warn(text, once=name)
            run_folder.append_warning(self._folder, step, name, scrub(text, self._secrets))

    def failures(self, step: int, failures: Sequence[Failure]) -> None:
        if unscored := next((failure for failure in failures if failure.not_applicable), None):
            advice = "Such responses are left out, and rollout/unscored_responses counts them in training."
            self.warn(f"{unscored.message} {advice}", step, "no_reward_applies")
        if failures := [failure for failure in failures if not failure.not_applicable]:
            self.warn(
                f"At step {step}, {len(failures)} responses got no score and were left out. The first: "
                f"{failures[0].message}",
                step,
            )

    def training_responses(self, step: int, batch: Sequence[ScoredGroup], tensors: Batch) -> None:
        self._health.see_scores(batch)
        if dumps := self._dump_folders.get(KEYS[TRAINING]):
            assert tensors.advantages is not None
            advantages = iter(tensors.mean_by_response(tensors.advantages.double()).tolist())
            lines = (line | {"advantage": next(advantages)} for line in self._dump_lines(step, batch))
            run_folder.write_dump(dumps, step, lines)
        self._show("Training", "train/generations", step, batch, self._trainer.log_train_generations)

    def validation_responses(self, step: int, batch: Sequence[ScoredGroup]) -> None:
        if dumps := self._dump_folders.get(KEYS[VALIDATION]):
            run_folder.write_dump(dumps, step, self._dump_lines(step, batch))
        self._show("Validation", "val/generations", step, batch, self._trainer.log_val_generations)
        self._validations[1:] = [(step, batch)]

    def before_and_after(self) -> None:
        if len(self._validations) < 2 or not self._trainer.log_val_generations:
            return
        (first_step, first), (last_step, last) = self._validations
        earlier = {item.prompt.index: item for item in first}
        pairs = [(earlier[item.prompt.index], item) for item in last if item.prompt.index in earlier]
        if not pairs:
            return
        before, after = max(pairs, key=lambda pair: abs(pair[1].scores[0].value - pair[0].scores[0].value))
        self._console.say("The validation answer whose score changed most")
        self._console.table(
            {
                "Prompt": self._last_message(before.prompt),
                f"Before (step {first_step}, score {before.scores[0].value:.3g})": self._text(before, 0),
                f"After (step {last_step}, score {after.scores[0].value:.3g})": self._text(after, 0),
            }
        )

    def _dump_lines(self, step: int, batch: Sequence[ScoredGroup]) -> Iterator[dict[str, Any]]:
        has_episodes = any(item.prompt.data_row.agent for item in batch)
        for item in batch:
            data_row = item.prompt.data_row
            row = (data_row.data_source, data_row.prompt, data_row.ground_truth, data_row.extra_info)
            data_source, raw_prompt, ground_truth, extra_info = scrub_rows(row, self._secrets)
            prompt_text = scrub_rows(self._scorer.prompt_text(item.prompt), self._secrets)
            images = image_fields(item.prompt.image_checksums)
            in_thought = self._scorer.opens_thought(item.prompt)
            # Without a special </think>, `input` may look as if it ended in an open thought.
            states_thought = in_thought or opens_thought(prompt_text, raw_prompt)
            tools, columns = scrub_rows((data_row.tools, data_row.columns), self._secrets)
            for response, score in zip(item.group.responses, item.scores, strict=True):
                texts = self._scorer.text(response), self._scorer.text(response, keep_special=True)
                text, raw_text = scrub_rows(texts, self._secrets)
                fields = {
                    "input": prompt_text,
                    "output": text,
                    "gts": ground_truth,
                    "score": score.value,
                    "step": step,
                    "uid": item.uid,
                    "data_source": data_source,
                    "extra_info": extra_info,
                    "prompt_ids": item.group.prompt_ids,
                    "response_ids": list(response.token_ids),
                    # The rest of what a reward reads, so that it can be applied again.
                    "raw_prompt": raw_prompt,
                    "raw_output": None if raw_text == text else raw_text,
                    "response_tokens": self._scorer.length(response),
                    "response_ended": response.ended,
                    "reward_seed": score.seed,
                }
                if states_thought:
                    fields[IN_THOUGHT] = in_thought
                if ends_with_assistant(data_row.prompt):
                    prefill = self._scorer.prefill(item.prompt, response.token_ids)
                    fields[PREFILL] = scrub_rows(prefill, self._secrets)
                if columns:
                    fields[COLUMNS] = columns
                if tools:
                    fields[TOOLS] = tools
                if has_episodes:
                    fields |= self._episode_fields(item, response, in_thought)
                yield fields | images | part_fields(score.parts, fields, self._secrets)

    def _episode_fields(self, item: ScoredGroup, response: Response, in_thought: bool) -> dict[str, Any]:
        sample, prompt = self._scorer.answer(item.prompt, response, in_thought), item.prompt.data_row.prompt
        before = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        fields: dict[str, Any] = {
            "messages": [*before, {"role": "assistant", "content": sample.text}],
            EPISODE: None,
        }
        if isinstance(response, Episode):
            summary = response.summary
            saved = ("ending", "first_reply", "reward", "reward_parts", "reward_is_added")
            last_turn = {"answer": sample.text, "raw_answer": sample.raw_text}
            fields = {
                "messages": summary.messages,
                EPISODE: {"agent": item.prompt.data_row.agent, "extra_info": scrub_state(summary.extra_info)}
                | {name: getattr(summary, name) for name in saved}
                | last_turn,
                IN_THOUGHT: sample.in_thought,
                PREFILL: sample.prefill,
            }
        sequences = Sequences.of(item.group.prompt_ids, response)
        pairs = zip(sequences.token_ids, sequences.loss_masks(), strict=True)
        return scrub_rows(fields, self._secrets) | {
            "sequences": [{"token_ids": ids, "loss_mask": mask} for ids, mask in pairs]
        }

    def _show(self, kind: str, table: str, step: int, batch: Sequence[ScoredGroup], count: int) -> None:
        # Each prompt's first response, then each one's second, so that a few show the most variety.
        pairs = ((item, sample) for item in batch for sample in range(len(item.scores)))
        responses = sorted(pairs, key=lambda pair: pair[1])[:count]
        if responses:
            self._console.say(f"{kind} responses at step {step}")
            rows = [self._table_row(step, item, sample) for item, sample in responses]
            self._tables[table] = scrub_rows(rows, self._secrets)
        for item, sample in responses:
            texts = {"Prompt": self._last_message(item.prompt), "Response": self._text(item, sample)}
            self._console.table(texts | {"Score": f"{item.scores[sample].value:.4g}"})

    def _table_row(self, step: int, item: ScoredGroup, sample: int) -> dict[str, Any]:
        return {
            "step": step,
            "uid": item.uid,
            "data_source": item.prompt.data_row.data_source,
            "input": self._scorer.prompt_text(item.prompt),
            "output": self._text(item, sample),
            # A column has one type.
            "gts": str(item.prompt.data_row.ground_truth),
            "score": item.scores[sample].value,
        }

    def _text(self, item: ScoredGroup, sample: int) -> str:
        return self._scorer.text(item.group.responses[sample])

    @staticmethod
    def _last_message(prompt: Prompt) -> str:
        messages = prompt.data_row.prompt
        return messages if isinstance(messages, str) else str(messages[-1].get("content", ""))
