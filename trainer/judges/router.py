"""verl's generative reward model: a user's function calls a model on the workers, over HTTP on loopback."""

import asyncio
import json
import pickle
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

from aiohttp import web

from reward.functions.router import ADDRESS, Router
from reward.functions.source import FunctionReward
from reward.records import Results, Sample
from trainer.episodes.external.chat_api import ApiError
from trainer.episodes.external.endpoint import error_response, keep_loopback_from_proxies, listen
from trainer.judges import api
from trainer.judges.model import ChatModel
from trainer.judges.session import Session, SessionOver

_CHAT, _TEXT = "/v1/chat/completions", "/v1/completions"


class RouterServer:
    """It listens from the start, so that its address is known before the function loads."""

    def __init__(self, model: ChatModel, seed: int, warn: Callable[[str], None]) -> None:
        self._model, self._seed, self._warn, self._warned = model, seed, warn, set[Any]()
        self._session: Session | None = None
        self.has_been_asked = False
        keep_loopback_from_proxies()
        self._loop, self._closing = asyncio.new_event_loop(), threading.Lock()
        self._thread = threading.Thread(target=self._loop.run_forever, name="cohort-router", daemon=True)
        self._thread.start()
        self._runner, self.address = asyncio.run_coroutine_threadsafe(
            listen(self._handle), self._loop
        ).result()

    @contextmanager
    def serving(self) -> Iterator[Session]:
        """The model answers only in this block, when the devices are its own."""
        with closing(Session(self._model)) as self._session:
            yield self._session

    def close(self) -> None:
        self._model.close()
        with self._closing:
            if not self._loop.is_closed():
                asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
                self._loop.call_soon_threadsafe(self._loop.stop)
                self._thread.join()
                self._loop.close()

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        if request.method == "GET" and request.path in ("/v1/models", "/health"):
            model = {"id": self._model.model.path, "object": "model", "created": 0, "owned_by": "cohort"}
            return web.json_response({"object": "list", "data": [model]})
        self.has_been_asked = True
        try:
            return await self._complete(request)
        except SessionOver:
            return error_response(
                ApiError(503, "asleep", "The model answers only while responses are scored.")
            )
        except ApiError as error:
            # A function often turns any error into a score of 0.
            if (kind := (error.code, error.body["error"]["param"])) not in self._warned:
                self._warned.add(kind)
                self._warn(f"The reward model {self._model.model.path} refused a request. {error}")
            return error_response(error)

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        if request.method != "POST" or request.path not in (_CHAT, _TEXT):
            raise ApiError(
                404,
                "unknown_url",
                f"There is no {request.method} {request.path}, but POST {_CHAT} and {_TEXT}.",
            )
        try:
            body = json.loads(await request.read())
        except (ValueError, RecursionError, web.HTTPRequestEntityTooLarge) as error:
            raise ApiError(
                400, "invalid_json", f"The request's body cannot be read as JSON: {error}."
            ) from None
        asked = api.read_request(body, self._model, is_chat=request.path == _CHAT)
        if not (session := self._session):
            raise SessionOver
        if asked.options.seed is None:
            # By its content, and not by when it came. A function that asks again wants another sample.
            digest = zlib.crc32(repr(asked.token_ids).encode())
            seed: tuple[int, ...] = self._seed, digest, session.repeats_of(digest)
        else:
            seed = (asked.options.seed % 2**64,)
        futures = session.submit(asked.token_ids, seed, asked.sampling)
        replies = api.replies_to(asked, await asyncio.gather(*map(asyncio.wrap_future, futures)), self._model)
        if not asked.chat.stream:
            return web.json_response(api.response_body(asked, replies))
        return web.Response(text=asked.chat.events(replies), content_type="text/event-stream")


class GenerativeReward(FunctionReward):
    """A user's function, with a model that is awake while the function scores. `options` are its base's."""

    def __init__(
        self, *function: Any, model: ChatModel, seed: int, warn: Callable[[str], None], **options: Any
    ) -> None:
        self._server = RouterServer(model, seed, warn)
        try:
            super().__init__(
                *function, router=Router(self._server.address, pickle.dumps(model.tokenizer)), **options
            )
        except BaseException:
            self._server.close()
            raise
        self._warn, self._has_scored = warn, False
        self._idle = (
            f"The reward {self.name} has scored its first responses without calling {model.model.path} at "
            f"{ADDRESS}. If it never does, set {model.model.section}.enable=false."
        )
        self.name += f", with the model {model.model.path}"

    def stream(self, samples: Sequence[Sample]) -> Results:
        with self._server.serving() as session, closing(super().stream(samples)) as results:
            for result in results:
                if session.fault:
                    break
                yield result
        if session.fault:
            raise session.fault
        if samples and not (self._has_scored or self._server.has_been_asked):
            self._warn(self._idle)
        self._has_scored |= bool(samples)

    def close(self) -> None:
        super().close()
        self._server.close()
