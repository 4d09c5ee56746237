"""Hand sampled groups to the reward, as text."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from transformers import PreTrainedTokenizerBase

from reward.mix import Mix
from reward.prefill import ends_with_assistant, opens_thought, prefill_of
from reward.records import Failure, Sample, Score
from trainer.base.seeds import Stream
from trainer.data.prompts import Prompt
from workers.records import Group, Response

Outcome = Score | Failure


@dataclass(frozen=True)
class ScoredGroup:
    """It holds only the responses that have a score."""

    prompt: Prompt
    group: Group
    scores: list[Score]
    # The score of a greedy response, for an estimator that asks for one.
    baseline: float | None = None
    uid: str = ""

    @classmethod
    def of(
        cls, prompt: Prompt, group: Group, outcomes: Sequence[Outcome | None], baseline: float | None = None
    ) -> "ScoredGroup":
        pairs = [
            (r, score) for r, score in zip(group.responses, outcomes, strict=True) if isinstance(score, Score)
        ]
        return cls(
            prompt, Group(group.prompt_ids, [r for r, _ in pairs]), [score for _, score in pairs], baseline
        )


class TextReader:
    """Turns tokens into what a reward reads."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, end_ids: frozenset[int]) -> None:
        self._tokenizer, self._end_ids = tokenizer, end_ids

    def answer(self, prompt: Prompt, response: Response, in_thought: bool, seed: int = 0) -> Sample:
        """`in_thought` is `opens_thought(prompt)`, which decodes the prompt and so serves a whole group."""
        return Sample(
            prompt.data_row,
            self.text(response),
            self.text(response, keep_special=True),
            tokens=self.length(response),
            ended=response.ended,
            seed=seed,
            in_thought=in_thought,
            token_ids=response.token_ids,
            prefill=self.prefill(prompt, response.token_ids),
        )

    def length(self, response: Response) -> int:
        return len(response.token_ids)

    def text(self, response: Response, *, keep_special: bool = False) -> str:
        # Not every model marks its end tokens as special.
        return self._decode(
            [token for token in response.token_ids if token not in self._end_ids], keep_special
        )

    def prompt_text(self, prompt: Prompt) -> str:
        return self._decode(list(prompt.token_ids), keep_special=False)

    def opens_thought(self, prompt: Prompt) -> bool:
        return opens_thought(self._decode(list(prompt.token_ids), keep_special=True), prompt.data_row.prompt)

    def prefill(self, prompt: Prompt, response_ids: Sequence[int] = ()) -> str:
        if not ends_with_assistant(prompt.data_row.prompt):
            return ""
        ids, first = list(prompt.token_ids), list(response_ids[:1])
        before, after, joined = (self._decode(part, keep_special=True) for part in (ids, first, ids + first))
        prefill = prefill_of(before, prompt.data_row.prompt)
        # SentencePiece drops the space that a response starts with.
        return f"{prefill} " if prefill and joined == f"{before} {after}" else prefill

    def _decode(self, ids: list[int], keep_special: bool) -> str:
        return str(
            self._tokenizer.decode(
                ids, skip_special_tokens=not keep_special, clean_up_tokenization_spaces=False
            )
        )


class Scorer(TextReader):
    def __init__(self, reward: Mix, tokenizer: PreTrainedTokenizerBase, end_ids: frozenset[int]) -> None:
        super().__init__(tokenizer, end_ids)
        self._reward = reward
        self.check_failures, self.close = reward.check_failures, reward.close

    def score(self, items: Sequence[tuple[Prompt, tuple[int, ...], Group]]) -> list[list[Outcome]]:
        """Each group comes with its prompt and the seed that it was sampled with."""
        answers = []
        for number, (prompt, seed, group) in enumerate(items):
            in_thought = self.opens_thought(prompt)
            for sample, response in enumerate(group.responses):
                own_seed = int(np.random.SeedSequence([Stream.GLOBAL, *seed, sample]).generate_state(1)[0])
                answer = self.answer(prompt, response, in_thought, own_seed)
                answers.append(replace(answer, group=number, steps_done=_steps_done(seed)))
        scored = self._reward.score(answers)
        failures = iter(scored.failures)
        outcomes = (score or next(failures) for score in scored.scores)
        return [[next(outcomes) for _ in group.responses] for _, _, group in items]


def _steps_done(seed: tuple[int, ...]) -> int:
    """A group's seed names its step. Training samples before that step's update, and validation after it."""
    match seed:
        case (_, Stream.VALIDATION, step, *_):
            return step
        case (_, _, step, *_):
            return step - 1
    return 0
