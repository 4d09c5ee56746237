"""Score with a judge and a rubric: each response alone, or by ranking its group."""

import random
import statistics
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import NamedTuple

from reward.errors import RewardError, printable, quote
from reward.judges.chat import Ask, Query, Reply
from reward.judges.prompt import Prompter, Question, Turns
from reward.judges.quoting import Defuser
from reward.judges.verdict import Ranking, Scale, Unreadable
from reward.records import DataRow, Failure, Results, Sample, Score, Source

_QUOTED_CHARACTERS = 160
_PROBE = Query([{"role": "user", "content": "Say yes."}], 0)


@dataclass(frozen=True)
class JudgeSettings:
    """The keys under `reward.judge`, with the rubric's file read."""

    rubric: str | None
    rubric_key: str | None = None
    mode: str = "score"
    min_score: int = 0
    max_score: int = 10
    orders: int = 2
    show_reference: bool = True
    strip_think: bool = False
    reminders: int = 1


@dataclass(frozen=True)
class JudgeModel:
    name: str
    ask: Ask
    # The key that limits a reply, with its value, for messages.
    limit: str
    # What its tokenizer reads as one added token. None if that is not known.
    control_tokens: Collection[str] | None = None
    is_remote: bool = False
    close: Callable[[], None] = lambda: None


class _Judgement(NamedTuple):
    rewards: list[float]  # one for each response that was shown
    reasoning: str


@dataclass
class _Case:
    """Samples that get their scores together, from one request for each order of their distinct responses."""

    data_row: DataRow
    seed: int
    # Each distinct response, with the indices of its samples.
    responses: dict[Turns, list[int]]
    is_ranked: bool
    orders: list[list[Turns]] = field(default_factory=list)
    judgements: dict[int, _Judgement] = field(default_factory=dict)
    has_failed: bool = False


