"""Score one dump."""

import math
from dataclasses import replace
from pathlib import Path

from reward.mix import Mix
from reward.records import Sample, Score
from trainer.base.console import Console
from trainer.base.errors import UserError
from trainer.base.secrets import REDACTED, find_secrets, scrub_rows
from trainer.config.schema import Config
from trainer.data.prompts import Prompt
from trainer.rescore import saved
from trainer.rescore.advantages import Advantages
from trainer.rollout.scoring import ScoredGroup
from trainer.store import dumps
from trainer.store.dumps import TRAINING, Line
from workers.records import Group

_ROW_FIELDS = ("gts", "extra_info", "raw_prompt", dumps.TOOLS, dumps.COLUMNS)


class Rescorer:
    def __init__(self, config: Config, reward: Mix, advantages: Advantages | None, console: Console) -> None:
        self._config, self._reward, self._advantages, self._console = config, reward, advantages, console
        reward.set_run_length(config.trainer.total_training_steps or 0, math.inf)
        self._checked: set[str] = set()
        self._secrets = list(find_secrets(config.model_dump()))

    def score(self, kind: str, step: int, file: Path) -> tuple[list[list[Line]], list[ScoredGroup]]:
        """Score a file in one call to the reward, as its step was. Returns its new lines and its groups."""
        groups = saved.read_groups(file)
        lines = [line for group in groups for line in group]
        if lacking := next((name for line in lines for name in saved.lacks(self._config, line)), None):
            raise UserError(f"{file} lacks {lacking}. Leave that out of the reward.")
        fields = {keyword: name for line in lines for keyword, name in saved.lacking_keywords(line).items()}
        self._reward.require_keywords({keyword: f"{file} lacks {name}" for keyword, name in fields.items()})
        if any(REDACTED in str(line.get(name)) for line in lines for name in _ROW_FIELDS):
            self._console.warn(
                f"{file} has {REDACTED} where its rows had a secret, and the reward gets that.", once=REDACTED
            )
        steps_done = step - 1 if kind == TRAINING else step
        samples = [
            [
                replace(
                    saved.sample_of(line, saved.data_row_of(line, file), i),
                    group=n,
                    steps_done=steps_done,
                    is_for_training=kind == TRAINING,
                )
                for i, line in enumerate(group)
            ]
            for n, group in enumerate(groups)
        ]
        # A check also probes servers, so it is made once for each data source.
        rows = [group[0].data_row for group in samples]
        by_sources = [group[0].data_row for group in samples if not all(map(_has_agents_reward, group))]
        if any(_has_agents_reward(sample) for group in samples for sample in group):
            self._console.warn(
                "Episodes whose agent gave the reward keep it, as in a run.", once="agent's reward"
            )
        if unchecked := [row for row in by_sources if row.data_source not in self._checked]:
            for warning in self._reward.check(unchecked):
                self._console.warn(warning)
            self._reward.check_loaded()
            self._checked |= {row.data_source for row in unchecked}
        scored = self._reward.score([sample for group in samples for sample in group])
        self._reward.check_failures(scored.failures, len(lines))
        if scored.failures:
            self._console.warn(
                f"In {file}, {len(scored.failures)} responses got no score and were left out. The first: "
                f"{scored.failures[0].message}"
            )

        scores, rescored, batch = iter(scored.scores), [], list[ScoredGroup]()
        for group, row in zip(groups, rows, strict=True):
            kept = [(line, score) for line in group if (score := next(scores))]
            if kept:
                rescored.append([_with_score(line, score, self._secrets) for line, score in kept])
                responses = Group([], [saved.response_of(line) for line, _ in kept])
                batch.append(ScoredGroup(Prompt(len(batch), row, []), responses, [s for _, s in kept]))
        if kind == TRAINING and batch:
            self._add_advantages([line for group in rescored for line in group], step, batch)
        return rescored, batch

    def _add_advantages(self, lines: list[Line], step: int, batch: list[ScoredGroup]) -> None:
        if not self._advantages or self._advantages.obstacle:
            return
        if not all(map(dumps.length_of, lines)):
            self._console.warn("Dumps without the responses' lengths get no advantages.")
            return
        for line, value in zip(lines, self._advantages.of(step, batch), strict=True):
            line["advantage"] = value


def _has_agents_reward(sample: Sample) -> bool:
    return bool(sample.transcript and not sample.transcript.needs_sources)


def _with_score(line: Line, score: Score, secrets: list[str]) -> Line:
    """Replace a line's score and parts. A null advantage still marks a dump of training."""
    fields = {
        name: None if name == "advantage" else line[name] for name in line if dumps.is_field(name, line)
    }
    fields |= {
        name: scrub_rows(fields[name], secrets) for name in fields if not name.endswith(("_ids", "sequences"))
    }
    return (
        fields
        | {"score": score.value, "old_score": line["score"]}
        | dumps.part_fields(score.parts, line, secrets)
    )
