"""Score with a sequence classifier, local or on a vLLM server."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from reward.models.backends import Backend, Local, ScoreIds, model_outcomes
from reward.models.classifier_input import InputEncoder
from reward.models.wire import classifier_wire
from reward.outcomes import collect
from reward.records import DataRow, Failure, Sample, Score
from reward.remote.client import Client
from reward.remote.server import Remote

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_PROBE = Sample(DataRow("", "Hi", None, {}, "the start-up probe"), "Hi", "Hi")


class ModelReward:
    """The raw output of `model`, given inputs of at most `max_length` tokens. `name` is the model's.

    A server is told nothing of the model's config, so only it needs `label` (an index) and `pad_token_id`.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        model: ScoreIds | Remote,
        *,
        name: str,
        max_length: int | None,
        label: int | None = None,
        pad_token_id: int | None = None,
        section: str = "reward",
    ) -> None:
        self._model = f"reward model {name}"
        self._encoder = InputEncoder(tokenizer, self._model, max_length, section)
        self._pad_token_id = pad_token_id
        self._is_remote = isinstance(model, Remote)
        self._backend: Backend
        if isinstance(model, Remote):
            client = Client(
                model, classifier_wire(model.server_type, model.model, label, section), f"{section}.remote"
            )
            self._backend, self._model = client, f"{self._model} at {client.url}"
        else:
            self._backend = Local(model, self._model)
        self.name = self._model
        if not self._encoder.reads_prompt:
            self.name += " (no chat template: it reads the response alone)"

    def check(self, data_rows: Iterable[DataRow]) -> None:
        self.check_rows(data_rows)
        if self._is_remote:
            self.score([_PROBE], fail_fast=True)

    def check_rows(self, data_rows: Iterable[DataRow]) -> None:
        self._encoder.check(data_rows)

    def notes(self) -> list[str]:
        """For the user, on the rows that have been checked."""
        return [
            f"The chat template of the {self._model} leaves out {part}, as in {where}. The model scores "
            "responses without seeing that part of the prompt."
            for part, where in self._encoder.left_out.items()
        ]

    def check_loaded(self) -> None:
        """No pair of responses is ranked alike by every classifier, so there is nothing to try."""

    def score(self, answers: Sequence[Sample], *, fail_fast: bool = False) -> list[Score | Failure]:
        encoded = [self._encoder.encode(answer) for answer in answers]
        inputs = [self._up_to_scored_token(item.ids) if self._is_remote else item.ids for item in encoded]
        truncated = [item.truncated for item in encoded]
        return collect(model_outcomes(self._backend, self._model, answers, inputs, truncated), fail_fast)

    def close(self) -> None:
        self._backend.close()

    def _up_to_scored_token(self, ids: list[int]) -> list[int]:
        """vLLM reads a decoder at its last token, and transformers at the last that is not padding."""
        end = len(ids)
        while end > 1 and ids[end - 1] == self._pad_token_id:
            end -= 1
        return ids[:end]
