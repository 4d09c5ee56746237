"""Think tags: the rule that asks for one block before the answer, and how other rules skip that block."""

import re
from collections import Counter
from dataclasses import replace

from reward.records import Sample, Score

# The second spelling is Mistral's.
_OPENINGS, _CLOSINGS = ("<think>", "[THINK]"), ("</think>", "[/THINK]")
_TAGS = (*_OPENINGS, *_CLOSINGS)
OPEN, CLOSE, TAG = (re.compile("|".join(map(re.escape, tags))) for tags in (_OPENINGS, _CLOSINGS, _TAGS))
# How tokenizers spell their special tokens.
_TOKEN = re.compile(r"<[^<>\s]+>|\[[^\[\]<>\s]+\]")


def grade(sample: Sample) -> Score:
    """Score 1 for exactly one think block, at the start, with an answer after it."""
    text = whole_text(sample).strip()
    has_one_block = OPEN.match(text) is not None and len(OPEN.findall(text)) == len(CLOSE.findall(text)) == 1
    thought = CLOSE.split(OPEN.sub("", text))[0]
    # Special tokens after the block are no answer: the ordinary text must go on beyond the thought.
    plain_text = "".join(TAG.sub("", sample.prefill + sample.text).split())
    correct = float(has_one_block and not _is_subsequence(plain_text, thought))
    return Score(correct, {"think_format": correct})


def tagged_text(sample: Sample) -> str:
    """Return the response with its think tags, which `text` lacks where the tokenizer marks them special."""
    hidden = any(sample.raw_text.count(tag) > sample.text.count(tag) for tag in _TAGS)
    if not hidden:
        return sample.text
    special = Counter(_TOKEN.findall(sample.raw_text)) - Counter(_TOKEN.findall(sample.text))
    dropped = special.keys() - set(_TAGS)
    return _TOKEN.sub(lambda token: "" if token[0] in dropped else token[0], sample.raw_text)


def ends_in_thought(text: str) -> bool:
    return OPEN.search(CLOSE.split(text)[-1]) is not None


def whole_text(sample: Sample) -> str:
    """Return the assistant's whole turn, with think tags and whatever the prompt wrote of it."""
    text = sample.prefill + tagged_text(sample)
    return _OPENINGS[0] + text if sample.in_thought and not OPEN.match(text.lstrip()) else text


def without_prefill(sample: Sample) -> Sample:
    """Remove the prefill, remembering whether it left a think block open."""
    prefix = whole_text(replace(sample, text="", raw_text=""))
    return replace(sample, prefill="", in_thought=ends_in_thought(prefix))


def final_text(sample: Sample) -> str:
    """Return the part of the assistant's turn that holds its answer: all that follows the thinking."""
    return after_thinking(whole_text(sample))


def after_thinking(response: str) -> str:
    return without_draft(after_first_thought(response))


def after_first_thought(response: str) -> str:
    return CLOSE.split(response, maxsplit=1)[-1]


def without_draft(text: str) -> str:
    """Drop a think block that never closes, since an answer inside it is only a draft."""
    opening = OPEN.search(text, len(text) - len(CLOSE.split(text)[-1]))
    return text[: opening.start()] if opening else text


def _is_subsequence(short: str, long: str) -> bool:
    remaining = iter(long)
    return all(char in remaining for char in short)
