"""One episode, on the agents' event loop: its calls to the policy, its token budget and its result."""

import asyncio
import copy
import hashlib
import time
import traceback
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from data_prep.rows.messages import Message
from reward.errors import describe, quote
from reward.functions.returned import finite_number, to_json
from trainer.base.errors import UserError
from trainer.base.seeds import Stream
from trainer.episodes.agent import Agent, ContextFull, Ending, EpisodeError, EpisodeResult, Reply
from trainer.episodes.conversation import Conversation
from trainer.rollout.episodes.records import Episode, EpisodeRequest, Summary
from workers.flat import int32
from workers.records import Response
from workers.requests import Request, TokenPrompt


@dataclass(frozen=True)
class Call:
    """A turn that an episode waits for."""

    # Of its context, and of how often the episode has asked with that context before.
    digest: int
    # Without an id, and with the run's stop strings alone.
    request: Request
    stop: tuple[str, ...]
    reply: asyncio.Future[Response]


# A `UserError` stops the run.
Event = Call | Episode | UserError


class EpisodeSession:
    """A `Session`. Calls that overlap take turns, so that each knows what is left of the budget.

    The first call's context is the episode's prompt, up to `max_prompt_length`. All turns together may
    have `max_tokens` tokens, and no sequence may be longer than the prompt by more than that.
    """

    def __init__(
        self,
        request: EpisodeRequest,
        conversation: Conversation,
        max_prompt_length: int,
        send: Callable[[Event], None],
    ) -> None:
        self.id = uuid.uuid4().hex
        self.seed = int(np.random.SeedSequence([Stream.AGENT, *request.seed]).generate_state(1)[0])
        self._request, self._conversation, self._send = request, conversation, send
        self._max_prompt_length, self._one_at_a_time = max_prompt_length, asyncio.Lock()
        self._asked = Counter[bytes]()
        # Of the first turn that was recorded.
        self._prompt_length = self._prompt_messages = 0
        self._sampled = self._length = self._malformed_calls = 0
        self._seconds = 0.0
        # As of the last call.
        self._messages: list[Message] = []
        self._ending: Ending = "done"
        self._is_over = False

    async def chat(
        self,
        messages: Sequence[Message],
        tools: Sequence[dict[str, Any]] | None = None,
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
    ) -> Reply:
        if max_tokens is not None and max_tokens < 1:
            raise ValueError(f"max_tokens must be at least 1, and is {max_tokens}")
        # The agent may change its list while this call waits.
        messages, stop = copy.deepcopy(list(messages)), tuple(filter(None, stop))
        # An agent that retries a full context must not keep the loop from cancelling it.
        await asyncio.sleep(0)
        async with self._one_at_a_time:
            if self._is_over:
                raise EpisodeError("The episode is over.")
            context = self._conversation.context(messages, tools)
            ids = list(context.token_ids)
            prompt_length = self._prompt_length or min(len(ids), self._max_prompt_length)
            used = max(self._sampled, len(ids) - prompt_length)
            if (room := self._request.sampling.max_tokens - used) < 1:
                self._ending = "length"
                raise ContextFull(f"A context of {len(ids):,} tokens leaves no room for a reply.")
            started = time.perf_counter()
            self._send(call := self._call(ids, prompt_length, min(room, max_tokens or room), stop))
            response = await call.reply
            self._seconds += time.perf_counter() - started

            (turn,), reason = response.turns, response.finish_reason
            assert reason is not None
            recorded = self._conversation.record(
                context, turn.token_ids, turn.logprobs, turn.policy_version, reason, stop
            )
            self._prompt_length, self._prompt_messages = prompt_length, self._prompt_messages or len(messages)
            self._sampled += len(turn.token_ids)
            self._length = max(self._length, used + len(turn.token_ids))
            self._malformed_calls += recorded.malformed_calls
            self._messages = [*messages, copy.deepcopy(recorded.message)]
            is_malformed = recorded.malformed_calls and not recorded.message.get("tool_calls")
            self._ending = "length" if reason == "length" else "malformed_call" if is_malformed else "done"
            return Reply(recorded.message, reason, len(ids), len(turn.token_ids), recorded.malformed_calls)

    async def run(self, agent: Agent) -> None:
        """Run the agent, and send how the episode ended, whatever it raises."""
        try:
            try:
                result = await agent.run(self, copy.deepcopy(self._request.row))
            except ContextFull:
                result = EpisodeResult(ending="length")
            self._send(self._episode(result))
        except UserError as error:
            self._send(error)
        except BaseException as error:  # sys.exit is a failure too, and so is a cancellation.
            self._send(failed(self._request, _cause(error)))
        finally:
            self._is_over = True

    def _call(self, ids: list[int], prompt_length: int, room: int, stop: tuple[str, ...]) -> Call:
        episode, context = self._request, hashlib.blake2b(bytes(int32(ids)), digest_size=16).digest()
        repeats = self._asked[context]
        self._asked[context] += 1
        digest = int.from_bytes(hashlib.blake2b(context + b"%d" % repeats, digest_size=7).digest())
        # The stream follows from the context, and not from the order in which overlapping calls arrive.
        is_plain = not repeats and ids == episode.prompt.token_ids
        seed = episode.seed if is_plain else (*episode.seed, digest)
        # Episodes that begin alike get equal prompts, which an engine prefills once.
        prompt, later = TokenPrompt(episode.prompt.id, ids[:prompt_length]), ids[prompt_length:]
        prompt = (
            episode.prompt if prompt.token_ids == episode.prompt.token_ids else prompt
        )  # With its images.
        request = Request(0, prompt, seed, episode.sampling, later, len(later), len(later) + room)
        return Call(digest, request, stop, asyncio.get_running_loop().create_future())

    def _episode(self, result: EpisodeResult) -> Episode:
        if not (turns := list(self._conversation.turns)):
            if self._ending != "length":
                raise EpisodeError("it never called the policy, so there is nothing to train on.")
            raise EpisodeError(
                "its first messages leave no room for a reply. Raise data.max_prompt_length or "
                "data.max_response_length."
            )
        reward = None if result.reward is None else finite_number(result.reward)
        if reward is None and result.reward is not None:
            raise EpisodeError(f"its reward is {quote(result.reward)}, and not a finite number.")
        # As verl counts: the prompt, the turns, and what comes between two turns.
        added = {"num_turns": 2 * len(turns), "tool_rewards": list(result.tool_rewards), "turn_scores": []}
        messages = to_json(self._messages if result.messages is None else list(result.messages))
        replies = [index for index, message in enumerate(messages) if message.get("role") == "assistant"]
        summary = Summary(
            result.ending or self._ending,
            messages,
            # Rewritten history may be shorter than the first call's.
            next((index for index in replies if index >= self._prompt_messages), max(replies, default=0)),
            self._length,
            reward,
            to_json(dict(result.reward_parts)),
            to_json(added | dict(result.extra_fields)),
            self._malformed_calls,
            result.tool_calls,
            result.tool_errors,
            result.tool_seconds,
            self._seconds,
            result.reward_is_added,
        )
        return Episode(turns, "length" if summary.ending == "length" else "stop", summary)


def failed(request: EpisodeRequest, cause: str) -> Episode:
    return Episode.failed(f"The agent {request.row.agent} failed on {request.row.where}: {cause}")


def _cause(error: BaseException) -> str:
    if isinstance(error, EpisodeError):
        return str(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{describe(error)} ({frame.filename}, line {frame.lineno})."
