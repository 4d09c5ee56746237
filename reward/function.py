"""Score with a user's function that has verl's signature."""

import asyncio
import copy
import inspect
import weakref
from collections.abc import Awaitable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from reward.errors import RewardError, describe
from reward.records import Answer, Question, Score
from reward.returned import read_score
from reward.user_file import load_function, locate, siblings_importable

_ROW_KEYWORDS = ("data_source", "solution_str", "ground_truth", "extra_info")
_KWARGS_KEY = "reward.custom_reward_function.reward_kwargs"
# An async function usually calls a server, which a whole batch at once would flood.
_MAX_CONCURRENT_CALLS = 64


class FunctionReward:
    """Calls the function `name` of the file `path` once for each answer, in this process."""

    def __init__(self, path: str, name: str, kwargs: dict[str, Any]) -> None:
        self.name = f"function {name} of {path}"
        self._function_name = name
        self._file = Path(path).expanduser().resolve()
        self._function = load_function(self._file, name)
        self._kwargs = kwargs
        self._check_signature()
        # One event loop for the whole run: the user's clients and locks bind to the first that they meet.
        self._runner = asyncio.Runner()
        weakref.finalize(self, self._runner.close)

    def check(self, questions: Iterable[Question]) -> None:
        """Every row is accepted: only the function knows which fields it needs."""

    def score(self, answers: Sequence[Answer]) -> list[Score]:
        with siblings_importable(self._file):
            if inspect.iscoroutinefunction(self._function):
                return self._runner.run(self._score_concurrently(answers))
            return [self._score_one(answer) for answer in answers]

    def _check_signature(self) -> None:
        if taken := [key for key in _ROW_KEYWORDS if key in self._kwargs]:
            raise RewardError(f"{_KWARGS_KEY} sets {taken[0]}, which each row supplies. Remove or rename it.")
        keywords = [*_ROW_KEYWORDS, *self._kwargs]
        try:
            # A decorator may change the arguments, so its own signature is the one that counts.
            signature = inspect.signature(self._function, follow_wrapped=False)
        except ValueError:
            return  # Native functions may not declare one. A mismatch then fails at the first call.
        try:
            signature.bind(**dict.fromkeys(keywords))
        except TypeError as error:
            raise RewardError(
                f"The reward function {self._function_name} ({self._definition()}) cannot be called with "
                f"the keywords {', '.join(keywords)}: {error}. It must accept these, and get any "
                f"others from {_KWARGS_KEY}."
            ) from error

    def _score_one(self, answer: Answer) -> Score:
        with self._reporting_failure(answer):
            returned = self._call(answer)
            # A plain wrapper may hide an async function.
            if inspect.isawaitable(returned):
                returned = self._runner.run(_awaited(returned))
        return self._read(returned, answer)

    async def _score_concurrently(self, answers: Sequence[Answer]) -> list[Score]:
        slots = asyncio.Semaphore(_MAX_CONCURRENT_CALLS)

        async def score_one(answer: Answer) -> Score:
            async with slots:
                with self._reporting_failure(answer):
                    returned = await self._call(answer)
            return self._read(returned, answer)

        tasks = [asyncio.create_task(score_one(answer)) for answer in answers]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _call(self, answer: Answer) -> Any:
        question = answer.question
        # Copies, because the row is shared by the whole group and by later epochs.
        return self._function(
            data_source=question.data_source,
            solution_str=answer.text,
            ground_truth=copy.deepcopy(question.ground_truth),
            extra_info=copy.deepcopy(question.extra_info),
            **self._kwargs,
        )

    @contextmanager
    def _reporting_failure(self, answer: Answer) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            raise RewardError(
                f"The reward function {self._function_name} ({locate(error, self._file)}) failed on "
                f"{answer.question.where}: {describe(error)}. Make it return a score for every response."
            ) from error

    def _read(self, returned: Any, answer: Answer) -> Score:
        try:
            return read_score(returned)
        except ValueError as error:
            raise RewardError(
                f"The reward function {self._function_name} ({self._definition()}) returned {error} for "
                f'{answer.question.where}. It must return a finite number, or a dict with one under "score".'
            ) from error

    def _definition(self) -> str:
        code = getattr(inspect.unwrap(self._function), "__code__", None)
        return f"{code.co_filename}, line {code.co_firstlineno}" if code else str(self._file)


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    return await awaitable
