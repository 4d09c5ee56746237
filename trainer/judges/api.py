"""What a request to a generative reward model may ask, in OpenAI's forms and with vLLM's usual additions."""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from data_prep.errors import excerpt
from trainer.episodes.agent import Reply
from trainer.episodes.external.chat_api import CONTEXT_FULL, ApiError, ChatRequest
from trainer.episodes.messages import BadMessages, standard_messages
from trainer.judges.model import BadPrompt, ChatModel
from workers.requests import Completion, SamplingParams
from workers.rollout.stop_strings import StopStrings


class _Options(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    temperature: Annotated[float, Field(ge=0)] = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1)] = -1
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    seed: int | None = None
    skip_special_tokens: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}


class _Chat(ChatRequest):
    def refuse(self, name: str, value: Any) -> None:
        """Nothing is passed over, since any field may change a verdict."""
        if name not in _Options.model_fields:
            raise _unsupported(name, value)


class Asked(NamedTuple):
    """A checked request, as an engine takes it."""

    token_ids: list[int]
    sampling: SamplingParams
    options: _Options
    chat: ChatRequest
    is_chat: bool


def read_request(body: Any, model: ChatModel, *, is_chat: bool) -> Asked:
    """Raises `ApiError`. A text completion is read as a chat with its prompt in place of the messages."""
    prompt = None
    if isinstance(body, dict) and not is_chat:
        body = body | {"messages": [{}]}
        prompt = body.pop("prompt", None)
    chat = _Chat(body)
    try:
        options = _Options.model_validate(chat.ignored)
    except ValidationError as error:
        first = error.errors()[0]
        raise ApiError(
            400, "invalid_value", f"{first['loc'][0]}: {first['msg']}.", str(first["loc"][0])
        ) from None
    if chat.tools or (chat.stream and not is_chat):
        raise _unsupported(*(("tools", chat.tools) if chat.tools else ("stream", True)))
    try:
        token_ids = _chat_ids(chat, options, model) if is_chat else _prompt_ids(prompt, model)
    except (BadMessages, BadPrompt) as error:
        raise ApiError(400, "invalid_value", f"{str(error).removesuffix('.')}.", "messages") from None
    try:
        model.require_fit(token_ids)
    except BadPrompt as error:
        raise ApiError(400, CONTEXT_FULL, f"The maximum context length is exceeded: {error}.") from None
    stop = tuple(filter(None, chat.stop))
    sampling = SamplingParams(
        chat.n,
        min(chat.max_tokens or model.response_length, model.response_length),
        options.temperature,
        options.top_p,
        options.top_k,
        min_p=options.min_p,
        stop=StopStrings(stop, model.model.path, model.model.trust_remote_code) if stop else None,
        longest_prompt=model.prompt_length,
    )
    return Asked(token_ids, sampling, options, chat, is_chat)


def replies_to(asked: Asked, completions: Sequence[Completion], model: ChatModel) -> list[Reply]:
    replies = []
    for completion in completions:
        text = model.decode(completion, keep_special=not asked.options.skip_special_tokens)
        for stop in filter(None, asked.chat.stop):
            text = text.partition(stop)[0]
        message, reason = {"role": "assistant", "content": text}, completion.finish_reason or "length"
        replies.append(Reply(message, reason, len(asked.token_ids), len(completion.token_ids)))
    return replies


def response_body(asked: Asked, replies: Sequence[Reply]) -> dict[str, Any]:
    body = asked.chat.completion(replies)
    if not asked.is_chat:
        body["object"] = "text_completion"
        for choice in body["choices"]:
            choice["text"] = choice.pop("message")["content"]
    return body


def _chat_ids(chat: ChatRequest, options: _Options, model: ChatModel) -> list[int]:
    variables = options.model_dump(include={"add_generation_prompt", "continue_final_message"})
    if "chat_template" in options.chat_template_kwargs:
        raise _unsupported("chat_template_kwargs", options.chat_template_kwargs)
    return model.encode_chat(standard_messages(chat.messages), variables | options.chat_template_kwargs)


def _prompt_ids(prompt: Any, model: ChatModel) -> list[int]:
    token_ids = model.encode_text(prompt, add_special_tokens=True) if isinstance(prompt, str) else prompt
    size = len(model.tokenizer)
    if not (
        token_ids and isinstance(token_ids, list) and all(type(i) is int and 0 <= i < size for i in token_ids)
    ):
        raise BadPrompt(f"The prompt must be one text, or a list of token ids below {size}")
    return token_ids


def _unsupported(name: str, value: Any) -> ApiError:
    advice = "Leave it out, or have the function call a server of your own."
    message = f"{name}={excerpt(value)} is not supported for a reward model on the workers. {advice}"
    return ApiError(400, "unsupported_parameter", message, name)
