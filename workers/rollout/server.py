"""Generate on a vLLM server that the user started, which reads new weights from a shared folder.

A server that restarts comes back with the weights of its own files. So each load gets a label of its own,
which a restart loses, and a response counts only if the server has the same label before and after it.
"""

import asyncio
import math
import shutil
import uuid
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from pathlib import Path
from time import monotonic, sleep
from typing import Any

import torch

from workers.errors import WorkerError
from workers.requests import Completion, Request, SamplingParams
from workers.rollout.engine import BaseEngine
from workers.rollout.server_connection import HOW_TO_SERVE, RPC, Connection, TimedOut, Unavailable
from workers.rollout.vllm_engine import sampling_options

_LABEL = "cohort-"
# A response may take hours, so a server that is silent for this long is asked whether it is still there.
_QUIET_SECONDS = 30
_ALIVE_SECONDS = 60
_PAUSE_SECONDS = 2
# A long response may meet a few outages, however far apart they are.
_TRIES = 4
# A request that may be aborted is sent in so many chunks, since a cancelled HTTP request returns nothing.
_CHUNKS = 16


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
    # For a model with LongRoPE: the most tokens that its short factors serve.
    longrope_after: int | None = None


class Server:
    """Making one checks the server, changes nothing on it, and does not wait for it."""

    def __init__(self, settings: ServerSettings, warn: Callable[[str], None]) -> None:
        self.settings, self.connection, self._warn = settings, Connection(settings.url), warn
        self._url, self._prefix = self.connection.url, f"{_LABEL}{uuid.uuid4().hex}-"
        self._loads = 0
        # Of the last load that was completed.
        self.label: str | None = None
        try:
            self._check()
            self._served_label()
        except BaseException:
            self.close()
            raise

    async def complete(
        self, prompt: list[int], options: dict[str, Any], timeout: float
    ) -> tuple[list[int], list[float]]:
        # The server would fill these from the model's generation config.
        neutral = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
        body = {"model": self._model, "prompt": prompt, "return_token_ids": True} | neutral | options

        def read(reply: Any) -> tuple[list[int], list[float]]:
            choice = reply["choices"][0]
            if (reason := choice["finish_reason"]) == "abort":
                raise Unavailable(f"The server at {self._url} aborted a request.")
            pairs = list(zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True))
            if not 0 < len(pairs) <= options["max_tokens"] or reason not in ("stop", "length"):
                raise ValueError(f"{len(pairs)} tokens, ended by {reason!r}")
            return [int(token) for token, _ in pairs], [float(logprob) for _, logprob in pairs]

        result: tuple[list[int], list[float]] = await self.connection.ask(
            "/v1/completions", body, read, timeout
        )
        return result

    def load_weights(self, folder: Path) -> None:
        """`folder` must stay for as long as the server samples with them."""
        self._folder, self.label = folder, None
        self._retry_during_outage(self._load, math.inf)

    def require_weights(self, deadline: float) -> None:
        """Wait for the server, and load them again if it has lost them, which changes `label`."""

        def restore() -> None:
            if (served := self._served_label()) == self.label:
                return
            if served.startswith(_LABEL) and not served.startswith(self._prefix):
                raise WorkerError(
                    f"Another run has loaded its weights into the server at {self._url}. Give each run a "
                    "server of its own."
                )
            self._warn(f"The server at {self._url} has lost the trained weights, and is sent them again.")
            self._load()

        self._retry_during_outage(restore, deadline)

    def warn_of(self, fault: Unavailable) -> None:
        self._warn(f"Waiting up to {self._limit} for the rollout server. {fault}")

    def gave_up(self, fault: Unavailable) -> WorkerError:
        return WorkerError(f"{fault} That has lasted longer than {self._limit}.")

    def close(self) -> None:
        self.connection.close()

    @property
    def _limit(self) -> str:
        return f"actor_rollout_ref.rollout.max_server_outage={self.settings.max_outage:g} seconds"

    def _retry_during_outage(self, action: Callable[[], None], deadline: float) -> None:
        """`deadline` is the rollout's own."""
        began = None
        while True:
            try:
                action()
                break
            except Unavailable as fault:
                is_first, began = began is None, monotonic() if began is None else began
                if monotonic() - began >= self.settings.max_outage:
                    raise self.gave_up(fault) from None
                if monotonic() >= deadline:
                    raise TimeoutError from None
                if is_first:
                    self.warn_of(fault)
            sleep(_PAUSE_SECONDS)
        if began is not None:
            self._warn(f"The server at {self._url} answers again.")

    def _load(self) -> None:
        self._loads += 1
        label = f"{self._prefix}{self._loads}"
        self._ask("/pause", {})
        try:
            # First, so that a restart at any later moment shows.
            self._ask("/update_weight_version", {"new_version": label})
            self._ask(RPC, {"method": "reload_weights", "kwargs": {"weights_path": str(self._folder)}})
            self._ask("/reset_prefix_cache", {})
        finally:
            # If this fails too, the server is gone, and did not merely refuse the weights.
            self._ask("/resume", {}, timeout=_ALIVE_SECONDS)
        # It may have been started again, with other flags.
        self._check()
        if self._served_label() != label:
            raise Unavailable(f"The server at {self._url} restarted while it was loading weights.")
        self.label = label

    def _served_label(self) -> str:
        return str(self._ask("/weight_info", None, lambda reply: reply["weight_version"], _ALIVE_SECONDS))

    def _check(self) -> None:
        settings = self.settings
        self._model, positions = self._ask(
            "/v1/models",
            None,
            lambda r: (r["data"][0]["id"], int(r["data"][0]["max_model_len"])),
            _ALIVE_SECONDS,
        )
        if positions < settings.longest_sequence:
            raise WorkerError(
                f"The server at {self._url} holds {positions} tokens, and the longest sequence has "
                f"{settings.longest_sequence}. Start it with a higher --max-model-len."
            )
        if (short := settings.longrope_after) and settings.longest_sequence <= short < positions:
            raise WorkerError(
                f"The server at {self._url} holds {positions} tokens, so it uses LongRoPE's long factors, "
                f"and this run the short ones. Start it with --max-model-len {short}."
            )
        if self._ask("/is_paused", None, lambda reply: reply["is_paused"]):
            raise WorkerError(
                f"The server at {self._url} is paused. If no other run uses it, POST to its /resume."
            )
        # With one candidate left, the processed log-prob is 0 and the raw one is not.
        options = {"max_tokens": 1, "temperature": 1.0, "allowed_token_ids": [0], "logprobs": 0}
        _, (logprob,) = self.connection.run(self.complete([0], options, settings.timeout))
        if logprob < -1e-6:
            raise WorkerError(
                f"The server at {self._url} gives log-probs from before the temperature. {HOW_TO_SERVE}"
            )
        if settings.dtype != torch.bfloat16:
            served = self._ask(
                "/server_info?config_format=json", None, lambda r: r["vllm_config"]["model_config"]["dtype"]
            )
            if served not in (str(settings.dtype), str(torch.float32)):
                name, other = (str(dtype).removeprefix("torch.") for dtype in (settings.dtype, served))
                raise WorkerError(
                    f"The server at {self._url} computes in {served}, and would round small updates of "
                    f"{name} weights away. Set actor_rollout_ref.rollout.dtype={other}, "
                    f"or start it with --dtype {name}."
                )

    def _ask(
        self, route: str, body: Any, read: Callable[[Any], Any] | None = None, timeout: float | None = None
    ) -> Any:
        return self.connection.run(self.connection.ask(route, body, read, timeout or self.settings.timeout))


