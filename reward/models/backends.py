"""What all reward models share: each runs either on the workers or on a server."""

import math
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Any

from reward.errors import RewardError
from reward.models.wire import Wire
from reward.records import Failure, Results, Sample, Score, Source
from reward.remote.client import Client
from reward.remote.server import Remote

# A model on the workers: from each input's token ids to its score.
ScoreIds = Callable[[list[list[int]]], list[float]]


class ModelSource(Source):
    """A reward model. A subclass encodes the samples and passes them to `_run_model`."""

    def __init__(
        self, name: str, model: ScoreIds | Remote, wire_for: Callable[[Remote], Wire], section: str
    ) -> None:
        self._is_remote = isinstance(model, Remote)
        self._backend = (
            Client(model, wire_for(model), f"{section}.remote") if isinstance(model, Remote) else model
        )
        if isinstance(self._backend, Client):
            name = f"{name} at {self._backend.url}"
        self.name = self._model_name = name

    def close(self) -> None:
        if isinstance(self._backend, Client):
            self._backend.close()

    def _run_model(self, samples: Sequence[Sample], inputs: list[Any], truncated: list[bool]) -> Results:
        with closing(self._values(inputs)) as values:
            for index, value in values:
                response = f"a response to {samples[index].data_row.where}"
                if isinstance(value, str):
                    yield index, Failure(f"The {self._model_name} failed on {response}: {value}.")
                elif not math.isfinite(value):
                    advice = "Check its weights, and that its precision is not float16, which can overflow."
                    yield index, Failure(f"The {self._model_name} returned {value} for {response}. {advice}")
                else:
                    yield index, Score(value, {"rm_truncated": truncated[index]})

    def _values(self, inputs: list[Any]) -> Generator[tuple[int, float | str], None, None]:
        """Yield each input's index with the model's output, or with the reason why there is none."""
        if isinstance(self._backend, Client):
            yield from self._backend.values(inputs)
            return
        values = self._backend(inputs)
        if len(values) != len(inputs):
            raise RewardError(
                f"The {self._model_name} returned {len(values)} scores for {len(inputs)} responses."
            )
        yield from enumerate(map(float, values))
