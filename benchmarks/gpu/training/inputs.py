"""The files that the check's training runs read, and the keys that name them."""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.gpu.training.cases import STEPS, Case

_PROMPTS, _RESPONSES = 4, 4
# Any two responses differ in it, so every group has a gradient.
_REWARD = """
import zlib

def compute_score(solution_str, **_):
    return zlib.adler32(solution_str.encode()) % 997 / 997
"""


@dataclass(frozen=True)
class _Size:
    vocabulary: int
    hidden: int
    layers: int
    head_dim: int
    longest_prompt: int
    longest_response: int
    # Large enough that one update moves the log-probs far more than rounding does.
    lr: float
    lora_lr: float


# vLLM's CPU kernels take no head below 32.
_FULL, _TINY = _Size(2048, 1024, 4, 128, 200, 128, 2e-4, 1e-2), _Size(256, 128, 2, 32, 12, 32, 3e-3, 1e-2)


def _character_tokenizer(size: int) -> Any:
    """Any ids survive decoding and encoding, and the trainer's test of a reward model's template passes."""
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    letters = ["</s>", *map(chr, range(32, 127)), *map(chr, range(0x4E00, 0x4E00 + size))][:size]
    core = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, merges=[]))
    core.decoder = decoders.Fuse()
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", chat_template=template)


def write_inputs(folder: Path, tiny: bool) -> None:
    """A random policy and reward model in bfloat16, rows of unequal lengths, and a reward function."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, logging

    logging.disable_progress_bar()
    size = _TINY if tiny else _FULL
    tokenizer = _character_tokenizer(size.vocabulary)
    torch.manual_seed(0)
    for name, kind in (("policy", AutoModelForCausalLM), ("classifier", AutoModelForSequenceClassification)):
        config = AutoConfig.for_model(
            "qwen3",
            vocab_size=size.vocabulary,
            hidden_size=size.hidden,
            intermediate_size=3 * size.hidden,
            num_hidden_layers=size.layers,
            num_attention_heads=size.hidden // size.head_dim,
            num_key_value_heads=size.hidden // size.head_dim // 2,
            head_dim=size.head_dim,
            max_position_embeddings=1024,
            # Logits then spread alike at any width.
            initializer_range=size.hidden**-0.5,
            tie_word_embeddings=name == "policy",
            num_labels=1,
            eos_token_id=0,
        )
        model = kind.from_config(config, dtype=torch.bfloat16)
        if name == "policy":
            # With so many end tokens, responses differ in length, and a partial rollout leaves some over.
            model.generation_config.eos_token_id = list(range(0, size.vocabulary, size.longest_response // 3))
        elif tiny:
            # Loading then converts it. On a CPU it would otherwise map the file, and have no memory to free.
            model.float()
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)

    rng, letters = random.Random(0), tokenizer.convert_ids_to_tokens(range(1, size.vocabulary))
    with (folder / "rows.jsonl").open("w") as rows:
        for _ in range(4 * STEPS * _PROMPTS):
            prompt = "".join(rng.choices(letters, k=rng.randint(2, size.longest_prompt)))
            print(json.dumps({"prompt": prompt}), file=rows)
    (folder / "score.py").write_text(_REWARD)


def overrides_for(case: Case, inputs: Path, device: str, tiny: bool) -> dict[str, object]:
    """GRPO with a KL loss and one update a step. What is not named has the default that users get."""
    size = _TINY if tiny else _FULL
    keys: dict[str, object] = {
        "data.train_files": inputs / "rows.jsonl",
        "data.train_batch_size": _PROMPTS,
        "data.max_prompt_length": size.longest_prompt,
        "data.max_response_length": size.longest_response,
        "actor_rollout_ref.model.path": inputs / "policy",
        "actor_rollout_ref.actor.ppo_mini_batch_size": _PROMPTS,
        "actor_rollout_ref.actor.optim.lr": size.lora_lr if case.lora else size.lr,
        "actor_rollout_ref.actor.use_kl_loss": True,
        # Several passes an update, so that gradients are summed.
        "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu": _RESPONSES,
        "actor_rollout_ref.rollout.n": _RESPONSES,
        "algorithm.adv_estimator": "grpo",
        "trainer.device": device,
        "trainer.total_training_steps": STEPS,
        "trainer.save_final_model": True,
        "trainer.save_interval_minutes": "null",
    }
    if case.reward_model:
        keys["reward.reward_model.model_path"] = inputs / "classifier"
    else:
        keys |= {"reward.custom_reward_function.path": inputs / "score.py", "reward.num_workers": 1}
    if device == "cpu":
        # As on a GPU.
        keys["actor_rollout_ref.actor.fsdp_config.dtype"] = "bfloat16"
        if case.reward_model:
            keys["reward.reward_model.rollout.dtype"] = "bfloat16"
        if case.engine == "vllm":
            keys["actor_rollout_ref.rollout.enforce_eager"] = True
    return keys | case.overrides()
