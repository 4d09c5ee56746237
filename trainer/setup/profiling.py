"""From the profiler's keys to what the workers record."""

from pathlib import Path

from trainer.base.errors import UserError
from trainer.config.keys import ACTOR, ROLLOUT
from trainer.config.profiler_schema import RoleProfiler
from trainer.config.schema import Config
from trainer.setup.machine import cluster_of
from workers.settings import Profiling, TraceSettings, UpdateSchedule


def profiling(config: Config) -> Profiling | None:
    if not config.global_profiler.steps:
        return None
    roles, workers = config.actor_rollout_ref, cluster_of(config).training_pool.count
    actor, rollout = roles.actor.profiler, roles.rollout.profiler
    training, generating = None, None
    if actor.enable:
        trace = actor.tool_config.torch
        keys, schedule = trace.schedule, None
        if keys.active > 0:
            cycles = (keys.skip_first, keys.wait + keys.warmup, keys.repeat) if trace.discrete else ()
            schedule = UpdateSchedule(keys.active, *cycles)
        training = TraceSettings(_ranks(actor, ACTOR, workers), trace.contents, trace.discrete, schedule)
    if rollout.enable:
        size = workers if config.is_colocated else roles.rollout.tensor_model_parallel_size
        generating = TraceSettings(_ranks(rollout, ROLLOUT, size), rollout.tool_config.torch.contents)
    folder = config.global_profiler.save_path or f"{config.trainer.default_local_dir}/profile"
    return Profiling(
        config.global_profiler.steps, str(Path(folder).expanduser().resolve()), training, generating
    )


def _ranks(keys: RoleProfiler, section: str, count: int) -> list[int] | None:
    if keys.all_ranks:
        return None
    if max(ranks := keys.ranks or [0]) >= count:
        raise UserError(f"{section}.profiler.ranks has {max(ranks)}, but the last rank is {count - 1}.")
    return ranks
