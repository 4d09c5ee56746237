"""Workloads, rows, a reward and random models for benchmarks that run the trainer."""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEARNING_RATE = 1e-6
DTYPES = ("float32", "bfloat16")
# Saving takes time and disk, and nothing reads the weights.
SAVE_NOTHING = ("trainer.save_final_model=false", "trainer.save_interval_minutes=null")
_WORDS = ("the", "a", "river", "stone", "light", "runs", "over", "under", "green", "old", "town", "and")
_REWARD = """
import zlib

def compute_score(solution_str, **_):
    return zlib.crc32(solution_str.encode()) / 2**32
"""


@dataclass(frozen=True)
class Workload:
    """A step with one update: of GRPO, or with a `teacher` of distillation by the exact reverse KL."""

    prompts: int
    n: int
    prompt_tokens: int
    response_tokens: int
    ignore_eos: bool = True
    kl_coef: float = 0.0
    lora_rank: int = 0
    dtype: str = "float32"
    teacher: str | None = None

    @property
    def responses(self) -> int:
        return self.prompts * self.n

    @property
    def shapes(self) -> list[tuple[int, list[int]]]:
        """Each group's prompt length and response lengths."""
        return [(self.prompt_tokens, [self.response_tokens] * self.n)] * self.prompts

    def arguments(self) -> list[str]:
        """Those beyond `common_arguments`, which they follow."""
        distilling = [
            "distillation.enabled=true",
            f"distillation.teacher_models.teacher_model.model_path={self.teacher}",
            "distillation.distillation_loss.loss_mode=reverse_kl",
            "distillation.distillation_loss.use_task_rewards=false",
        ]
        return [
            *(distilling if self.teacher else []),
            f"actor_rollout_ref.model.lora_rank={self.lora_rank}",
            f"actor_rollout_ref.actor.optim.lr={LEARNING_RATE}",
            f"actor_rollout_ref.actor.use_kl_loss={self.kl_coef > 0}",
            *([f"actor_rollout_ref.actor.kl_loss_coef={self.kl_coef}"] if self.kl_coef else []),
            f"actor_rollout_ref.actor.fsdp_config.dtype={self.dtype}",
            f"actor_rollout_ref.rollout.dtype={self.dtype}",
            f"actor_rollout_ref.rollout.ignore_eos={self.ignore_eos}",
        ]


WORKLOADS = {
    "chat": Workload(2, 8, 256, 64, kl_coef=0.001),
    "lora": Workload(1, 16, 256, 64, kl_coef=0.001, lora_rank=8),
    "math": Workload(4, 8, 64, 160, ignore_eos=False),
}


def word_tokenizer(size: int) -> Any:
    """One token a word, and a chat template that adds none. Its end token is 0."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = ["</s>", *_WORDS, *(f"word{number}" for number in range(size - 1 - len(_WORDS)))]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "word0"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", chat_template=template)


def random_model(folder: Path, vocab_size: int = 512, model_type: str = "llama", **shape: Any) -> str:
    """A small model that reads one token a word of the benchmarks' prompts."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, logging

    logging.disable_progress_bar()
    word_tokenizer(vocab_size).save_pretrained(folder)
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    } | shape
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, vocab_size=vocab_size, eos_token_id=0, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


def reduced_model(folder: Path, layers: int) -> str:
    """SmolLM2-135M's shape with fewer than its 30 layers. The head shrinks too, and so keeps its share."""
    return random_model(
        folder,
        vocab_size=round(49152 * layers / 30 / 64) * 64,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=layers,
        num_attention_heads=9,
        num_key_value_heads=3,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
    )


def common_arguments(
    folder: Path, model: str, prompts: int, prompt_tokens: int, *, n: int, response_tokens: int, steps: int
) -> list[str]:
    """GRPO with one update a step, on prompts and responses of exactly these lengths."""
    rng = random.Random(0)
    with (folder / "rows.jsonl").open("w") as file:
        for _ in range(prompts * steps):
            print(json.dumps({"prompt": " ".join(rng.choices(_WORDS, k=prompt_tokens))}), file=file)
    (folder / "reward.py").write_text(_REWARD)
    return [
        f"data.train_files={folder / 'rows.jsonl'}",
        f"data.train_batch_size={prompts}",
        f"data.max_prompt_length={prompt_tokens}",
        f"data.max_response_length={response_tokens}",
        "data.truncation=left",
        # Only the lengths matter, and a random model's tokenizer knows few words.
        "data.skip_prompt_checks=[tokenizer]",
        f"actor_rollout_ref.model.path={model}",
        "actor_rollout_ref.model.enable_gradient_checkpointing=false",
        f"actor_rollout_ref.actor.ppo_mini_batch_size={prompts}",
        f"actor_rollout_ref.rollout.n={n}",
        "actor_rollout_ref.rollout.ignore_eos=true",
        "algorithm.adv_estimator=grpo",
        f"reward.custom_reward_function.path={folder / 'reward.py'}",
        "trainer.device=cpu",
        f"trainer.total_training_steps={steps}",
        f"trainer.default_local_dir={folder / 'run'}",
        "trainer.resume_mode=disable",
        *SAVE_NOTHING,
    ]
