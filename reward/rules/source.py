"""Apply the built-in rules, under the time limit where they call a library.

A response that uses up the time or the memory is a wrong answer, or a policy could stop its own training.
"""

import resource
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Protocol

import psutil

from reward.errors import GradingError, RewardError, describe
from reward.outcomes import Outcomes, collect
from reward.processes.pool import Call, Lost, Pool
from reward.processes.worker_main import Handler
from reward.records import EXHAUSTED, DataRow, Failure, Sample, Score

# For one process, beyond its libraries. A huge power could otherwise have the kernel kill the trainer.
_MEMORY_BYTES = 2**30


class Rule(Protocol):
    """Picklable, like RuleReward."""

    name: str

    def check(self, data_rows: Iterable[DataRow]) -> None: ...

    def load_libraries(self) -> None: ...

    def needs_time_limit(self, data_row: DataRow) -> bool: ...

    def score(self, answers: Sequence[Sample]) -> list[Score]: ...


@dataclass(frozen=True)
class _RuleJob:
    rule: Rule
    texts: dict[str, bytes] = field(default_factory=dict)
    keywords: set[str] = field(default_factory=set)

    def load(self) -> Handler:
        self.rule.load_libraries()
        _limit_memory()
        return lambda item: self.rule.check([item]) if isinstance(item, DataRow) else self.grade(item)

    def grade(self, answer: Sample) -> Score | Lost | Failure:
        try:
            return self.rule.score([answer])[0]
        except GradingError as error:
            cause = error.__cause__ or error
        except RewardError:
            raise
        except Exception as error:  # A library can raise anything on a model's output.
            cause = error
        lost = Lost(describe(cause))
        return lost if isinstance(cause, MemoryError | RecursionError) else _failure(self.rule, answer, lost)


def _limit_memory() -> None:
    limits = resource.getrlimit(resource.RLIMIT_AS)
    wanted = psutil.Process().memory_info().vms + _MEMORY_BYTES
    lowest = min(limit for limit in (wanted, *limits) if limit != resource.RLIM_INFINITY)
    resource.setrlimit(resource.RLIMIT_AS, (lowest, limits[1]))
    # Native code aborts at the limit, and each core dump would be as large.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _failure(rule: Rule, answer: Sample, lost: Lost) -> Failure:
    return Failure(f"The {rule.name} failed on a response to {answer.data_row.where}: {lost.cause}.")


class RuleSource:
    """No process starts unless a row needs the time limit."""

    def __init__(self, rule: Rule, *, num_workers: int, timeout: float) -> None:
        self.name = rule.name
        self._rule, self._job = rule, _RuleJob(rule)
        self._pool = Pool(self._job, name=rule.name, num_workers=num_workers, timeout=timeout)

    def check(self, data_rows: Iterable[DataRow]) -> None:
        limited = []
        for data_row in data_rows:
            if self._rule.needs_time_limit(data_row):
                limited.append(data_row)
            else:
                self._rule.check([data_row])
        with closing(self._pool.run([Call(0, data_row) for data_row in limited])) as replies:
            for position, reply in replies:
                if isinstance(reply, Lost):
                    raise RewardError(
                        f"{limited[position].where}: the {self.name} cannot check this row's ground truth: "
                        f"{reply.cause}. Correct or remove the row."
                    )

    def check_loaded(self) -> None:
        """It has no weights."""

    def score(self, answers: Sequence[Sample], *, fail_fast: bool = False) -> list[Score | Failure]:
        return collect(self._outcomes(answers), fail_fast)

    def close(self) -> None:
        self._pool.close()

    def _outcomes(self, answers: Sequence[Sample]) -> Outcomes:
        limited = {}
        for index, answer in enumerate(answers):
            if self._rule.needs_time_limit(answer.data_row):
                limited[index] = answer
            else:
                reply = self._job.grade(answer)
                yield index, _failure(self._rule, answer, reply) if isinstance(reply, Lost) else reply
        replies = self._grade_in_pool(limited)
        # An empty response shows that the row and the machine are not at fault, and what a wrong one scores.
        lost = [index for index, reply in replies.items() if isinstance(reply, Lost)]
        empty = self._grade_in_pool({i: replace(answers[i], text="", raw_text="", prefill="") for i in lost})
        for index, reply in (replies | empty).items():
            if isinstance(reply, Score):
                exhausted = 1.0 if index in empty else reply.parts.get(EXHAUSTED, 0.0)
                yield index, replace(reply, parts=reply.parts | {EXHAUSTED: exhausted})
            else:
                yield index, _failure(self._rule, answers[index], reply) if isinstance(reply, Lost) else reply

    def _grade_in_pool(self, answers: Mapping[int, Sample]) -> dict[int, Score | Lost | Failure]:
        """A crash gets a second try: it may have come from outside, or from what earlier responses cached."""
        replies = self._run(answers)
        crashed = [i for i, reply in replies.items() if isinstance(reply, Lost) and not reply.timed_out]
        if crashed:
            self._pool.renew()
            replies |= self._run({index: answers[index] for index in crashed})
        return replies

    def _run(self, answers: Mapping[int, Sample]) -> dict[int, Score | Lost | Failure]:
        indices, calls = list(answers), [Call(answer.seed, answer) for answer in answers.values()]
        with closing(self._pool.run(calls)) as replies:
            return {indices[position]: reply for position, reply in replies}
