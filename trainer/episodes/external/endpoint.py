"""An OpenAI-compatible endpoint on loopback, at which a key stands for one episode's session."""

import asyncio
import json
import os
import resource
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from data_prep.errors import excerpt
from trainer.config.keys import ROLLOUT
from trainer.episodes.agent import ContextFull, EpisodeError, Reply, Session
from trainer.episodes.external.chat_api import CONTEXT_FULL, CONTEXT_FULL_TEXT, MODEL, ApiError, ChatRequest
from trainer.episodes.messages import BadMessages

_HOST = "127.0.0.1"
_EVENTS = "text/event-stream"
_MAX_REQUEST_BYTES = 64 * 2**20
# A turn may wait for many minutes, as through an update. Blank space keeps its client from timing out.
HEARTBEAT_SECONDS = 5.0


@dataclass
class Access:
    """One episode's key, and what its requests came to."""

    session: Session
    key: str = field(default_factory=lambda: f"sk-{secrets.token_urlsafe(24)}", repr=False)
    tool_calls: int = 0
    # The answer to the latest request, if that was an error.
    refusal: ApiError | None = None
    # A fault of the trainer or its settings, in any request.
    fault: Exception | None = None
    calls: set[asyncio.Task[Any]] = field(default_factory=set)
    # Further keys, for a client that all episodes share and that names its episode in a header.
    session_ids: list[str] = field(default_factory=list)

    @property
    def is_full(self) -> bool:
        return self.refusal is not None and self.refusal.code == CONTEXT_FULL

    def check(self) -> None:
        """Raise what an agent may have caught, since its reward would then score the error."""
        if self.fault:
            raise self.fault
        if self.refusal and not self.is_full:
            raise EpisodeError(f"its last request was refused: {self.refusal}")


class Endpoint:
    """Build it before the agent's clients, which read the proxy variables. Use it on the agents' loop."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn, self._warned = warn, set[str]()
        self._by_key: dict[str, Access] = {}
        self.base_url = ""
        keep_loopback_from_proxies()

    async def start(self) -> None:
        self._runner, address = await listen(self._handle)
        self.base_url = f"http://{address}/v1"

    async def close(self) -> None:
        await self._runner.cleanup()

    @contextmanager
    def access(self, session: Session) -> Iterator[Access]:
        """The key works only in the block. Its waiting requests end with it."""
        access = Access(session)
        self._by_key[access.key] = access
        try:
            yield access
        finally:
            for key in access.key, *access.session_ids:
                del self._by_key[key]
            for call in access.calls:
                call.cancel()

    def allow_session_id(self, access: Access, secret: str) -> None:
        """Let the header X-Session-ID with this value stand for the key, as long as that works."""
        access.session_ids.append(secret)
        self._by_key[secret] = access

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        key = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if not (access := self._by_key.get(key) or self._by_key.get(request.headers.get("X-Session-ID", ""))):
            return error_response(_dead_key())
        if (request.method, request.path) == ("GET", "/v1/models"):
            model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "cohort"}
            return web.json_response({"object": "list", "data": [model]})
        response = web.StreamResponse()
        try:
            if (request.method, request.path) != ("POST", "/v1/chat/completions"):
                advice = "Have the client use chat completions."
                raise ApiError(404, "unknown_url", f"There is no {request.method} {request.path}. {advice}")
            await self._chat(access, await self._read(request), request, response)
        except ApiError as error:
            access.refusal = error
            if not response.prepared:
                return error_response(error)
            # It is too late for a status. A client repeats a broken request, and then gets the error,
            # but it never repeats a stream.
            if response.content_type == _EVENTS:
                with suppress(ConnectionError):
                    await response.write_eof(f"data: {json.dumps(error.body)}\n\n".encode())
            elif request.transport:
                request.transport.close()
        except ConnectionError:
            pass
        return response

    async def _read(self, request: web.Request) -> ChatRequest:
        try:
            chat = ChatRequest(json.loads(await request.read()))
        except web.HTTPRequestEntityTooLarge:
            raise ApiError(400, CONTEXT_FULL, f"{CONTEXT_FULL_TEXT}: the request is too large.") from None
        except (ValueError, RecursionError) as error:
            raise ApiError(400, "invalid_json", f"The request's body is not JSON: {error}.") from None
        for name in sorted(chat.ignored.keys() - self._warned):
            self._warned.add(name)
            self._warn(
                f"The agent asks for {name}={excerpt(chat.ignored[name])}, which has no effect. The update "
                f"must know how tokens were drawn, so only the keys under {ROLLOUT} decide that."
            )
        return chat

    async def _chat(
        self, access: Access, chat: ChatRequest, request: web.Request, response: web.StreamResponse
    ) -> None:
        if access.key not in self._by_key:
            raise _dead_key()
        response.content_type = _EVENTS if chat.stream else "application/json"
        access.calls.add(call := asyncio.create_task(_sample(access, chat)))
        try:
            while (await asyncio.wait([call], timeout=HEARTBEAT_SECONDS))[1]:
                await response.prepare(request)
                await response.write(b": waiting\n\n" if chat.stream else b" ")
            if call.cancelled():
                raise _dead_key()
            replies = call.result()
        finally:
            call.cancel()
            access.calls.remove(call)
        access.refusal = None
        access.tool_calls += sum(len(reply.message.get("tool_calls", ())) for reply in replies)
        text = chat.events(replies) if chat.stream else json.dumps(chat.completion(replies))
        await response.prepare(request)
        await response.write_eof(text.encode())


async def listen(handler: Handler) -> tuple[web.AppRunner, str]:
    """Serve every route on a free port of loopback. Returns what ends that, and the host and port."""
    # Each waiting request has a socket at both ends, and the usual soft limit is 1,024 files.
    with suppress(ValueError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    app = web.Application(client_max_size=_MAX_REQUEST_BYTES)
    app.router.add_route("*", "/{path:.*}", handler)
    # A turn whose client has gone is given up, so that nothing is trained on that no agent read.
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
    await runner.setup()
    await web.TCPSite(runner, _HOST, 0, backlog=4096).start()
    return runner, f"{_HOST}:{runner.addresses[0][1]}"


async def _sample(access: Access, chat: ChatRequest) -> list[Reply]:
    try:
        session = access.session
        return [
            await session.chat(chat.messages, chat.tools, chat.max_tokens, chat.stop) for _ in range(chat.n)
        ]
    except ContextFull as error:
        raise ApiError(400, CONTEXT_FULL, f"{CONTEXT_FULL_TEXT}. {error}", "messages") from None
    except BadMessages as error:
        raise ApiError(400, "invalid_value", str(error), "messages") from None
    except Exception as error:
        access.fault = error
        raise ApiError(500, "trainer_error", str(error)) from None


def _dead_key() -> ApiError:
    return ApiError(401, "invalid_api_key", "This key belongs to no running episode.")


def error_response(error: ApiError) -> web.Response:
    return web.json_response(error.body, status=error.status, headers={"x-should-retry": "false"})


def keep_loopback_from_proxies() -> None:
    """Users' clients and child processes cannot be told in any other way."""
    hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if hosts != "*" and _HOST not in hosts.split(","):
        hosts = f"{hosts},{_HOST}".lstrip(",")
    os.environ.update(no_proxy=hosts, NO_PROXY=hosts)
