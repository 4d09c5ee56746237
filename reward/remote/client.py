"""Ask a server for scores or responses: in batches, a few at a time, with deadlines and retries."""

import asyncio
import ipaddress
import json
import random
import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import CancelledError, as_completed
from contextlib import suppress
from email.utils import parsedate_to_datetime
from time import monotonic
from typing import Any, Generic, Protocol, TypeVar

import httpx

from reward.errors import RewardError, printable
from reward.rate_limit import Pacer
from reward.remote.server import Remote, endpoint, read_token

_QUOTED_BYTES = 2**14
_FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 60
# An address that swallows packets should not take a whole request's time limit to show itself.
_CONNECT_SECONDS = 10
# A shorter outage is not worth a message.
_QUIET_SECONDS = 3
# These say that the server is unavailable or busy. Any other 5xx may be the fault of the request itself.
_OUTAGE_STATUSES = (408, 429, 502, 503, 504)
_Value = TypeVar("_Value", covariant=True)


class Exchange(Protocol[_Value]):
    """Builds a request and reads its reply. `Wire` is the one for reward models."""

    @property
    def route(self) -> str: ...

    def body(self, batch: list[Any]) -> dict[str, Any] | None:
        """Return the JSON to POST, or None for a GET."""

    def read(self, reply: Any, count: int) -> Sequence[_Value]: ...


class GaveUp(str):
    """Why an input has no value, when the retries ran out on a transient error."""


class ServerFault(ValueError):
    """An `Exchange` has read that the server itself failed, so another try may succeed."""


class _RequestError(Exception):
    """A request failed. Only a `_TransientError` is worth retrying."""


class _TransientError(_RequestError):
    def __init__(self, cause: str, retry_after: float = 0, *, is_outage: bool = True) -> None:
        super().__init__(cause)
        self.retry_after, self.is_outage = retry_after, is_outage


