"""Fill in the settings that depend on the machine, and say what the workers are to do on it."""

import importlib.util
from pathlib import Path

import torch

from trainer.config.keys import ACTOR, REF, REWARD_MODEL, ROLLOUT
from trainer.config.schema import Config, ScoringPass
from trainer.errors import UserError
from workers.head import HeadSettings
from workers.lora import Lora
from workers.optimizer import OptimizerSettings
from workers.packing import Budget
from workers.placement.layout import Cluster, Devices
from workers.settings import EngineSettings, Offload, WorkerSettings
from workers.sharding import Sharding


def fit_to_machine(config: Config) -> Config:
    """The same config with every `auto` decided."""
    trainer, workers = config.trainer, config.actor_rollout_ref
    has_gpu = torch.cuda.is_available()
    several = trainer.nnodes * (trainer.n_gpus_per_node or 1) > 1
    on_gpu = trainer.device == "cuda" or (trainer.device == "auto" and (has_gpu or several))
    visible = torch.cuda.device_count() if has_gpu else 0
    pooled = sum(pool.count for pool in reward_pools(config).values())
    a_node = trainer.n_gpus_per_node or (max(1, visible - pooled) if on_gpu else 1)
    bfloat16 = on_gpu and (not has_gpu or torch.cuda.is_bf16_supported(including_emulation=False))
    usual = "bfloat16" if bfloat16 else "float32"

    def decided(value: str, default: str) -> str:
        return default if value == "auto" else value

    actor_dtype = decided(workers.actor.fsdp_config.dtype, usual)
    engine = "vllm" if on_gpu and importlib.util.find_spec("vllm") else "torch"
    fitted = config.replace(
        {
            "trainer.device": "cuda" if on_gpu else "cpu",
            "trainer.n_gpus_per_node": a_node,
            f"{ACTOR}.fsdp_config.dtype": actor_dtype,
            f"{ACTOR}.loss_chunk_size": workers.actor.loss_chunk_size or (2048 if on_gpu else 512),
            f"{ROLLOUT}.name": decided(workers.rollout.name, engine),
            f"{ROLLOUT}.dtype": decided(workers.rollout.dtype, actor_dtype),
            f"{REWARD_MODEL}.rollout.dtype": decided(config.reward.reward_model.rollout.dtype, usual),
        }
    )
    # The driver of a run on an existing cluster needs no GPU of its own.
    if on_gpu and cluster_of(fitted).address in (None, "local") and visible < a_node + pooled:
        others = f", with {pooled} for other pools," if pooled else ""
        raise UserError(
            f"trainer.device={trainer.device} and trainer.n_gpus_per_node={a_node}{others} ask for GPUs, but "
            f"torch sees {visible or 'no GPU'}. Ask for no more than there are, set RAY_ADDRESS to a "
            "cluster, or set trainer.device=cpu for CPU workers."
        )
    return fitted


def torch_dtype(name: str) -> torch.dtype:
    return {"float32": torch.float32, "bfloat16": torch.bfloat16}[name]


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


def cluster_of(config: Config) -> Cluster:
    trainer = config.trainer
    assert trainer.n_gpus_per_node is not None
    trainers = Devices(trainer.nnodes, trainer.n_gpus_per_node, "trainer")
    options = {name: value for name, value in config.ray_kwargs.ray_init.items() if value is not None}
    engines = [config.actor_rollout_ref.rollout, *(model.rollout for model in config.reward_models.values())]
    # vLLM takes over its process for good, so it never runs in the driver's.
    on_vllm = any(engine.name == "vllm" for engine in engines)
    uses_ray = trainers.count > 1 or reward_pools(config) or on_vllm or "address" in options
    return Cluster(
        trainers=trainers,
        address=config.ray_address if uses_ray else None,
        ray_options=options,
        start_timeout=trainer.ray_wait_register_center_timeout,
        collective_timeout=config.actor_rollout_ref.nccl_timeout,
    )


def _sharding(config: Config) -> Sharding:
    settings, workers = config.actor_rollout_ref.actor.fsdp_config, cluster_of(config).trainers.count
    size = workers if settings.fsdp_size == -1 else min(settings.fsdp_size, workers)
    if workers % size:
        fitting = [size for size in range(1, workers + 1) if workers % size == 0]
        raise UserError(
            f"{ACTOR}.fsdp_config.fsdp_size={size} does not divide the {workers} workers. "
            f"Choose from {fitting}."
        )
    return Sharding(size, settings.reshard_after_forward)


def worker_settings(
    config: Config, longest_prompt: int, engine: EngineSettings, lora: Lora | None
) -> WorkerSettings:
    """For a config that `fit_to_machine` gave."""
    workers, device = config.actor_rollout_ref, torch.device(config.trainer.device)
    actor, rollout, optim = workers.actor, workers.rollout, workers.actor.optim
    longest = longest_prompt + config.data.max_response_length
    # A CPU gains little from larger passes, and has no memory to spare for them.
    usual_tokens = max(longest, 16384 if device.type == "cuda" else longest_prompt + 1024)

    def by_tokens(key: str, tokens: int | None) -> Budget:
        if tokens is not None and tokens < longest:
            raise UserError(
                f"{key}={tokens} cannot hold the longest prompt ({longest_prompt} tokens) with a response of "
                f"data.max_response_length={config.data.max_response_length}. Set it to {longest} or more."
            )
        return Budget(tokens=tokens or usual_tokens)

    def actor_tokens() -> Budget:
        return by_tokens(f"{ACTOR}.ppo_max_token_len_per_gpu", actor.ppo_max_token_len_per_gpu)

    def scoring_budget(section: str, scoring: ScoringPass) -> Budget:
        if responses := scoring.responses_a_pass(actor):
            return Budget(sequences=responses)
        if tokens := scoring.log_prob_max_token_len_per_gpu:
            return by_tokens(f"{section}.log_prob_max_token_len_per_gpu", tokens)
        return actor_tokens()

    update_budget = Budget(sequences=actor.responses_a_pass) if actor.responses_a_pass else actor_tokens()
    budgets = {
        section: scoring_budget(section, scoring) for section, scoring in config.scoring_passes.items()
    }
    assert actor.loss_chunk_size is not None
    return WorkerSettings(
        model_path=from_anywhere(workers.model.path),
        trust_remote_code=workers.model.trust_remote_code,
        device=device,
        master_dtype=torch_dtype(actor.fsdp_config.model_dtype),
        compute_dtype=torch_dtype(actor.fsdp_config.dtype),
        gradient_checkpointing=workers.model.enable_gradient_checkpointing,
        lora=lora,
        optimizer=OptimizerSettings(
            (optim.betas[0], optim.betas[1]), optim.eps, optim.weight_decay, optim.clip_grad
        ),
        head=HeadSettings(rollout.temperature, actor.loss_chunk_size),
        sharding=_sharding(config),
        offload=Offload(
            actor.fsdp_config.param_offload,
            actor.fsdp_config.optimizer_offload,
            workers.ref.fsdp_config.param_offload,
        ),
        engine=engine,
        bucket_bytes=rollout.checkpoint_engine.update_weights_bucket_megabytes * 2**20,
        update_budget=update_budget,
        old_budget=budgets.get(ROLLOUT, update_budget),
        reference_budget=budgets.get(REF),
    )
