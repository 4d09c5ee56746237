"""Generate on an OpenAI-compatible server, which takes and returns text."""

import json
from collections.abc import Collection, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from data_prep.rows.tools import function_of
from reward.mix import Mix
from reward.prefill import ends_with_assistant, opens_thought
from reward.records import DataRow
from reward.remote.client import Client, GaveUp
from reward.remote.server import Remote, endpoint
from trainer.base.errors import UserError
from trainer.base.progress import with_progress
from trainer.config.keys import ROLLOUT, defaults
from trainer.config.schema import Config
from trainer.data.chat_template import generation_options, with_arguments
from trainer.data.images.column import PLACEHOLDER, as_parts
from trainer.data.images.placeholders import image_size
from trainer.data.prompts import Prompt
from trainer.evaluation.kept_replies import KeptReplies, digest
from trainer.rollout.scoring import Scorer
from trainer.setup.loop_settings import validation_sampling
from workers.model.images import data_url
from workers.records import Image, Response
from workers.requests import Completion, Request
from workers.rollout.engine import BaseEngine

_KEYS = "eval.endpoint"
_CHAT, _TEXT = "/chat/completions", "/completions"
_RESERVED_FIELDS = {"messages", "prompt", "n", "stream", "echo"}
# vLLM would fill these from the model's generation config. OpenAI's API refuses them.
_NEUTRAL_FOR_VLLM = {"top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


@dataclass(frozen=True)
class Reply(Response):
    """A response without token ids."""

    text: str
    # As the server counts them. 0 if it does not say.
    tokens: int

    @classmethod
    def of_text(cls, text: str, ended: bool, tokens: int) -> "Reply":
        return cls(Response.of([]).turns, "stop" if ended else "length", text, tokens)


@dataclass(frozen=True)
class _TextCompletion(Completion):
    reply: Reply

    def appended_to(self, partial: Response) -> Response:
        return self.reply


class ReplyScorer(Scorer):
    def __init__(self, reward: Mix, template_variables: dict[str, Any]) -> None:
        self._variables = template_variables
        self._reward, self.check_failures, self.close = reward, reward.check_failures, reward.close

    def length(self, response: Response) -> int:
        assert isinstance(response, Reply)
        return response.tokens

    def text(self, response: Response, *, keep_special: bool = False) -> str:
        assert isinstance(response, Reply)
        return response.text

    def opens_thought(self, prompt: Prompt) -> bool:
        """A chat's template is the server's, and so is telling its reasoning from its answer."""
        return isinstance(given := prompt.data_row.prompt, str) and opens_thought(given)

    def prefill(self, prompt: Prompt, response_ids: Sequence[int] = ()) -> str:
        if isinstance(chat := prompt.data_row.prompt, str) or not ends_with_assistant(chat):
            return ""
        continues = generation_options(chat, self._variables)["continue_final_message"]
        return chat[-1]["content"] if continues else ""

    def prompt_text(self, prompt: Prompt) -> str:
        given = prompt.data_row.prompt
        return given if isinstance(given, str) else "".join(f"{m['role']}\n{m['content']}\n" for m in given)


@dataclass(frozen=True)
class _CompletionApi:
    """A request asks for one response, since not every server takes `n`."""

    route: str
    needs_length: bool

    def body(self, batch: list[Any]) -> dict[str, Any]:
        """Made only now, since the images of all requests together may not fit in memory."""
        return dict(batch[0]())

    def read(self, reply: Any, count: int) -> list[Reply]:
        try:
            (choice,) = reply["choices"]
            reason, tokens = choice["finish_reason"], (reply.get("usage") or {}).get("completion_tokens")
            text = _message_text(choice["message"], reason) if self.route == _CHAT else choice["text"]
            # JSON can hold half of a surrogate pair, which no reward could read.
            text = text.encode(errors="replace").decode()
        except (AttributeError, LookupError, TypeError, ValueError):
            raise ValueError("a reply that does not hold one response's text") from None
        if reason not in ("stop", "length", "tool_calls"):
            raise ValueError("a response whose finish_reason is neither stop nor length")
        length = tokens if type(tokens) is int and tokens >= 0 else None
        if self.needs_length and length is None:
            raise ValueError("no usage.completion_tokens, which the overlong penalty needs")
        return [Reply.of_text(text, reason != "length", length or 0)]


class _ModelsApi:
    """Each served model's name, path and owner."""

    route = "/models"

    def body(self, batch: list[Any]) -> None:
        return None

    def read(self, reply: Any, count: int) -> list[list[tuple[str, ...]]]:
        keys = "id", "root", "owned_by"
        try:
            return [[tuple(str(model.get(key)) for key in keys) for model in reply["data"]]]
        except (AttributeError, LookupError, TypeError):
            raise ValueError("no list of models") from None


def _served_models(remote: Remote) -> list[tuple[str, ...]]:
    """Those that may answer our requests. Not every server lists them."""
    with closing(Client(remote, _ModelsApi(), _KEYS)) as client:
        ((_, models),) = client.values([None])
    if isinstance(models, GaveUp):
        raise UserError(f"The endpoint {remote.url} does not answer: {models}.")
    if isinstance(models, str):
        return []
    return sorted([model for model in models if model[0] == remote.model] or models)


def _message_text(message: Any, reason: str) -> str:
    """A server may take the reasoning out of the text. In training, the reward would have seen it."""
    content = message["content"]
    if calls := message.get("tool_calls"):
        content = "\n".join(filter(None, [content, *map(_call_text, calls)]))
    if reasoning := message.get("reasoning") or message.get("reasoning_content"):
        is_cut_short = reason == "length" and not content
        return "<think>" + reasoning + ("" if is_cut_short else "</think>" + (content or ""))
    if content is None:
        return "" if reason == "length" else message.get("refusal")
    return content


def _call_text(call: Any) -> str:
    """The server has parsed the model's own words away. This is the form that most open models write."""
    name, arguments = json.dumps(call["function"]["name"]), call["function"]["arguments"]
    return f'<tool_call>\n{{"name": {name}, "arguments": {arguments}}}\n</tool_call>'


class EndpointEngine(BaseEngine):
    """`RolloutEngines` on an endpoint. It sends text, so a request's prompt id is an index into `prompts`."""

    def __init__(self, config: Config, prompts: Sequence[Prompt], folder: Path, stack: ExitStack) -> None:
        """Replies are kept in `folder` until `stack` closes without an error."""
        super().__init__()
        self._config, self._prompts, settings = config, prompts, config.eval.endpoint
        if taken := sorted(settings.extra_body.keys() & _RESERVED_FIELDS):
            raise UserError(f"{_KEYS}.extra_body.{taken[0]} follows from the rows and other keys. Remove it.")
        if "tools" in settings.extra_body and any(prompt.data_row.tools for prompt in prompts):
            raise UserError(f"{_KEYS}.extra_body.tools would replace the rows' own tools. Remove it.")
        for prompt in prompts:
            _check_images(prompt.data_row, prompt.images())
        self._content = lru_cache(1)(
            lambda index: _with_images(prompts[index].data_row, prompts[index].images())
        )
        base = endpoint(str(settings.url), "", _KEYS).removesuffix(_CHAT).removesuffix(_TEXT)
        self.url = base if urlsplit(base).path else f"{base}/v1"
        remote = Remote(
            **settings.model_dump(exclude={"url", "extra_body"}),
            url=self.url,
            server_type="",
            batch_size=1,
            optional_token_env=defaults()[f"{_KEYS}.token_env"],
        )
        needs_length = config.reward.reward_kwargs.overlong_buffer_cfg.enable
        served = _served_models(remote)
        self._neutral: dict[str, Any] = (
            _NEUTRAL_FOR_VLLM if {owner for *_, owner in served} == {"vllm"} else {}
        )
        rollout = config.actor_rollout_ref.rollout
        if (rollout.stop or rollout.stop_token_ids) and not self._neutral:
            raise UserError(
                f"{self.url} is not a vLLM server, so its replies would lack the text that stops them, which "
                f"the reward sees in training. Leave out {ROLLOUT}.stop and stop_token_ids, or accept that "
                f"with +{_KEYS}.extra_body.stop."
            )
        # With the request itself, this is all that decides a reply.
        self._server = [self.url, served, needs_length]
        # Only so that evaluations which share the folder do not share a file.
        job: list[Any] = [self._server, settings.model, settings.extra_body]
        job += [config.eval.step, config.trainer.seed]
        job += [config.data.val_files, config.data.val_max_samples, config.data.apply_chat_template_kwargs]
        if config.data.val_fraction:
            job += [config.data.train_files, config.data.val_fraction]
        job += [asdict(validation_sampling(config))]
        self._kept = stack.enter_context(KeptReplies(folder / f"unfinished-{digest(job)[:16]}.jsonl"))
        self._clients = {
            route: stack.enter_context(closing(Client(remote, _CompletionApi(route, needs_length), _KEYS)))
            for route in dict.fromkeys(map(_route, prompts))
        }

    def sync_weights(self, version: int) -> None:
        """The weights are the server's."""

    def _add(self, requests: Sequence[Request]) -> None:
        """They are sent in the next step."""

    def _remove(self, ids: Collection[int]) -> list[Completion]:
        """A step runs to the end, so an unfinished request has not been sent."""
        return []

    def _advance(self) -> tuple[list[Completion], int]:
        """Get every reply. Leaving out a failure would flatter the model, as long responses fail most."""
        requests = self._unfinished
        prompts = {id: self._prompts[request.prompt.id] for id, request in requests.items()}
        names = {
            id: digest([self._server, self._body(request), prompts[id].index, request.seed[-1]])
            for id, request in requests.items()
        }
        replies = {id: Reply.of_text(*kept) for id, kept in self._kept.find(names).items()}

        def keep(ids: list[int], index: int, reply: Reply) -> None:
            self._kept.add(names[ids[index]], reply.text, reply.ended, reply.tokens)

        for route, client in self._clients.items():
            ids = [id for id in requests if _route(prompts[id]) == route and id not in replies]
            bodies = [partial(self._body, requests[id]) for id in ids]
            with closing(client.values(bodies, partial(keep, ids))) as results:
                for index, result in with_progress(results, "Responses", len(ids)):
                    if isinstance(result, str):
                        where = prompts[ids[index]].data_row.where
                        raise UserError(f"The endpoint {client.url} gave no response to {where}: {result}.")
                    replies[ids[index]] = result
        completions: list[Completion] = [
            _TextCompletion(id, [], [], reply.finish_reason, self.version, reply)
            for id, reply in replies.items()
        ]
        return completions, max(request.sampling.max_tokens for request in requests.values())

    def _body(self, request: Request) -> dict[str, Any]:
        index, sampling, settings = request.prompt.id, request.sampling, self._config.eval.endpoint
        prompt = self._content(index)
        variables, samples = self._config.data.apply_chat_template_kwargs, sampling.temperature > 0
        fields: dict[str, Any] = {
            "model": settings.model,
            "prompt" if isinstance(prompt, str) else "messages": prompt,
            "max_tokens": sampling.max_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p if samples else None,
            # Some servers take only 32 bits.
            "seed": int(np.random.default_rng(list(request.seed)).integers(2**31)),
            # These are not in OpenAI's API, so they are sent only if they were asked for.
            "top_k": sampling.top_k if samples and sampling.top_k > 0 else self._neutral.get("top_k"),
            "min_p": sampling.min_p if samples and sampling.min_p else self._neutral.get("min_p"),
            "stop": sampling.stop and list(sampling.stop.strings),
            "stop_token_ids": list(sampling.stop_token_ids) or None,
            # In training the reward sees it too.
            "include_stop_str_in_output": bool(sampling.stop or sampling.stop_token_ids) or None,
            "ignore_eos": sampling.ignore_eos or None,
            "chat_template_kwargs": None if isinstance(prompt, str) else variables or None,
        }
        if not isinstance(prompt, str):
            fields |= self._chat_fields(prompt, self._prompts[index].data_row.tools)
        fields = self._neutral | fields | settings.extra_body
        return {name: value for name, value in fields.items() if value is not None}

    def _chat_fields(self, messages: list[dict[str, Any]], tools: list[Any] | None) -> dict[str, Any]:
        """Tools and calls are put in the one form that the API takes."""
        variables = self._config.data.apply_chat_template_kwargs
        fields: dict[str, Any] = {"messages": [with_arguments(item, as_text=True) for item in messages]}
        if variables.keys() & (options := generation_options(messages, variables)).keys():
            fields |= options | {"chat_template_kwargs": variables | options}
        if tools:
            fields["tools"] = [
                {"type": "function", "function": {k: v for k, v in function_of(tool).items() if k != "type"}}
                for tool in tools
            ]
            # vLLM then shows the tools and leaves the reply as the model wrote it. Others would forbid calls.
            fields["tool_choice"] = "none" if self._neutral else None
        return fields


def _check_images(data_row: DataRow, images: Sequence[Image]) -> None:
    messages = [] if isinstance(data_row.prompt, str) else data_row.prompt
    if images and sum(message["content"].count(PLACEHOLDER) for message in messages) != len(images):
        raise UserError(
            f"{data_row.where}: for an endpoint, the prompt must be a list of messages with {PLACEHOLDER} "
            f"once for each of the row's {len(images)} images."
        )
    for number, image in enumerate(images, 1):
        image_size(image.data, f"{data_row.where}: image {number}")


def _with_images(data_row: DataRow, images: Sequence[Image]) -> list[dict[str, Any]] | str:
    """Each image goes inside the request."""
    if not images or isinstance(data_row.prompt, str):
        return data_row.prompt
    parts = [{"type": "image_url", "image_url": {"url": data_url(image.data)}} for image in images]
    return [message | {"content": as_parts(message["content"], parts)} for message in data_row.prompt]


def _route(prompt: Prompt) -> str:
    return _TEXT if isinstance(prompt.data_row.prompt, str) else _CHAT
