"""Apply a run's group filter, and stop a run whose filter cannot fill a batch."""

import copy
from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np

from reward.records import Failure
from trainer.algorithms.functions import Function
from trainer.base.errors import UserError
from trainer.base.seeds import seeded_globally
from trainer.rollout.scoring import ScoredGroup, Scorer
from trainer.rollout.stats import CollectionStats

# A filter that drops at least so many groups in a row, and two whole rounds, is taken to keep nothing.
_HOPELESS_GROUPS = 256


class HopelessFilter(UserError):
    """The filter keeps too few groups to fill a batch."""


class GroupFilter:
    def __init__(self, function: Function, scorer: Scorer, max_rounds: int, batch_size: int) -> None:
        """A `max_rounds` of 0 or less is no limit."""
        self._function, self._scorer = function, scorer
        self._max_rounds, self._batch_size = max_rounds, batch_size
        self._last_dropped: ScoredGroup | None = None

    def keeps(self, item: ScoredGroup, seed: tuple[int, ...]) -> bool:
        function, data_row, responses = self._function, item.prompt.data_row, item.group.responses
        with nullcontext() if function.is_built_in else seeded_globally(*seed):
            verdict = function(
                scores=[score.value for score in item.scores],
                parts=[dict(score.parts) for score in item.scores],
                responses=None if function.is_built_in else list(map(self._scorer.text, responses)),
                response_ids=None if function.is_built_in else [list(r.token_ids) for r in responses],
                ended=[response.ended for response in responses],
                data_source=data_row.data_source,
                ground_truth=copy.deepcopy(data_row.ground_truth),
                extra_info=copy.deepcopy(data_row.extra_info),
            )
        if not isinstance(verdict, bool | np.bool_):
            raise UserError(
                f"The filter {function} returned a {type(verdict).__name__}. It must return true to keep the "
                "group, or false."
            )
        if not verdict:
            self._last_dropped = item
        return bool(verdict)

    def check(self, step: int, needed: int, kept: int, dropped_in_a_row: int, stats: CollectionStats) -> None:
        """Raise `HopelessFilter` instead of starting a further round that should complete `needed` groups."""
        over_limit = needed and 0 < self._max_rounds <= stats.rounds
        if not over_limit and dropped_in_a_row < max(_HOPELESS_GROUPS, 2 * needed):
            return
        self._scorer.check_failures(stats.failures, stats.scored)
        why = (
            f"algorithm.filter_groups.max_num_gen_batches={self._max_rounds} is used up"
            if over_limit
            else "it seems to keep none"
        )
        advice = f"Raise data.gen_batch_size. {first_failure(stats.failures)}"
        if last := self._last_dropped:
            truncated = sum(not response.ended for response in last.group.responses)
            advice = (
                f"The last group dropped, of {last.prompt.data_row.where}, had the scores "
                f"{[round(score.value, 3) for score in last.scores[:16]]} and {truncated} responses cut at "
                "the length limit. If all responses fail or all succeed, change the rows, the reward or "
                "data.max_response_length. Otherwise check the filter, or allow more rounds."
            )
        raise HopelessFilter(
            f"At step {step}, the filter has kept {kept} groups and dropped {stats.filtered_groups} in "
            f"{stats.rounds} rounds, and {why}. A step needs {self._batch_size}. {advice}"
        )


def first_failure(failures: Sequence[Failure]) -> str:
    return f"The first failure: {failures[0].message}" if failures else ""
