"""Score with POLAR (Dou et al. 2025), which rates a response by how well it matches a reference."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

from reward.errors import RewardError, quote
from reward.models.backends import ModelSource, ScoreIds
from reward.models.polar_input import PolarEncoder, PolarSettings, as_text
from reward.models.wire import polar_wire
from reward.records import DataRow, Results, Sample, Score
from reward.remote.server import Remote
from reward.think_format import whole_text, without_prefill

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_TRANSFORMS = {
    "clamp": lambda raw: min(1.0, max(0.0, (raw + 1) / 2)),
    "sigmoid": lambda raw: (1 + math.tanh(raw / 2)) / 2,  # This form cannot overflow.
}

_REFERENCE = "A week has seven days."
_PROBE_ROW = DataRow("", "How many days are there in a week?", _REFERENCE, {}, "the start-up check")
_GOOD_AND_BAD = [Sample(_PROBE_ROW, text, text) for text in (_REFERENCE, "Forty, or so my cat told me!")]


class PolarReward(ModelSource):
    """Scores with the POLAR model at the path `name`. `sanity_check` tries its ranking at start-up."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        model: ScoreIds | Remote,
        settings: PolarSettings,
        *,
        name: str,
        sanity_check: bool,
        section: str = "reward",
    ) -> None:
        self._tokenizer = tokenizer
        self._encoder = PolarEncoder(tokenizer, settings, section)
        self._strips_think = settings.strip_think
        self._transform = _TRANSFORMS.get(settings.score_transform)
        self._sanity_check, self._section = sanity_check, section
        super().__init__(f"POLAR model {name}", model, lambda remote: polar_wire(remote, name), section)

    def check(self, data_rows: Iterable[DataRow]) -> None:
        self.check_rows(data_rows)
        if self._is_remote:
            self._probe()

    def check_rows(self, data_rows: Iterable[DataRow]) -> None:
        for data_row in data_rows:
            _prompt_and_reference(data_row)

    def check_loaded(self) -> None:
        if not self._is_remote:
            self._probe()

    def stream(self, samples: Sequence[Sample]) -> Results:
        texts = [whole_text(without_prefill(item)) if self._strips_think else item.text for item in samples]
        encoded = [
            self._encoder.encode(*_prompt_and_reference(item.data_row), text)
            for item, text in zip(samples, texts, strict=True)
        ]
        inputs = [
            item.text if self._is_remote else self._tokenizer.encode(item.text, verbose=False)
            for item in encoded
        ]
        with closing(self._run_model(samples, inputs, [item.truncated for item in encoded])) as results:
            for index, result in results:
                if self._transform and isinstance(result, Score):
                    result = Score(self._transform(result.value), result.parts | {"polar_raw": result.value})
                yield index, result

    def _probe(self) -> None:
        results = self.score(_GOOD_AND_BAD, fail_fast=True)
        # Raw scores, since clamping can make two different ones equal.
        good, bad = (item.parts.get("polar_raw", item.value) for item in results if isinstance(item, Score))
        if self._sanity_check and good <= bad:
            raise RewardError(
                f"The {self.name} failed the start-up check: it gave {good:g} to a response that equals its "
                f"reference and {bad:g} to a wrong one. Check that it has POLAR's weights and that "
                f"{self._section}.reward_model.model_path has their tokenizer, or set "
                f"{self._section}.remote.sanity_check=false."
            )


def _prompt_and_reference(data_row: DataRow) -> tuple[str, str]:
    def read(field: str, value: Any) -> str:
        try:
            return as_text(value)
        except ValueError as error:
            raise RewardError(
                f"{data_row.where}: POLAR cannot read {field} {quote(value)}: {error}. "
                "Correct or remove the row."
            ) from error

    reference = read("the ground truth", _messages_if_saved_as_text(data_row.ground_truth))
    if not reference.strip():
        raise RewardError(
            f"{data_row.where}: POLAR needs a reference, and the ground truth is blank. Correct or "
            "remove the row."
        )
    return read("the prompt", data_row.prompt), reference


def _messages_if_saved_as_text(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):
            items = json.loads(value)
            if items and all(isinstance(item, dict) and {"role", "content"} <= item.keys() for item in items):
                return items
    return value
