"""The DAPO maths rule: +1 if the last `Answer:` line equals the ground truth once both are tidied, else -1.

Only a response's last few hundred characters are read, which bounds every search here.
"""

import re
from typing import Any

from reward.records import Score
from reward.truth_text import truth_text

_SEARCHED_TAIL = 300
_BOXED_TAIL = 100
_NO_ANSWER = "[INVALID]"
_BOX = "\\boxed{"
_ANSWER_LINE = re.compile(r"answer\s*:\s*([^\n]+)", re.IGNORECASE)

# The entries and their order are verl's, oddities included, so that accuracies can be compared.
_REPLACED = (
    *(("an ", ""), ("a ", ""), (".$", "$"), ("\\$", ""), ("\\ ", ""), (" ", ""), ("mbox", "text")),
    *((",\\text{and}", ","), ("\\text{and}", ","), ("\\text{m}", "\\text{}")),
)
_DELETED = (
    *("square", "ways", "integers", "dollars", "mph", "inches", "hours", "km", "units", "\\ldots", "sue"),
    *("points", "feet", "minutes", "digits", "cents", "degrees", "cm", "gm", "pounds", "meters", "meals"),
    *("edges", "students", "childrentickets", "multiples", "\\text{s}", "\\text{.}", "\\text{\ns}"),
    *("\\text{}^2", "\\text{}^3", "\\text{\n}", "\\text{}", "\\mathrm{th}", "^\\circ", "^{\\circ}", "\\;"),
    *(",\\!", "{,}", '"', "\\dots"),
)
_REWRITTEN = (
    (re.compile(r"^[^$\n]*(\$[^$\n]*\$).*", re.MULTILINE), r"\1"),
    *((re.compile(rf"\\{command}\{{(.*?)\}}"), r"\1") for command in ("text", "textbf", "overline")),
    (re.compile(r"\\boxed\{(.*)\}"), r"\1"),
    (re.compile(r"frac([^{])(.)"), r"frac{\1}{\2}"),
    (re.compile(r"sqrt([^{])"), r"sqrt{\1}"),
)


def read_truth(ground_truth: Any) -> str:
    """Raises ValueError for a truth that an empty answer would match."""
    truth = truth_text(ground_truth)
    if not _normalise(truth):
        raise ValueError("nothing is left of it once units and formatting are removed")
    return truth


def grade(response: str, truth: str) -> Score:
    given: str | None
    if lines := _ANSWER_LINE.findall(response[-_SEARCHED_TAIL:]):
        given = _normalise(lines[-1])
        right = given == _normalise(truth)
    else:
        given = _last_boxed(response[-_BOXED_TAIL:])
        right = given == truth
    return Score(
        1.0 if right else -1.0, {"acc": float(right), "pred": _NO_ANSWER if given is None else given}
    )


def _normalise(answer: str) -> str:
    answer = answer.rpartition("=")[2]
    for old, new in _REPLACED:
        answer = answer.replace(old, new)
    for old in _DELETED:
        answer = answer.replace(old, "")
    for pattern, new in _REWRITTEN:
        answer = pattern.sub(new, answer)
    answer = answer.replace("$", "")
    digits = answer.replace(",", "")
    return (digits if digits.isdigit() else answer).strip()


def _last_boxed(text: str) -> str | None:
    _, found, rest = text.rpartition(_BOX)
    if not found:
        return None
    depth = 1
    for position, char in enumerate(rest):
        depth += (char == "{") - (char == "}")
        if depth == 0:
            return rest[:position]
    return None
