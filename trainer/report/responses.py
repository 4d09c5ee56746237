"""Choose the groups that fit in a page. Dumps are read a group at a time, so their size does not matter."""

import hashlib
import heapq
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainer.base.files import json_line
from trainer.base.json_lines import number
from trainer.base.progress import with_progress
from trainer.report.conversation import episode_fields
from trainer.report.correlation import Covariation
from trainer.store.dump_scores import MeanScores
from trainer.store.dumps import IMAGES, TOOLS, Line, groups_in, length_of, parts_of
from trainer.store.run_folder import Curve

# At most this many bytes of dumps are read for each byte of room. Beyond that, steps are skipped.
_READ_FACTOR = 40


@dataclass
class Responses:
    """What the page holds of one kind of dump."""

    steps: int
    steps_read: int = 0
    groups_read: int = 0
    # As embedded JSON, in the order of the dumps.
    groups: list[bytes] = field(default_factory=list)
    # How many of them are there only for their high scores.
    kept_for_score: int = 0
    # From all that was read: `score`, `length` and `correlation`.
    curves: dict[str, Curve] = field(default_factory=dict)
    scores: dict[int, MeanScores] = field(default_factory=dict)
    covariations: dict[int, Covariation] = field(default_factory=dict)


class _Sample:
    """Keeps the items of the lowest rank that fit."""

    def __init__(self, room: int) -> None:
        self._room, self.used = room, 0
        self._heap: list[tuple[float, int, bytes]] = []
        self._refused = math.inf

    def takes(self, rank: float) -> bool:
        return rank < self._refused

    def add(self, rank: float, place: int, item: bytes) -> None:
        if self.takes(rank) and len(item) <= self._room:
            heapq.heappush(self._heap, (-rank, place, item))
            self.used += len(item)
            self.shrink(self._room)

    def shrink(self, room: int) -> None:
        while self.used > room:
            negated, _, dropped = heapq.heappop(self._heap)
            self.used, self._refused = self.used - len(dropped), -negated

    def drop_ties(self) -> None:
        """Keep only the items that rank before every item that was refused."""
        while self._heap and not self.takes(-self._heap[0][0]):
            self.shrink(self.used - 1)

    def by_place(self) -> dict[int, bytes]:
        return {place: item for _, place, item in self._heap}


def embedded(fields: dict[str, Any]) -> bytes:
    """Encode JSON for a script element. Without `<`, it can neither end the element nor open a comment."""
    # Half of a surrogate pair becomes its JSON escape.
    return json_line(fields).replace("<", "\\u003c").encode(errors="backslashreplace")


def size_of(files: dict[int, Path]) -> int:
    return sum(file.stat().st_size for file in files.values() if file.exists())


