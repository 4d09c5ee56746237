"""Whole runs on real vLLM."""

import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from data_prep import hh_rlhf
from data_prep.reader import read_records
from tests.cases import ROOT, SAMPLE_DATA, needs_sample_data
from tests.local_vllm import VLLM_SHAPE
from tests.runs import TWO, Run
from tests.tiny import EOS, FAMILIES, save_tiny_model

pytestmark = pytest.mark.stack

VLLM = ["R.name=vllm", "R.enforce_eager=true"]
FAST = ["A.optim.lr=0.02", "R.temperature=0.7", "trainer.total_training_steps=3"]


def assert_sampler_follows(run):
    gaps = run.series("training/rollout_probs_diff_mean")
    assert len(gaps) == run.metrics[-1]["step"] and 0 < max(gaps) < 1e-4
    assert max(run.series("training/rollout_logprobs_diff_mean")) < 1e-4


def test_w1_w3_two_engines_follow_a_sharded_actor_and_a_resumed_one(train, cluster, tmp_path):
    model = save_tiny_model(tmp_path / "model", tie_word_embeddings=True, **VLLM_SHAPE)
    # Some published files hold the tied head too.
    weights = load_file(file := tmp_path / "model/model.safetensors")
    save_file(
        weights | {"lm_head.weight": weights["model.embed_tokens.weight"].clone()}, file, {"format": "pt"}
    )
    options = [f"M.path={model}", *VLLM, *FAST, "trainer.save_freq=1", "trainer.test_freq=2"]
    options += ["A.fsdp_config.param_offload=true", "A.fsdp_config.optimizer_offload=true"]
    run = train.validated(*options, TWO)
    assert "vllm sampler" in run.out and "Warning:" not in run.err.replace("] Warning:", "").replace(
        "FutureWarning:", ""
    )
    assert_sampler_follows(run)
    samples = [line["response_ids"] for line in run.dump(3)]

    (run.folder / "latest_checkpointed_iteration.txt").write_text("2")
    resumed = train.validated(*options, folder=run.folder)
    assert_sampler_follows(resumed)
    assert [line["response_ids"] for line in resumed.dump(3)] == samples


def test_w1_a_tensor_parallel_engine_follows_a_lora_adapter(train, cluster, tmp_path):
    model = save_tiny_model(
        tmp_path / "model",
        **FAMILIES["qwen2"] | VLLM_SHAPE | {"use_sliding_window": False, "layer_types": None},
    )
    run = train(
        f"M.path={model}",
        *VLLM,
        *FAST,
        TWO,
        "R.tensor_model_parallel_size=2",
        "M.lora_rank=4",
        "A.use_kl_loss=true",
    )
    assert "tensor parallel over 2" in run.out
    assert_sampler_follows(run)
    assert run.series("actor/kl_loss")[-1] > 0.01


def test_a_setting_that_vllm_refuses_is_a_clear_error(train, cluster, tmp_path):
    model = save_tiny_model(tmp_path / "model", **VLLM_SHAPE)
    run = train.attempt(f"M.path={model}", *VLLM, "+R.engine_kwargs.vllm.no_such_option=1")
    assert run.status == 1 and "vLLM cannot start" in run.err and "no_such_option" in run.err


@needs_sample_data
def test_the_skywork_recipe_trains_with_both_models_on_vllm(cluster, tmp_path):
    """R2 too. The reward model pads with the token that ends a chat, so it is read one token earlier."""
    place = tmp_path / "a folder, with [odd] names"
    hh_rlhf.main(
        ["--local_dataset_path", str(SAMPLE_DATA / "hh_rlhf/raw.jsonl"), "--local_save_dir", str(place)]
    )
    judge = save_tiny_model(
        place / "judge",
        auto_class=AutoModelForSequenceClassification,
        num_labels=1,
        pad_token_id=EOS,
        **VLLM_SHAPE,
    )
    sizes = """TRAIN_BATCH_SIZE=4 PPO_MINI_BATCH_SIZE=2 MAX_PROMPT_LENGTH=300 MAX_RESPONSE_LENGTH=8
        TOTAL_EPOCHS=1 NGPUS_PER_NODE=2 ROLLOUT_TP=2"""
    variables = dict(size.split("=") for size in sizes.split()) | {
        "PYTHON": sys.executable,
        "RAY_ADDRESS": cluster.get_runtime_context().gcs_address,
        "MODEL_PATH": save_tiny_model(place / "policy", "mistral", **VLLM_SHAPE),
        "REWARD_MODEL_PATH": judge,
        "TRAIN_FILE": str(place / "rl/train.parquet"),
    }
    recipe = ROOT / "recipes/run_mistral_nemo_12b_skyworkrm_fsdp.sh"
    done = subprocess.run(
        ["bash", recipe, "trainer.device=cpu", "trainer.rollout_data_dir=rollouts"],
        env=os.environ | variables,
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr
    run = Run(0, done.stdout, done.stderr, next(tmp_path.glob("checkpoints/*/*")))
    assert "vllm on the trainer's devices" in run.out
    assert_sampler_follows(run)
    assert len(run.metrics) >= 2 and min(run.series("actor/grad_norm")) > 0
    assert (run.folder / f"global_step_{len(run.metrics)}").is_dir() and list(
        run.folder.glob("wandb/offline-*")
    )

    rows = [record.fields for record in read_records(variables["TRAIN_FILE"])]
    model, tokenizer = (
        AutoModelForSequenceClassification.from_pretrained(judge),
        AutoTokenizer.from_pretrained(judge),
    )
    for line in Run(0, "", "", tmp_path).dump(1):
        reply = tokenizer.decode([token for token in line["response_ids"] if token != EOS])
        chat = [*rows[int(line["uid"].partition("-")[2])]["prompt"], {"role": "assistant", "content": reply}]
        ids = tokenizer.apply_chat_template(chat, return_dict=True)["input_ids"]
        assert line["score"] == pytest.approx(model(torch.tensor([ids])).logits.item(), abs=1e-4)