class Client(Generic[_Value]):
    """Sends requests from an event loop in a background thread, where a deadline can cancel them."""

    def __init__(
        self, remote: Remote, wire: Exchange[_Value], keys: str, *, names_model: bool = True
    ) -> None:
        """`keys` is the config section of `remote`, and `names_model` whether it has a key `model`."""
        self._names_model = names_model
        self.url = endpoint(remote.url, wire.route, keys)
        self._remote, self._wire, self._keys = remote, wire, keys
        self._token = read_token(remote, keys)
        # Uncompressed, so that the size limit holds for what we keep in memory.
        headers = {"Accept-Encoding": "identity", "Content-Type": "application/json"}
        if self._token:
            headers["Authorization"] = f"Bearer {self._token}"
        self._http = httpx.AsyncClient(
            headers=headers,
            # httpx limits each read, which a server that drips bytes would never trip.
            timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
            follow_redirects=False,
            # We drop an idle connection before the servers do, which is after 5 seconds.
            limits=httpx.Limits(max_connections=None, keepalive_expiry=2),
            # A proxy from the environment cannot reach this machine's loopback.
            trust_env=not _is_loopback(httpx.URL(self.url).host),
        )
        self._semaphore = asyncio.Semaphore(remote.max_concurrency)
        self._pacer, self._next_in_line = Pacer(remote.seconds_between_requests), asyncio.Lock()
        self._jitter = random.Random()  # Private, so that retries leave the run's random streams alone.
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="reward-client", daemon=True)
        self._thread.start()
        self._submitting = threading.Lock()
        self._replies, self._has_warned = 0, False

    def values(
        self, inputs: Sequence[Any], keep: Callable[[int, _Value], None] | None = None
    ) -> Generator[tuple[int, _Value | str], None, None]:
        """Yield each input's index with its value, or why it has none. Closing this cancels the rest.

        `keep` gets each value on arrival, in another thread, even one that is then never yielded.
        """
        size = self._remote.batch_size
        requests = {}
        outage: list[GaveUp] = []

        async def batch_values(start: int) -> Sequence[_Value | str]:
            batch = list(inputs[start : start + size])
            # A request keeps its slot while it pauses, so that a struggling server gets less work.
            async with self._semaphore:
                results = outage[0] if outage else await self._request_with_retries(batch, outage)
            if isinstance(results, str):
                return [results] * len(batch)
            if keep:
                for index, value in enumerate(results, start):
                    keep(index, value)
            return results

        try:
            with self._submitting:
                if self._loop.is_closed():
                    raise CancelledError
                for start in range(0, len(inputs), size):
                    requests[asyncio.run_coroutine_threadsafe(batch_values(start), self._loop)] = start
            for finished in as_completed(requests):
                yield from enumerate(finished.result(), requests[finished])
        except CancelledError:
            raise RewardError(f"The connection to the reward server at {self.url} has been closed.") from None
        finally:
            with self._submitting:
                # Last first, or each one cancelled would free a slot for another to be sent.
                for future in reversed(requests):
                    future.cancel()

    def close(self) -> None:
        with self._submitting:
            if self._loop.is_closed():
                return
            asyncio.run_coroutine_threadsafe(self._disconnect(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    async def _disconnect(self) -> None:
        requests = asyncio.all_tasks() - {asyncio.current_task()}
        for request in requests:
            request.cancel()
        await asyncio.gather(*requests, return_exceptions=True)
        await self._http.aclose()
        await self._loop.shutdown_asyncgens()

    async def _request_with_retries(self, batch: list[Any], outage: list[GaveUp]) -> Sequence[_Value] | str:
        """Return the batch's values or why it has none, retrying with exponential backoff.

        An outage beyond `max_outage` is appended to `outage`, so that queued requests fail without waiting.
        """
        remote, began, replies = self._remote, monotonic(), self._replies
        tries, errors, pause = 0, 0, _FIRST_PAUSE_SECONDS
        while True:
            try:
                values = await self._request(batch)
            except _TransientError as failure:
                tries, errors, waited = tries + 1, errors + (not failure.is_outage), monotonic() - began
                # A server that has never answered is more likely a wrong address.
                max_outage = remote.max_outage if self._replies else 0
                if errors > remote.max_retries or (tries > remote.max_retries and not max_outage):
                    limit = f"{self._keys}.max_retries={remote.max_retries}"
                    return GaveUp(f"{failure}, at the last try that {limit} allows")
                limit = f"{self._keys}.max_outage={max_outage:g} seconds"
                if tries > remote.max_retries and waited >= max_outage:
                    cause = GaveUp(f"{failure}, after {tries} tries over more than {limit}")
                    if self._replies == replies:
                        outage.append(cause)
                    return cause
                if max_outage and failure.is_outage and waited >= _QUIET_SECONDS and not self._has_warned:
                    self._has_warned = True
                    remote.warn(f"Waiting up to {limit} for the reward server at {self.url}: {failure}.")
                delay = max(failure.retry_after, pause * self._jitter.uniform(1, 1.25))
            except _RequestError as failure:
                return str(failure)
            else:
                self._replies += 1
                if self._has_warned:
                    self._has_warned = False
                    remote.warn(f"The reward server at {self.url} answers again.")
                return values
            await asyncio.sleep(min(delay, _LONGEST_PAUSE_SECONDS))
            pause *= 2

    async def _request(self, batch: list[Any]) -> Sequence[_Value]:
        fields = self._wire.body(batch)
        method, content = ("GET", None) if fields is None else ("POST", json.dumps(fields))
        limit = self._remote.max_reply_bytes * len(batch)
        async with self._next_in_line:
            if delay := self._pacer.delay():
                await asyncio.sleep(delay)
            self._pacer.count_call()
        try:
            async with (
                asyncio.timeout(self._remote.timeout),
                self._http.stream(method, self.url, content=content) as response,
            ):
                body = await _read_past(response, limit if response.is_success else _QUOTED_BYTES)
        except TimeoutError:
            raise _TransientError(
                f"no whole reply came in {self._keys}.timeout={self._remote.timeout:g} seconds"
            ) from None
        except (httpx.TransportError, OSError) as error:
            cause = printable(self._without_token(f"{type(error).__name__} {error}"))
            raise _TransientError(f"the connection failed ({cause})") from None
        if not response.is_success:
            raise self._http_error(response, body)
        if len(body) > limit:
            raise _RequestError(
                f"its reply is over the limit of {self._remote.max_reply_bytes // 2**20} MiB for each input"
            )
        try:
            reply = json.loads(body)
        except (ValueError, RecursionError):
            raise _RequestError(f"its reply is not JSON: {self._quote(body)}") from None
        try:
            return self._wire.read(reply, len(batch))
        except ServerFault as error:
            raise _TransientError(f"it sent {error}: {self._quote(body)}", is_outage=False) from None
        except ValueError as error:
            kind = self._remote.server_type and f" ({self._keys}.server_type={self._remote.server_type})"
            raise _RequestError(f"it sent {error}{kind}: {self._quote(body)}") from None

    def _http_error(self, response: httpx.Response, body: bytes) -> _RequestError:
        status = response.status_code
        cause = f"it answered HTTP {status}: {self._quote(body)}"
        if status in _OUTAGE_STATUSES or (status >= 500 and status != httpx.codes.NOT_IMPLEMENTED):
            pause = _retry_after(response.headers.get("Retry-After", ""))
            return _TransientError(cause, pause, is_outage=status in _OUTAGE_STATUSES)
        if status in (401, 403):
            cause += f" (it needs a valid token in the environment variable {self._remote.token_env})"
        elif status in (404, 405):
            others = (
                f"{self._remote.server_type and ', .server_type'} and .model" if self._names_model else ""
            )
            cause += f" (check {self._keys}.url{others})"
        elif status < 400:
            cause += f" (redirects are not followed: set {self._keys}.url to the final address)"
        return _RequestError(cause)

    def _quote(self, body: bytes) -> str:
        return repr(printable(self._without_token(body[:_QUOTED_BYTES].decode(errors="replace"))))

    def _without_token(self, text: str) -> str:
        """Redact the token, since a server may echo the request's headers, plainly or in JSON."""
        if self._token:
            escaped = json.dumps(self._token)[1:-1]
            for form in (escaped.replace("/", "\\/"), escaped, self._token):
                text = text.replace(form, "<token>")
        return text


async def _read_past(response: httpx.Response, limit: int) -> bytes:
    """Read the body, stopping once it is longer than `limit`."""
    body = bytearray()
    async for chunk in response.aiter_raw():
        body += chunk
        if len(body) > limit:
            break
    return bytes(body)


def _retry_after(header: str) -> float:
    """Return the seconds to wait. The header holds seconds or a date."""
    with suppress(ValueError):
        return max(0, float(header))
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(header).timestamp() - time.time()
    return 0


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified
