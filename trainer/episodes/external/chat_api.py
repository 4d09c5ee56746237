"""OpenAI's chat completions: what a request may ask, and the forms of replies and errors."""

import json
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from data_prep.errors import excerpt
from trainer.episodes.agent import Reply

MODEL = "policy"
CONTEXT_FULL = "context_length_exceeded"
# Frameworks know a full context by these words, and keep them in exceptions of their own.
CONTEXT_FULL_TEXT = "This model's maximum context length is exceeded"

# They say who asks, and change no reply.
_LABELS = {"model", "user", "metadata", "store", "service_tier", "prompt_cache_key", "safety_identifier"}
# A value that asks for nothing.
_NEUTRAL: dict[str, Any] = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "parallel_tool_calls": True,
    "response_format": {"type": "text"},
    "logit_bias": {},
    "logprobs": False,
    "top_logprobs": 0,
    "modalities": ["text"],
}
_FORCES_TOKENS = "It forces tokens that the policy did not choose. Ask for the form in the prompt."
# A caller relies on each of these, so it cannot be passed over.
_REFUSED = {
    **dict.fromkeys(("tool_choice", "response_format", "logit_bias", "structured_outputs"), _FORCES_TOKENS),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), _FORCES_TOKENS),
    **dict.fromkeys(("functions", "function_call"), "Use `tools`."),
    **dict.fromkeys(("logprobs", "top_logprobs"), "The trainer records log-probs itself."),
    **dict.fromkeys(("modalities", "audio"), "Replies are text."),
}


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.status, self.code = status, code
        self.body: dict[str, Any] = {
            "error": {"message": message, "type": kind, "param": param, "code": code}
        }


class _Function(BaseModel):
    name: str
    parameters: dict[str, Any] | None = None


class _Tool(BaseModel):
    type: Literal["function"]
    function: _Function


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class _Fields(BaseModel):
    model_config = ConfigDict(strict=True)

    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    tools: list[_Tool] = []
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    stop: str | list[str] = []
    n: Annotated[int, Field(ge=1, le=128)] = 1
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()


class ChatRequest:
    """A checked request. Raises `ApiError`."""

    def __init__(self, body: Any) -> None:
        if not isinstance(body, dict):
            raise ApiError(400, "invalid_json", "The request's body must be a JSON object.")
        given = {name: value for name, value in body.items() if value is not None}
        try:
            fields = _Fields.model_validate(given)
        except ValidationError as error:
            first = error.errors()[0]
            param = ".".join(map(str, first["loc"]))
            raise ApiError(400, "invalid_value", f"{param}: {first['msg']}.", param) from None
        choice = given.pop("tool_choice") if given.get("tool_choice") in ("auto", "none") else None
        self.messages, self.n, self.stream = fields.messages, fields.n, fields.stream
        # As they were sent, since the chat template writes their keys in that order.
        self.tools: list[dict[str, Any]] = [] if choice == "none" else given.get("tools", [])
        self.max_tokens = fields.max_completion_tokens or fields.max_tokens
        self.stop = [fields.stop] if isinstance(fields.stop, str) else fields.stop
        self._streams_usage, self._model = fields.stream_options.include_usage, given.get("model", MODEL)
        # What it asks in vain, such as a temperature.
        self.ignored = {
            name: value
            for name, value in given.items()
            if name not in _Fields.model_fields and name not in _LABELS and value != _NEUTRAL.get(name)
        }
        for name in sorted(self.ignored):
            self.refuse(name, given[name])

    def refuse(self, name: str, value: Any) -> None:
        """Raise `ApiError` if this one of the `ignored` fields cannot be passed over."""
        if name in _REFUSED:
            message = f"{name}={excerpt(value)} is not supported in training. {_REFUSED[name]}"
            raise ApiError(400, "unsupported_parameter", message, name)

    def completion(self, replies: Sequence[Reply]) -> dict[str, Any]:
        choices = [
            {"index": index, "message": _message(reply), "logprobs": None, "finish_reason": _reason(reply)}
            for index, reply in enumerate(replies)
        ]
        return self._head("chat.completion") | {"choices": choices, "usage": _usage(replies)}

    def events(self, replies: Sequence[Reply]) -> str:
        """Return the whole body of a stream."""
        return "".join(f"data: {line}\n\n" for line in [*map(json.dumps, self.chunks(replies)), "[DONE]"])

    def chunks(self, replies: Sequence[Reply]) -> Iterator[dict[str, Any]]:
        """A reply comes in one piece, since its calls are known only when it is whole."""
        head = self._head("chat.completion.chunk")
        for index, reply in enumerate(replies):
            delta = _message(reply)
            if calls := delta.get("tool_calls"):
                delta["tool_calls"] = [{"index": place, **call} for place, call in enumerate(calls)]
            # Clients treat a choice's first chunk as its opening.
            for part, reason in ({"role": delta.pop("role")}, None), (delta, None), ({}, _reason(reply)):
                yield head | {"choices": [{"index": index, "delta": part, "finish_reason": reason}]}
        if self._streams_usage:
            yield head | {"choices": [], "usage": _usage(replies)}

    def _head(self, kind: str) -> dict[str, Any]:
        id = f"chatcmpl-{uuid.uuid4().hex}"
        return {"id": id, "object": kind, "created": int(time.time()), "model": self._model}


def _message(reply: Reply) -> dict[str, Any]:
    only_calls = reply.message.get("tool_calls") and not reply.message.get("content")
    return reply.message | ({"content": None} if only_calls else {})


def _reason(reply: Reply) -> str:
    has_calls = reply.finish_reason == "stop" and reply.message.get("tool_calls")
    return "tool_calls" if has_calls else reply.finish_reason


def _usage(replies: Sequence[Reply]) -> dict[str, int]:
    prompt, completion = replies[0].prompt_tokens, sum(reply.completion_tokens for reply in replies)
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
