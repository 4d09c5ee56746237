"""What an agent is: a coroutine that talks to the policy through a `Session`, and returns how it went.

The session turns messages into token ids, has the rollout engines generate, and records each turn with the
context that it read. All episodes run on one event loop, so an agent must not block: it uses a thread.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from data_prep.rows.messages import Message
from reward.records import DataRow
from workers.records import FinishReason

# Each is a normal end, and is counted. "length" is a reply that was cut, or a context that is full.
Ending = Literal["done", "length", "turn_limit", "malformed_call"]


class ContextFull(Exception):
    """The episode has no token left for a further turn. If an agent lets it out, the ending is "length"."""


class EpisodeError(Exception):
    """A tool or an environment is broken, so the episode gets no score. The message is for the user.

    Any other exception from an agent has the same effect, except that a `UserError` always stops the run.
    """


@dataclass(frozen=True)
class Reply:
    """One turn of the policy."""

    # An assistant's message in OpenAI's form. Pass it back in the next call to continue the same ids.
    message: Message
    finish_reason: FinishReason
    # The tokens of its context, and its own.
    prompt_tokens: int
    completion_tokens: int
    # Calls that the policy wrote and that could not be parsed. They are not in the message.
    malformed_calls: int = 0


class Session(Protocol):
    """The policy, as one episode sees it. Use it only on the event loop that runs the agent."""

    # Unique among the episodes that this process has run.
    id: str
    # From the episode's identity, for an agent that draws random numbers.
    seed: int

    async def chat(
        self,
        messages: Sequence[Message],
        tools: Sequence[dict[str, Any]] | None = None,
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
    ) -> Reply:
        """Sample the next message. Calls may overlap. The run's settings decide how tokens are drawn.

        Raises `ContextFull`, and records nothing, if the messages leave no room for a token.
        """


@dataclass(frozen=True)
class EpisodeResult:
    # With None, the run's reward scores the episode. Otherwise this is its score, before penalties.
    reward: float | None = None
    # Logged with the agent's reward, as a reward function's components are.
    reward_parts: Mapping[str, float] = field(default_factory=dict)
    # The reward gets both in `extra_info`. They are saved with it, so JSON must be able to hold them.
    tool_rewards: Sequence[float] = ()
    extra_fields: Mapping[str, Any] = field(default_factory=dict)
    # With None, it follows from the last turn: "length", "malformed_call" or "done".
    ending: Ending | None = None
    # The whole conversation, prompt included. With None, the last call's messages and its reply.
    messages: Sequence[Message] | None = None
    # Calls that ran, those of them that gave the policy an error text, and the seconds that they took.
    tool_calls: int = 0
    tool_errors: int = 0
    tool_seconds: float = 0.0
    # Whether `reward` is added to the run's, and does not replace it.
    reward_is_added: bool = False


class Agent(ABC):
    """One object runs all the episodes of its rows, many at a time. An episode's state belongs in `run`."""

    # Whether it reads `DataRow.columns`, which are otherwise not kept.
    reads_columns = False
    # Whether it may return a reward. A run of such agents needs no reward of its own.
    gives_reward = False

    def prepare(self, row: DataRow) -> DataRow:
        """Return the row as its first turn shows it, such as with `tools`. Raise `UserError` for a bad one.

        This runs as rows are read, so the prompt's length counts the tools, and a group shares them.
        """
        return row

    async def start(self) -> None:  # noqa: B027
        """Open servers and connections, on the episodes' event loop, before the first episode."""

    async def close(self) -> None:  # noqa: B027
        """End what `start` opened. It runs in the same task, after the last episode."""

    @abstractmethod
    async def run(self, session: Session, row: DataRow) -> EpisodeResult:
        """Run one episode. `row` is its own copy of what `prepare` returned.

        At the time limit, or if its group is dropped, it is cancelled: release its state in `finally`.
        """
