"""The DAPO maths rule: +1 if the last `Answer:` line equals the ground truth once normalised, else -1.

No more than a truth's length is normalised, which keeps the time linear in the response.
"""

import re
from typing import Any

from reward.records import Score
from reward.rules.truth_text import BOX, LONGEST_TRUTH, last_boxed, one_line, plain_number, truth_text

# verl reads only these ends of a response. Where it finds an answer, we find the same.
_SEARCHED_TAIL, _BOXED_TAIL = 300, 100
_NO_ANSWER = "[INVALID]"
_MARK = re.compile(r"answer\s*:", re.IGNORECASE)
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


def read_truth(ground_truth: Any) -> set[str]:
    """Return the correct answer's spellings. Raises ValueError if an empty answer would match."""
    truth = one_line(truth_text(ground_truth))
    if not _normalise(truth):
        raise ValueError("nothing is left of it once units and formatting are removed")
    return {truth, plain_number(truth) or truth}


def grade(response: str, *truths: str) -> Score:
    predicted: str | None
    if (line := _answer_line(response)) is not None:
        predicted = _normalise(line) if len(line) <= LONGEST_TRUTH else None
        correct = predicted in {_normalise(truth) for truth in truths}
    else:
        predicted = last_boxed(response)
        correct = predicted in truths
    pred = _NO_ANSWER if predicted is None else predicted
    return Score(1.0 if correct else -1.0, {"acc": float(correct), "pred": pred})


def _answer_line(response: str) -> str | None:
    if lines := _ANSWER_LINE.findall(response[-_SEARCHED_TAIL:]):
        return str(lines[-1])
    starts = [mark.start() for mark in _MARK.finditer(response)]
    # A box so much later is the final answer, and the line was a step towards it.
    if not starts or response.rfind(BOX) - starts[-1] > _SEARCHED_TAIL - _BOXED_TAIL:
        return None
    line = _ANSWER_LINE.match(response, starts[-1])
    return line[1] if line else None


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
