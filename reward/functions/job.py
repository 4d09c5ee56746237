"""Call a user's function inside a pool worker, and read what it returns.

Requests and replies hold built-in types only, because the user's modules may displace ours there.
"""

import asyncio
import functools
import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from reward.errors import RewardError, describe, quote
from reward.functions import pickled, trl
from reward.functions.keywords import (
    BATCH_KEYWORDS,
    PREDICTION,
    ROW_KEYWORDS,
    ExtraInfo,
    named_keywords,
    parameters_of,
)
from reward.functions.returned import read_score
from reward.functions.router import ADDRESS, Router
from reward.functions.user_file import load_function, locate
from reward.processes.worker_main import Handler, Job

# The function's keywords, and the row of each sample in them.
Request = tuple[dict[str, Any], list[str]]
# For each sample, the fields of its Score, the message of its Failure, or None if the function does not
# apply to it. Or one message that stops the run.
Reply = Sequence[dict[str, Any] | str | None] | str


@dataclass(frozen=True)
class FunctionJob(Job):
    file: Path
    module: str | None  # to import in place of running the file
    name: str
    kwargs: dict[str, Any]
    batched: bool
    section: str
    pickled: bytes | None = None  # the function itself, in place of both
    router: Router | None = None  # of a generative reward model

    def load(self) -> Handler:
        if self.pickled:
            function = pickled.load(self.pickled, self.name)
        else:
            function = load_function(self.file, self.module, self.name, self.section, self.texts)
        job = self
        if self.router:
            supplied = self.router.keywords_for(function, self.kwargs, self.name, self.section)
            job = replace(self, kwargs=self.kwargs | supplied)
        caller = _Caller(job, function)
        # Native functions may not declare a signature. A mismatch then fails at the first call.
        with suppress(ValueError):
            if trl.is_trl_form(function, self.kwargs, by_default=bool(self.pickled)):
                caller = _TrlCaller(job, function)
        caller.check_signature()
        inner = _without_partial(function)
        is_async = any(map(inspect.iscoroutinefunction, (inner, type(inner).__call__)))
        return caller.call_async if is_async else caller.call


class _Caller:
    """Calls a function of verl's form."""

    def __init__(self, job: FunctionJob, function: Callable[..., Any]) -> None:
        self._job, self._function = job, function
        inner = inspect.unwrap(_without_partial(function))
        code = getattr(inner, "__code__", None) or getattr(type(inner).__call__, "__code__", None)
        definition = f"{code.co_filename}, line {code.co_firstlineno}" if code else job.file
        self._subject = f"The reward function {job.name} ({definition})"
        self._file = Path(code.co_filename) if code and job.pickled else job.file
        # One event loop for the whole run: the user's clients and locks bind to the first that they meet.
        self._runner = asyncio.Runner()
        # For a function that takes `predict_str`, the row's keywords that it does not name.
        self._left_out: set[str] | None = None

    def check_signature(self) -> None:
        job = self._job
        expected: tuple[str, ...] = BATCH_KEYWORDS if job.batched else ROW_KEYWORDS
        other_form = ROW_KEYWORDS if job.batched else BATCH_KEYWORDS
        kwargs_key = f"{job.section}.custom_reward_function.reward_kwargs"
        if clashes := [key for key in expected if key in job.kwargs]:
            raise RewardError(
                f"{kwargs_key} sets {clashes[0]}, which each row supplies. Remove or rename it."
            )
        try:
            # A decorator may change the arguments, so its outer signature is the one that counts.
            signature = inspect.signature(self._function, follow_wrapped=False)
        except ValueError:
            return
        job.keywords.update(named_keywords(self._function, job.batched, job.kwargs))
        named = signature.parameters.keys() - job.kwargs.keys()
        if PREDICTION in named and "solution_str" not in named and not job.batched:
            self._left_out = set(ROW_KEYWORDS) - named
            expected = (PREDICTION, *(key for key in ROW_KEYWORDS if key in named))
        keywords = [*expected, *sorted(job.keywords), *job.kwargs]
        try:
            signature.bind(**dict.fromkeys(keywords))
        except TypeError as error:
            if signature.parameters.keys() & other_form and not signature.parameters.keys() & expected:
                form, manager = ("one response", "naive") if job.batched else ("lists of responses", "batch")
                raise RewardError(
                    f"{self._subject} takes {form}. Set {job.section}.reward_manager.name={manager}, "
                    f"or make it accept the keywords {', '.join(expected)}."
                ) from error
            if ADDRESS in signature.parameters.keys() - keywords:
                raise RewardError(
                    f"{self._subject} takes {ADDRESS}, but there is no model for it to call. Set "
                    f"{job.section}.reward_model.enable=true and model_path, or give the address of your own "
                    f"server as +{kwargs_key}.{ADDRESS}."
                ) from error
            raise RewardError(
                f"{self._subject} cannot be called with the keywords {', '.join(keywords)}: {error}. "
                f"It must accept these, and get any others from {kwargs_key}. A function for TRL is known "
                "by a parameter `completions`."
            ) from error

    def call(self, request: Request) -> Reply:
        keywords, rows = request
        try:
            returned = self._apply(keywords)
            # A plain wrapper may hide an async function.
            if inspect.isawaitable(returned):
                returned = self._runner.run(_awaited(returned))
            return self._read(returned, request)
        except BaseException as error:  # sys.exit is a failure too.
            return self._failed(error, rows)

    async def call_async(self, request: Request) -> Reply:
        keywords, rows = request
        try:
            return self._read(await self._apply(keywords), request)
        except BaseException as error:
            return self._failed(error, rows)

    def _apply(self, keywords: dict[str, Any]) -> Any:
        if self._job.batched:
            keywords["extra_infos"] = list(map(ExtraInfo, keywords["extra_infos"]))
        else:
            keywords["extra_info"] = ExtraInfo(keywords["extra_info"])
        if self._left_out is not None:
            keywords[PREDICTION] = keywords["solution_str"]
            keywords = {name: value for name, value in keywords.items() if name not in self._left_out}
        return self._function(**keywords, **self._job.kwargs)

    def _failed(self, error: BaseException, rows: list[str]) -> Reply:
        message = (
            f"The reward function {self._job.name} ({locate(error, self._file)}) failed on "
            f"{name_rows(rows)}: {describe(error)}. Make it return a score for every response."
        )
        return [message] * len(rows)

    def _read(self, returned: Any, request: Request) -> Reply:
        rows = request[1]
        items = _items(returned) if self._job.batched else [returned]
        if items is None or len(items) != len(rows):
            return self._miscounted(returned, items, rows)
        return list(map(self._read_one, items, rows))

    def _miscounted(self, returned: Any, items: list[Any] | None, rows: list[str]) -> str:
        description = quote(returned) if items is None else f"{len(items)} results"
        return (
            f"{self._subject} returned {description} for {len(rows)} responses ({name_rows(rows)}). "
            "It must return a list with one result for each, in order."
        )

    def _read_one(self, returned: Any, row: str) -> dict[str, Any] | str:
        try:
            return vars(read_score(returned))
        except ValueError as error:
            return (
                f"{self._subject} returned {error} for {row}. "
                'It must return a finite number, or a dict with one under "score".'
            )


