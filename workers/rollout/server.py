"""Sample on a vLLM server that the user started, which reads new weights from a shared folder."""

import os
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httpx
import torch

from workers.errors import WorkerError
from workers.records import Group, Response
from workers.rollout.engine import Place, Request, Rollout, Sampling
from workers.rollout.sampling import finished_response
from workers.rollout.vllm_engine import sampling_options

_KEY = "actor_rollout_ref.rollout.server_url"
_HOW_TO_SERVE = "Start it with VLLM_SERVER_DEV_MODE=1 and --logprobs-mode processed_logprobs."
# A rollout that may be cut is asked for in so many stretches, since an aborted request returns nothing.
_STRETCHES = 16


@dataclass(frozen=True)
class ServerSettings:
    url: str
    max_requests: int
    longest_sequence: int
    # Of the weights that it is sent.
    dtype: torch.dtype
    # Seconds for a request that is not part of a rollout.
    timeout: float
    # Seconds for one response, and for which the server may be away.
    response_timeout: float
    max_outage: float


class Server:
    """Making one checks the server, and changes nothing on it."""

    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        self._url = (
            (settings.url if "://" in settings.url else f"http://{settings.url}")
            .rstrip("/")
            .removesuffix("/v1")
        )
        token = os.environ.get("VLLM_API_KEY")
        try:
            self._client = httpx.Client(
                base_url=self._url,
                headers={"Authorization": f"Bearer {token}"} if token else None,
                limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
                trust_env=urlsplit(self._url).hostname not in ("localhost", "127.0.0.1", "::1"),
            )
        except (httpx.InvalidURL, ValueError):
            raise WorkerError(f"{_KEY} is not an address. Give host:port or an http(s) URL.") from None
        self._model, positions = self._ask(
            "/v1/models", None, lambda r: (r["data"][0]["id"], int(r["data"][0]["max_model_len"]))
        )
        if positions < settings.longest_sequence:
            raise WorkerError(
                f"The server at {self._url} holds {positions} tokens, and the longest sequence has "
                f"{settings.longest_sequence}. Start it with a higher --max-model-len."
            )
        if self._ask("/is_paused", None, lambda reply: reply["is_paused"]):
            raise WorkerError(
                f"The server at {self._url} is paused. If no other run uses it, POST to its /resume."
            )
        # With one candidate left, the processed log-prob is 0 and the raw one is not.
        _, (logprob,) = self.complete(
            [0],
            {"max_tokens": 1, "temperature": 1.0, "allowed_token_ids": [0], "logprobs": 0},
            settings.timeout,
        )
        if logprob < -1e-6:
            raise WorkerError(
                f"The server at {self._url} gives log-probs from before the temperature. {_HOW_TO_SERVE}"
            )
        if settings.dtype == torch.float32:
            served = self._ask(
                "/server_info?config_format=json", None, lambda r: r["vllm_config"]["model_config"]["dtype"]
            )
            if served != str(settings.dtype):
                raise WorkerError(
                    f"The server at {self._url} computes in {served}, and would round small updates of "
                    "float32 weights away. Set actor_rollout_ref.rollout.dtype=bfloat16, or start it with "
                    "--dtype float32."
                )

    def complete(
        self, prompt: list[int], options: dict[str, Any], timeout: float | None
    ) -> tuple[list[int], list[float]]:
        # The server would fill these from the model's generation config.
        neutral = {"repetition_penalty": 1.0, "min_p": 0.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
        body = {"model": self._model, "prompt": prompt, "return_token_ids": True} | neutral | options

        def read(reply: Any) -> tuple[list[int], list[float]]:
            choice = reply["choices"][0]
            pairs = list(zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True))
            if not 0 < len(pairs) <= options["max_tokens"] or choice["finish_reason"] not in (
                "stop",
                "length",
            ):
                raise ValueError(f"{len(pairs)} tokens, ended by {choice['finish_reason']!r}")
            return [int(token) for token, _ in pairs], [float(logprob) for _, logprob in pairs]

        return self._ask("/v1/completions", body, read, timeout)

    def load_weights(self, folder: Path) -> None:
        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        self._ask("/pause", {}, None)
        try:
            self._ask("/collective_rpc", reload, None)
            self._ask("/reset_prefix_cache", {}, None)
        except BaseException:
            with suppress(WorkerError):
                self._ask("/resume", {}, None)
            raise
        self._ask("/resume", {}, None)

    def close(self) -> None:
        self._client.close()

    def _ask(
        self, route: str, body: Any, read: Callable[[Any], Any] | None, timeout: float | None = 0
    ) -> Any:
        """With no body it is a GET. A `timeout` of 0 is the usual one."""
        limit = httpx.Timeout(self.settings.timeout if timeout == 0 else timeout, connect=30)
        try:
            reply = self._client.request("GET" if body is None else "POST", route, json=body, timeout=limit)
        except httpx.HTTPError as error:
            raise WorkerError(
                f"The server at {self._url} did not answer {route} ({error!r}). Check {_KEY}."
            ) from None
        if not reply.is_success:
            advice = _HOW_TO_SERVE if reply.status_code == 404 else "Its log may say why."
            if route == "/collective_rpc":
                advice = (
                    "It must serve the policy's architecture, and see the run folder under the same path."
                )
            raise WorkerError(
                f"The server at {self._url} answered {route} with {reply.status_code}: {reply.text[:300]!r}. "
                f"{advice}"
            )
        try:
            return read(reply.json()) if read else None
        except (ValueError, LookupError, TypeError) as error:
            raise WorkerError(
                f"The server at {self._url} did not answer {route} as vLLM does ({error!r})."
            ) from None


