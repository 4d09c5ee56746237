"""Send requests to a vLLM server, and tell a server that is away from one that refuses."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httpx

from workers.errors import WorkerError

HOW_TO_SERVE = "Start it with VLLM_SERVER_DEV_MODE=1 and --logprobs-mode processed_logprobs."
RPC = "/collective_rpc"
_KEY = "actor_rollout_ref.rollout.server_url"
_CONNECT_SECONDS = 30
_Result = TypeVar("_Result")


class Unavailable(WorkerError):
    """A fault that may pass, as in a restart."""


class TimedOut(Unavailable):
    """The server took a request, and did not answer in time."""


class Connection:
    """Requests run on an event loop in a thread of its own, where they can be cancelled."""

    def __init__(self, url: str) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        token = os.environ.get("VLLM_API_KEY")
        try:
            self._client = httpx.AsyncClient(
                base_url=self.url,
                headers={"Authorization": f"Bearer {token}"} if token else None,
                timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
                limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
                trust_env=urlsplit(self.url).hostname not in ("localhost", "127.0.0.1", "::1"),
            )
        except (httpx.InvalidURL, ValueError):
            raise WorkerError(f"{_KEY} is not an address. Give host:port or an http(s) URL.") from None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="rollout-client", daemon=True)
        self._thread.start()

    def submit(self, work: Coroutine[Any, Any, _Result]) -> Future[_Result]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def run(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        future = self.submit(work)
        try:
            return future.result()
        finally:
            future.cancel()

    async def ask(self, route: str, body: Any, read: Callable[[Any], Any] | None, timeout: float) -> Any:
        """With no body it is a GET."""
        try:
            async with asyncio.timeout(timeout):
                reply = await self._client.request("GET" if body is None else "POST", route, json=body)
        except TimeoutError:
            raise TimedOut(
                f"The server at {self.url} did not answer {route} in {timeout:g} seconds."
            ) from None
        except (httpx.HTTPError, OSError) as error:
            raise Unavailable(
                f"The server at {self.url} did not answer {route} ({error!r}). Check {_KEY}."
            ) from None
        if not reply.is_success:
            raise self._refusal(route, reply)
        try:
            return read(reply.json()) if read else None
        except (ValueError, LookupError, TypeError) as error:
            raise WorkerError(
                f"The server at {self.url} did not answer {route} as vLLM does ({error!r})."
            ) from None

    def close(self) -> None:
        if self._loop.is_closed():
            return
        self.run(self._disconnect())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _refusal(self, route: str, reply: httpx.Response) -> WorkerError:
        status = reply.status_code
        text = f"The server at {self.url} answered {route} with {status}: {reply.text[:300]!r}."
        if (route, status) == (RPC, 500):
            return WorkerError(
                f"{text} It must serve the policy's architecture, and see the run folder under the same path."
            )
        # vLLM answers 500 between the death of its engine and its own exit.
        kind = Unavailable if status in (408, 429, 500, 502, 503, 504) else WorkerError
        return kind(f"{text} {HOW_TO_SERVE if status == 404 else 'Its log may say why.'}")

    async def _disconnect(self) -> None:
        requests = asyncio.all_tasks() - {asyncio.current_task()}
        for request in requests:
            request.cancel()
        await asyncio.gather(*requests, return_exceptions=True)
        await self._client.aclose()
        await self._loop.shutdown_asyncgens()
