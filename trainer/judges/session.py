"""Generate for requests as they arrive, during one call to the reward."""

import threading
from collections import Counter
from collections.abc import Hashable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from itertools import count

from trainer.judges.model import ChatModel
from workers.requests import Completion, Request, SamplingParams, TokenPrompt


class SessionOver(Exception):
    """The request came too late, or the workers have failed."""


class Session:
    """A thread drives the engines, which wake at the first request. Any thread may use it."""

    def __init__(self, model: ChatModel) -> None:
        self._model, self._changed, self._ids = model, threading.Condition(), count()
        self._new: list[Request] = []
        self._futures: dict[int, Future[Completion]] = {}
        self._seen = Counter[Hashable]()
        self._is_over = False
        # What the workers raised. The reward must raise it too, whatever its function made of the error.
        self.fault: BaseException | None = None
        self._thread = threading.Thread(target=self._run, name="cohort-reward-model", daemon=True)
        self._thread.start()

    def repeats_of(self, key: Hashable) -> int:
        """Count this key, and return how often it has come before."""
        self._seen[key] += 1
        return self._seen[key] - 1

    def submit(
        self, token_ids: list[int], seed: tuple[int, ...], sampling: SamplingParams
    ) -> list[Future[Completion]]:
        """Start `sampling.n` completions. Cancelling a future drops its request."""
        with self._changed:
            if self._is_over:
                raise SessionOver
            prompt = TokenPrompt(next(self._ids), token_ids)
            requests = [Request(next(self._ids), prompt, (*seed, i), sampling) for i in range(sampling.n)]
            futures = {request.id: Future[Completion]() for request in requests}
            self._new += requests
            self._futures |= futures
            self._changed.notify()
        return list(futures.values())

    def close(self) -> None:
        """Wait until the model rests."""
        with self._changed:
            self._is_over = True
            self._changed.notify()
        self._thread.join()

    def _run(self) -> None:
        try:
            if self._wait_for_work():
                with self._model.awake() as workers:
                    while self._wait_for_work():
                        for completion in workers.advance(*self._take()):
                            self._finish(completion.id, completion)
        except BaseException as error:
            self.fault = error
        with self._changed:
            self._is_over = True
        for id in list(self._futures):
            self._finish(id, None)

    def _wait_for_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._futures or self._is_over)
            return not self._is_over

    def _take(self) -> tuple[list[Request], list[int]]:
        with self._changed:
            dropped = [id for id, future in self._futures.items() if future.cancelled()]
            for id in dropped:
                del self._futures[id]
            new, self._new = [request for request in self._new if request.id in self._futures], []
        return new, dropped

    def _finish(self, id: int, completion: Completion | None) -> None:
        with self._changed:
            future = self._futures.pop(id)
        with suppress(InvalidStateError):  # Its client has gone.
            future.set_result(completion) if completion else future.set_exception(SessionOver())
