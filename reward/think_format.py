"""Think tags: the rule that asks for one block before the answer, and how other rules skip that block."""

import re
from collections import Counter
from dataclasses import replace

from reward.records import Sample, Score

# The second spelling is Mistral's.
_OPENINGS, _CLOSINGS = ("<think>", "[THINK]"), ("</think>", "[/THINK]")
_TAGS = (*_OPENINGS, *_CLOSINGS)
OPEN, CLOSE, TAG = (re.compile("|".join(map(re.escape, own))) for own in (_OPENINGS, _CLOSINGS, _TAGS))
# How tokenizers spell their special tokens.
_TOKEN = re.compile(r"<[^<>\s]+>|\[[^\[\]<>\s]+\]")


def grade(answer: Sample) -> Score:
    text = whole_text(answer).strip()
    framed = OPEN.match(text) is not None and len(OPEN.findall(text)) == len(CLOSE.findall(text)) == 1
    thought = CLOSE.split(OPEN.sub("", text))[0]
    # Special tokens after the block are no answer: the ordinary text must go on beyond the thought.
    ordinary = "".join(TAG.sub("", answer.prefill + answer.text).split())
    right = float(framed and not _is_subsequence(ordinary, thought))
    return Score(right, {"think_format": right})


def tagged_text(answer: Sample) -> str:
    """The response with its think tags, which `text` lacks where the tokenizer marks them special."""
    hidden = any(answer.raw_text.count(tag) > answer.text.count(tag) for tag in _TAGS)
    if not hidden:
        return answer.text
    special = Counter(_TOKEN.findall(answer.raw_text)) - Counter(_TOKEN.findall(answer.text))
    dropped = special.keys() - set(_TAGS)
    return _TOKEN.sub(lambda token: "" if token[0] in dropped else token[0], answer.raw_text)


def ends_in_thought(text: str) -> bool:
    return OPEN.search(CLOSE.split(text)[-1]) is not None


def whole_text(answer: Sample) -> str:
    """The assistant's turn: the tagged text, after what the prompt wrote of it."""
    text = answer.prefill + tagged_text(answer)
    return _OPENINGS[0] + text if answer.in_thought and not OPEN.match(text.lstrip()) else text


def without_prefill(answer: Sample) -> Sample:
    """A thought that the prefill left open stays so."""
    begun = whole_text(replace(answer, text="", raw_text=""))
    return replace(answer, prefill="", in_thought=ends_in_thought(begun))


def final_text(answer: Sample) -> str:
    return after_thinking(whole_text(answer))


def after_thinking(response: str) -> str:
    return without_draft(after_first_thought(response))


def after_first_thought(response: str) -> str:
    return CLOSE.split(response, maxsplit=1)[-1]


def without_draft(text: str) -> str:
    """An answer in thinking that never ends is a draft."""
    opening = OPEN.search(text, len(text) - len(CLOSE.split(text)[-1]))
    return text[: opening.start()] if opening else text


def _is_subsequence(short: str, long: str) -> bool:
    remaining = iter(long)
    return all(char in remaining for char in short)
