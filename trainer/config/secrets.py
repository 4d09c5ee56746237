"""Keep secrets out of the console, saved configs and trackers."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

REDACTED = "<redacted>"

_SECRET_NAME = re.compile(
    r"(^|_)((api)?keys?|(api)?token|(api|access|auth)_tokens|secrets?|passw(or)?ds?|pwd|credentials?"
    r"|auth|authorization|bearer|cookies?)(_?\d+)?$"
)
_ORDINARY_NAME = re.compile(
    r"(^|_)((prompt|image|answer|question|label|field|column|score|sort|extra|required|fn)_keys?"
    r"|(bos|eos|pad|sep|stop|start|end|think|answer|per)_token)$"
)
# The user part of a URL, and a query parameter that is named like a secret.
_IN_URL = re.compile(r"://([^/@\s]+)@|[?&][\w-]*(?:key|token|secret|password|sig)=([^&\s]+)", re.I)
# A shorter value would also be found in ordinary words.
_SHORTEST_IN_TEXT = 6


def is_secret_name(name: object) -> bool:
    words = re.sub(r"-|(?<=[a-z])(?=[A-Z])", "_", str(name).rpartition(".")[2]).lower()
    return bool(_SECRET_NAME.search(words)) and not _ORDINARY_NAME.search(words)


def _is_secret(parent: object, name: object) -> bool:
    """The names of reward sources are labels, whatever they end in."""
    return parent != "sources" and is_secret_name(name)


def find_secrets(value: Any, *, secret: bool = False, parent: object = None) -> Iterator[str]:
    """The secret texts in a tree of plain values."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from find_secrets(item, secret=secret or _is_secret(parent, name), parent=name)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from find_secrets(item, secret=secret)
    elif secret and value is not None:
        yield str(value)
    elif isinstance(value, str):
        yield from (user or parameter for user, parameter in _IN_URL.findall(value))


def has_secret(override: str) -> bool:
    """For a `key=value` as typed. A value in braces has names of its own."""
    names = [override.partition("=")[0], *re.findall(r"([\w-]+)\s*:", override)]
    return any(map(is_secret_name, names)) or bool(_IN_URL.search(override))


def redact(value: Any, parent: object = None) -> Any:
    """A copy of a tree of plain values, without its secrets."""
    if isinstance(value, Mapping):
        return {
            name: REDACTED
            if _is_secret(parent, name) and not isinstance(item, bool | None)
            else redact(item, name)
            for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [redact(item) for item in value]
    if isinstance(value, str):
        return _IN_URL.sub(lambda match: match[0].replace(match[1] or match[2], REDACTED), value)
    return value


def scrub(text: str, secrets: list[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_IN_TEXT:
            text = text.replace(secret, REDACTED)
    return text
