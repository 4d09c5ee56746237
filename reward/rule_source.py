"""Apply the built-in rules, under the time limit where they call a library."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Protocol

from reward.errors import GradingError, RewardError, describe
from reward.outcomes import Outcomes, collect
from reward.pool import Call, Lost, Pool
from reward.records import Answer, Failure, Question, Score
from reward.worker_main import Handler


class Rule(Protocol):
    """Picklable, like RuleReward."""

    name: str

    def check(self, questions: Iterable[Question]) -> None: ...

    def load_libraries(self) -> None: ...

    def needs_time_limit(self, question: Question) -> bool: ...

    def score(self, answers: Sequence[Answer]) -> list[Score]: ...


@dataclass(frozen=True)
class _RuleJob:
    rule: Rule

    def load(self) -> Handler:
        self.rule.load_libraries()
        return lambda item: self.rule.check([item]) if isinstance(item, Question) else self.grade(item)

    def grade(self, answer: Answer) -> Score | Lost:
        try:
            return self.rule.score([answer])[0]
        except GradingError as error:
            return Lost(describe(error.__cause__ or error))
        except RewardError:
            raise
        except Exception as error:  # A library can raise anything on a model's output.
            return Lost(describe(error))


class RuleSource:
    """No process starts unless a row needs the time limit."""

    def __init__(self, rule: Rule, *, num_workers: int, timeout: float) -> None:
        self.name = rule.name
        self._rule, self._job = rule, _RuleJob(rule)
        self._pool = Pool(self._job, name=rule.name, num_workers=num_workers, timeout=timeout)

    def check(self, questions: Iterable[Question]) -> None:
        limited = []
        for question in questions:
            if self._rule.needs_time_limit(question):
                limited.append(question)
            else:
                self._rule.check([question])
        with closing(self._pool.run([Call(0, question) for question in limited])) as replies:
            for position, reply in replies:
                if isinstance(reply, Lost):
                    raise RewardError(
                        f"{limited[position].where}: the {self.name} cannot check this row's ground truth: "
                        f"{reply.cause}. Correct or remove the row."
                    )

    def check_loaded(self) -> None:
        """It has no weights."""

    def score(self, answers: Sequence[Answer], *, fail_fast: bool = False) -> list[Score | Failure]:
        return collect(self._outcomes(answers), fail_fast)

    def close(self) -> None:
        self._pool.close()

    def _outcomes(self, answers: Sequence[Answer]) -> Outcomes:
        limited = []
        for index, answer in enumerate(answers):
            if self._rule.needs_time_limit(answer.question):
                limited.append(index)
            else:
                yield index, self._result(self._job.grade(answer), answer)
        with closing(
            self._pool.run([Call(answers[index].seed, answers[index]) for index in limited])
        ) as replies:
            for position, reply in replies:
                yield limited[position], self._result(reply, answers[limited[position]])

    def _result(self, reply: Score | Lost, answer: Answer) -> Score | Failure:
        if isinstance(reply, Lost):
            return Failure(f"The {self.name} failed on a response to {answer.question.where}: {reply.cause}.")
        return reply
