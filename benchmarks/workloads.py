"""Rows, a reward and a tiny model for benchmarks that run the trainer."""

import json
import random
from pathlib import Path
from typing import Any

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_WORDS = ("the", "a", "river", "stone", "light", "runs", "over", "under", "green", "old", "town", "and")
_REWARD = """
import zlib

def compute_score(solution_str, **_):
    return zlib.crc32(solution_str.encode()) / 2**32
"""


def random_model(folder: Path, **shape: Any) -> str:
    """A small Llama that reads one token a word of the benchmarks' prompts."""
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    words = ["</s>", *_WORDS, *(f"word{number}" for number in range(499))]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "word0"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>").save_pretrained(folder)
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    } | shape
    torch.manual_seed(0)
    config = AutoConfig.for_model("llama", vocab_size=len(words), eos_token_id=0, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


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
    ]
