"""Fill in the settings that depend on the machine, and say which devices the run asks for."""

import importlib.util
from collections.abc import Iterator
from pathlib import Path

import torch

from trainer.base import shadowing
from trainer.base.errors import UserError
from trainer.config.fields import Engine
from trainer.config.keys import ACTOR, REWARD_MODEL, ROLLOUT
from trainer.config.schema import Config
from workers.placement.layout import Cluster, Devices
from workers.runtime.gpu import gpu_problem
from workers.runtime.hardware import total_memory


def fit_to_machine(config: Config) -> Config:
    """The same config with every `auto` decided, if this machine can run it."""
    fitted = decide_autos(config)
    require_gpus(config, fitted)
    return fitted


def decide_autos(config: Config) -> Config:
    trainer, workers = config.trainer, config.actor_rollout_ref
    has_gpu = torch.cuda.is_available()
    several = trainer.nnodes * (trainer.n_gpus_per_node or 1) > 1
    on_gpu = trainer.device == "cuda" or (trainer.device == "auto" and (has_gpu or several))
    gpus_per_node = trainer.n_gpus_per_node or (on_gpu and _free_gpus_per_node(config)) or 1
    bfloat16 = on_gpu and (not has_gpu or torch.cuda.is_bf16_supported(including_emulation=False))
    usual = "bfloat16" if bfloat16 else "float32"

    def decided(value: str, default: str) -> str:
        return default if value == "auto" else value

    actor_dtype = decided(workers.actor.fsdp_config.dtype, usual)
    prefers_vllm = workers.rollout.server_url or (on_gpu and importlib.util.find_spec("vllm"))
    reward = config.reward.model_dump()
    for rollout in (source["reward_model"]["rollout"] for source in (reward, *reward["sources"].values())):
        rollout["dtype"] = decided(rollout["dtype"], usual)
    return config.replace(
        {
            "trainer.device": "cuda" if on_gpu else "cpu",
            "trainer.n_gpus_per_node": gpus_per_node,
            # It changes no result, so no saved config may differ by it.
            "trainer.gpu_memory_gib": None,
            f"{ACTOR}.fsdp_config.dtype": actor_dtype,
            f"{ACTOR}.loss_chunk_size": workers.actor.loss_chunk_size or (2048 if on_gpu else 512),
            f"{ROLLOUT}.name": decided(workers.rollout.name, "vllm" if prefers_vllm else "torch"),
            f"{ROLLOUT}.dtype": decided(workers.rollout.dtype, actor_dtype),
            f"{REWARD_MODEL}.rollout.dtype": reward["reward_model"]["rollout"]["dtype"],
            "reward.sources": reward["sources"],
        }
    )


def visible_gpus() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _free_gpus_per_node(config: Config) -> int:
    """The GPUs that other pools leave to training, if all nodes are like this one. 0 if that is unclear."""
    visible = visible_gpus()
    if config.ray_address == "local":
        return max(0, visible - _pooled(config))
    return visible if all(pool.gpus_per_node == visible for pool in _other_pools(config)) else 0


def require_gpus(requested: Config, fitted: Config) -> None:
    cluster, pooled, visible = cluster_of(fitted), _pooled(fitted), visible_gpus()
    gpus_per_node, on_gpu = cluster.training_pool.gpus_per_node, fitted.trainer.device == "cuda"
    # The driver of a run on an existing cluster needs no GPU of its own.
    if cluster.address not in (None, "local"):
        if on_gpu and not (requested.trainer.n_gpus_per_node or _free_gpus_per_node(fitted)):
            reason = "another pool may share their nodes" if visible else "this machine has no GPU to go by"
            raise UserError(f"Set trainer.n_gpus_per_node to the training workers on a node, as {reason}.")
    elif requested.trainer.device != "cpu" and (problem := gpu_problem()):
        raise UserError(
            f"This machine has an NVIDIA GPU that torch cannot use: {problem}\n"
            "To run on the CPU, set trainer.device=cpu."
        )
    elif on_gpu and visible < gpus_per_node + pooled:
        others = f", with {pooled} for other pools," if pooled else ""
        raise UserError(
            f"trainer.device={requested.trainer.device} and "
            f"trainer.n_gpus_per_node={gpus_per_node}{others} ask for "
            f"GPUs, but torch sees {visible or 'no GPU'}. Ask for no more than there are, set RAY_ADDRESS to "
            "a cluster, or set trainer.device=cpu for CPU workers."
        )


