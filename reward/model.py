"""Score with a reward model, which arrives as a function from token ids to numbers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from reward.errors import RewardError
from reward.model_input import InputEncoder
from reward.records import Answer, Question, Score

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class ModelReward:
    """The raw output of `score_ids`, given inputs of at most `max_length` tokens. `name` is the model's."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        score_ids: Callable[[list[list[int]]], list[float]],
        *,
        name: str,
        max_length: int | None,
    ) -> None:
        self._model = f"reward model {name}"
        self._encoder = InputEncoder(tokenizer, self._model, max_length)
        self._score_ids = score_ids
        self.name = self._model
        if not self._encoder.reads_prompt:
            self.name += " (no chat template: it reads the response alone)"

    def check(self, questions: Iterable[Question]) -> None:
        self._encoder.check(questions)

    def score(self, answers: Sequence[Answer]) -> list[Score]:
        inputs = [self._encoder.encode(answer) for answer in answers]
        values = self._score_ids([encoded.ids for encoded in inputs])
        if len(values) != len(answers):
            raise RewardError(f"The {self._model} gave {len(values)} scores for {len(answers)} responses.")
        scores = []
        for answer, encoded, value in zip(answers, inputs, values, strict=True):
            if not math.isfinite(value):
                raise RewardError(
                    f"The {self._model} gave {value} for a response to {answer.question.where}. "
                    "Check its weights, and that its precision is not float16, which can overflow."
                )
            scores.append(Score(float(value), {"rm_truncated": encoded.truncated}))
        return scores
