"""Score with a user's function that has one of verl's signatures."""

import os
import pickle
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from reward.errors import RewardError
from reward.functions.job import FunctionJob, name_rows
from reward.functions.keywords import BATCH_KEYWORDS, ROW_KEYWORDS, singular
from reward.functions.path import module_name, source_file
from reward.processes.pool import Aborted, Call, Pool
from reward.records import Failure, Results, Sample, Score, Source


class FunctionReward(Source):
    """Calls the function `name` at `path` for each sample or, if `batched`, once for them all."""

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
        file = source_file(path) or Path(str(module))
        self._job = FunctionJob(file, module, name, kwargs, batched, section)
        self._pool = Pool(
            self._job,
            name=f"reward {self.name}",
            num_workers=num_workers,
            timeout=timeout,
            max_concurrency=max_concurrency,
        )
        self._pool.start()

    def imported_texts(self) -> dict[str, bytes]:
        """Return the code of the user's modules that the file imported, by their paths from its folder."""
        file, texts = self._job.file, self._job.texts
        return {os.path.relpath(path, file.parent): texts[path] for path in texts if path != str(file)}

    def takes(self, keyword: str) -> bool:
        return keyword in map(singular, self._job.keywords)

    def require_keywords(self, lacking: Mapping[str, str]) -> None:
        """Refuse the function if it takes a keyword in `lacking`, which says why each has no value."""
        for keyword in sorted(self._job.keywords):
            if reason := lacking.get(singular(keyword)):
                raise RewardError(
                    f"The reward {self.name} takes {keyword}, but {reason}. Take it out of the function, or "
                    f"set +{self._job.section}.custom_reward_function.reward_kwargs.{keyword}."
                )

    def close(self) -> None:
        self._pool.close()

    def stream(self, samples: Sequence[Sample]) -> Results:
        if not samples:
            return
        # A batch is never split, or its scores could depend on the number of workers.
        calls = [self._batch_call(samples)] if self._job.batched else list(map(self._row_call, samples))
        with closing(self._pool.run(calls)) as replies:
            for first, reply in replies:
                if isinstance(reply, str):
                    raise RewardError(reply)
                if isinstance(reply, Aborted):
                    _, rows = calls[first].request
                    message = f"The reward {self.name} failed on {name_rows(rows)}: {reply.cause}."
                    reply = [message] * len(rows)
                for index, result in enumerate(reply, first):
                    yield index, Failure(result) if isinstance(result, str) else Score(**result)

    def _keywords(self, sample: Sample) -> dict[str, Any]:
        data_row = sample.data_row
        values = data_row.data_source, sample.text, data_row.ground_truth, data_row.extra_info
        optional = {
            "raw_solution_str": sample.raw_text,
            "prompt": data_row.prompt,
            "response_ids": list(sample.token_ids),
            "finish_reason": "stop" if sample.ended else "length",
        }
        required = dict(zip(BATCH_KEYWORDS if self._job.batched else ROW_KEYWORDS, values, strict=True))
        return required | {keyword: optional[singular(keyword)] for keyword in self._job.keywords}

    def _row_call(self, sample: Sample) -> Call:
        return Call(sample.seed, (self._keywords(sample), [sample.data_row.where]))

    def _batch_call(self, samples: Sequence[Sample]) -> Call:
        # Copies, because the samples of a group share their row.
        copies = [pickle.loads(pickle.dumps(self._keywords(sample))) for sample in samples]
        keywords = {keyword: [copy[keyword] for copy in copies] for keyword in copies[0]}
        return Call(samples[0].seed, (keywords, [sample.data_row.where for sample in samples]))
