"""Search-R1's rule (Jin et al. 2025): the last `<answer>` element must be one of the row's targets."""

import json
import re
import string
from contextlib import suppress
from typing import Any

from reward.records import Score
from reward.rules.truth_text import LONGEST_TRUTH

_OPEN, _CLOSE = "<answer>", "</answer>"
_MOST_TAGS, _SCORE_WITH_MORE_TAGS = 10, 0.25
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(?:an?|the)\b")


def read_truth(ground_truth: Any) -> set[str]:
    """Return the normalised targets, from `{"target": ...}`, a list, the JSON text of either, or one text."""
    truth = ground_truth
    if isinstance(truth, str) and truth.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            truth = json.loads(truth)
    if isinstance(truth, dict):
        truth = truth.get("target")
    targets = truth if isinstance(truth, list | tuple) else [truth]
    are_texts = all(isinstance(target, str) or type(target) is int for target in targets)
    if not are_texts or not (normalised := {_normalise(str(target)) for target in targets} - {""}):
        raise ValueError('it must hold the right answers as texts, as {"target": ["Accra"]} does')
    return normalised


def grade(response: str, targets: set[str]) -> Score:
    answer = _last_answer(response)
    correct = float(_normalise(answer) in targets)
    has_too_many_tags = max(response.count(_OPEN), response.count(_CLOSE)) > _MOST_TAGS
    value = correct * _SCORE_WITH_MORE_TAGS if has_too_many_tags else correct
    return Score(value, {"acc": correct, "pred": answer[:LONGEST_TRUTH]})


def _last_answer(response: str) -> str:
    closed = [piece for piece in response.split(_CLOSE)[:-1] if _OPEN in piece]
    return closed[-1].partition(_OPEN)[2].strip() if closed else ""


def _normalise(text: str) -> str:
    words = _ARTICLE.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split()
    # An answer such as `A+` or `*` would otherwise equal the empty one.
    return " ".join(words or text.lower().split())