class ServerSampler:
    """`write_weights` has the trainers write the actor's weights into a folder."""

    def __init__(
        self, server: Server, end_ids: frozenset[int], folder: Path, write_weights: Callable[[Path], None]
    ) -> None:
        self._server, self._end_ids, self._folder, self._write_weights = (
            server,
            end_ids,
            folder,
            write_weights,
        )
        self.version = 0

    def sync_weights(self, version: int) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir()
        try:
            self._write_weights(self._folder)
            self._server.load_weights(self._folder)
        finally:
            shutil.rmtree(self._folder)
        self.version = version

    def decode(self, requests: Sequence[Request], places: Sequence[Place], sampling: Sampling) -> "_Requests":
        end_ids = frozenset() if sampling.ignore_eos else self._end_ids
        self._requests = _Requests(self._server, requests, places, sampling, end_ids, self.version)
        return self._requests

    def begin_rollout(self, requests: Sequence[Request], sampling: Sampling) -> None:
        self._rollout = Rollout(self, requests, sampling)

    def advance_rollout(self, tokens: int | None, timeout: float | None = None) -> dict[int, Group]:
        self._requests.timeout = timeout
        return self._rollout.advance(tokens)

    def end_rollout(self) -> dict[int, Group]:
        return self._rollout.close()


class _Requests:
    def __init__(
        self,
        server: Server,
        requests: Sequence[Request],
        places: Sequence[Place],
        sampling: Sampling,
        end_ids: frozenset[int],
        version: int,
    ) -> None:
        self._server, self._requests, self._sampling, self._end_ids = server, requests, sampling, end_ids
        self._drawn = dict.fromkeys(places, Response([], [], [], ended=False, policy_version=version))
        self._threads = ThreadPoolExecutor(server.settings.max_requests)
        self._running: dict[Future[Response], Place] = {}
        self.stride = -(-sampling.max_tokens // _STRETCHES) if sampling.may_be_cut else sampling.max_tokens
        self.timeout: float | None = None

    def step(self) -> dict[Place, Response]:
        if not self._running:
            self._running = {self._threads.submit(self._continue, place): place for place in self._drawn}
        finished = {}
        try:
            for place in self._collect():
                (index, sample), drawn = place, self._drawn[place]
                if (
                    drawn.ended
                    or len(self._requests[index].prefix(sample) + drawn.token_ids)
                    == self._sampling.max_tokens
                ):
                    finished[place] = self._drawn.pop(place)
        except BaseException:
            self.close()
            raise
        return finished

    def close(self) -> dict[Place, Response]:
        self._threads.shutdown(wait=False, cancel_futures=True)
        return self._drawn

    def _collect(self) -> list[Place]:
        """Stretches end together, so that where a rollout is cut does not depend on timing."""
        places: list[Place] = []
        while self._running and (self._sampling.may_be_cut or not places):
            done, _ = wait(self._running, self.timeout, FIRST_COMPLETED)
            if not done:
                raise TimeoutError
            for future in done:
                places.append(place := self._running.pop(future))
                self._drawn[place] = self._drawn[place].followed_by(future.result())
        return places

    def _continue(self, place: Place) -> Response:
        request, drawn = self._requests[place[0]], self._drawn[place]
        prefix = request.prefix(place[1]) + drawn.token_ids
        options = sampling_options(request, place[1], len(prefix), self._sampling, self._end_ids)
        options["max_tokens"] = min(options["max_tokens"], self.stride)
        # A little longer than the rollout's own limit, which has the better message.
        timeout = self.timeout and self.timeout + 1
        token_ids, logprobs = self._server.complete(request.prompt_ids + prefix, options, timeout)
        return finished_response(token_ids, logprobs, token_ids[-1] in self._end_ids, drawn.policy_version)
