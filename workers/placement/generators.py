"""The workers of a generative reward model, as one `Generator`."""

from collections.abc import Callable, Collection, Sequence

from workers.errors import WorkerLost
from workers.placement.handle import Group, distribute
from workers.requests import Completion, Request, by_prompt
from workers.rollout.generator import GeneratorSettings, GeneratorWorker


class GeneratorPool:
    """Requests that share a prompt go to one engine. All engines decode in step."""

    def __init__(self, group: Group, settings: GeneratorSettings) -> None:
        self._workers, self._together = group.add(GeneratorWorker, settings), settings.engine.tensor_parallel
        group.wait_until_ready()
        # The ids of each engine's unfinished requests.
        self._running = [set[int]() for _ in range(self._workers.size // self._together)]

    def advance(self, new: Sequence[Request], dropped: Collection[int] = ()) -> list[Completion]:
        groups = list(by_prompt(new).values())
        assigned = distribute(list(map(len, groups)), len(self._running), list(map(len, self._running)))
        shares = [[request for index in indices for request in groups[index]] for indices in assigned]
        calls = [(share, dropped) for share in shares for _ in range(self._together)]
        results: list[list[Completion]] = self._workers.call("advance", calls)[:: self._together]
        for running, share, finished in zip(self._running, shares, results, strict=True):
            running.update(request.id for request in share)
            running.difference_update(dropped, (completion.id for completion in finished))
        return [completion for finished in results for completion in finished]

    def rest(self) -> None:
        self._workers.everywhere("rest")
        for running in self._running:
            running.clear()


class SeparateGenerator:
    """A pool on devices of its own. If `allow` returns after a loss, new workers take the requests again."""

    def __init__(self, start: Callable[[], GeneratorPool], allow: Callable[[WorkerLost], None]) -> None:
        self._start, self._allow = start, allow
        self._pool: GeneratorPool | None = start()
        self._unfinished: dict[int, Request] = {}

    def advance(self, new: Sequence[Request], dropped: Collection[int] = ()) -> list[Completion]:
        for id in dropped:
            self._unfinished.pop(id, None)
        self._unfinished |= {request.id: request for request in new}
        while True:
            try:
                if not self._pool:
                    self._pool, new = self._start(), list(self._unfinished.values())
                finished = self._pool.advance(new, dropped)
            except WorkerLost as loss:
                self._pool = None
                self._allow(loss)
            else:
                for completion in finished:
                    del self._unfinished[completion.id]
                return finished

    def rest(self) -> None:
        self._unfinished.clear()
        try:
            if self._pool:
                self._pool.rest()
        except WorkerLost as loss:
            self._pool = None
            self._allow(loss)
