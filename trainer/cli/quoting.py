"""Add the quotes that Hydra needs to read an override as it was meant.

Hydra reads `1.10` as a number, and refuses `~`, brackets and non-ASCII letters in an unquoted text. Lists,
mappings, sweeps, interpolations and whatever is already quoted keep their meaning.
"""

import re
from collections.abc import Iterator

from hydra.core.override_parser.types import Quote, QuotedString

from trainer.config.text_keys import TextKey, text_key

_INTERPOLATION = r"\$\{[^}]+\}"
_ESCAPE = r"\\([\\()\[\]{}:=, \t])"
# Atomic groups, here and below, since Python before 3.11.5 matches a group with `*+` wrongly.
_VALID_UNQUOTED = re.compile(rf"(?>(?:{_INTERPOLATION}|{_ESCAPE}|[\w/\\+.$%*@?|: \t-])*)", re.ASCII)
_NUMBER = re.compile(r"[+-]?(\.?\d[\d_.]*(e[+-]?[\d_]+)?|inf|nan)", re.IGNORECASE)
_CALL = re.compile(r"(\w+)\s*(\(.*\))", re.DOTALL)
_HYDRA_FUNCTION = re.compile(r"choice|range|interval|glob|tag|sort|shuffle|int|float|str|bool")
# A quote opens a text only at the start of an element. Elsewhere it is an apostrophe.
_TOKEN = re.compile(r"""(?:^|(?<=[,\[({:]))\s*(['"])(?>(?:\\.|(?!\1).)*)\1|\\.|.""", re.DOTALL)


def quote_override(override: str) -> str:
    key, equals, value = override.partition("=")
    return f"{key}{equals}{quote_value(key.lstrip('+~'), value)}"


def quote_value(key: str, value: str) -> str:
    return ",".join(_element(key, element, in_list=False) for element in _split(value))


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def without_added_quotes(key: str, value: str) -> str:
    """Return one value of a text key as the user would type it."""
    were_added = text_key(key) and value[:1] == "'" and quote_value(key, value[1:-1]) == value
    return value[1:-1] if were_added else value


def _element(key: str, element: str, *, in_list: bool) -> str:
    text, kind = element.strip(), text_key(key)
    if not text or text[0] in "'\"":
        return element
    if text[0] == "[" and _is_enclosed(text):
        items = _split(text[1:-1])
        # For a key that takes one text, `[old]` is a name.
        if not kind or len(items) > 1 or (kind.takes_list and not in_list) or not text[1:-1].strip():
            return f"[{','.join(_element(key, item, in_list=True) for item in items)}]"
    if text[0] == "{" and _is_enclosed(text) and not kind:
        pairs = (item.partition(":") for item in _split(text[1:-1]))
        entries = (name + colon + quote_value(f"{key}.{name.strip()}", item) for name, colon, item in pairs)
        return f"{{{','.join(entries)}}}"
    if (call := _CALL.fullmatch(text)) and _is_enclosed(call[2]):
        # This function drops its arguments' quotes, which the plain form of a sweep keeps.
        if call[1] == "choice" and (choices := quote_value(key, call[2][1:-1])) != call[2][1:-1]:
            return choices
        if not kind or _HYDRA_FUNCTION.fullmatch(call[1]):
            return element
    if not _needs_quotes(text, kind):
        return element
    return _quoted(re.sub(f"{_INTERPOLATION}|{_ESCAPE}", lambda match: match[1] or match[0], text))


def _needs_quotes(text: str, kind: TextKey | None) -> bool:
    if _VALID_UNQUOTED.fullmatch(text):
        is_boolean = text.lower() in ("true", "false")
        return bool(kind and (_NUMBER.fullmatch(text) or (is_boolean and not kind.refuses_booleans)))
    # A list or a mapping with a mistake in it must remain an error.
    is_unclosed = [depth for _, depth in _depths(text)][-1] > 0
    if kind:
        return not (is_unclosed and (text[0] == "[" or "${" in text))
    return not (is_unclosed or text[0] in "[{" or (text[-1] in "]}" and not re.search(r"[\[{]", text)))


def _depths(text: str) -> Iterator[tuple[re.Match[str], int]]:
    """Each token, with the number of brackets that are open after it."""
    depth = 0
    for token in _TOKEN.finditer(text):
        if token[0] in ("(", "[", "{"):
            depth += 1
        elif token[0] in (")", "]", "}"):
            depth = max(0, depth - 1)
        yield token, depth


def _is_enclosed(text: str) -> bool:
    """Whether the bracket that opens the text closes at its end, unlike in `[a]/[b]`."""
    return next((token.end() for token, depth in _depths(text) if not depth), None) == len(text)


def _split(text: str) -> list[str]:
    """Split at the commas outside of brackets and quotes."""
    commas = [token.start() for token, depth in _depths(text) if token[0] == "," and not depth]
    return [text[start + 1 : end] for start, end in zip([-1, *commas], [*commas, len(text)], strict=True)]
