"""Write a prompt, a reference and a response as the text that POLAR was trained to read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from reward.errors import RewardError
from reward.think_format import after_thinking

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

SEPARATOR = "<|reward|>"
SCORED_TOKEN = "[UNUSED_TOKEN_130]"
# The two markers and two newlines.
_FRAME_TOKENS = 4


@dataclass(frozen=True)
class PolarSettings:
    max_length: int
    max_response_length: int
    response_cut_side: Literal["right", "left"]
    wrapper: Literal["sft", "pretrain"]
    strip_think: bool
    score_transform: Literal["none", "clamp", "sigmoid"]


class PolarText(NamedTuple):
    text: str
    truncated: bool


class PolarEncoder:
    """Builds POLAR's input text. Lengths are in POLAR's tokens, and include its BOS token."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, settings: PolarSettings, section: str) -> None:
        _check_lengths(settings, f"{section}.polar")
        self._tokenizer, self._settings = tokenizer, settings
        # The samples of a group come together, and share their prompt and reference.
        self._ids = lru_cache(maxsize=8)(lambda text: tokenizer.encode(_escape_markers(text), verbose=False))
        self._start_length = len(self._ids(""))

    def encode(self, prompt: str, reference: str, response: str) -> PolarText:
        settings = self._settings
        if settings.strip_think and (final := after_thinking(response)) != response:
            response = final.strip()
        limit, side = settings.max_response_length, settings.response_cut_side
        reference_ids, reference_truncated = self._truncate(reference, limit, side)
        response_ids, response_truncated = self._truncate(response, limit, side)
        budget = (settings.max_length - _FRAME_TOKENS - len(reference_ids) - len(response_ids)) // 2
        prompt_ids, prompt_truncated = self._truncate(prompt, budget, "left")

        prefix = self._decode(prompt_ids) + ("\n" if settings.wrapper == "sft" else "")
        # Escaped again, because dropping special tokens and joining can each put a marker together.
        first, second = (_escape_markers(prefix + self._decode(ids)) for ids in (reference_ids, response_ids))
        truncated = prompt_truncated or reference_truncated or response_truncated
        return PolarText(first + SEPARATOR + second + SCORED_TOKEN, truncated)

    def _truncate(self, text: str, limit: int, side: str) -> tuple[list[int], bool]:
        """Return at most `limit` of the text's ids, and whether any of the text was lost."""
        ids = self._ids(text)
        if side == "right":
            return ids[:limit], len(ids) > limit
        return ids[-limit:], len(ids) - self._start_length > limit

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))


def as_text(value: Any) -> str:
    """Return text as it is, or the contents of messages on separate lines. Raises ValueError otherwise."""
    if isinstance(value, str):
        return value
    if not isinstance(value, list) or not value or not all(isinstance(item, Mapping) for item in value):
        raise ValueError("it must be text or a list of messages")
    return "\n".join(_content_text(message.get("content")) for message in value)


def _content_text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    ):
        return "".join(part["text"] for part in content)
    raise ValueError("the content of each message must be text")


def _escape_markers(text: str) -> str:
    """Break the markers up with a space. Deleting them could join what is left into new ones."""
    for marker in (SEPARATOR, SCORED_TOKEN):
        text = text.replace(marker, f"{marker[0]} {marker[1:]}")
    return text


def _check_lengths(settings: PolarSettings, keys: str) -> None:
    if settings.max_response_length < 2:
        raise RewardError(
            f"{keys}.max_response_length={settings.max_response_length} leaves no room after the start "
            "token. Set it to 2 or more."
        )
    least = _FRAME_TOKENS + 2 * (settings.max_response_length + 1)
    if settings.max_length < least:
        raise RewardError(
            f"{keys}.max_length={settings.max_length} leaves no room for the prompt beside a reference and a "
            f"response of {keys}.max_response_length={settings.max_response_length} tokens. "
            f"Raise the first to {least} or more, or lower the second."
        )
