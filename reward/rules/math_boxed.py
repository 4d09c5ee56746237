"""The rule for MATH (Hendrycks et al. 2021): the last box must equal the truth once both are tidied."""

import re
from typing import Any

from reward.records import Score
from reward.rules.truth_text import LONGEST_TRUTH, last_boxed, plain_number, truth_text

# The steps and their order are those of the data set's own grader, so that accuracies can be compared.
_REPLACED = (
    *(("\n", ""), ("\\!", ""), ("\\\\", "\\"), ("tfrac", "frac"), ("dfrac", "frac")),
    *(("\\left", ""), ("\\right", ""), ("^{\\circ}", ""), ("^\\circ", ""), ("\\$", "")),
)
_UNIT = "\\text{ "
_PERCENT = re.compile(r"\\\\?%")
_LEADING_POINT = re.compile(r"(?:^|(?<=[ {]))\.")
_VARIABLE = re.compile(r"^[^=]{0,2}=(?=[^=]*$)")
_SHORT_ROOT = re.compile(r"\\sqrt([^{])")
_SHORT_FRACTION = re.compile(r"\\frac([^{])([^{]?)")
_INTEGER_RATIO = re.compile(r"^(0|-?[1-9][0-9]*)/(0|-?[1-9][0-9]*)$")


def read_truth(ground_truth: Any) -> set[str]:
    """Return the correct answer's tidied spellings. Raises ValueError if an empty box would match."""
    truth = truth_text(ground_truth)
    if not _tidy(truth):
        raise ValueError("nothing is left of it once units and formatting are removed")
    return {_tidy(truth), _tidy(plain_number(truth) or truth)}


def grade(response: str, truths: set[str]) -> Score:
    answer = _boxed_answer(response)
    correct = float(answer is not None and _tidy(answer) in truths)
    return Score(correct, {"acc": correct, "pred": answer or ""})


def _boxed_answer(response: str) -> str | None:
    """Return the content of the last `\\boxed{7}`, or of a last `$\\boxed 7$`."""
    _, box, rest = response.rpartition("\\boxed")
    if rest.lstrip(" ").startswith("{"):
        return last_boxed(box + rest.lstrip(" "))
    answer = rest[1:].partition("$")[0]
    return answer if box and rest.startswith(" ") and len(answer) <= LONGEST_TRUTH else None


def _tidy(answer: str) -> str:
    for old, new in _REPLACED:
        answer = answer.replace(old, new)
    # A unit ends the answer. With nothing before it, or a second one after it, the text is no unit.
    quantity, *units = answer.split(_UNIT)
    if len(units) == 1 and quantity.strip():
        answer = quantity
    answer = _LEADING_POINT.sub("0.", _PERCENT.sub("", answer))
    answer = _SHORT_ROOT.sub(r"\\sqrt{\1}", _VARIABLE.sub("", answer).replace(" ", ""))
    answer = _SHORT_FRACTION.sub(_with_braces, answer)
    return _INTEGER_RATIO.sub(r"\\frac{\1}{\2}", "1/2" if answer == "0.5" else answer)


def _with_braces(fraction: re.Match[str]) -> str:
    return "\\frac" + "".join(f"{{{part}}}" for part in fraction.groups() if part)
