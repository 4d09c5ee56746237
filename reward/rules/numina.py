"""The rule for NuminaMath: 1 if a loosely marked answer equals the truth as text, algebra or a number."""

import math
import re
from itertools import product

from reward.records import Score
from reward.rules import ruler
from reward.rules.truth_text import BOX, LONGEST_TRUTH, last_boxed

# The marks and their order are verl's, so that accuracies can be compared. Each cuts the text in turn.
_BEFORE_ANSWER = ("answer:", "answer is", "answers are")
_AFTER_ANSWER = ("is answer", "is the answer", "are answers", "are the answers")
_BEFORE_VALUE = ("be ", "is ", "are ", "=", ": ", "get ", "be\n", "is\n", "are\n", ":\n", "get\n")
_ANY_BOX = re.compile(r"\\(?:boxed|fbox) *\{")

_TOLERANCE = 1e-4
_DECIMAL = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?"
_NUMBER = re.compile(rf"\$?({_DECIMAL})(\\?%)?")
_MULTIPLE_OF_PI = re.compile(rf"({_DECIMAL}|-?)\\pi(?:/([1-9][0-9]*))?")
_THOUSANDS_COMMA = re.compile(r"(?<=[0-9])(?:,|\{,\})(?=[0-9]{3}(?![0-9]))")
_BASE = re.compile(r"(?<=[0-9])_(?:[0-9]+|\{[0-9]+\})$")


def grade(response: str, truth: str) -> Score:
    marked = _marked_answer(response)
    # The whole answer counts too: an equation such as `x+y=1` is more than its right side.
    readings = dict.fromkeys(text for text in (_value(marked), marked) if len(text) <= LONGEST_TRUTH)
    right = next((text for text in readings if _is_near(text, truth) or ruler.accepts(text, truth)), None)
    correct = float(right is not None)
    return Score(correct, {"acc": correct, "pred": right or next(iter(readings), "")})


def _marked_answer(text: str) -> str:
    for mark in _BEFORE_ANSWER:
        text = _around_last(mark, text)[1]
    for mark in _AFTER_ANSWER:
        text = _around_last(mark, text)[0]
    _, *boxes = _ANY_BOX.split(text)
    boxed = last_boxed(BOX + boxes[-1]) if boxes else None
    return (boxed or text).strip()


def _value(text: str) -> str:
    """Cut a sentence such as `So we get 7. Done` down to its value."""
    text = _around_last(". ", text)[0]
    for mark in _BEFORE_VALUE:
        text = _around_last(mark, text)[1]
    return text


def _around_last(mark: str, text: str) -> tuple[str, str]:
    """Return what precedes and what follows the last `mark`, in any case. Without one, both are `text`."""
    matches = list(re.finditer(re.escape(mark), text, re.IGNORECASE))
    return (
        (text[: matches[-1].start()].strip(), text[matches[-1].end() :].strip()) if matches else (text, text)
    )


def _is_near(answer: str, truth: str) -> bool:
    """Compare numbers, or lists of them, allowing for rounding."""
    answer, truth = (text.lower().replace(" ", "") for text in (answer, truth))
    if _numbers_match(_THOUSANDS_COMMA.sub("", answer), _THOUSANDS_COMMA.sub("", truth)):
        return True
    (answer_brackets, given), (truth_brackets, wanted) = _items(answer), _items(truth)
    # Brackets may be left out, but an open interval is not a closed one.
    brackets_agree = answer_brackets == truth_brackets or {answer_brackets, truth_brackets} <= {"", "()"}
    if not brackets_agree or len(given) != len(wanted):
        return False
    return all(a == b != "" or _numbers_match(a, b) for a, b in zip(given, wanted, strict=True))


def _items(text: str) -> tuple[str, list[str]]:
    """Split `(1,2]` into its brackets and its items."""
    if text.startswith(("(", "[")) and text.endswith((")", "]")):
        return text[0] + text[-1], text[1:-1].split(",")
    return "", text.split(",")


def _numbers_match(answer: str, truth: str) -> bool:
    # A base, as in `101_2`, may be left out.
    if bool(_BASE.search(answer)) != bool(_BASE.search(truth)):
        return _BASE.sub("", answer) == _BASE.sub("", truth)
    # Two whole numbers are exact: 10001 is no rounding of 10000.
    if all(text.lstrip("-").isdigit() for text in (answer, truth)):
        return answer == truth
    given, wanted = _values(answer), _values(truth)
    # Where both have two meanings, they must take the same one.
    pairs = zip(given, wanted, strict=True) if len(given) == len(wanted) else product(given, wanted)
    return any(math.isfinite(a) and math.isclose(a, b, rel_tol=_TOLERANCE) for a, b in pairs)


def _values(text: str) -> list[float]:
    """Return what a number may stand for: `50%` is 50 or 0.5, and schools take pi as 3.14."""
    if number := _NUMBER.fullmatch(text):
        value = float(number[1])
        return [value, value / 100] if number[2] else [value]
    if multiple := _MULTIPLE_OF_PI.fullmatch(text):
        factor = float(multiple[1] + "1" if multiple[1] in ("", "-") else multiple[1])
        return [factor * pi / float(multiple[2] or 1) for pi in (math.pi, 3.14)]
    return []
