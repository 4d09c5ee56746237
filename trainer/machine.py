"""Fill in the settings that depend on the machine, and say what the workers are to do on it."""

import torch

from trainer.config.keys import ACTOR, REF, REWARD_MODEL, ROLLOUT
from trainer.config.schema import Config, ScoringPass
from trainer.errors import UserError
from workers.hardware import total_memory
from workers.head import HeadSettings
from workers.hybrid import WorkerSettings
from workers.optimizer import OptimizerSettings
from workers.packing import Budget
from workers.rollout.torch_engine import EngineLimits


def fit_to_machine(config: Config) -> Config:
    """The same config with every `auto` decided."""
    device, workers = config.trainer.device, config.actor_rollout_ref
    if device == "cuda" and not torch.cuda.is_available():
        raise UserError(
            "trainer.device=cuda, but torch sees no GPU. Run where there is one, or set it to cpu."
        )
    on_gpu = device != "cpu" and torch.cuda.is_available()
    usual = "bfloat16" if on_gpu and torch.cuda.is_bf16_supported(including_emulation=False) else "float32"

    def decided(dtype: str, default: str) -> str:
        return default if dtype == "auto" else dtype

    actor_dtype = decided(workers.actor.fsdp_config.dtype, usual)
    return config.replace(
        {
            "trainer.device": "cuda" if on_gpu else "cpu",
            f"{ACTOR}.fsdp_config.dtype": actor_dtype,
            f"{ACTOR}.loss_chunk_size": workers.actor.loss_chunk_size or (2048 if on_gpu else 512),
            f"{ROLLOUT}.name": "torch",
            f"{ROLLOUT}.dtype": decided(workers.rollout.dtype, actor_dtype),
            f"{REWARD_MODEL}.rollout.dtype": decided(config.reward.reward_model.rollout.dtype, usual),
        }
    )


def torch_dtype(name: str) -> torch.dtype:
    return {"float32": torch.float32, "bfloat16": torch.bfloat16}[name]


def worker_settings(config: Config, longest_prompt: int) -> WorkerSettings:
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
        model_path=workers.model.path,
        trust_remote_code=workers.model.trust_remote_code,
        device=device,
        master_dtype=torch_dtype(actor.fsdp_config.model_dtype),
        compute_dtype=torch_dtype(actor.fsdp_config.dtype),
        rollout_dtype=torch_dtype(rollout.dtype),
        gradient_checkpointing=workers.model.enable_gradient_checkpointing,
        optimizer=OptimizerSettings(
            (optim.betas[0], optim.betas[1]), optim.eps, optim.weight_decay, optim.clip_grad
        ),
        head=HeadSettings(rollout.temperature, actor.loss_chunk_size),
        engine=EngineLimits(
            running_responses=rollout.max_num_seqs,
            prefill_tokens=rollout.max_num_batched_tokens,
            memory_bytes=int(rollout.gpu_memory_utilization * total_memory(device)),
        ),
        update_budget=update_budget,
        old_budget=budgets.get(ROLLOUT, update_budget),
        reference_budget=budgets.get(REF),
    )