class ServerEngine(BaseEngine):
    """`RolloutEngines` on a server. `write_weights` writes the actor's weights into a folder.

    They stay there until the next sync, since the actor may have moved on by the time that a server restarts.
    """

    def __init__(
        self, server: Server, end_ids: frozenset[int], folder: Path, write_weights: Callable[[Path], None]
    ) -> None:
        super().__init__()
        self._server, self._end_ids = server, end_ids
        self._folder, self._write_weights = folder, write_weights
        self._slots = asyncio.Semaphore(server.settings.max_requests)
        # The chunks that each unfinished request has got so far, joined.
        self._partial: dict[int, Completion] = {}
        self._in_flight: dict[Future[Completion], int] = {}
        # When each try at a request's next chunk failed.
        self._failures: dict[int, list[float]] = {}
        self._deadline, self._has_warned = math.inf, False

    def sync_weights(self, version: int) -> None:
        self.close()
        self._folder.mkdir()
        self._write_weights(self._folder)
        self._server.load_weights(self._folder)
        self.version = version

    def step(self, max_tokens: int | None, timeout: float | None = None) -> list[Completion]:
        self._deadline = math.inf if timeout is None else monotonic() + timeout
        try:
            return super().step(max_tokens)
        except BaseException:
            self.abort()
            raise

    def abort(self, ids: Collection[int] | None = None) -> list[Completion]:
        """Continuous requests always have a chunk in flight. Given their ids, wait for it and keep it."""
        if any(self._unfinished[id].sampling.is_continuous for id in self._unfinished.keys() & (ids or ())):
            self._collect(waits_for_all=True)
        return super().abort(ids)

    def close(self) -> None:
        """Cancel any requests, and remove the written weights."""
        self.abort()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _add(self, requests: Sequence[Request]) -> None:
        self._has_warned &= bool(self._unfinished)
        self._partial |= {request.id: self._completion(request, [], [], False) for request in requests}

    def _advance(self) -> tuple[list[Completion], int]:
        # With chunks in flight, only `_collect` may notice a restart, since it must discard them.
        if not self._in_flight:
            self._server.require_weights(self._deadline)
        sent = set(self._in_flight.values())
        for id, partial in self._partial.items():
            if id not in sent and not partial.finish_reason:
                self._send(id)
        samplings = [request.sampling for request in self._unfinished.values()]
        self._collect(waits_for_all=any(s.may_be_cut and not s.is_continuous for s in samplings))
        finished = [id for id, partial in self._partial.items() if partial.finish_reason]
        return list(map(self._partial.pop, finished)), max(map(_chunk_size, samplings))

    def _remove(self, ids: Collection[int]) -> list[Completion]:
        self._cancel(ids)
        self._failures = {id: times for id, times in self._failures.items() if id not in ids}
        return [self._partial.pop(id) for id in ids if id in self._partial]

    def _cancel(self, ids: Collection[int]) -> None:
        # Last first, or each one cancelled would free a slot for another to be sent.
        for future, id in reversed(list(self._in_flight.items())):
            if id in ids:
                future.cancel()
                del self._in_flight[future]

    def _collect(self, *, waits_for_all: bool) -> None:
        """Wait for one chunk, or for all. If all end together, an abort does not depend on timing."""
        has_arrived = False
        while self._in_flight and (waits_for_all or not has_arrived):
            label, patience = self._server.label, min(_QUIET_SECONDS, self._deadline - monotonic())
            done, _ = wait(self._in_flight, max(0, patience), FIRST_COMPLETED)
            if not done and monotonic() >= self._deadline:
                raise TimeoutError
            self._server.require_weights(self._deadline)
            if self._server.label != label:
                self._cancel(lost := dict.fromkeys(self._in_flight.values()))
                for id in lost:
                    self._retry(id, Unavailable("The rollout server keeps restarting."), pause=0)
                continue
            for future in done:
                id = self._in_flight.pop(future)
                try:
                    self._partial[id] = future.result()
                except TimedOut as fault:
                    raise WorkerError(
                        f"{fault} If a response can take so long, raise trainer.worker_timeout."
                    ) from None
                except Unavailable as fault:
                    self._retry(id, fault, _PAUSE_SECONDS)
                else:
                    self._failures.pop(id, None)
                    has_arrived = True

    def _retry(self, id: int, fault: Unavailable, pause: float) -> None:
        """The seed is the same, so an outage changes no sample. A request that always fails ends here."""
        times = self._failures.setdefault(id, [])
        times.append(monotonic())
        if len(times) >= _TRIES and times[-1] - times[0] >= self._server.settings.max_outage:
            raise self._server.gave_up(fault)
        if len(times) == _TRIES and not self._has_warned:
            self._has_warned = True
            self._server.warn_of(fault)
        self._send(id, pause)

    def _send(self, id: int, pause: float = 0) -> None:
        chunk = self._add_chunk(self._unfinished[id], self._partial[id], pause)
        self._in_flight[self._server.connection.submit(chunk)] = id

    async def _add_chunk(self, request: Request, partial: Completion, pause: float) -> Completion:
        await asyncio.sleep(pause)
        async with self._slots:
            prefix, sampling = [*request.generated_ids, *partial.token_ids], request.sampling
            options = sampling_options(request, len(prefix), self._end_ids)
            options["max_tokens"] = min(options["max_tokens"], _chunk_size(sampling))
            if stop := sampling.stop:
                # This only saves tokens: the server takes four, and misses one that began in the prefix.
                options |= {"stop": list(stop.strings[:4]), "skip_special_tokens": False}
            token_ids, logprobs = await self._server.complete(
                request.prompt.token_ids + prefix, options, self._server.settings.response_timeout
            )
        end = request.length_at_stop(prefix, token_ids)
        stopped = end is not None or token_ids[-1] in options["stop_token_ids"]
        return self._completion(
            request, [*partial.token_ids, *token_ids[:end]], [*partial.logprobs, *logprobs[:end]], stopped
        )


def _chunk_size(sampling: SamplingParams) -> int:
    return math.ceil(sampling.max_tokens / _CHUNKS) if sampling.may_be_cut else sampling.max_tokens
