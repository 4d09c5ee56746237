"""Quote a policy's text so that it can neither end its quotation nor write the verdict.

Each request has a code that occurs in none of the quoted texts. Their delimiters and the verdict carry it.
"""

import hashlib
import re
import unicodedata
from collections.abc import Collection, Sequence

# It breaks a control token up, and a model reads past it.
_BREAK = "\u200b"
# How chat templates spell their tokens: <|im_end|>, </s>, [/INST], [gMASK], [|user|], [e~[ and ]~b].
_LIKE_A_TOKEN = r"<[^\s<>]{1,64}>|\[[/|g]?[A-Z_]{3,32}\]|\[\|\w{1,32}\|\]|\[e~\[|\]~!?b[\[\]]"
_FEWEST_DIGITS = 4


class Defuser:
    """Breaks up `control_tokens`, or without them whatever looks like one.

    A server renders messages to one text and tokenises that, so a response could otherwise open a turn.
    """

    def __init__(self, control_tokens: Collection[str] | None) -> None:
        pattern = _LIKE_A_TOKEN
        if control_tokens is not None:
            tokens = sorted(token for token in control_tokens if len(token) > 1)
            # The first test spares most characters the thousands of tokens that some models have.
            starts = re.escape("".join(sorted({token[0] for token in tokens})))
            pattern = f"(?=[{starts}])(?:{'|'.join(map(re.escape, tokens))})" if tokens else "(?!)"
        self._start = re.compile(f"(?={pattern})(.)", re.DOTALL)

    def __call__(self, text: str) -> str:
        # Half of a surrogate pair cannot be tokenised.
        text = text.encode(errors="replace").decode()
        # A tokenizer may normalise a look-alike into the token.
        normal = unicodedata.normalize("NFKC", text)
        if normal != text and len(self._start.findall(normal)) > len(self._start.findall(text)):
            text = normal
        return self._start.sub(rf"\1{_BREAK}", text)


def code_for(texts: Sequence[str]) -> str:
    """Return digits that are in none of the texts, however spaced out or spelt a judge might copy them.

    It follows from the texts, so a request is the same when a run is repeated or rescored.
    """
    joined = "\0".join(texts)
    # The `Defuser` or a tokenizer may normalise a text, which turns a circled 12 into two digits.
    values = (unicodedata.digit(char, None) for char in unicodedata.normalize("NFKC", joined))
    digits = "".join(str(value) for value in values if value is not None)
    seed, length = joined.encode(errors="replace"), _FEWEST_DIGITS
    while True:
        seed = hashlib.sha256(seed).digest()
        lowest = 10 ** (length - 1)
        if (code := str(lowest + int.from_bytes(seed) % (9 * lowest))) not in digits:
            return code
        length += 1