class JudgeReward(Source):
    """A reward from 0 to 1. A reply without exactly one readable verdict is a failure."""

    def __init__(self, settings: JudgeSettings, model: JudgeModel, section: str = "reward") -> None:
        self._settings, self._model, self._keys = settings, model, f"{section}.judge"
        self._first_row: DataRow | None = None
        self._has_own_rubrics = False
        self.name = f"judge {model.name}" + (", ranking each group" if settings.mode == "rank" else "")
        self.reads_truth = settings.show_reference
        self._scale = Scale(settings.min_score, settings.max_score)
        self._prompter = Prompter(
            settings.rubric,
            settings.rubric_key,
            show_reference=settings.show_reference,
            strip_think=settings.strip_think,
            defuse=Defuser(model.control_tokens),
            keys=self._keys,
        )

    def check(self, data_rows: Iterable[DataRow]) -> None:
        self.check_rows(data_rows)
        for _, reply in self._model.ask([_PROBE]) if self._model.is_remote else ():
            if isinstance(reply, str):
                raise RewardError(f"The judge {self._model.name} failed on the start-up probe: {reply}.")

    def check_rows(self, data_rows: Iterable[DataRow]) -> None:
        for data_row in data_rows if self._settings.rubric_key else ():
            self._prompter.rubric_of(data_row)
            self._first_row = self._first_row or data_row
            self._has_own_rubrics = self._has_own_rubrics or bool(self._prompter.own_rubric_of(data_row))

    def warnings(self) -> list[str]:
        """Warn if none of the rows checked so far has the rubric's key, which is then likely mistyped."""
        if self._has_own_rubrics or not (data_row := self._first_row):
            return []
        return [
            f"No row has a rubric under {self._keys}.rubric_key={self._settings.rubric_key}, so the judge "
            f"reads only the common one. The extra_info of {data_row.where} has "
            f"{quote(list(data_row.extra_info))}."
        ]

    def close(self) -> None:
        self._model.close()

    def stream(self, samples: Sequence[Sample]) -> Results:
        asked: list[tuple[_Case, int]] = []
        for case in self._cases(samples):
            if case.is_ranked and len(case.responses) == 1:
                tie = Score(
                    0.5, {"judge_reasoning": "The group's responses are equal, so no judge was asked."}
                )
                yield from ((index, tie) for indices in case.responses.values() for index in indices)
            else:
                case.orders = self._orders(case)
                asked += ((case, number) for number in range(len(case.orders)))
        questions = [(self._question(case, number), case.seed + number) for case, number in asked]
        with closing(self._judge(questions)) as judgements:
            for position, judgement in judgements:
                case, number = asked[position]
                if case.has_failed:
                    continue
                if isinstance(judgement, str):
                    # The other orders alone would favour a position.
                    case.has_failed = True
                    yield from self._failures(case, judgement)
                    continue
                case.judgements[number] = judgement
                if len(case.judgements) == len(case.orders):
                    yield from _scores(case)

    def _cases(self, samples: Sequence[Sample]) -> Iterator[_Case]:
        groups: dict[tuple[int, str], list[int]] = {}
        for index, sample in enumerate(samples):
            groups.setdefault((sample.group, sample.data_row.where), []).append(index)
        for indices in groups.values():
            first = samples[indices[0]]
            # A ranking's mean is always a half, so it would tell a validation nothing.
            if self._settings.mode == "rank" and first.is_for_training and len(indices) > 1:
                responses: dict[Turns, list[int]] = {}
                for index in indices:
                    responses.setdefault(self._prompter.response_of(samples[index]), []).append(index)
                yield _Case(first.data_row, first.seed, responses, is_ranked=True)
                continue
            # Equal responses get one score, or a judge's noise would give them advantages.
            alone: dict[tuple[str, Turns], _Case] = {}
            for index in indices:
                sample = samples[index]
                turns = self._prompter.response_of(sample)
                case = _Case(sample.data_row, sample.seed, {turns: []}, is_ranked=False)
                # Each line of a dump has its own copy of the row.
                alone.setdefault((repr(sample.data_row), turns), case).responses[turns].append(index)
            yield from alone.values()

    def _orders(self, case: _Case) -> list[list[Turns]]:
        """Shuffle, and then reverse, so that of any two responses each comes first equally often."""
        orders, generator = list[list[Turns]](), random.Random(case.seed)
        for number in range(self._settings.orders if case.is_ranked else 1):
            is_reversed = number % 2 == 1
            orders.append(
                orders[-1][::-1] if is_reversed else generator.sample([*case.responses], len(case.responses))
            )
        return orders

    def _question(self, case: _Case, number: int) -> Question:
        order = case.orders[number]
        form = (
            Ranking(tuple(len(case.responses[turns]) for turns in order)) if case.is_ranked else self._scale
        )
        return self._prompter.question(case.data_row, order, form)

    def _judge(
        self, questions: Sequence[tuple[Question, int]]
    ) -> Generator[tuple[int, _Judgement | str], None, None]:
        """Yield each question's index with its judgement, or with why there is none."""
        waiting = {index: question for index, (question, _) in enumerate(questions)}
        written: dict[int, list[str]] = {index: [] for index in waiting}
        for reminders_left in reversed(range(self._settings.reminders + 1)):
            asked, waiting = list(waiting.items()), {}
            if not asked:
                return
            queries = [Query(question.chat, questions[i][1], question.shared) for i, question in asked]
            with closing(self._model.ask(queries)) as replies:
                for position, reply in replies:
                    index, question = asked[position]
                    if isinstance(reply, str):
                        asked_again = "it gave no readable verdict, and on being reminded, "
                        yield index, asked_again + reply if written[index] else reply
                        continue
                    written[index] += filter(None, (reply.thinking, reply.text))
                    if reply.is_cut_off:
                        yield index, f"its reply was cut off at {self._model.limit}. {_ending(reply)}"
                        continue
                    try:
                        rewards = question.form.read(reply.text, question.code)
                    except Unreadable as problem:
                        if reminders_left:
                            waiting[index] = self._prompter.reminder(question, reply.text)
                        else:
                            yield index, f"its reply {problem}. {_ending(reply)}"
                    else:
                        yield index, _Judgement(rewards, "\n\n".join(written[index]))

    def _failures(self, case: _Case, cause: str) -> Iterator[tuple[int, Failure]]:
        subject = "the responses" if case.is_ranked else "a response"
        failure = Failure(
            f"The judge {self._model.name} failed on {subject} to {case.data_row.where}: {cause}."
        )
        return ((index, failure) for indices in case.responses.values() for index in indices)


def _scores(case: _Case) -> Iterator[tuple[int, Score]]:
    judgements = [case.judgements[number] for number in range(len(case.orders))]
    for turns, indices in case.responses.items():
        places = [order.index(turns) for order in case.orders]
        rewards = [judgement.rewards[place] for judgement, place in zip(judgements, places, strict=True)]
        parts: dict[str, str | float] = {"judge_reasoning": judgements[0].reasoning}
        if case.is_ranked:
            labels = Ranking((1,) * len(case.responses)).labels
            parts["judge_reasoning"] = "\n\n".join(
                f"[Shown as response {labels[place]}]\n{judgement.reasoning}"
                for judgement, place in zip(judgements, places, strict=True)
            )
        if len(rewards) > 1:
            parts["judge_order_gap"] = max(rewards) - min(rewards)
        yield from ((index, Score(statistics.fmean(rewards), parts)) for index in indices)


def _ending(reply: Reply) -> str:
    return f"It ends with {printable((reply.text or reply.thinking)[-_QUOTED_CHARACTERS:])!r}"
