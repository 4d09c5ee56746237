"""`trainer.main_ppo` with its workers watched: python -m benchmarks.gpu.watched_run key=value ...

Every call of the loop reaches the real workers. After each rollout the actor also scores the new tokens,
since the run's own metric mixes them with the stale ones of a partial rollout.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from benchmarks.gpu import without_ray
from benchmarks.gpu.observations import observe
from benchmarks.gpu.watched_workers import WatchedRewardWorker, WatchedWorker
from trainer import main_ppo
from trainer.store.run_folder import FINAL_MODEL
from workers.placement import launch
from workers.placement.launch import Started, start_workers
from workers.interfaces import RolloutEngines
from workers.interfaces import ModelWorkers
from workers.records import Group
from workers.rollout.engine import Request
from workers.requests import SamplingParams


def _mean_distance(some: Sequence[Tensor], others: Sequence[Tensor]) -> float:
    return (torch.cat(list(some)) - torch.cat(list(others))).abs().mean().item()


class _WatchedRollouts:
    """Log-probs are lists with one [tokens] tensor a response, in the order of `groups`."""

    def __init__(self, samplers: RolloutEngines, trainers: ModelWorkers) -> None:
        self._samplers, self._trainers = samplers, trainers
        self.sync_weights = samplers.sync_weights
        # The latest rollout, and the actor's log-probs of it at that time.
        self.groups: list[Group] = []
        self._logprobs: list[Tensor] = []

    def begin_rollout(self, requests: Sequence[Request], sampling: SamplingParams) -> None:
        if self.groups:
            self.observe_drift()
        self._requests, self._complete = requests, dict[int, Group]()
        self._samplers.begin_rollout(requests, sampling)

    def advance_rollout(self, tokens: int | None, timeout: float | None = None) -> dict[int, Group]:
        complete = self._samplers.advance_rollout(tokens, timeout)
        self._complete |= complete
        return complete

    def end_rollout(self) -> dict[int, Group]:
        unfinished = self._samplers.end_rollout()
        groups = {
            index: group
            for index, group in sorted((self._complete | unfinished).items())
            if all(response.token_ids for response in group.responses)
        }
        self.groups = list(groups.values())
        self._logprobs = self._score()
        earlier = [
            len(self._requests[index].prefix(sample))
            for index, group in groups.items()
            for sample in range(len(group.responses))
        ]
        sampled = [torch.tensor(response.logprobs) for group in self.groups for response in group.responses]
        gaps = [
            (engine - actor)[start:].abs()
            for engine, actor, start in zip(sampled, self._logprobs, earlier, strict=True)
        ]
        continued = [gap for gap, start in zip(gaps, earlier, strict=True) if start and len(gap)]
        observe("rollout", gap=torch.cat(gaps).mean().item())
        if continued:
            observe("continued", responses=len(continued), gap=torch.cat(continued).mean().item())
        return unfinished

    def observe_drift(self) -> list[Tensor]:
        """The gap that an engine would show if it had missed the latest update. Returns the new log-probs."""
        logprobs = self._score()
        observe("drift", distance=_mean_distance(logprobs, self._logprobs))
        return logprobs

    def _score(self) -> list[Tensor]:
        scores = self._trainers.score_with_actor(self.groups)
        self._trainers.rest()
        return [response.logprobs for group in scores for response in group]


class _Watch:
    def __init__(self) -> None:
        self._rewarded: list[tuple[str, list[list[int]], list[float]]] = []

    @contextmanager
    def start_workers(self, settings: Any, rewards: Any, cluster: Any) -> Iterator[Started]:
        with start_workers(settings, rewards, cluster) as started:
            assert started.samplers is not None
            rollouts = _WatchedRollouts(started.samplers, started.trainers)
            scorers = {
                name: partial(self._score, rewards[name].settings.model.path, score)
                for name, score in started.rewards.items()
            }
            yield replace(started, samplers=rollouts, rewards=scorers)
            self._groups, self._final_logprobs = rollouts.groups, rollouts.observe_drift()
            observe("final", logprobs=torch.cat(self._final_logprobs).tolist())

    def _score(
        self, path: str, score: Callable[[list[list[int]]], list[float]], inputs: list[list[int]]
    ) -> list[float]:
        scores = score(inputs)
        self._rewarded.append((path, inputs, scores))
        return scores

    @torch.inference_mode()
    def compare_with_transformers(self, final_model: Path) -> None:
        """In float32 on the CPU, one sequence at a time."""
        model, group = AutoModelForCausalLM.from_pretrained(final_model, dtype=torch.float32), self._groups[0]
        logprobs = []
        for response in group.responses:
            ids, length = torch.tensor([group.prompt_ids + response.token_ids]), len(response.token_ids)
            logits = model(ids[:, :-1], logits_to_keep=length).logits[0]
            logprobs.append(logits.log_softmax(-1).gather(-1, ids[0, -length:, None])[:, 0])
        observe("export", gap=_mean_distance(logprobs, self._final_logprobs[: len(logprobs)]))
        if self._rewarded:
            # By the last call, the model has slept and woken most often.
            path, inputs, scores = self._rewarded[-1]
            classifier = AutoModelForSequenceClassification.from_pretrained(path, dtype=torch.float32)
            expected = torch.cat([classifier(torch.tensor([ids])).logits[0] for ids in inputs])
            observe(
                "reward", error=_mean_distance([torch.tensor(scores)], [expected]) / expected.std().item()
            )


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