def read_responses(kind: str, files: dict[int, Path], room: int, gaps: list[str]) -> Responses:
    """Prompts are ranked by a hash, so a prompt that is kept at one step is kept at all.

    Up to half of the room goes to each step's first group, so that few steps are empty. Up to a twentieth
    goes to the groups with the highest scores, since a gamed reward shows there and a sample would miss them.
    """
    steps = _spread(list(files), room * _READ_FACTOR / max(size_of(files), 1))
    responses, sample, firsts = Responses(len(files), len(steps)), _Sample(room), _Sample(room // 2)
    best = _Sample(room // 20)
    for step in with_progress(steps, "Reading dumps", len(steps)):
        stats, responses.scores[step] = _StepStats(), MeanScores(kind)
        for place, lines in enumerate(groups_in(files[step], _has_output, gaps)):
            responses.groups_read += 1
            stats.add(lines)
            responses.scores[step].add(lines)
            prompt = _prompt_id(lines[0])
            by_prompt = (sample, firsts) if place == 0 else (sample,)
            ranks: dict[_Sample, float] = dict.fromkeys(by_prompt, int(prompt, 16))
            if scores := [score for line in lines if (score := number(line.get("score"))) is not None]:
                ranks[best] = -max(scores)
            if any(chosen.takes(rank) for chosen, rank in ranks.items()):
                text = embedded(_group(step, prompt, lines))
                for chosen, chosen_rank in ranks.items():
                    chosen.add(chosen_rank, responses.groups_read, text)
        responses.covariations[step] = stats.covariation
        for name, value in stats.values():
            responses.curves.setdefault(name, {})[step] = number(value)
    best.drop_ties()
    if len(sample.by_place()) < responses.groups_read:
        sample.shrink(room - firsts.used - best.used)
    kept = sample.by_place() | firsts.by_place()
    added = {
        place: b'{"keptForScore":true,' + text[1:]
        for place, text in best.by_place().items()
        if place not in kept
    }
    responses.groups = [text for _, text in sorted((kept | added).items())]
    responses.kept_for_score = len(added)
    return responses


def _spread(steps: list[int], share: float) -> list[int]:
    """Choose that share of the steps evenly, and always the first and the last."""
    count = max(2, int(len(steps) * share))
    return (
        steps if count >= len(steps) else [steps[i * (len(steps) - 1) // (count - 1)] for i in range(count)]
    )


def _has_output(line: Line) -> bool:
    return isinstance(line.get("output"), str)


def _prompt_id(line: Line) -> str:
    """Hash a prompt's content, so that its id is the same in validation, and under another chat template."""
    prompt = [line["raw_prompt"], line.get(TOOLS)] if line.get("raw_prompt") else line.get("input")
    content = ascii([line.get("data_source"), prompt, line.get("gts"), line.get(IMAGES)])
    return hashlib.blake2b(content.encode(), digest_size=6).hexdigest()


def _text(value: Any) -> str | None:
    return value if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False)


def _messages(line: Line) -> list[list[str | None]]:
    """Return the prompt as pairs of role and content."""
    chat = line.get("raw_prompt")
    if isinstance(chat, list) and chat and all(isinstance(message, dict) for message in chat):
        return [[_text(message.get("role")), _text(message.get("content")) or ""] for message in chat]
    return [[None, _text(line.get("input")) or ""]]


def _group(step: int, prompt: str, lines: list[Line]) -> dict[str, Any]:
    first = lines[0]
    return {
        "step": step,
        "prompt": prompt,
        "uid": _text(first.get("uid")),
        "source": _text(first.get("data_source")),
        "messages": _messages(first),
        "images": len(images) if isinstance(images := first.get(IMAGES), list) else 0,
        "truth": _text(first.get("gts")),
        "extra": _text(first.get("extra_info") or None),
        "responses": [
            {
                "text": _text(line.get("raw_output")) or line["output"],
                "score": number(line.get("score")),
                "old": number(line.get("old_score")),
                "advantage": number(line.get("advantage")),
                "tokens": number(length_of(line)),
                "cut": line.get("response_ended") is False,
                "parts": [
                    [name, part if isinstance(part, float) else _text(part)]
                    for name, part in parts_of(line).items()
                ],
            }
            | episode_fields(line)
            for line in lines
        ],
    }


class _StepStats:
    """A step's means, and the correlation of length and score within its groups."""

    def __init__(self) -> None:
        self._count = 0
        self._score = self._length = 0.0
        self.covariation = Covariation()

    def add(self, lines: list[Line]) -> None:
        scored = [(number(line.get("score")), number(length_of(line)) or 0) for line in lines]
        if not (pairs := [(score, length) for score, length in scored if score is not None]):
            return
        scores, lengths = zip(*pairs, strict=True)
        self._count += len(pairs)
        self._score += sum(scores)
        self._length += sum(lengths)
        self.covariation.add(scores, lengths)

    def values(self) -> Iterator[tuple[str, float]]:
        if self._count:
            yield "score", self._score / self._count
        if self._length:
            yield "length", self._length / self._count
        if (correlation := self.covariation.correlation) is not None:
            yield "correlation", correlation
