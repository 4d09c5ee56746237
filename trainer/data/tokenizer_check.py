"""Refuse a prompt whose ids say something else than its text, without decoding every prompt."""

from collections.abc import Sequence
from functools import cached_property

from transformers import PreTrainedTokenizerBase

from workers.model.files.tokenizer_text import HARD_SAMPLE, keeps, lost_text


class Alphabet:
    """The characters met so far."""

    def __init__(self) -> None:
        self._ascii, self._all = b"", set[str]()

    def covers(self, text: str) -> bool:
        return (
            not text.encode().translate(None, self._ascii) if text.isascii() else self._all.issuperset(text)
        )

    def add(self, text: str) -> None:
        self._all.update(text)
        self._ascii = "".join(filter(str.isascii, self._all)).encode()


class TokenizerCheck:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer, self._survivors = tokenizer, Alphabet()

    @cached_property
    def _is_sound(self) -> bool:
        """Such a tokenizer can only fail on a character. Any other has every prompt decoded."""
        return keeps(self._tokenizer, HARD_SAMPLE)

    def fault(self, text: str, ids: Sequence[int]) -> str | None:
        if self._is_sound and self._survivors.covers(text):
            return None
        if lost := lost_text(self._tokenizer, text, ids):
            return (
                f"the tokenizer does not keep the prompt's text: for {lost[0]!r} the model would read "
                f"{lost[1]!r}. Fix the row, or check that the model's folder has its own tokenizer files."
            )
        if self._is_sound:
            self._survivors.add(text)
        return None
