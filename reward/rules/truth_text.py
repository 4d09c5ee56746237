"""The final answer in a maths ground truth, however its data set has stored it."""

import ast
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

LONGEST_TRUTH = 1000
BOX = "\\boxed{"

# Python's or JSON's spelling. `[1, 2]` is an interval.
_LIST_AS_TEXT = re.compile(r"""\[\s*(['"].*['"]|-?[0-9.]+)\s*\]""", re.DOTALL)
_MARK = re.compile(r"#### |\banswer\s*:|\banswer is\b\s*:?", re.IGNORECASE)
_BOX_WITHOUT_BRACES = re.compile(r"\\boxed +([^\s${][^$\n]*?)(?=\$|\.?$)", re.MULTILINE)
_FULL_STOP = re.compile(r"(?<!\\right)(?<!\.)\.$")
_LATEX = re.compile(r"\\(text[a-z]*|mbox|mathrm)\s*\{[^{}]*\}|\\[a-zA-Z]+")
_WORD = re.compile(r"\b[a-zA-Z]{2,}\b")
_REASONING = re.compile(r"\b(is|are|was|we|gets?|gives?|equals|so|thus|hence|therefore)\b", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?([1-9][0-9]{0,2}(,[0-9]{3})+|[0-9]+|(?=\.[0-9]))(\.[0-9]*)?")


def truth_text(ground_truth: Any) -> str:
    """Return the final answer. Raises ValueError unless there is one finite number or one short text."""
    truth = only_item(_decoded(ground_truth))
    if isinstance(truth, int | float) and not isinstance(truth, bool):
        number = Decimal(str(truth))
        if not number.is_finite():
            raise ValueError("it is not a finite number")
        # A column that holds one decimal stores 88 as 88.0, which a response writes as 88.
        truth = format(number, "f").removesuffix(".0")
    if not isinstance(truth, str) or not (text := _final_answer(truth.strip()).strip()):
        raise ValueError("it must be the final answer, as a number or as text")
    if len(text) > LONGEST_TRUTH:
        raise ValueError(f"it must be the final answer alone, in at most {LONGEST_TRUTH:,} characters")
    return text


def only_item(truth: Any) -> Any:
    if not isinstance(truth, list | tuple):
        return truth
    if len(truth) != 1:
        raise ValueError(
            f"it lists {len(truth)} answers, and does not say whether any or all are wanted; give one text"
        )
    return truth[0]


def one_line(text: str) -> str:
    """Join the lines of a matrix. Raises ValueError for other line breaks, and for a sentence."""
    if "\n" in text and not (text.count("\\begin{") == 1 and text.lstrip("$ ").startswith("\\begin{")):
        raise ValueError("it has several lines, and marks no final answer with #### or one \\boxed{}")
    if _is_sentence(text):
        raise ValueError("it is a sentence, and marks no final answer with #### or one \\boxed{}")
    return text.replace("\n", " ")


def plain_number(text: str) -> str | None:
    """Rewrite `047`, `47.0` or `$47$` as `47`. Returns None if the text is not a number."""
    if not _NUMBER.fullmatch(bare := text.removeprefix("\\$").strip("$ ")):
        return None
    written = format(Decimal(bare.replace(",", "")), "f")
    return written.rstrip("0").removesuffix(".") if "." in written else written


def last_boxed(text: str) -> str | None:
    _, box, rest = text.rpartition(BOX)
    depth = 1
    for position, char in enumerate(rest[: LONGEST_TRUTH + 1] if box else ""):
        depth += (char == "{") - (char == "}")
        if depth == 0:
            return rest[:position]
    return None


def _decoded(truth: Any) -> Any:
    if isinstance(truth, str) and len(truth) <= LONGEST_TRUTH and _LIST_AS_TEXT.fullmatch(truth.strip()):
        # A lone backslash is LaTeX's: `\frac` does not start with a form feed.
        escaped = re.sub(r"""\\[\\'"]|\\u[0-9a-fA-F]{4}|(\\)""", lambda m: m[0] + (m[1] or ""), truth.strip())
        with suppress(ValueError, SyntaxError, TypeError):
            return ast.literal_eval(escaped)
    return truth


def _final_answer(text: str) -> str:
    """Extract the boxed or marked answer of a worked solution. Other text is returned whole."""
    text = _BOX_WITHOUT_BRACES.sub(r"\\boxed{\1}", text).replace("\\boxed {", BOX)
    # Boxes that agree are one answer.
    boxes = {last_boxed(BOX + rest) for rest in text.split(BOX)[1:]}
    if len(boxes) == 1 and (boxed := boxes.pop()) is not None:
        return boxed
    *marked, rest = _MARK.split(text.rpartition("\n")[2])
    # A mark inside braces is part of a text.
    return _FULL_STOP.sub("", rest) if marked and rest.count("}") <= rest.count("{") else text


def _is_sentence(text: str) -> bool:
    """Detect prose around a number. An answer may have words too, as `3 hours and 20 minutes` does."""
    prose = _LATEX.sub(" ", text)
    # The rules read a lone formula, and what follows a last equals sign.
    if prose.count("$") == 2:
        prose = re.sub(r"\$.*\$", " ", prose)
    if not re.search(r"[0-9]", prose) or re.search(r"=[^=a-zA-Z]*(?<!\.)$", prose):
        return False
    has_capital, has_stop = bool(re.match(r"[A-Z][a-z]+ ", prose)), prose.endswith(".")
    if _REASONING.search(prose):
        return has_capital or has_stop
    return has_capital and has_stop and len(_WORD.findall(prose)) >= 3
