"""Think tags: the rule that asks for one block before the answer, and how other rules skip that block."""

import re
from collections import Counter

from reward.records import Answer, Score

_OPEN, _CLOSE = "<think>", "</think>"
# How tokenizers spell their special tokens.
_TOKEN = re.compile(r"<[^<>\s]+>|\[[^\[\]<>\s]+\]")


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
    if not hidden:
        return answer.text
    special = Counter(_TOKEN.findall(answer.raw_text)) - Counter(_TOKEN.findall(answer.text))
    dropped = special.keys() - {_OPEN, _CLOSE}
    return _TOKEN.sub(lambda token: "" if token[0] in dropped else token[0], answer.raw_text)


def opens_thought(prompt_text: str) -> bool:
    return prompt_text.rstrip().endswith(_OPEN)


def whole_text(answer: Answer) -> str:
    """The tagged text, after the opening tag if the prompt wrote that."""
    text = tagged_text(answer)
    return _OPEN + text if answer.in_thought and not text.lstrip().startswith(_OPEN) else text


def final_text(answer: Answer) -> str:
    return after_thinking(whole_text(answer))


def after_thinking(response: str) -> str:
    _, closed, rest = response.partition(_CLOSE)
    rest = rest if closed else response
    # An answer in thinking that never ends is a draft.
    return "" if rest.lstrip().startswith(_OPEN) and _CLOSE not in rest else rest


def _is_subsequence(short: str, long: str) -> bool:
    remaining = iter(long)
    return all(char in remaining for char in short)
