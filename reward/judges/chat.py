"""How a judge is reached: on an OpenAI-compatible server, or as a function for a model on the workers."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from reward.errors import RewardError
from reward.judges.prompt import Chat
from reward.remote.client import Client
from reward.remote.server import Remote, endpoint

_ROUTE = "/chat/completions"
_RESERVED_FIELDS = ("messages", "model", "n", "stream")


class Query(NamedTuple):
    chat: Chat
    seed: int
    # The start of its first message, which the other queries of its group have too.
    shared: str = ""


class Reply(NamedTuple):
    text: str
    is_cut_off: bool
    # What a server took out of the text as the model's thinking.
    thinking: str = ""


# Yields each query's index with its reply, or with why there is none.
Ask = Callable[[Sequence[Query]], Generator[tuple[int, Reply | str], None, None]]


@dataclass(frozen=True)
class _ChatApi:
    fields: dict[str, Any]
    route = _ROUTE

    def body(self, batch: list[Any]) -> dict[str, Any]:
        ((chat, seed, _),) = batch
        # Some servers take only 32 bits, and some no seed at all, which a greedy judge does not need.
        seeded = {"seed": seed % 2**31} if self.fields["temperature"] else {}
        fields = {"messages": chat} | seeded | self.fields
        return {name: value for name, value in fields.items() if value is not None}

    def read(self, reply: Any, count: int) -> list[Reply]:
        match reply:
            case {"choices": [{"finish_reason": "stop" | "length" as reason, "message": dict(message)}]}:
                thinking = message.get("reasoning") or message.get("reasoning_content")
                text = message.get("content") or message.get("refusal") or ""
                if isinstance(text, str):
                    return [Reply(text, reason == "length", thinking if isinstance(thinking, str) else "")]
        raise ValueError("a reply that is not one text whose finish_reason is stop or length")


def connect(
    remote: Remote, temperature: float, max_tokens: int, extra_body: dict[str, Any], section: str
) -> Client[Reply]:
    """Return a client whose `values` is an `Ask`. An address without a path stands for its /v1."""
    if taken := [name for name in _RESERVED_FIELDS if name in extra_body]:
        raise RewardError(f"{section}.judge.extra_body.{taken[0]} follows from other keys. Remove it.")
    keys = f"{section}.remote"
    base = endpoint(remote.url, "", keys).removesuffix(_ROUTE)
    remote = replace(remote, url=base if urlsplit(base).path else f"{base}/v1", server_type="", batch_size=1)
    fields = {"model": remote.model, "temperature": temperature, "max_tokens": max_tokens} | extra_body
    return Client(remote, _ChatApi(fields), keys)
