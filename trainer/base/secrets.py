"""Find the secrets of a config and of the environment, and keep them out of all that a command writes."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from trainer.base.secret_names import is_credential, looks_random, names_credential_variable

REDACTED = "<redacted>"

_URL_USER = re.compile(r"://([^/\s'\"<>]+)@")
_URL_PARAMETER = re.compile(r"(?:[?&]|(?<=&)amp;|;)([\w-]+)=([^&;#\s'\"<>]+)")
# The parameters that sign a URL of S3, GCS or Azure. In JSON for a web page, & is \u0026.
_SIGNING = r"(?:x-(?:amz|goog)-)?(?:signature|security-token)|sig"
_SIGNATURE = re.compile(rf"(?:[?&]|&amp;|\\u0026)(?:{_SIGNING})=([\w%+/=~-]{{16,}})", re.IGNORECASE)
_AUTHORIZATION = re.compile(r"\b(?:Bearer|Basic|Token) +([\w.~+/=-]+)")
# Keys that show their issuer: OpenAI and those that follow it, Hugging Face, GitHub.
_ISSUED_KEY = re.compile(r"\b(?:sk-[\w-]{0,60}?|hf_|gh[pousr]_)[A-Za-z0-9]{20}[\w-]*")
_FROM_ENVIRONMENT = re.compile(r"\$\{oc\.env:\s*(\w+)")
# A shorter word or number cannot be told from ordinary text.
_SHORTEST_WORD = 6
_CUT = "..."


def find_secrets(value: Any) -> Iterator[str]:
    """The secret texts in a tree of plain values, and those in the environment."""
    yield from _in_tree(value, False, None)
    for name, text in os.environ.items():
        yield from _in_variable(name, text)


@lru_cache(maxsize=1024)
def _in_variable(name: str, text: str) -> list[str]:
    # GOOGLE_APPLICATION_CREDENTIALS holds a path.
    is_path = text.startswith("/") and os.path.exists(text)  # noqa: PTH110 - this form takes any text
    is_secret = name != "PWD" and not is_path and is_credential(name, text, in_environment=True)
    return [*(_with_parts(text) if is_secret else ()), *_in_urls(text)]


def has_secret(override: str) -> bool:
    """Whether a typed `key=value` holds a secret. A value in braces has further names."""
    key, _, value = override.partition("=")
    pairs = [(name, value) for name in _names_in_key(key)] + re.findall(r"([\w-]+)\s*:(?=([^,}]*))", value)
    named = any(is_credential(name, _as_parsed(text)) for name, text in pairs)
    return named or scrub(value, list(find_secrets(None))) != value


def redact(value: Any) -> Any:
    """A copy of a tree of plain values, without its secrets or those of the environment."""
    return _redacted(value, None, list(find_secrets(value)))


def scrub(text: str, secrets: Sequence[str]) -> str:
    """A message without the given secrets, and without any credential in a URL or a header that it quotes.

    A secret that could be a word or a number is replaced only where it stands alone.
    """
    text = _without_remnants(scrub_data(text, secrets), tuple(secrets))
    for word in _forms(tuple(secrets))[1]:
        if word in text:
            # %20 and \n end in a letter or digit, but are no part of a word.
            start = r"(?:(?<!\w)(?<!\d\.)|(?<=%[0-9A-F]{2})|(?<=\\[nrt]))"
            text = re.sub(rf"{start}{re.escape(word)}(?!\w)", REDACTED, text)
    text = _AUTHORIZATION.sub(lambda match: _hidden(match) if _is_token(match[1]) else match[0], text)
    return _without_evident(text)


def scrub_data(text: str, secrets: Sequence[str]) -> str:
    """A prompt or a response without what cannot be there by chance: long secrets, and URLs' signatures.

    It may be scored again, so a password such as `postgres` must not change it.
    """
    for secret in _forms(tuple(secrets))[0]:
        text = text.replace(secret, REDACTED)
    return _SIGNATURE.sub(_hidden, text) if "=" in text else text


def scrub_tree(value: Any, secrets: Sequence[str], clean: Callable[[str, Sequence[str]], str] = scrub) -> Any:
    """A copy in which `clean` has been applied to every text, also to the names in mappings."""
    if isinstance(value, Mapping):
        return {clean(str(name), secrets): scrub_tree(item, secrets, clean) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [scrub_tree(item, secrets, clean) for item in value]
    # What JSON lacks, such as an exception, is written as its text.
    return value if isinstance(value, int | float | None) else clean(str(value), secrets)


# For a tree of prompts, references or responses.
scrub_rows = partial(scrub_tree, clean=scrub_data)


def scrub_state(value: Any) -> Any:
    """A copy of a program's state, without the long credentials that have a name such as `api_key`."""
    return scrub_rows(value, list(_in_tree(value, False, None)))


def _is_secret(parent: object, name: object, value: Any) -> bool:
    """The names of reward sources are labels, whatever they end in."""
    return parent != "sources" and is_credential(name, value)


