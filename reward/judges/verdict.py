"""The two forms of a verdict: how a judge is asked for one, and how it is read as rewards from 0 to 1."""

import re
from dataclasses import dataclass
from itertools import count, islice, product
from string import ascii_uppercase

from reward.errors import quote
from reward.think_format import CLOSE, OPEN

# A number, perhaps with its scale, that nothing qualifies: not "7-8", "7 or 8", "7,5" or "7%".
_NUMBER = re.compile(r"(-?[0-9]{1,9}(?:\.[0-9]{1,9})?)(?: ?(?:/|out of) ?([0-9]{1,9}))?(?:\.?$|\. +[^\W\d])")
# A verdict may stand on the line below its label, but the "1." of a list there is none.
_GAP = r"[ \t\r]*(?:\n\s*+(?![0-9]+\. +\S))?"


class Unreadable(ValueError):
    """The message completes "its reply ..."."""


@dataclass(frozen=True)
class Scale:
    lowest: int
    highest: int

    def instruction(self, code: str) -> str:
        return f"First explain in a few sentences how far the response meets the rubric. {self.line(code)}"

    def line(self, code: str) -> str:
        return (
            f"End with one line in exactly this form, where N is a number from {self.lowest} (worst) to "
            f"{self.highest} (best):\nSCORE-{code}: N"
        )

    def read(self, reply: str, code: str) -> list[float]:
        values = set()
        for text in _after_label(reply, "SCORE", code, "N"):
            if not (match := _NUMBER.match(text)) or int(match[2] or self.highest) != self.highest:
                raise Unreadable(f"has the verdict {quote(text)}, which is not one number on the scale")
            values.add(float(match[1]))
        if len(values) > 1:
            raise Unreadable("has several verdicts that differ")
        if not self.lowest <= (value := values.pop()) <= self.highest:
            raise Unreadable(f"has the verdict {value:g}, which is not from {self.lowest} to {self.highest}")
        return [(value - self.lowest) / (self.highest - self.lowest)]


@dataclass(frozen=True)
class Ranking:
    """Of several responses. `weights` has the number of samples that each stands for, as some are equal."""

    weights: tuple[int, ...]

    @property
    def labels(self) -> list[str]:
        names = ("".join(letters) for size in count(1) for letters in product(ascii_uppercase, repeat=size))
        return list(islice(names, len(self.weights)))

    def instruction(self, code: str) -> str:
        task = "First explain briefly how far each response meets the rubric. Their order means nothing."
        return f"{task} {self.line(code)}"

    def line(self, code: str) -> str:
        return (
            f"End with one line in exactly this form, where ORDER has each of the letters "
            f"{', '.join(self.labels)} once, from best to worst, with > between them, or = for a tie:\n"
            f"RANKING-{code}: ORDER"
        )

    def read(self, reply: str, code: str) -> list[float]:
        """Return, for each response, the share of the other samples that it beats. A tie counts as half."""
        rankings = {self._places(text) for text in _after_label(reply, "RANKING", code, "ORDER")}
        if len(rankings) > 1:
            raise Unreadable("has several verdicts that differ")
        places = rankings.pop()
        weighted = list(zip(places, self.weights, strict=True))
        # Less its tie with itself.
        wins = [
            sum(n * ((own < other) + (own == other) / 2) for other, n in weighted) - 0.5 for own in places
        ]
        return [won / (sum(self.weights) - 1) for won in wins]

    def _places(self, text: str) -> tuple[int, ...]:
        tiers = re.sub(r"(?i)response|\s", "", text).removesuffix(".").split(">")
        ranked = [(label, place) for place, tier in enumerate(tiers) for label in tier.split("=")]
        if sorted(label for label, _ in ranked) != sorted(self.labels):
            raise Unreadable(f"has the verdict {quote(text)}, which does not rank each response once")
        return tuple(map(dict(ranked).__getitem__, self.labels))


def _after_label(reply: str, word: str, code: str, placeholder: str) -> list[str]:
    """Return the rest of each line with the label, without Markdown. One in a thought is a draft."""
    # A tag further on is only a mention, as a rubric about the format invites.
    is_still_thinking = OPEN.match(reply.lstrip()) and not CLOSE.search(reply)
    answer = "" if is_still_thinking else re.sub(r"[*`]", "", CLOSE.split(reply)[-1])
    found = re.findall(rf"{word}[- ]{code}[ \t]*:{_GAP}(.*)", answer, re.IGNORECASE)
    # It may repeat its instruction.
    if not (texts := [text.strip() for text in found if text.strip() != placeholder]):
        raise Unreadable(f"has no verdict of the form {word}-{code}: {placeholder}")
    return texts
