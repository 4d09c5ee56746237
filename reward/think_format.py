"""Think tags: the rule that asks for one block before the answer, and how other rules skip that block."""

from reward.records import Answer, Score

_OPEN, _CLOSE = "<think>", "</think>"


def grade(answer: Answer) -> Score:
    text = whole_text(answer).strip()
    framed = text.startswith(_OPEN) and text.count(_OPEN) == text.count(_CLOSE) == 1
    thought = text.removeprefix(_OPEN).partition(_CLOSE)[0]
    # Special tokens after the block are no answer: the ordinary text must go on beyond the thought.
    ordinary = "".join(answer.text.replace(_OPEN, "").replace(_CLOSE, "").split())
    right = float(framed and not _is_subsequence(ordinary, thought))
    return Score(right, {"think_format": right})


def tagged_text(answer: Answer) -> str:
    """The response with its think tags, which `text` lacks where the tokenizer marks them special."""
    hidden = any(answer.raw_text.count(tag) > answer.text.count(tag) for tag in (_OPEN, _CLOSE))
    return answer.raw_text if hidden else answer.text


def opens_thought(prompt_text: str) -> bool:
    return prompt_text.rstrip().endswith(_OPEN)


def whole_text(answer: Answer) -> str:
    """The tagged text, after the opening tag if the prompt wrote that."""
    text = tagged_text(answer)
    return _OPEN + text if answer.in_thought and not text.lstrip().startswith(_OPEN) else text


def after_thinking(response: str) -> str:
    _, closed, rest = response.partition(_CLOSE)
    if closed:
        return rest
    # An answer in thinking that never ends is a draft.
    return "" if response.lstrip().startswith(_OPEN) else response


def _is_subsequence(short: str, long: str) -> bool:
    remaining = iter(long)
    return all(char in remaining for char in short)
