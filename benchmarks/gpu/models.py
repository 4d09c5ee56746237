"""Random models of real shapes, and Cohort's actor and rollout engine on one."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from trainer.algorithms.aggregation import Totals
from trainer.algorithms.objective import Objective
from trainer.algorithms.policy_losses import Clipping
from workers.model.policy import Policy
from workers.packing import TokenBudget
from workers.records import Batch, TokenOutputs
from workers.rollout.torch_engine.engine import EngineLimits, TorchEngine
from workers.settings import HeadSettings, OptimizerSettings
from workers.training.learner import Learner
from workers.training.optimizer import Optimizer

ADAMW = OptimizerSettings(betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01, clip_grad=1.0)
_SIZES = (
    "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads "
    "head_dim"
)
_LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def _shape(*sizes: int, **others: Any) -> dict[str, Any]:
    return dict(zip(_SIZES.split(), sizes, strict=True)) | others


# Qwen3-1.7B, Llama-3.1-8B, Mistral-7B, Gemma-2-2B, Qwen3-30B-A3B, Qwen3.5-0.8B and gpt-oss-20b. Windows and
# caps are far below the real ones, or they would change nothing with these lengths and random weights.
_SHAPES = {
    "qwen3": _shape(151936, 2048, 6144, 28, 16, 8, 128, tie_word_embeddings=True),
    "llama": _shape(128256, 4096, 14336, 32, 32, 8, 128, rope_parameters=_LLAMA_3_ROPE),
    "mistral": _shape(32000, 4096, 14336, 32, 32, 8, 128, sliding_window=96),
    "gemma2": _shape(256000, 2304, 9216, 26, 8, 4, 256, sliding_window=96)
    | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
    "qwen3_moe": _shape(151936, 2048, 6144, 48, 32, 4, 128)
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
    "qwen3_5_text": _shape(248320, 1024, 3584, 24, 8, 2, 256, full_attention_interval=2)
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 16}
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "gpt_oss": _shape(201088, 2880, 2880, 24, 64, 8, 64, sliding_window=96)
    | {"num_local_experts": 32, "num_experts_per_tok": 4},
}
# Every expert is chosen: among so few tokens, one choice that rounding changed would swamp an error.
_TINY = _shape(256, 32, 48, 2, 4, 2, 8, initializer_range=0.15) | {
    "sliding_window": 6,
    "num_experts": 4,
    "num_local_experts": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 16,
    "query_pre_attn_scalar": 8,
}


class DoesNotApply(Exception):
    """The reason why a task means nothing here."""


@dataclass(frozen=True)
class Bench:
    device: torch.device
    tiny: bool

    def model(self, family: str, dtype: torch.dtype, layers: int | None = None, **options: Any) -> Any:
        """The weights are always the same, and bfloat16 holds them exactly."""
        shape = _SHAPES[family] | ({"num_hidden_layers": layers} if layers else {})
        if self.tiny:
            general = ("initializer_range", "query_pre_attn_scalar")
            shape |= {name: size for name, size in _TINY.items() if name in shape or name in general}
        config = AutoConfig.for_model(
            family,
            **shape,
            max_position_embeddings=32768,
            pad_token_id=None,
            bos_token_id=None,
            eos_token_id=0,
        )
        torch.manual_seed(0)
        with self.device:
            model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, **options)
        # Not `model.to`, which would also round the frequencies of the positions.
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):
                # The state then decays slowly, so that a lost prompt shows.
                weight.data.fill_(-3)
            weight.data = weight.data.bfloat16().to(dtype)
        return model.eval()

    def wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()


class Cohort:
    """In bfloat16 with float32 master weights, as a run on a GPU has it."""

    def __init__(self, model: Any, head_chunk: int = 2048) -> None:
        self.policy, self.head = Policy(model), HeadSettings(1.0, head_chunk)
        if reason := self.policy.anatomy.unpacked_reason:
            raise RuntimeError(f"the model does not share the prompt, as {reason}")
        self.optimizer = Optimizer(self.policy, ADAMW, torch.bfloat16)
        self._rollout_model = self.policy.with_weights(self.policy.parameters())

    def engine(self, running: int, end_ids: frozenset[int] = frozenset()) -> TorchEngine:
        return TorchEngine(self._rollout_model, end_ids, EngineLimits(running, 8192, 2**35))

    def backward(self, batch: Batch, budget: TokenBudget, entropy_coeff: float = 0.0) -> TokenOutputs:
        objective = Objective(Clipping(0.2, 0.2, 3.0), "token-mean", entropy_coeff)
        learner = Learner(self.policy, self.optimizer, budget, self.head)
        _, outputs, _ = learner.backward(batch, partial(objective, Totals.of(batch, max(batch.lengths))))
        return outputs
