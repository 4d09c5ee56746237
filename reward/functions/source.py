"""Score with a user's function of verl's form or of TRL's."""

import itertools
import os
import pickle
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from reward.errors import RewardError, quote
from reward.functions import pickled, trl
from reward.functions.job import FunctionJob, name_rows
from reward.functions.keywords import BATCH_KEYWORDS, ROW_KEYWORDS, singular
from reward.functions.path import module_name, source_file
from reward.functions.router import Router
from reward.processes.pool import Aborted, Call, Pool
from reward.records import DataRow, Failure, Results, Sample, Score, Source

_Value = TypeVar("_Value")


class FunctionReward(Source):
    """Calls the function `name` at `path`.

    One of verl's form is called for each sample, and one of TRL's for each group. If `batched`, either is
    called once for all samples.
    """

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
        seconds_between_calls: float = 0,
        router: Router | None = None,
        extra_info: Mapping[str, Any] | None = None,
    ) -> None:
        """`extra_info` is added to each row's."""
        self._extra_info = dict(extra_info or {})
        function = pickled.find(path, section)
        self.name = f"function {name}" if function else f"function {name} of {path}"
        module = module_name(path)
        file = source_file(path) or Path(str(module))
        self._job = FunctionJob(file, module, name, kwargs, batched, section, function, router)
        self._pool = Pool(
            self._job,
            name=f"reward {self.name}",
            num_workers=num_workers,
            timeout=timeout,
            max_concurrency=max_concurrency,
            seconds_between_calls=seconds_between_calls,
        )
        self._pool.start()
        self._is_trl = trl.COMPLETIONS in self._job.keywords
        self.reads_columns, self.reads_truth = self._is_trl or self.takes("columns"), not self._is_trl
        self.run_length = trl.RunLength()

    def imported_texts(self) -> dict[str, bytes]:
        """Return the code of the user's modules that the file imported, by their paths from its folder."""
        file, texts = self._job.file, self._job.texts
        return {os.path.relpath(path, file.parent): texts[path] for path in texts if path != str(file)}

    def takes(self, keyword: str) -> bool:
        return keyword in self._optional_keywords().values()

    def _optional_keywords(self) -> dict[str, str]:
        """Map each keyword whose value may be lacking to its name in verl's form."""
        if self._is_trl:
            known = {trl.COMPLETION_IDS: "response_ids", "prompts": "prompt"}
            return {keyword: known[keyword] for keyword in sorted(known.keys() & self._job.keywords)}
        return {keyword: singular(keyword) for keyword in sorted(self._job.keywords)}

    def require_keywords(self, lacking: Mapping[str, str]) -> None:
        """Refuse the function if it takes a keyword in `lacking`, which says why each has no value."""
        for keyword, name in self._optional_keywords().items():
            if reason := lacking.get(name):
                other_way = "" if self._is_trl else f", or set {self._kwargs_key(keyword)}"
                raise RewardError(
                    f"The reward {self.name} takes {keyword}, but {reason}. Take it out of the function"
                    f"{other_way}."
                )

    def check(self, data_rows: Iterable[DataRow]) -> None:
        """Refuse a row that lacks a column which a function of TRL's form names."""
        needed = self._job.keywords - set(trl.KEYWORDS) if self._is_trl else set()
        for data_row in data_rows if needed else ():
            from_agent = [trl.ENVIRONMENTS] if data_row.agent == "environment" else []
            if lacking := sorted(needed.difference(columns := trl.columns_of(data_row.columns), from_agent)):
                raise RewardError(
                    f"The reward {self.name} takes {lacking[0]}, but {data_row.where} has no such column. "
                    f"It gets prompts, completions, completion_ids and the columns {quote(columns)}. Rename "
                    f"the column or the parameter, or set {self._kwargs_key(lacking[0])}."
                )

    def _kwargs_key(self, keyword: str) -> str:
        return f"+{self._job.section}.custom_reward_function.reward_kwargs.{keyword}"

    def close(self) -> None:
        self._pool.close()

    def stream(self, samples: Sequence[Sample]) -> Results:
        if not samples:
            return
        parts = self._split(samples)
        starts = list(itertools.accumulate(map(len, parts), initial=0))
        with closing(self._pool.run(list(map(self._call, parts)))) as replies:
            for number, reply in replies:
                rows = [sample.data_row.where for sample in parts[number]]
                if isinstance(reply, str):
                    raise RewardError(reply)
                if isinstance(reply, Aborted):
                    message = f"The reward {self.name} failed on {name_rows(rows)}: {reply.cause}."
                    reply = [message] * len(rows)
                yield from enumerate(map(self._result, reply, rows), starts[number])

    def _split(self, samples: Sequence[Sample]) -> list[Sequence[Sample]]:
        """Return each call's samples. They do not depend on the number of workers, nor a group on timing."""
        if self._job.batched:
            return [samples]
        if self._is_trl:
            groups = itertools.groupby(samples, lambda sample: (sample.group, sample.data_row.where))
            return [list(group) for _, group in groups]
        return [[sample] for sample in samples]

    def _call(self, samples: Sequence[Sample]) -> Call:
        if self._is_trl:
            own_rows = [replace(sample, data_row=_copied(sample.data_row)) for sample in samples]
            keywords = trl.keywords_for(own_rows, self.run_length)
        elif self._job.batched:
            copies = [_copied(self._keywords(sample)) for sample in samples]
            keywords = {keyword: [copy[keyword] for copy in copies] for keyword in copies[0]}
        else:
            keywords = self._keywords(samples[0])
        return Call(samples[0].seed, (keywords, [sample.data_row.where for sample in samples]))

    def _result(self, result: dict[str, Any] | str | None, row: str) -> Score | Failure:
        if result is None:
            return Failure(f"The reward {self.name} returned None for {row}.", not_applicable=True)
        return Failure(result) if isinstance(result, str) else Score(**result)

    def _keywords(self, sample: Sample) -> dict[str, Any]:
        data_row = sample.data_row
        extra_info = data_row.extra_info | (sample.transcript.extra_info if sample.transcript else {})
        extra_info |= self._extra_info
        values = data_row.data_source, sample.whole.text, data_row.ground_truth, extra_info
        optional = {
            "raw_solution_str": sample.whole.raw_text,
            "prompt": data_row.prompt,
            "response_ids": list(sample.token_ids),
            "finish_reason": "stop" if sample.ended else "length",
            "columns": data_row.columns,
        }
        required = dict(zip(BATCH_KEYWORDS if self._job.batched else ROW_KEYWORDS, values, strict=True))
        return required | {keyword: optional[singular(keyword)] for keyword in self._job.keywords}


def _copied(value: _Value) -> _Value:
    """The samples of a group share their row, which a function may change."""
    return pickle.loads(pickle.dumps(value))
