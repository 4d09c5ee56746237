"""Keep secrets out of the console, saved configs and trackers."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

REDACTED = "<redacted>"

_SECRET_NAME = re.compile(
    r"(^|[_-])((api)?key|(api)?token|secret|passw(or)?d|pwd|credentials?|auth|authorization|bearer|cookie)$",
    re.I,
)
_ORDINARY_NAME = re.compile(r"^prompt_key$|(^|_)(bos|eos|pad|stop|start|end)_token$")
# The user part of a URL, and a query parameter that is named like a secret.
_IN_URL = re.compile(r"://([^/@\s]+)@|[?&][\w-]*(?:key|token|secret|password|sig)=([^&\s]+)", re.I)
# A shorter value would also be found in ordinary words.
_SHORTEST_IN_TEXT = 6


def is_secret_name(name: object) -> bool:
    last = str(name).rpartition(".")[2]
    return bool(_SECRET_NAME.search(last)) and not _ORDINARY_NAME.search(last)


def find_secrets(value: Any, *, secret: bool = False) -> Iterator[str]:
    """The secret texts in a tree of plain values."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from find_secrets(item, secret=secret or is_secret_name(name))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from find_secrets(item, secret=secret)
    elif secret and value is not None:
        yield str(value)
    elif isinstance(value, str):
        yield from (user or parameter for user, parameter in _IN_URL.findall(value))


def redact(value: Any) -> Any:
    """A copy of a tree of plain values, without its secrets."""
    if isinstance(value, Mapping):
        return {
            name: REDACTED if is_secret_name(name) and not isinstance(item, bool | None) else redact(item)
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
