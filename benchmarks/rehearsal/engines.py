"""Start a recipe's vLLM engines as its workers would on H100s, and hand each of them a request."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count
from typing import Any

import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.rehearsal.checks import require
from benchmarks.rehearsal.fake_h100 import without_engine_core
from benchmarks.rehearsal.recipes import planned
from benchmarks.support.batches import requests_for
from trainer.setup.loop_settings import training_sampling, validation_sampling
from trainer.setup.plan import Planner
from trainer.setup.rewards import LocalModels, build_term
from workers.placement.launch import PlacedReward
from workers.ranks import Ranks
from workers.reward_model.worker import RewardSettings, RewardWorker
from workers.rollout.worker import start_vllm
from workers.settings import EngineSettings


class _Submitted(BaseException):
    """The requests have reached the engine's core, where nothing can answer them."""


def start_engines(recipe: str, overrides: list[str]) -> str:
    with planned(recipe, overrides) as planner:
        config, models = planner.config, LocalModels()
        for section in config.reward_models:
            build_term(config, section.removesuffix(".reward_model"), models, planner.stack)
        on_vllm = [model for model in models.placed.values() if model.settings.engine.name == "vllm"]
        rollout = config.actor_rollout_ref.rollout
        seen = [_start_rollout_engine(planner)] if rollout.name == "vllm" and not rollout.server_url else []
        seen += (_start_reward_model(planner, model) for model in on_vllm)
    return "; ".join(seen) or "it starts no vLLM"


def _start_rollout_engine(planner: Planner) -> str:
    config, settings, cluster = planner.config, planner.workers, planner.cluster
    training, length = replace(training_sampling(config), may_be_cut=True), config.data.max_response_length
    prompt, ids = [1] * (planner.longest_sequence - length), count()
    with _among((cluster.rollout_pool or cluster.training_pool).count) as core:
        engine: Any = start_vllm(settings)
        # The sync has checks of its own, on models that are small enough to have weights.
        engine._has_weights = True
        for sampling in (training, validation_sampling(config)):
            core.add_request.reset_mock()
            engine.submit([replace(request, id=next(ids)) for request in requests_for([prompt], sampling)])
            sent = [call.args[0].sampling_params for call in core.add_request.call_args_list]
            require("the requests", len(sent), sampling.n)
            require("the distinct seeds", len({params.seed for params in sent}), sampling.n)
            require("the temperature", sent[0].temperature, sampling.temperature)
            require("the response's limit", sent[0].max_tokens, length)
        model = core.vllm_config.model_config
        require("the log-probs", model.logprobs_mode, "processed_logprobs")
        require("room for the longest sequence", model.max_model_len >= planner.longest_sequence, True)
        return f"rollout engine {_described(core.vllm_config, settings.engine)}"


def _start_reward_model(planner: Planner, model: PlacedReward) -> str:
    assert isinstance(model.settings, RewardSettings), "No recipe has a generative reward model."
    workers = (model.pool or planner.cluster.training_pool).count
    with _among(workers) as core:
        worker = RewardWorker(model.settings, Ranks(0, workers))
        core.get_output.side_effect = _Submitted
        with suppress(_Submitted):
            worker.score([[1] * planner.longest_sequence])
        sent = [call.args[0].pooling_params for call in core.add_request.call_args_list]
        require("the activation of each request's score", [params.use_activation for params in sent], [False])
        return f"reward model {_described(core.vllm_config, model.settings.engine)}"


@contextmanager
def _among(workers: int) -> Iterator[Any]:
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=workers)
    with without_engine_core() as core:
        yield core
    dist.destroy_process_group()


def _described(config: Any, engine: EngineSettings) -> str:
    """Also checks that vLLM has kept what Cohort asked for."""
    model, size = config.model_config, config.parallel_config.tensor_parallel_size
    require("the device", config.device_config.device_type, "cuda")
    require("the tensor-parallel size", size, engine.tensor_parallel)
    require("the precision", model.dtype, engine.dtype)
    require("sleep mode", model.enable_sleep_mode, engine.sleeps)
    require("the share of memory", config.cache_config.gpu_memory_utilization, engine.memory_share)
    return f"{model.architecture} on {size} GPU{'s' * (size > 1)}, for {model.max_model_len:,} tokens"
