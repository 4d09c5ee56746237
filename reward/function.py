"""Score with a user's function that has one of verl's signatures."""

import copy
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from reward.errors import RewardError
from reward.function_job import BATCH_KEYWORDS, ROW_KEYWORDS, FunctionJob, name_rows
from reward.outcomes import Outcomes, collect
from reward.pool import Call, Lost, Pool
from reward.records import Answer, Failure, Question, Score


class FunctionReward:
    """Calls the function `name` of the file `path` for each answer or, if `batched`, once for them all."""

    def __init__(
        self,
        path: str,
        name: str,
        kwargs: dict[str, Any],
        *,
        batched: bool,
        num_workers: int,
        timeout: float,
        section: str = "reward",
    ) -> None:
        self.name = f"function {name} of {path}"
        self._batched = batched
        job = FunctionJob(Path(path).expanduser().resolve(), name, kwargs, batched, section)
        self._pool = Pool(job, name=f"reward {self.name}", num_workers=num_workers, timeout=timeout)
        self._pool.start()

    def check(self, questions: Iterable[Question]) -> None:
        """Every row is accepted: only the function knows which fields it needs."""

    def check_loaded(self) -> None:
        """It has no weights."""

    def score(self, answers: Sequence[Answer], *, fail_fast: bool = False) -> list[Score | Failure]:
        return collect(self._outcomes(answers), fail_fast) if answers else []

    def close(self) -> None:
        self._pool.close()

    def _outcomes(self, answers: Sequence[Answer]) -> Outcomes:
        # A batch is never split, or its scores could depend on the number of workers.
        calls = [_batch_call(answers)] if self._batched else list(map(_row_call, answers))
        with closing(self._pool.run(calls)) as replies:
            for first, reply in replies:
                if isinstance(reply, str):
                    raise RewardError(reply)
                if isinstance(reply, Lost):
                    _, rows = calls[first].request
                    reply = [f"The reward {self.name} failed on {name_rows(rows)}: {reply.cause}."] * len(
                        rows
                    )
                for index, result in enumerate(reply, first):
                    yield index, Failure(result) if isinstance(result, str) else Score(**result)


def _values(answer: Answer) -> tuple[Any, ...]:
    question = answer.question
    return question.data_source, answer.text, question.ground_truth, question.extra_info


def _row_call(answer: Answer) -> Call:
    return Call(answer.seed, (dict(zip(ROW_KEYWORDS, _values(answer), strict=True)), [answer.question.where]))


def _batch_call(answers: Sequence[Answer]) -> Call:
    # Copies, because the answers of a group share their row.
    columns = zip(*(copy.deepcopy(_values(answer)) for answer in answers), strict=True)
    keywords = dict(zip(BATCH_KEYWORDS, map(list, columns), strict=True))
    return Call(answers[0].seed, (keywords, [answer.question.where for answer in answers]))
