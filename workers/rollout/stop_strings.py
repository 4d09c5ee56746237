"""End a response with the token that completes a stop string, by one rule for every engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial

import numpy as np
from numpy.typing import NDArray

from workers.model.files.loading import load_tokenizer

# Before the stop string itself: a decoder may drop the first token's space, or lack part of its character.
_CONTEXT_TOKENS = 4


@dataclass(frozen=True)
class StopStrings:
    strings: tuple[str, ...]
    # Each process loads the tokenizer once, since it is too large to go with every rollout.
    model_path: str
    trust_remote_code: bool = False

    def find(self, token_ids: Sequence[int] | NDArray[np.int64], start: int) -> int | None:
        """The length at which a response stops, if it does so at index `start` or later."""
        decode, may_complete = _readers(self)
        # A token holds at least one byte.
        window = max(len(text.encode()) for text in self.strings) + _CONTEXT_TOKENS
        for end in range(max(0, start) + 1, len(token_ids) + 1):
            if may_complete(int(token_ids[end - 1])):
                text = decode(list(map(int, token_ids[max(0, end - window) : end])))
                if any(string in text for string in self.strings):
                    return end
        return None


@lru_cache(maxsize=2)
def _readers(stop: StopStrings) -> tuple[Callable[[list[int]], str], Callable[[int], bool]]:
    tokenizer = load_tokenizer(stop.model_path, stop.trust_remote_code)
    decode = partial(tokenizer.decode, skip_special_tokens=False, clean_up_tokenization_spaces=False)
    # U+FFFD stands for part of a character.
    endings = {string[-1] for string in stop.strings} | {"\ufffd"}

    @cache
    def may_complete(token: int) -> bool:
        """Rules out most tokens without decoding a window. A second copy keeps its leading space."""
        return not endings.isdisjoint(decode([token, token]))

    return lambda token_ids: str(decode(token_ids)), may_complete