class _TrlCaller(_Caller):
    """Calls a function of TRL's form. The driver knows it by `completions` among the job's keywords."""

    def check_signature(self) -> None:
        job = self._job
        if clashes := [key for key in trl.KEYWORDS if key in job.kwargs]:
            raise RewardError(
                f"{job.section}.custom_reward_function.reward_kwargs sets {clashes[0]}, which each call "
                "supplies. Remove or rename it."
            )
        job.keywords.update({trl.COMPLETIONS, *trl.needed_keywords(self._function)} - job.kwargs.keys())
        parameters = parameters_of(self._function)
        # Unlike in TRL, a function needs no **kwargs. A decorator's passes all on to the function inside.
        inner = inspect.signature(self._function).parameters.values()
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in inner)
        self._accepted = None if takes_all else parameters.keys()

    def _apply(self, keywords: dict[str, Any]) -> Any:
        # In the request, since async calls overlap.
        keywords |= {"log_extra": trl.LogExtra(), "log_metric": trl.LogMetric()}
        taken = {
            name: keywords[name] for name in keywords if self._accepted is None or name in self._accepted
        }
        return self._function(**taken | self._job.kwargs)

    def _read(self, returned: Any, request: Request) -> Reply:
        keywords, rows = request
        items = _items(returned)
        if items is None or len(items) != len(rows):
            return self._miscounted(returned, items, rows)
        logged = trl.logged_components(keywords["log_extra"], keywords["log_metric"], len(rows))
        return list(map(self._read_logged, items, logged, rows))

    def _read_logged(
        self, returned: Any, components: dict[str, Any], row: str
    ) -> dict[str, Any] | str | None:
        try:
            return trl.read_result(returned, components)
        except ValueError as error:
            return f"{self._subject} returned {error} for {row}. It must return a finite number, or None."


def _without_partial(function: Callable[..., Any]) -> Callable[..., Any]:
    while isinstance(function, functools.partial):
        function = function.func
    return function


def name_rows(rows: list[str]) -> str:
    return rows[0] if len(set(rows)) == 1 else f"the batch that starts at {rows[0]}"


def _items(returned: Any) -> list[Any] | None:
    """Return the items of a list, tuple, array or tensor, or None for anything else."""
    if hasattr(returned, "tolist"):
        returned = returned.tolist()
    is_ordered = hasattr(returned, "__iter__") and not isinstance(returned, str | bytes | Mapping | Set)
    return list(returned) if is_ordered else None


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    return await awaitable
