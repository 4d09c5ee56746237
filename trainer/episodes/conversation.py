"""One episode's tokens: which ids the policy reads for a call's messages, and what it then sampled.

Sampled ids are never decoded and encoded again. A call that repeats an earlier call and its reply continues
that turn's ids. Any other call is rendered afresh, and starts another sequence of the same episode.
"""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from data_prep.rows.messages import Message
from data_prep.rows.tools import Tool
from reward.records import DataRow
from reward.think_format import ends_in_thought
from trainer.data.images.column import PLACEHOLDER
from trainer.episodes.chat_format import ChatFormat
from trainer.episodes.messages import BadMessages, call_ids, reasoning_of, repeats, standard_messages
from trainer.episodes.parsing import Parsed
from workers.records import FinishReason, Node, Turn
from workers.sequences import shared_length


@dataclass(frozen=True)
class Context:
    """What the policy reads before a turn."""

    token_ids: list[int] = field(repr=False)
    # The node that ends with the last of those ids, or None if they are the row's prompt.
    parent: Node | None
    # How many of them neither the prompt nor the continued turn has.
    new_tokens: int
    messages: list[Message] = field(repr=False)
    tools: list[Tool] = field(repr=False)


class Recorded(NamedTuple):
    turn: Turn
    # In OpenAI's form. Thinking is in `reasoning_content`, if the chat template knows of thinking.
    message: Message
    malformed_calls: int


@dataclass
class _Exchange:
    # Not the context's ids, whose copies would take memory quadratic in the turns.
    history: list[Message]
    tools: list[Tool]
    turn: Turn
    # The messages by which a client may repeat this turn. The first is the one that it was given.
    forms: list[Message]
    is_continued: bool = False


class Conversation:
    """The turns of one episode. Calls may overlap, and may continue any earlier turn."""

    def __init__(self, chat_format: ChatFormat, prompt_ids: Sequence[int], row: DataRow) -> None:
        self._format, self._prompt_ids = chat_format, list(prompt_ids)
        self._prompt = [] if isinstance(row.prompt, str) else standard_messages(row.prompt)
        self._tools = deepcopy(row.tools or [])
        self._exchanges: list[_Exchange] = []
        self._calls = 0

    @property
    def turns(self) -> list[Turn]:
        return [exchange.turn for exchange in self._exchanges]

    def context(self, messages: Sequence[Message], tools: Sequence[Tool] | None = None) -> Context:
        """Return the ids for a call. This records no turn. Raises `BadMessages`."""
        # A client goes on to change its own lists.
        sent, offered = standard_messages(deepcopy(messages)), deepcopy(list(tools or ()))
        if offered:
            self._format.check_tools()
        if sent == self._prompt and offered == self._tools:
            return Context(list(self._prompt_ids), None, 0, sent, offered)
        if earlier := self._continued_by(sent, offered):
            turn, reply = earlier.turn, len(earlier.history)
            added = self._format.encode_after(sent, reply, offered, turn.token_ids[-1])
            if added is not None:
                earlier.is_continued = True
                token_ids = self._ids_through(turn) + added
                return Context(token_ids, Node(added, turn) if added else turn, len(added), sent, offered)
        return self._afresh(sent, offered)

    def record(
        self,
        context: Context,
        token_ids: Sequence[int],
        logprobs: Sequence[float],
        policy_version: int,
        finish_reason: FinishReason,
        stop: Sequence[str] = (),
    ) -> Recorded:
        """Add what the policy sampled in that context. The message ends before any of the `stop` strings."""
        turn = Turn(token_ids, context.parent, logprobs=logprobs, policy_version=policy_version)
        text, last = self._format.decode(token_ids), context.messages[-1]
        in_thought = self._format.opens_thought(context.token_ids) or (
            last["role"] == "assistant" and ends_in_thought(last["content"])
        )
        end = min((text.index(string) for string in stop if string and string in text), default=len(text))
        parsed = self._format.parse(text[:end], context.tools, in_thought)
        message = self._message(parsed)
        # The ids hold the stop string, so only a client that puts it back continues them.
        whole = (
            message
            if end == len(text)
            else self._message(self._format.parse(text, context.tools, in_thought))
        )
        forms = standard_messages([whole, {"role": "assistant", "content": text}])
        self._exchanges.append(_Exchange(context.messages, context.tools, turn, forms))
        # A call that the token limit cut short is no mistake of form.
        return Recorded(turn, message, parsed.malformed_calls if finish_reason == "stop" else 0)

    def _ids_through(self, last: Node) -> list[int]:
        nodes = [last]
        while parent := nodes[-1].parent:
            nodes.append(parent)
        start = [] if nodes[-1].is_root else self._prompt_ids
        return list(chain(start, *(node.token_ids for node in reversed(nodes))))

    def _message(self, parsed: Parsed) -> Message:
        message: Message = {"role": "assistant", "content": parsed.content}
        if parsed.reasoning:
            message["reasoning_content"] = parsed.reasoning
        for call in parsed.calls:
            self._calls += 1
            # Mistral's templates want nine letters and digits.
            entry = {"id": f"call{self._calls:05d}", "type": "function", "function": call._asdict()}
            message.setdefault("tool_calls", []).append(entry)
        return message

    def _continued_by(self, messages: list[Message], tools: list[Tool]) -> _Exchange | None:
        """Find the latest turn in these messages whose whole history they repeat."""

        def is_repeated(exchange: _Exchange) -> bool:
            history = exchange.history
            return (
                len(history) < len(messages)
                and any(repeats(messages[len(history)], form) for form in exchange.forms)
                and exchange.tools == tools
                and all(map(repeats, messages, history))
            )

        def fit(exchange: _Exchange) -> tuple[int, bool, bool, bool]:
            """Samples of one context can say the same, and differ in their thinking or their ids."""
            place = len(exchange.history)
            sent, given = messages[place], exchange.forms[0]
            has_its_thinking = bool(reasoning_of(sent)) and reasoning_of(sent) == reasoning_of(given)
            return place, call_ids(sent) == call_ids(given), has_its_thinking, not exchange.is_continued

        return max(filter(is_repeated, reversed(self._exchanges)), key=fit, default=None)

    def _afresh(self, messages: list[Message], tools: list[Tool]) -> Context:
        if self._format.reads_images and any(PLACEHOLDER in message["content"] for message in self._prompt):
            raise BadMessages(
                "This row has images, so an agent must begin with the row's own messages and tools, and may "
                "only add to them."
            )
        token_ids = self._format.encode(messages, tools)
        shared = shared_length(token_ids, self._prompt_ids)
        parent: Node | None
        if shared < len(self._prompt_ids):
            parent = Node(token_ids, is_root=True)
        else:
            parent = Node(token_ids[shared:]) if token_ids[shared:] else None
        return Context(token_ids, parent, len(token_ids) - shared, messages, tools)
