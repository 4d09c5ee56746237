"""Notice a reward, a source or a recorded part that has never varied."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from reward.records import Score, numeric_parts

# What is trained on is called constant soon. A part may be a rare success that the rest leads up to, and
# one that 2% of responses have is missing from 200 of them in one run of fifty.
_STEPS = 3
_PART_STEPS, _PART_RESPONSES = 10, 200
_FULL_MARKS = 1
# For a part that is named like this, 0 is the best value.
_FAULT = re.compile("penal|error|fail|invalid|violat|truncat|overlong|timeout|timed_out|exhaust", re.I)
_TOTAL = "score"

_LOOK = "Look at some responses with trainer.log_train_generations=3"
_FORMAT = f"{_LOOK}, and check that the prompt asks for the format that the reward reads."


@dataclass
class _Seen:
    value: float
    has_varied: bool = False
    steps: int = 0
    responses: int = 0


class ConstantRewards:
    def __init__(self, sources: Sequence[str], responses_per_step: int) -> None:
        self._sources = {f"{name}/score": name for name in sources}
        self._responses_per_step = responses_per_step
        self._seen: dict[str, _Seen] = {}

    @property
    def total_is_constant(self) -> bool:
        return self._constant(_TOTAL, _STEPS) is not None

    def see(self, scores: Sequence[Score]) -> None:
        total = [
            score.value if score.before_penalties is None else score.before_penalties for score in scores
        ]
        for name, values in (numeric_parts(scores) | {_TOTAL: total}).items():
            self._record(name, values, len(values))

    def recall(self, metrics: Mapping[str, float]) -> None:
        """Take an earlier step's metrics. They hold each part's mean, which repeats if it is constant."""
        for name, value in metrics.items():
            if (part := re.fullmatch("reward/(.+)/mean", name)) and part[1] != _TOTAL:
                self._record(part[1], [value], self._responses_per_step)
        if ends := [metrics[name] for name in ("critic/score/min", "critic/score/max") if name in metrics]:
            self._record(_TOTAL, ends, self._responses_per_step)

    def warnings(self, *, is_solved: bool) -> Iterator[tuple[str, str]]:
        sources = {name: seen for key, name in self._sources.items() if (seen := self._constant(key, _STEPS))}
        constant_sources = {name: seen for name, seen in sources.items() if seen.value != _FULL_MARKS}
        for name, seen in constant_sources.items():
            yield f"constant_source/{name}", f"The reward source {name} {_given(seen)} {_FORMAT}"
        if total := self._constant(_TOTAL, _STEPS):
            too_easy = f"{_LOOK}. If they are all right, give harder rows in data.train_files."
            if not constant_sources:
                advice = too_easy if total.value >= _FULL_MARKS else _FORMAT
                yield "constant_reward", f"The reward {_given(total)} {advice}"
            return
        if is_solved:
            return
        # With several sources, the row's `acc` repeats one of theirs.
        parts = [name for name in self._seen if not self._sources or "/" in name]
        for name in parts:
            part = self._constant(name, _PART_STEPS)
            if not part or part.responses < _PART_RESPONSES or name.partition("/")[0] in sources:
                continue
            if part.value != (0 if _FAULT.search(name.rpartition("/")[2]) else _FULL_MARKS):
                yield f"constant_part/{name}", f"The reward's part {name} {_given(part)} {_FORMAT}"

    def _record(self, name: str, values: Sequence[float], responses: int) -> None:
        seen = self._seen.setdefault(name, _Seen(values[0]))
        # A recalled mean may be a rounding away from the value.
        seen.has_varied |= not all(math.isclose(value, seen.value, rel_tol=1e-14) for value in values)
        seen.steps += 1
        seen.responses += responses

    def _constant(self, name: str, steps: int) -> _Seen | None:
        seen = self._seen.get(name)
        return seen if seen and not seen.has_varied and seen.steps >= steps else None


def _given(seen: _Seen) -> str:
    return f"has given {seen.value:g} to every response for {seen.steps} steps, so it teaches nothing."
