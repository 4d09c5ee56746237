"""The groups between sampler and trainer. It decides what is sampled next, trained on, kept and restarted."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from reward.records import Score
from workers.records import Response


@dataclass(eq=False)
class Draw:
    """A prompt that has been taken from the data, and has been neither trained on nor dropped."""

    # Its place among the run's training prompts.
    row: int
    # Empty until it is sampled, as are the responses. Those may be unfinished.
    seed: tuple[int, ...] = ()
    responses: list[Response] = field(default_factory=list)
    # Set once it is complete and has passed the filter. None stands for a failure.
    scores: list[Score | None] | None = None
    baseline: float | None = None

    def lag(self, step: int) -> int:
        """By how many steps its oldest token is behind the policy that `step` trains."""
        versions = [response.policy_version for response in self.responses if response.token_ids]
        return step - 1 - min(versions, default=step - 1)


@dataclass(frozen=True)
class Rules:
    batch: int
    # Groups that a round must complete. With None, as many as the batch lacks.
    round_size: int | None
    oversample_ratio: float
    # Whether what a step leaves over keeps its tokens. Otherwise only its prompt is kept.
    keeps_tokens: bool
    max_staleness: int

    @property
    def draws_whole_batches(self) -> bool:
        """Otherwise rounds differ in size from the batch, and no row at an epoch's end need be dropped."""
        return not (self.round_size or self.oversample_ratio)

    def started_for(self, needed: int) -> int:
        # Rounded, since 1.1 * 10 is a little more than 11.
        return math.ceil(round((1 + self.oversample_ratio) * needed, 6))


@dataclass(frozen=True)
class Round:
    carried: list[Draw]
    new_prompts: int
    # It ends when so many groups are complete, and among them the carried ones at these indices.
    needed: int
    due: set[int]


class Buffer:
    """Oldest first. A group in its last allowed step is waited for, so that long responses are not lost."""

    def __init__(self, rules: Rules, draws: Sequence[Draw] = ()) -> None:
        self._rules, self.draws = rules, list(draws)

    def expire(self, step: int) -> int:
        """Restart what would be too stale for `step`. Gives the number of responses that this discards."""
        return self.restart([draw for draw in self.draws if draw.lag(step) > self._rules.max_staleness])

    def next_round(self, step: int) -> Round | None:
        """None once the step's batch is ready."""
        rules = self._rules
        pending = sorted(
            (draw for draw in self.draws if draw.scores is None), key=lambda draw: -draw.lag(step)
        )
        due = sum(rules.keeps_tokens and draw.lag(step) >= rules.max_staleness for draw in pending)
        lacking = rules.batch - (len(self.draws) - len(pending))
        if lacking <= 0 and not due:
            return None
        needed = (rules.round_size or lacking) if lacking > 0 else 0
        size = max(rules.started_for(needed), due)
        return Round(pending[:size], max(0, size - len(pending)), needed, set(range(due)))

    def ready(self, step: int) -> list[Draw]:
        """The step's batch, in the order of drawing."""
        scored = [draw for draw in self.draws if draw.scores is not None]
        chosen = set(sorted(scored, key=lambda draw: -draw.lag(step))[: self._rules.batch])
        return [draw for draw in scored if draw in chosen]

    def take(self, step: int) -> tuple[list[Draw], int]:
        """Remove the step's batch. Also gives the number of responses discarded from what is left."""
        batch = self.ready(step)
        self.remove(batch)
        return batch, 0 if self._rules.keeps_tokens else self.restart(self.draws)

    def remove(self, draws: Sequence[Draw]) -> None:
        gone = set(draws)
        self.draws = [draw for draw in self.draws if draw not in gone]

    @staticmethod
    def restart(draws: Sequence[Draw]) -> int:
        discarded = sum(len(draw.responses) for draw in draws)
        for draw in draws:
            draw.seed, draw.responses, draw.scores, draw.baseline = (), [], None, None
        return discarded
