"""Score with a sequence classifier, local or on a vLLM server."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from reward.models.backends import ModelSource, ScoreIds
from reward.models.classifier_input import InputEncoder
from reward.models.wire import classifier_wire
from reward.records import DataRow, Results, Sample
from reward.remote.server import Remote

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_PROBE = Sample(DataRow("", "Hi", None, {}, "the start-up probe"), "Hi", "Hi")


class ModelReward(ModelSource):
    """Scores a sample with a classifier's raw logit, reading at most `max_length` tokens.

    `label` (an index) and `up_to_scored_token`, which drops trailing padding, are only for a server.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        model: ScoreIds | Remote,
        *,
        name: str,
        max_length: int | None,
        label: int | None = None,
        up_to_scored_token: Callable[[list[int]], list[int]] = list,
        section: str = "reward",
    ) -> None:
        name = f"reward model {name}"
        self._encoder = InputEncoder(tokenizer, name, max_length, section)
        self._up_to_scored_token = up_to_scored_token
        super().__init__(name, model, lambda remote: classifier_wire(remote, label, section), section)
        if not self._encoder.reads_prompt:
            self.name += " (no chat template: it reads the response alone)"

    def check(self, data_rows: Iterable[DataRow]) -> None:
        self.check_rows(data_rows)
        if self._is_remote:
            self.score([_PROBE], fail_fast=True)

    def check_rows(self, data_rows: Iterable[DataRow]) -> None:
        self._encoder.check(data_rows)

    def warnings(self) -> list[str]:
        """Return warnings about what the chat template leaves out of the rows checked so far."""
        return [
            f"The chat template of the {self._model_name} leaves out {part}, as in {where}. The model "
            "scores responses without seeing that part of the prompt."
            for part, where in self._encoder.left_out.items()
        ]

    def stream(self, samples: Sequence[Sample]) -> Results:
        encoded = [self._encoder.encode(sample) for sample in samples]
        inputs = [self._up_to_scored_token(item.ids) if self._is_remote else item.ids for item in encoded]
        return self._run_model(samples, inputs, [item.truncated for item in encoded])
