"""`trainer.main_ppo` with its workers watched: python -m benchmarks.gpu.training.watched_run key=value ...

Every call of the loop reaches the real workers. After each rollout the actor also scores the new tokens,
since the run's own metric mixes them with the stale ones of a partial rollout.
"""

import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import compress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from benchmarks.gpu.training import without_ray
from benchmarks.gpu.training.observations import observe
from benchmarks.gpu.training.watched_workers import WatchedRewardWorker, WatchedWorker
from trainer import main_ppo
from trainer.store.run_folder import FINAL_MODEL
from workers.interfaces import ModelWorkers, RolloutEngines
from workers.placement import launch
from workers.placement.launch import Started, start_workers
from workers.records import Batch, Group, Response
from workers.requests import Completion, Request, by_prompt


def _mean_distance(some: Tensor, others: Tensor) -> float:
    return (some - others).abs().mean().item()


class _WatchedEngines:
    """`RolloutEngines` that compare each rollout, from `submit` to `sleep`, with the actor."""

    def __init__(self, engines: RolloutEngines, workers: ModelWorkers) -> None:
        self._engines, self._workers = engines, workers
        self._requests: list[Request] = []
        self._completions: dict[int, Completion] = {}
        # The latest rollout, and the actor's log-probs of it at that time.
        self.batch, self._logprobs = Batch.of([]), torch.zeros(0)

    def sync_weights(self, version: int) -> None:
        self._engines.sync_weights(version)

    def submit(self, requests: Sequence[Request]) -> None:
        if self.batch.groups and not self._requests:
            self.observe_drift()
        self._requests += requests
        self._engines.submit(requests)

    def step(self, max_tokens: int | None, timeout: float | None = None) -> list[Completion]:
        return self._keep(self._engines.step(max_tokens, timeout))

    def poll(self, max_tokens: int, timeout: float | None = None) -> list[Completion]:
        return self._keep(self._engines.poll(max_tokens, timeout))

    def abort(self, ids: Collection[int]) -> list[Completion]:
        return self._keep(self._engines.abort(ids))

    def sleep(self) -> list[Completion]:
        aborted = self._keep(self._engines.sleep())
        self._observe_gaps([request for request in self._requests if self._completions[request.id].token_ids])
        self._requests, self._completions = [], {}
        return aborted

    def observe_drift(self) -> Tensor:
        """Record the gap of an engine that missed the latest update. Returns the actor's new log-probs."""
        logprobs = self._score()
        observe("drift", distance=_mean_distance(logprobs, self._logprobs))
        return logprobs

    def _observe_gaps(self, requests: Sequence[Request]) -> None:
        def response(request: Request) -> Response:
            return self._completions[request.id].appended_to(Response.of(request.generated_ids))

        groups = by_prompt(requests)
        self.batch = Batch.of(
            [Group(prompt.token_ids, list(map(response, groups[prompt]))) for prompt in groups]
        )
        self._logprobs = self._score()
        # The tokens that a response had before this rollout came from older weights.
        starts = [len(request.generated_ids) for group in groups.values() for request in group]
        assert self.batch.rollout_logprobs is not None
        rows = (self.batch.rollout_logprobs - self._logprobs).abs().split(self.batch.lengths)
        gaps = [row[start:] for row, start in zip(rows, starts, strict=True)]
        observe("rollout", gap=torch.cat(gaps).mean().item())
        if continued := list(compress(gaps, starts)):
            observe("continued", responses=len(continued), gap=torch.cat(continued).mean().item())

    def _keep(self, completions: list[Completion]) -> list[Completion]:
        self._completions |= {completion.id: completion for completion in completions}
        return completions

    def _score(self) -> Tensor:
        logprobs = self._workers.score("actor", self.batch).logprobs
        self._workers.release_memory()
        return logprobs


class _Watch:
    def __init__(self) -> None:
        self._rewarded: list[tuple[str, list[list[int]], list[float]]] = []

    @contextmanager
    def start_workers(self, settings: Any, rewards: Any, *placement: Any) -> Iterator[Started]:
        with start_workers(settings, rewards, *placement) as started:
            assert started.engines is not None
            engines = _WatchedEngines(started.engines, started.workers)
            scorers = {
                name: partial(self._score, rewards[name].settings.model.path, score)
                for name, score in started.rewards.items()
            }
            yield replace(started, engines=engines, rewards=scorers)
            self._group, self._final_logprobs = engines.batch.groups[0], engines.observe_drift()
            observe("final", logprobs=self._final_logprobs.tolist())

    def _score(
        self, path: str, score: Callable[[list[list[int]]], list[float]], inputs: list[list[int]]
    ) -> list[float]:
        scores = score(inputs)
        self._rewarded.append((path, inputs, scores))
        return scores

    @torch.inference_mode()
    def compare_with_transformers(self, final_model: Path) -> None:
        """In float32 on the CPU, one sequence at a time."""
        model, group = AutoModelForCausalLM.from_pretrained(final_model, dtype=torch.float32), self._group
        logprobs = []
        for response in group.responses:
            ids, length = torch.tensor([[*group.prompt_ids, *response.token_ids]]), len(response.token_ids)
            logits = model(ids[:, :-1], logits_to_keep=length).logits[0]
            logprobs.append(logits.log_softmax(-1).gather(-1, ids[0, -length:, None])[:, 0])
        exported = torch.cat(logprobs)
        observe("export", gap=_mean_distance(exported, self._final_logprobs[: len(exported)]))
        if self._rewarded:
            # By the last call, the model has slept and woken most often.
            path, inputs, scores = self._rewarded[-1]
            classifier = AutoModelForSequenceClassification.from_pretrained(path, dtype=torch.float32)
            expected = torch.cat([classifier(torch.tensor([ids])).logits[0] for ids in inputs])
            observe("reward", error=_mean_distance(torch.tensor(scores), expected) / expected.std().item())


def main(arguments: Sequence[str]) -> int:
    """The arguments must set `trainer.default_local_dir` and `trainer.save_final_model`."""
    if not find_spec("ray"):
        sys.modules["workers.placement.ray_actors"] = without_ray
    watch = _Watch()
    with (
        patch("trainer.run.training.start_workers", watch.start_workers),
        patch.multiple(launch, ModelWorker=WatchedWorker, RewardWorker=WatchedRewardWorker),
    ):
        status = main_ppo.main(arguments)
    if status == 0:
        folder = dict(argument.split("=", 1) for argument in arguments)["trainer.default_local_dir"]
        watch.compare_with_transformers(Path(folder) / FINAL_MODEL)
    return status


if __name__ == "__main__":
    raise SystemExit(main(sys.argv[1:]))
