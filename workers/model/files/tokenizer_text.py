"""Whether a text survives a tokenizer: its ids must decode to what was encoded."""

import re
import unicodedata
from collections.abc import Sequence
from os.path import commonprefix

from transformers import PreTrainedTokenizerBase

PLAIN_SAMPLE = "The sum of 12 and 30 is 42, isn't it?"
# What a normaliser or a small vocabulary loses.
HARD_SAMPLE = f"{PLAIN_SAMPLE}\n\n\tif x:\r\n    y  = {{1}} . Café ½ x² Жук 数学 🙂 end "
_CONTEXT = 20


def lost_text(tokenizer: PreTrainedTokenizerBase, text: str, ids: Sequence[int]) -> tuple[str, str] | None:
    """Return the text around the first difference, as written and as decoded, or None."""
    read = str(tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))
    if read == text:
        return None
    used = set(ids)
    added = [token for token, index in tokenizer.get_added_vocab().items() if index in used]
    text, read = _comparable(text, added), _comparable(read, added)
    if tokenizer.is_fast and tokenizer.backend_tokenizer.decoder is None:
        # Its tokens are joined by spaces, whatever stood between them.
        text, read = "".join(text.split()), "".join(read.split())
    if read == text:
        return None
    place = len(commonprefix([text, read]))  # noqa: RUF071
    around = slice(max(0, place - _CONTEXT), place + _CONTEXT)
    return text[around], read[around]


def keeps(tokenizer: PreTrainedTokenizerBase, text: str) -> bool:
    try:
        ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    except Exception:  # The tokenizers library raises a bare one for text that it has no token for.
        return False
    return not lost_text(tokenizer, text, ids)


def _comparable(text: str, added_tokens: list[str]) -> str:
    """Without what sound tokenizers change by design.

    They compose accents, write a space as U+2581, and add or absorb white space at the start and beside an
    added token.
    """
    if marks := sorted(filter(str.strip, added_tokens), key=len, reverse=True):
        pieces = re.split(f"({'|'.join(map(re.escape, marks))})", text)
    else:
        pieces = [text]
    pieces = [piece.replace("\u2581", " ").lstrip() for piece in pieces]
    return unicodedata.normalize("NFC", "".join([*map(str.rstrip, pieces[:-1]), pieces[-1]]))
