"""Hand sampled groups to the reward, as text."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from reward.functions.returned import read_score
from reward.mix import Mix
from reward.prefill import ends_with_assistant, opens_thought, prefill_of
from reward.records import Failure, Sample, Score, Transcript
from trainer.base.seeds import Stream
from trainer.data.prompts import Prompt
from trainer.rollout.episodes.records import Episode, length_of
from workers.records import Group, Response
from workers.sequences import Sequences

Outcome = Score | Failure
# A template opens a turn, and any think block, within so many tokens.
_OPENING_TOKENS = 16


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
        if isinstance(response, Episode):
            return self._episode(prompt, response, in_thought, seed)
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

    def _episode(self, prompt: Prompt, episode: Episode, in_thought: bool, seed: int) -> Sample:
        summary, last = episode.summary, episode.turns[-1]
        sample = self.answer(prompt, Response.of(last.token_ids), in_thought, seed)
        if last.parent:
            opening = self._decode(list(last.parent.token_ids[-_OPENING_TOKENS:]), keep_special=True)
            sample = replace(sample, in_thought=opens_thought(opening), prefill="")
        transcript = Transcript(
            self.text(episode),
            self.text(episode, keep_special=True),
            summary.messages[summary.first_reply :],
            summary.extra_info,
            agent_score(summary.reward, summary.reward_parts),
            summary.reward_is_added,
            summary.failure,
        )
        return replace(
            sample,
            tokens=summary.length,
            ended=episode.ended,
            token_ids=episode.token_ids,
            transcript=transcript,
        )

    def length(self, response: Response) -> int:
        return length_of(response)

    def text(self, response: Response, *, keep_special: bool = False) -> str:
        """Of an episode, this has its turns and what lies between them, a sequence after another."""
        runs = [response.token_ids] if response.is_one_turn else _from_first_turns(response)
        # Not every model marks its end tokens as special.
        kept = ([token for token in run if token not in self._end_ids] for run in runs)
        return "\n".join(self._decode(run, keep_special) for run in kept)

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
                is_for_training = seed[1:2] != (Stream.VALIDATION,)
                answers.append(
                    replace(
                        answer, group=number, steps_done=_steps_done(seed), is_for_training=is_for_training
                    )
                )
        scored = self._reward.score(answers)
        failures = iter(scored.failures)
        outcomes = (score or next(failures) for score in scored.scores)
        return [[next(outcomes) for _ in group.responses] for _, _, group in items]


def agent_score(reward: float | None, parts: dict[str, Any]) -> Score | None:
    """It is logged as that of a reward function which returned the same."""
    return None if reward is None else read_score(parts | {"score": reward} if parts else reward)


def _from_first_turns(response: Response) -> list[Sequence[int]]:
    # Any prompt serves, since it is cut off.
    sequences = Sequences.of([0], response)
    starts = {index: span.start for index, span in reversed(sequences.turns)}
    return [token_ids[starts[index] :] for index, token_ids in enumerate(sequences.token_ids)]


def _steps_done(seed: tuple[int, ...]) -> int:
    """A group's seed names its step. Training samples before that step's update, and validation after it."""
    match seed:
        case (_, Stream.VALIDATION, step, *_):
            return step
        case (_, _, step, *_):
            return step - 1
    return 0
