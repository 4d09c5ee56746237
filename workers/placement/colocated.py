"""When a rollout engine on the training devices wakes, gets weights and sleeps."""

from collections.abc import Collection, Sequence

import torch

from workers.requests import Completion, Request
from workers.rollout.engine import RolloutEngine
from workers.runtime.profiling import ROLLOUT, Profiler
from workers.settings import WorkerSettings
from workers.training.roles import Roles
from workers.training.saving import LearnerWeights


class ColocatedEngine:
    """`RolloutEngines` on one training device, which it holds from `submit` until `sleep`.

    So it is never awake together with a reward model. Waking gathers the actor's weights, so all ranks
    must get each `submit` and `sleep`.
    """

    def __init__(
        self, engine: RolloutEngine, roles: Roles, settings: WorkerSettings, profiler: Profiler
    ) -> None:
        self._engine, self._roles, self._settings = engine, roles, settings
        self._profiler = profiler
        self._version, self._has_current_weights, self.is_awake = 0, False, False

    def sync_weights(self, version: int) -> None:
        """The engine gets them when it next wakes."""
        self._version, self._has_current_weights = version, False

    def submit(self, requests: Sequence[Request]) -> None:
        self._profiler.enter(ROLLOUT)
        if not self._has_current_weights:
            self._roles.use("actor")
            actor = LearnerWeights(self._roles.learners["actor"], self._settings.bucket_bytes)
            self._engine.load_weights(actor.merged(self._settings.engine.dtype), self._version)
            self._has_current_weights = True
        self._roles.use()
        self._engine.submit(requests)
        self.is_awake = True

    def step(self, max_tokens: int | None, timeout: float | None = None) -> list[Completion]:
        return self._engine.step(max_tokens, timeout)

    def poll(self, max_tokens: int, timeout: float | None = None) -> list[Completion]:
        return self._engine.poll(max_tokens, timeout)

    def abort(self, ids: Collection[int]) -> list[Completion]:
        return self._engine.abort(ids)

    def sleep(self) -> list[Completion]:
        frees_weights = self._settings.engine.sleeps
        aborted = self._engine.sleep() if frees_weights else self._engine.abort()
        self._has_current_weights &= not frees_weights
        self.is_awake = False
        # A model in another process cannot use what torch holds in reserve.
        torch.cuda.empty_cache()
        return aborted
