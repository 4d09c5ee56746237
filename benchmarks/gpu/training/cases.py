"""The training runs of the GPU check, and what each needs of a machine."""

from collections.abc import Collection
from dataclasses import dataclass

STEPS, RESUMED_STEP = 3, 2
# What `trainer.main_ppo` imports, beyond torch, transformers and their own requirements.
TRAINER_MODULES = ("hydra", "omegaconf", "pydantic", "psutil", "pyarrow", "httpx", "PIL")
_ACTOR, _ROLLOUT, _REF = (f"actor_rollout_ref.{name}" for name in ("actor", "rollout", "ref"))


@dataclass(frozen=True)
class Case:
    engine: str = "torch"
    training_workers: int = 1
    # Whether the rollout engine has a device of its own.
    separate_engine: bool = False
    # The parts that wait in the host's memory between phases: weights, optimizer and reference.
    offloads: tuple[str, ...] = ()
    # The model with `offload_policy`, actor or reference. Either puts even one worker on FSDP2.
    offload_policy: str | None = None
    lora: bool = False
    reward_model: bool = False
    partial_rollout: bool = False
    # Whether a second run repeats the last step from a checkpoint.
    resumes: bool = False

    @property
    def devices(self) -> int:
        return self.training_workers + self.separate_engine

    @property
    def uses_fsdp(self) -> bool:
        return self.training_workers > 1 or self.offload_policy is not None

    @property
    def has_worker_processes(self) -> bool:
        return self.uses_fsdp or self.separate_engine or self.engine == "vllm"

    @property
    def modules(self) -> tuple[str, ...]:
        """Those that it cannot do without. Only vLLM's cases insist on Ray."""
        for_vllm = ("ray", "vllm") if self.engine == "vllm" else ()
        return (*TRAINER_MODULES, *for_vllm, *(("peft",) if self.lora else ()))

    def reason_to_skip(self, installed: Collection[str], devices: int) -> str | None:
        reasons = []
        if missing := [name for name in self.modules if name not in installed]:
            reasons.append(f"not installed: {', '.join(missing)}")
        if devices < self.devices:
            reasons.append(f"it needs {self.devices} GPUs, and torch sees {devices}")
        return "; ".join(reasons) or None

    def overrides(self) -> dict[str, object]:
        keys: dict[str, object] = {
            f"{_ROLLOUT}.name": self.engine,
            "trainer.n_gpus_per_node": self.training_workers,
            f"{_ACTOR}.fsdp_config.param_offload": "weights" in self.offloads,
            f"{_ACTOR}.fsdp_config.optimizer_offload": "optimizer" in self.offloads,
            f"{_ACTOR}.fsdp_config.offload_policy": self.offload_policy == "actor",
        }
        if self.separate_engine:
            keys |= {
                "actor_rollout_ref.hybrid_engine": False,
                f"{_ROLLOUT}.nnodes": 1,
                f"{_ROLLOUT}.n_gpus_per_node": 1,
            }
        if self.lora:
            keys["actor_rollout_ref.model.lora_rank"] = 8
        else:
            keys[f"{_REF}.fsdp_config.param_offload"] = "reference" in self.offloads
            keys[f"{_REF}.fsdp_config.offload_policy"] = self.offload_policy == "reference"
        if self.reward_model:
            keys |= {"reward.reward_model.enable": True, "reward.reward_model.rollout.name": self.engine}
        if self.partial_rollout:
            keys |= {
                f"{_ROLLOUT}.oversample_ratio": 1.0,
                f"{_ROLLOUT}.partial_rollout": True,
                f"{_ROLLOUT}.max_staleness": 2,
            }
        if self.resumes:
            keys["trainer.save_freq"] = RESUMED_STEP
        return keys


_EVERYTHING = ("weights", "optimizer", "reference")
# The most valuable first, for a machine on which time is short.
CASES = {
    "vllm": Case("vllm", offloads=_EVERYTHING, partial_rollout=True),
    "one_process": Case(resumes=True),
    "fsdp": Case(offload_policy="reference", offloads=("weights", "optimizer"), resumes=True),
    "vllm_two_gpus": Case("vllm", training_workers=2, offloads=_EVERYTHING, partial_rollout=True),
    "offload": Case(offloads=_EVERYTHING, reward_model=True, partial_rollout=True),
    "lora": Case(lora=True),
    "offload_policy": Case(offload_policy="actor"),
    "two_gpus": Case(training_workers=2, offloads=("optimizer",), resumes=True),
    "vllm_lora_reward": Case("vllm", lora=True, reward_model=True),
    "vllm_separate": Case("vllm", separate_engine=True),
    "separate": Case(separate_engine=True, lora=True),
}
