"""Score with a user's function that has one of verl's signatures."""

import os
import pickle
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from reward.errors import RewardError
from reward.functions.job import FunctionJob, name_rows
from reward.functions.keywords import BATCH_KEYWORDS, ROW_KEYWORDS, singular
from reward.functions.path import module_name, source_file
from reward.outcomes import Outcomes, collect
from reward.processes.pool import Call, Lost, Pool
from reward.records import DataRow, Failure, Sample, Score


class FunctionReward:
    """Calls the function `name` at `path` for each answer or, if `batched`, once for them all."""

    def __init__(
        self,
        path: str,
        name: str,
        kwargs: dict[str, Any],
        *,
        batched: bool,
        num_workers: int,
        timeout: float,
        max_concurrency: int = 64,
        section: str = "reward",
    ) -> None:
        self.name = f"function {name} of {path}"
        module = module_name(path)
        self._job = FunctionJob(
            source_file(path) or Path(str(module)), module, name, kwargs, batched, section
        )
        self._pool = Pool(
            self._job,
            name=f"reward {self.name}",
            num_workers=num_workers,
            timeout=timeout,
            max_concurrency=max_concurrency,
        )
        self._pool.start()

    def imported_texts(self) -> dict[str, bytes]:
        """Of the user's modules that the file imported as it loaded, by their paths from its folder."""
        file = self._job.file
        return {
            os.path.relpath(own, file.parent): text
            for own, text in self._job.texts.items()
            if own != str(file)
        }

    def takes(self, keyword: str) -> bool:
        return keyword in map(singular, self._job.keywords)

    def require_keywords(self, lacking: Mapping[str, str]) -> None:
        """`lacking` says, for each keyword that has no value here, why not."""
        for keyword in sorted(self._job.keywords):
            if reason := lacking.get(singular(keyword)):
                raise RewardError(
                    f"The reward {self.name} takes {keyword}, but {reason}. Take it out of the function, or "
                    f"set +{self._job.section}.custom_reward_function.reward_kwargs.{keyword}."
                )

    def check(self, data_rows: Iterable[DataRow]) -> None:
        """Every row is accepted: only the function knows which fields it needs."""

    def check_loaded(self) -> None:
        """It has no weights."""

    def score(self, answers: Sequence[Sample], *, fail_fast: bool = False) -> list[Score | Failure]:
        return collect(self._outcomes(answers), fail_fast) if answers else []

    def close(self) -> None:
        self._pool.close()

    def _outcomes(self, answers: Sequence[Sample]) -> Outcomes:
        # A batch is never split, or its scores could depend on the number of workers.
        calls = [self._batch_call(answers)] if self._job.batched else list(map(self._row_call, answers))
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

    def _keywords(self, answer: Sample) -> dict[str, Any]:
        data_row = answer.data_row
        values = data_row.data_source, answer.text, data_row.ground_truth, data_row.extra_info
        optional = {
            "raw_solution_str": answer.raw_text,
            "prompt": data_row.prompt,
            "response_ids": list(answer.token_ids),
            "finish_reason": "stop" if answer.ended else "length",
        }
        usual = dict(zip(BATCH_KEYWORDS if self._job.batched else ROW_KEYWORDS, values, strict=True))
        return usual | {keyword: optional[singular(keyword)] for keyword in self._job.keywords}

    def _row_call(self, answer: Sample) -> Call:
        return Call(answer.seed, (self._keywords(answer), [answer.data_row.where]))

    def _batch_call(self, answers: Sequence[Sample]) -> Call:
        # Copies, because the answers of a group share their row.
        each = [pickle.loads(pickle.dumps(self._keywords(answer))) for answer in answers]
        keywords = {keyword: [own[keyword] for own in each] for keyword in each[0]}
        return Call(answers[0].seed, (keywords, [answer.data_row.where for answer in answers]))
