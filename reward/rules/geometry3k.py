"""The geometry3k rule: 0.9 for a right answer in the last box, and 0.1 for thinking before that box."""

from reward.records import Score
from reward.rules import ruler
from reward.rules.truth_text import last_boxed
from reward.think_format import CLOSE, OPEN, after_thinking

_ANSWER_WEIGHT, _FORMAT_WEIGHT = 0.9, 0.1


def grade(response: str, truth: str) -> Score:
    """Score the assistant's whole turn, with its think tags."""
    answer = last_boxed(after_thinking(response))
    correct = float(answer is not None and ruler.accepts(answer.strip(), truth))
    thinks_first = OPEN.match(response.lstrip()) is not None and CLOSE.search(response) is not None
    has_format = float(thinks_first and answer is not None)
    value = _ANSWER_WEIGHT * correct + _FORMAT_WEIGHT * has_format
    return Score(value, {"acc": correct, "geometry_format": has_format, "pred": answer or ""})