def _in_tree(value: Any, is_secret: bool, name: object) -> Iterator[str]:
    if isinstance(value, Mapping):
        for inner, item in value.items():
            yield from _in_tree(item, is_secret or _is_secret(name, inner, item), inner)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _in_tree(item, is_secret, name)
    elif value is not None and not isinstance(value, bool):
        text = str(value)
        variables = [text] if names_credential_variable(name) else []
        if is_secret:
            yield from _with_parts(text)
            variables += _FROM_ENVIRONMENT.findall(text)
        for variable in variables:
            yield from _with_parts(os.environ.get(variable, ""))
        yield from _in_urls(text)


def _with_parts(secret: str) -> list[str]:
    """An error may quote only the token of `Bearer TOKEN`, or one key of several."""
    parts = [part for part in re.split(r"[\s,;:\"']+", secret) if _is_token(part)]
    return [*filter(None, [secret.strip()]), *parts]


def _is_token(text: str) -> bool:
    return looks_random(text) and bool(re.search(r"\d|[a-z][A-Z]", text))


def _is_secret_parameter(name: str, value: str) -> bool:
    return bool(re.fullmatch(_SIGNING, name, re.IGNORECASE)) or is_credential(name, _as_parsed(value))


def _in_urls(text: str) -> Iterator[str]:
    secrets = [value for name, value in _URL_PARAMETER.findall(text) if _is_secret_parameter(name, value)]
    for user in _URL_USER.findall(text):
        name, _, password = user.partition(":")
        secrets += [password, name] if looks_random(name) else [password]
    return (form for secret in secrets if secret for form in (secret, unquote(secret)))


def _without_evident(text: str) -> str:
    """What shows by its form or its place in a URL that it is a credential."""

    def parameter(match: re.Match[str]) -> str:
        return _hidden(match, 2) if _is_secret_parameter(match[1], match[2]) else match[0]

    return _ISSUED_KEY.sub(REDACTED, _URL_PARAMETER.sub(parameter, _URL_USER.sub(_hidden, text)))


def _hidden(match: re.Match[str], group: int = 1) -> str:
    text = match.string
    return text[match.start() : match.start(group)] + REDACTED + text[match.end(group) : match.end()]


def _redacted(value: Any, name: object, secrets: list[str]) -> Any:
    if isinstance(value, Mapping):
        return {
            inner: REDACTED if _is_secret(name, inner, item) else _redacted(item, inner, secrets)
            for inner, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_redacted(item, name, secrets) for item in value]
    if not isinstance(value, str):
        return value
    # Only where it is the whole value, so that a password such as `cohort` leaves the run's paths whole.
    if value in secrets and _is_distinct(value) and not value.isalpha():
        return REDACTED
    return _without_evident(scrub_data(value, secrets))


def _names_in_key(key: str) -> list[str]:
    return re.sub(r"\bsources\.[^.]+", "sources", key).split(".")


def _as_parsed(text: str) -> Any:
    """Near enough to what Hydra makes of a value, without failing on one that it would refuse."""
    items: list[Any] = []
    for item in text.strip("[] ").split(","):
        try:
            items.append(json.loads(item))
        except (ValueError, RecursionError):
            items.append(item.strip("'\" "))
    return items if len(items) > 1 else items[0]


def _is_distinct(secret: str) -> bool:
    is_mixed = len(secret) >= 4 and bool(re.search(r"\d", secret) and re.search("[A-Za-z]", secret))
    return secret != REDACTED and (len(secret) >= _SHORTEST_WORD or is_mixed)


@lru_cache(maxsize=8)
def _forms(secrets: tuple[str, ...]) -> tuple[list[str], list[str]]:
    """How secrets appear in text, longest first: those that look random, and the others."""
    spellings: list[Callable[[str], str]] = [
        str,
        partial(quote, safe="", errors="replace"),
        partial(quote, errors="replace"),
        partial(quote_plus, errors="replace"),
        lambda secret: repr(secret)[1:-1],
        lambda secret: json.dumps(secret)[1:-1],
        lambda secret: " ".join(secret.split()),
    ]
    random, words = set[str](), set[str]()
    for secret in filter(_is_distinct, secrets):
        (random if looks_random(secret) else words).update(filter(None, (form(secret) for form in spellings)))
    return sorted(random, key=len, reverse=True), sorted(words, key=len, reverse=True)


def _without_remnants(text: str, secrets: tuple[str, ...]) -> str:
    """A long message is shortened where it is raised, and the cut may fall inside a secret."""
    if _CUT not in text:
        return text
    for secret in _forms(secrets)[0]:
        head, tail = secret[:_SHORTEST_WORD], secret[-_SHORTEST_WORD:]
        for size in range(len(secret) - 1, _SHORTEST_WORD - 1, -1) if head in text or tail in text else ():
            text = text.replace(secret[:size] + _CUT, REDACTED + _CUT)
            text = text.replace(_CUT + secret[-size:], _CUT + REDACTED)
    return text
