"""Read all rows, go on past the bad ones, and tokenise as many as a few seconds allow."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from data_prep.errors import DataError
from data_prep.reader import read_records
from data_prep.schema import parse_row
from reward.records import Question
from trainer.check.findings import MISTAKES, Findings
from trainer.config.schema import Data
from trainer.errors import UserError
from trainer.prompts import Prompt, Prompts, PromptSet, load_prompts
from trainer.rendering import Renderer

# Up to both, all rows are tokenised. Beyond, so many are drawn, and the longest texts are added.
SAMPLED_ROWS = 4_000
_SAMPLED_CHARACTERS = 3_000_000
_FEWEST_SAMPLED = 200
_LONGEST_SHARE = 0.05
_ROWS_AT_ONCE = 256


class Listed(Prompts):
    """Prompts that are held as objects."""

    def __init__(self, prompts: list[Prompt]) -> None:
        self._prompts = prompts
        by_length = max(prompts, key=lambda prompt: len(prompt.token_ids), default=None)
        by_id = max(prompts, key=lambda prompt: max(prompt.token_ids, default=0), default=None)
        self.extremes = [by_length, by_id] if by_length and by_id else []

    def __len__(self) -> int:
        return len(self._prompts)

    def __getitem__(self, place: int) -> Prompt:
        return self._prompts[place]

    def questions(self) -> Iterator[Question]:
        return (prompt.question for prompt in self._prompts)


@dataclass(frozen=True)
class Reading:
    """Rows without tokens, after `*_max_samples`."""

    prompts: Prompts
    rows_read: int
    bad: int = 0


@dataclass(frozen=True)
class Sample(PromptSet):
    """`prompts` are those that were tokenised and kept. With `is_whole` off, the counts are scaled up."""

    kept: int = 0
    bad: int = 0
    is_whole: bool = True
    # In tokens, before any is dropped or cut: of the rows drawn at random, and the most of any row tried.
    lengths: Sequence[int] = field(default_factory=list)
    most_tokens: int = 0

    def describe(self) -> str:
        about = "" if self.is_whole else "about "
        changes = {
            "left out by max_samples": self.rows_read - self.rows_chosen - self.bad,
            "bad": self.bad,
            "dropped as too long": self.rows_chosen - self.kept,
            "truncated": self.truncated,
        }
        details = [f"{count:,} {what}" for what, count in changes.items() if count]
        sampled = "" if self.is_whole else f" (from a sample of {len(self.lengths):,})"
        return ", ".join([f"{about}{self.kept:,} of {self.rows_read:,} rows", *details]) + sampled


def read_rows(files: Sequence[str], max_samples: int, data: Data, seed: int, findings: Findings) -> Reading:
    """Raises if no row can be read."""
    try:
        rows = load_prompts(files, max_samples, data, seed, None)
        return Reading(rows.prompts, rows.rows_read)
    except MISTAKES as error:
        first = error
    questions: list[Question] = []
    faults: list[tuple[str, str]] = []
    for file in files:
        with findings.noting():
            for question in _good_rows(file, data, faults):
                questions.append(question)
    findings.add_for_rows(faults)
    if not any(message == str(first) for _, message in faults):
        findings.add(str(first))
    if not questions:
        raise UserError(findings.problems[-1])
    chosen = questions[:max_samples] if max_samples > 0 else questions
    prompts = [Prompt(index, question, []) for index, question in enumerate(chosen)]
    return Reading(Listed(prompts), len(questions) + len(faults), len(faults))


def _good_rows(file: str, data: Data, faults: list[tuple[str, str]]) -> Iterator[Question]:
    if file.startswith("builtin:"):
        yield from load_prompts([file], -1, data, 0, None).prompts.questions()
        return
    for record in read_records(file):
        try:
            row = parse_row(record, data.prompt_key, data.extra_keys)
        except DataError as error:
            faults.append((record.where, str(error)))
        else:
            yield Question(row.data_source, row.prompt, row.ground_truth, row.extra_info, row.where)


def sample_rows(reading: Reading, data: Data, renderer: Renderer, findings: Findings) -> Sample:
    """As `load_prompts` does for all rows."""
    rows, limit = reading.prompts, data.max_prompt_length
    drawn, longest = _choose(rows)
    tried = [rows[place] for place in sorted(drawn | longest)]
    if any(not isinstance(prompt.question.prompt, str) for prompt in tried):
        renderer.check_template()
    faults: list[tuple[str, str]] = []
    kept, lengths, most = [], [], 0
    for place, prompt in zip(sorted(drawn | longest), _tokenised(tried, renderer, faults), strict=True):
        if not prompt:
            continue
        length, where = len(prompt.token_ids), prompt.question.where
        most = max(most, length)
        if place in drawn:
            lengths.append(length)
        if length <= limit:
            kept.append(prompt)
        elif not data.filter_overlong_prompts:
            if data.truncation == "error":
                faults.append((where, _overlong(where, length, limit)))
            kept.append(
                replace(prompt, token_ids=renderer.truncate(list(prompt.token_ids), limit, data.truncation))
            )
    findings.add_for_rows(faults)
    if tried and not most:
        raise UserError(findings.problems[-1])

    scale = len(rows) / max(1, len(drawn))
    usable, overlong = round(len(lengths) * scale), round(sum(own > limit for own in lengths) * scale)
    return Sample(
        prompts=Listed(kept),
        rows_read=reading.rows_read,
        rows_chosen=usable,
        truncated=0 if data.filter_overlong_prompts or data.truncation == "error" else overlong,
        kept=usable - overlong * data.filter_overlong_prompts,
        bad=reading.bad + len(rows) - usable,
        is_whole=len(drawn) == len(rows),
        lengths=lengths,
        most_tokens=most,
    )


def is_dropped(prompt: Prompt, data: Data, renderer: Renderer) -> bool:
    if not data.filter_overlong_prompts:
        return False
    (tokenised,) = _tokenised([prompt], renderer, [])
    return tokenised is not None and len(tokenised.token_ids) > data.max_prompt_length


def _choose(rows: Prompts) -> tuple[set[int], set[int]]:
    """The places of a random sample, and of the longest texts, which are the likeliest to stop a run."""
    sizes = np.fromiter((len(str(question.prompt)) for question in rows.questions()), int, len(rows))
    affordable = _SAMPLED_CHARACTERS * len(rows) // max(1, int(sizes.sum()))
    count = min(SAMPLED_ROWS, max(affordable, _FEWEST_SAMPLED))
    if count >= len(rows):
        return set(range(len(rows))), set()
    drawn = np.random.default_rng(0).choice(len(rows), count, replace=False)
    longest = np.argsort(-sizes, kind="stable")[: max(1, int(count * _LONGEST_SHARE))]
    longest = longest[: 1 + np.searchsorted(np.cumsum(sizes[longest]), _SAMPLED_CHARACTERS // 2)]
    return set(drawn.tolist()), set(longest.tolist())


def _tokenised(
    prompts: list[Prompt], renderer: Renderer, faults: list[tuple[str, str]], at_once: int = _ROWS_AT_ONCE
) -> Iterator[Prompt | None]:
    """None stands for a prompt that cannot be rendered."""
    for start in range(0, len(prompts), at_once):
        part = prompts[start : start + at_once]
        try:
            encoded = renderer.encode([prompt.question for prompt in part])
        except UserError as error:
            if len(part) > 1:
                yield from _tokenised(part, renderer, faults, 1)
            else:
                faults.append((part[0].question.where, str(error)))
                yield None
        else:
            yield from (replace(prompt, token_ids=ids) for prompt, ids in zip(part, encoded, strict=True))


def _overlong(where: str, length: int, limit: int) -> str:
    return (
        f"{where}: the prompt has {length:,} tokens, more than data.max_prompt_length={limit}. Raise that, "
        "drop such rows with data.filter_overlong_prompts=true, or cut them with data.truncation=left."
    )