def device_memory(fitted: Config) -> int | None:
    """The bytes of this machine's GPU, if it has one, or a CPU worker's share of its memory."""
    device = torch.device(fitted.trainer.device)
    if device.type == "cpu":
        return total_memory(device) // (cluster_of(fitted).training_pool.gpus_per_node + _pooled(fitted))
    return total_memory(device) if visible_gpus() else None


def memory_warnings(requested: Config, fitted: Config) -> Iterator[str]:
    """Warn if `trainer.gpu_memory_gib` promised more than a device has."""
    stated, is_local = requested.trainer.gpu_memory_gib, cluster_of(fitted).address in (None, "local")
    # A GPU has up to a tenth less than its name says.
    if stated and is_local and (actual := device_memory(fitted)) and actual < 0.9 * stated * 2**30:
        yield (
            f"trainer.gpu_memory_gib={stated:g}, but a device here has {actual / 2**30:.1f} GiB, so "
            "trainer.check may have passed a run that does not fit. The run goes by what the device has."
        )


def torch_dtype(name: str) -> torch.dtype:
    return {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}[name]


def from_anywhere(model: str) -> str:
    """A model's folder as an absolute path, since a worker may have another working folder."""
    folder = Path(model).expanduser()
    return str(folder.resolve()) if folder.exists() else model


def reward_pools(config: Config) -> dict[str, Devices]:
    return {
        section: Devices(model.nnodes, model.n_gpus_per_node, section)
        for section, model in config.reward_models.items()
        if model.enable_resource_pool
    }


def _rollout_pool(config: Config) -> Devices | None:
    rollout = config.actor_rollout_ref.rollout
    return Devices(rollout.nnodes, rollout.n_gpus_per_node or 0, ROLLOUT) if config.has_rollout_pool else None


def _teacher_pool(config: Config) -> Devices | None:
    keys = config.distillation
    return Devices(keys.nnodes, keys.n_gpus_per_node, "distillation") if keys.has_pool else None


def _other_pools(config: Config) -> list[Devices]:
    pools = (*reward_pools(config).values(), _rollout_pool(config), _teacher_pool(config))
    return [pool for pool in pools if pool]


def _pooled(config: Config) -> int:
    return sum(pool.count for pool in _other_pools(config))


def cluster_of(config: Config) -> Cluster:
    trainer = config.trainer
    assert trainer.n_gpus_per_node is not None
    training_pool = Devices(trainer.nnodes, trainer.n_gpus_per_node, "trainer")
    options = {name: value for name, value in config.ray_kwargs.ray_init.items() if value is not None}
    if config.ray_kwargs.starts_workers_through_uv:
        options["runtime_env"] = options["runtime_env"] | {"py_executable": None}
    engines: list[Engine] = [model.rollout for model in config.reward_models.values()]
    engines += [config.actor_rollout_ref.rollout] if config.is_colocated else []
    # vLLM takes over its process for good, so it never runs in the driver's.
    on_vllm = any(engine.name == "vllm" for engine in engines)
    uses_ray = (
        training_pool.count > 1
        or config.has_rollout_pool
        or reward_pools(config)
        or config.distillation.has_pool
        or on_vllm
        # FSDP needs a process group, which the driver's process never has.
        or config.offloads_in_passes
        or "address" in options
    )
    return Cluster(
        training_pool=training_pool,
        rollout_pool=_rollout_pool(config),
        address=config.ray_address if uses_ray else None,
        ray_options=shadowing.for_ray(options),
        start_timeout=trainer.ray_wait_register_center_timeout,
        collective_timeout=config.actor_rollout_ref.nccl_timeout,
        call_timeout=trainer.worker_timeout,
        is_continuous=config.is_continuous,
        teacher_pool=_teacher_pool(config),
    )
