"""A reward server's settings, and its address and token as the user gave them."""

import os
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import urlsplit

import httpx

from reward.errors import RewardError

DEFAULT_TOKEN_ENV = "COHORT_REWARD_TOKEN"
MAX_REPLY_BYTES_PER_INPUT = 4 * 2**20


@dataclass(frozen=True)
class Remote:
    """How to reach a server. The fields up to `token_env` are the keys under `reward.remote`."""

    url: str
    server_type: str  # empty where there is only one kind
    model: str | None
    timeout: float  # seconds for one request, from connecting to the reply's last byte
    max_retries: int
    batch_size: int
    max_concurrency: int
    token_env: str = DEFAULT_TOKEN_ENV
    optional_token_env: str = DEFAULT_TOKEN_ENV  # the one variable that may be unset
    max_outage: float = 0  # seconds for which a server that has replied before may be unavailable
    warn: Callable[[str], None] = warnings.warn  # tells the user of such a wait
    seconds_between_requests: float = 0  # retries count too
    # For each input. vLLM's /pooling writes about 25 bytes a token, so this is room for 160,000 tokens.
    max_reply_bytes: int = MAX_REPLY_BYTES_PER_INPUT


def endpoint(url: str, route: str, keys: str) -> str:
    """Build the URL of `route` from host:port, a base URL or the full one. Errors never quote a secret."""
    if re.search(r"[@?#]", url):
        raise RewardError(
            f"{keys}.url must have no user, password, query or fragment. Put a token in the "
            f"environment variable that {keys}.token_env names."
        )
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        usable = parts.scheme in ("http", "https") and httpx.URL(parts.geturl()).host and parts.port != 0
    except (ValueError, httpx.InvalidURL):
        usable = False
    if not usable or not url.isprintable() or " " in url:
        raise RewardError(f"{keys}.url={url!r} is not an address. Give host:port or an http(s) URL.")
    return parts._replace(path=parts.path.rstrip("/").removesuffix(route) + route).geturl()


def read_token(remote: Remote, keys: str) -> str | None:
    token = os.environ.get(remote.token_env, "").strip()
    # The messages leave the name out, in case the token itself was given in its place.
    subject = f"The environment variable that {keys}.token_env names"
    if not token and remote.token_env != remote.optional_token_env:
        raise RewardError(f"{subject} is not set. Export it with the server's token, or leave the key out.")
    if not re.fullmatch(r"[!-~]*", token):
        raise RewardError(
            f"{subject} has a space or a character that HTTP cannot send. Put only the token in it."
        )
    return token or None
