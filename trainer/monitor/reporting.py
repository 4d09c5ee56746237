"""Where a run's results go: metrics to the file, trackers and console; responses to dumps and console."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from reward.prefill import ends_with_assistant, opens_thought
from reward.records import Failure
from trainer.base.console import Console
from trainer.base.secrets import find_secrets, scrub, scrub_rows
from trainer.config.schema import Config
from trainer.data.prompts import Prompt
from trainer.monitor.health import HealthChecks
from trainer.monitor.trackers import Tables, Tracker
from trainer.rollout.scoring import ScoredGroup, Scorer
from trainer.store.dumps import IN_THOUGHT, PREFILL, TOOLS, image_fields, part_fields
from trainer.store.run_folder import (
    append_metrics,
    append_warning,
    dump_folders,
    given_warnings,
    logged_steps,
    outdated_metrics,
    write_dump,
)
from workers.records import Batch


class Reporter:
    def __init__(
        self,
        config: Config,
        total_steps: int,
        folder: Path,
        trackers: Sequence[Tracker],
        console: Console,
        scorer: Scorer,
        steps_done: int,
    ) -> None:
        self._config, self._total_steps = config, total_steps
        self._folder, self._trackers, self._console, self._scorer = folder, trackers, console, scorer
        self._signals = HealthChecks(config, outdated_metrics(folder))
        self._signals.recall(map(json.loads, logged_steps(folder).values()), given_warnings(folder))
        self._started, self._steps_done = time.monotonic(), steps_done
        self._dump_folders = dump_folders(config)
        self._secrets = list(find_secrets(config.model_dump()))
        self._warned: set[str] = set()
        # They go to the trackers with their step's metrics.
        self._tables: Tables = {}
        # The first validation and the latest, by step.
        self._validations: list[tuple[int, Sequence[ScoredGroup]]] = []

    def metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        # Names come from rows and from the reward.
        metrics = scrub_rows(metrics, self._secrets)
        append_metrics(self._folder, step, metrics)
        for tracker in self._trackers:
            tracker(step, metrics, self._tables)
        self._tables = {}
        seconds_left = None
        if step == self._steps_done:
            self._started = time.monotonic()
        else:
            seconds_left = (
                (time.monotonic() - self._started) / (step - self._steps_done) * (self._total_steps - step)
            )
        for name, warning in self._signals.warnings(step, metrics):
            self.warn(warning, step, name)
        self._console.advance(step)
        if "console" in self._config.trainer.logger:
            self._console.step(step, metrics, seconds_left)

    def warn(self, text: str, step: int | None = None, name: str | None = None) -> None:
        """Of the warnings that share a name, only the first is given."""
        if (name or text) not in self._warned:
            self._warned.add(name or text)
            self._console.warn(text, once=name)
            append_warning(self._folder, step, name, scrub(text, self._secrets))

    def failures(self, step: int, failures: Sequence[Failure]) -> None:
        if failures:
            self.warn(
                f"At step {step}, {len(failures)} responses got no score and were left out. The first: "
                f"{failures[0].message}",
                step,
            )

    def training_responses(self, step: int, batch: Sequence[ScoredGroup], tensors: Batch) -> None:
        trainer = self._config.trainer
        self._signals.see_scores(batch)
        if dumps := self._dump_folders.get("trainer.rollout_data_dir"):
            assert tensors.advantages is not None
            flat = iter(tensors.mean_by_response(tensors.advantages.double()).tolist())
            lines = (line | {"advantage": next(flat)} for line in self._dump_lines(step, batch))
            write_dump(dumps, step, lines)
        self._show("Training", "train/generations", step, batch, trainer.log_train_generations)

    def validation_responses(self, step: int, batch: Sequence[ScoredGroup]) -> None:
        trainer = self._config.trainer
        if dumps := self._dump_folders.get("trainer.validation_data_dir"):
            write_dump(dumps, step, self._dump_lines(step, batch))
        self._show("Validation", "val/generations", step, batch, trainer.log_val_generations)
        self._validations[1:] = [(step, batch)]

    def before_and_after(self) -> None:
        if len(self._validations) < 2 or not self._config.trainer.log_val_generations:
            return
        (first_step, first), (last_step, last) = self._validations
        earlier = {item.prompt.index: item for item in first}
        if not (
            pairs := [(earlier[item.prompt.index], item) for item in last if item.prompt.index in earlier]
        ):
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
        for item in batch:
            data_row = item.prompt.data_row
            row = (data_row.data_source, data_row.prompt, data_row.ground_truth, data_row.extra_info)
            data_source, raw_prompt, ground_truth, extra_info = scrub_rows(row, self._secrets)
            prompt_text = scrub_rows(self._scorer.prompt_text(item.prompt), self._secrets)
            images = image_fields(item.prompt.image_checksums)
            in_thought = self._scorer.opens_thought(item.prompt)
            # Without a special </think>, `input` may look as if it ended in an open thought.
            states_thought = in_thought or opens_thought(prompt_text, raw_prompt)
            tools = scrub_rows(data_row.tools, self._secrets)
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
                    "response_ids": response.token_ids,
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
                if tools:
                    fields[TOOLS] = tools
                yield fields | images | part_fields(score.parts, self._secrets)

    def _show(self, kind: str, table: str, step: int, batch: Sequence[ScoredGroup], count: int) -> None:
        # Each prompt's first response, then each one's second, so that a few show the most variety.
        responses = sorted(
            ((item, i) for item in batch for i in range(len(item.scores))), key=lambda pair: pair[1]
        )[:count]
        if responses:
            self._console.say(f"{kind} responses at step {step}")
            rows = [self._table_row(step, item, sample) for item, sample in responses]
            self._tables[table] = scrub_rows(rows, self._secrets)
        for item, sample in responses:
            self._console.table(
                {
                    "Prompt": self._last_message(item.prompt),
                    "Response": self._text(item, sample),
                    "Score": f"{item.scores[sample].value:.4g}",
                }
            )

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
