"""An episode as a request, as a completion and as a response, which is how the scheduler sees it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from data_prep.rows.messages import Message
from reward.records import DataRow
from trainer.episodes.agent import Ending
from workers.records import Response
from workers.requests import Completion, Request


@dataclass(frozen=True)
class Summary:
    """All of a finished episode but its tokens. JSON can hold it."""

    ending: Ending = "done"
    # The whole conversation, and the index of its first message after the prompt.
    messages: list[Message] = field(default_factory=list)
    first_reply: int = 0
    # What it used of `data.max_response_length`, tool results included.
    length: int = 0
    # The agent's own, if it gave one.
    reward: float | None = None
    reward_parts: dict[str, Any] = field(default_factory=dict)
    # What the reward finds in `extra_info`, beside the row's.
    extra_info: dict[str, Any] = field(default_factory=dict)
    malformed_calls: int = 0
    tool_calls: int = 0
    tool_errors: int = 0
    tool_seconds: float = 0.0
    generation_seconds: float = 0.0
    reward_is_added: bool = False
    # Why it must get no score.
    failure: str | None = None


@dataclass(frozen=True)
class Episode(Response):
    summary: Summary
    # Of a failed one, as in a `PartialEpisode`, so that a resumed run can try it again.
    replies: Mapping[int, Response] = field(default_factory=dict)

    @classmethod
    def failed(cls, message: str) -> "Episode":
        return cls(Response.of([]).turns, "stop", Summary(failure=message))


def length_of(response: Response) -> int:
    """Count what it used of `data.max_response_length`."""
    return response.summary.length if isinstance(response, Episode) else len(response.token_ids)


@dataclass(frozen=True)
class PartialEpisode(Response):
    """What the policy has generated for an unfinished episode. It is never trained on in this form.

    No file can hold an agent's state. After a resume the agent runs again, and a call whose context is
    among `replies` gets that reply.
    """

    # By the digest of their context. The last may be partial.
    replies: Mapping[int, Response]

    @classmethod
    def of_replies(cls, replies: Mapping[int, Response]) -> "PartialEpisode":
        turns = [reply.turns[0] for reply in replies.values()]
        return cls(turns or Response.of([]).turns, None, dict(replies))


@dataclass(frozen=True, kw_only=True)
class EpisodeRequest(Request):
    """A whole episode of the row's agent. Its seed also tells which partial episode it continues."""

    row: DataRow
    replies: Mapping[int, Response]


@dataclass(frozen=True)
class EpisodeCompletion(Completion):
    """Its `token_ids` are those that were generated since the request was submitted."""

    response: Episode | PartialEpisode

    def appended_to(self, partial: Response) -> Response:
        return self.response
