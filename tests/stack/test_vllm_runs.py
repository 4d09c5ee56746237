"""Whole runs on real vLLM."""

import json
import os
import shutil
import subprocess
import sys
from importlib.resources import files

import httpx
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from data_prep import hh_rlhf
from data_prep.rows.reader import read_records
from tests.cases import ROOT, SAMPLE_DATA, needs_sample_data
from tests.local_vllm import POLAR_SHAPE, VLLM_SHAPE, save_as_polar, vllm_server
from tests.obvious import plain_model, plain_scores
from tests.runs import TWO, Run, chat_row
from tests.tiny import EOS, FAMILIES, VOCABULARY, save_tiny_model, tiny_tokenizer
from trainer import export
from workers.model.files.loading import load_tokenizer

pytestmark = pytest.mark.stack

VLLM = ["R.name=vllm", "R.enforce_eager=true"]
FAST = ["A.optim.lr=0.02", "R.temperature=0.7", "trainer.total_training_steps=3"]


def assert_engine_follows(run):
    gaps = run.series("training/rollout_probs_diff_mean")
    assert len(gaps) == run.metrics[-1]["step"] and 0 < max(gaps) < 1e-4
    assert max(run.series("training/rollout_logprobs_diff_mean")) < 1e-4


def test_two_engines_follow_a_sharded_actor_and_a_resumed_one(train, vllm_cluster, tmp_path):
    model = save_tiny_model(tmp_path / "model", tie_word_embeddings=True, **VLLM_SHAPE)
    # Some published files hold the tied head too.
    weights = load_file(file := tmp_path / "model/model.safetensors")
    save_file(
        weights | {"lm_head.weight": weights["model.embed_tokens.weight"].clone()}, file, {"format": "pt"}
    )
    options = [f"M.path={model}", *VLLM, *FAST, "trainer.save_freq=1", "trainer.test_freq=2"]
    options += ["A.fsdp_config.param_offload=true", "A.fsdp_config.optimizer_offload=true"]
    run = train.validated(*options, TWO)
    assert "vllm rollout engine" in run.out and "Warning:" not in run.err.replace("] Warning:", "").replace(
        "FutureWarning:", ""
    )
    assert "Traceback" not in run.err and "EOS token" not in run.err
    assert_engine_follows(run)
    samples = [line["response_ids"] for line in run.dump(3)]

    (run.folder / "latest_checkpointed_iteration.txt").write_text("2")
    resumed = train.validated(*options, folder=run.folder)
    assert_engine_follows(resumed)
    assert [line["response_ids"] for line in resumed.dump(3)] == samples


def test_a_tensor_parallel_engine_follows_a_lora_adapter(train, vllm_cluster, tmp_path):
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
    assert_engine_follows(run)
    assert run.series("actor/kl_loss")[-1] > 0.01


def test_vllm_on_its_own_device_prefetches_and_continues_partial_responses(train, vllm_cluster, tmp_path):
    """With POLAR's architecture on a vLLM of its own as the reward."""
    model = save_tiny_model(tmp_path / "model", eos_token_id=list(range(2, VOCABULARY, 12)), **VLLM_SHAPE)
    save_tiny_model(tmp_path / "llama", num_labels=1, **POLAR_SHAPE)
    save_as_polar(tmp_path / "llama", tmp_path / "polar")
    options = [
        f"M.path={model}",
        *VLLM,
        *FAST,
        "trainer.total_training_steps=5",
        "data.max_response_length=30",
    ]
    options += [
        "actor_rollout_ref.hybrid_engine=false",
        "R.nnodes=1",
        "R.n_gpus_per_node=1",
        "trainer.overlap_stages=true",
    ]
    options += ["R.max_staleness=2", "R.partial_rollout=true", "R.oversample_ratio=0.75"]
    options += [
        "FN.path=null",
        "reward.reward_model={enable:true,type:polar,model_path:polar,enable_resource_pool:true,nnodes:1,n_gpus_per_node:1}",
    ]
    options += [
        "RM.rollout.name=vllm",
        "reward.polar={max_length:512,max_response_length:200}",
        "reward.remote.sanity_check=false",
    ]
    run = train(*options, "trainer.save_freq=1")
    assert max(run.series("rollout/staleness/max")) == 2 and sum(run.series("rollout/carried_responses")) > 0
    assert run.series("training/rollout_probs_diff_mean")[0] < 1e-4

    # Step 4 trains on tokens of versions 1 and 2, and what it leaves in the buffer is of versions 2 and 3.
    assert export.main([str(run.folder / "global_step_3"), str(tmp_path / "version3")]) == 0
    policy, prompts = (
        plain_model(tmp_path / "version3"),
        {line["extra_info"]["index"]: line["prompt_ids"] for s in range(1, 6) for line in run.dump(s)},
    )
    draws = json.loads((run.folder / "global_step_4/buffer.json").read_text())["draws"]
    newest = [
        (d["row"], r) for d in draws for r in d["responses"] if r["policy_version"] == 3 and r["token_ids"]
    ]
    assert newest
    for row, response in newest:
        expected, _ = plain_scores(policy, prompts[row], response["token_ids"], 0.7)
        assert response["logprobs"] == pytest.approx(expected.tolist(), abs=2e-4)

    judge = AutoModelForSequenceClassification.from_pretrained(tmp_path / "llama")
    for line in run.dump(1):
        lead = chat_row(line["extra_info"]["index"])["prompt"][0]["content"] + "\n"
        ids = tiny_tokenizer().encode(
            f"{lead}{line['gts']}<|reward|>{lead}{line['output']}[UNUSED_TOKEN_130]"
        )
        assert line["score"] == pytest.approx(judge(torch.tensor([ids])).logits.item(), abs=1e-4)


def test_a_users_own_server_follows_the_actor(train, tmp_path):
    model = save_tiny_model(tmp_path / "model", eos_token_id=list(range(2, VOCABULARY, 12)), **VLLM_SHAPE)
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", model]
    command += ["--logprobs-mode", "processed_logprobs"]
    with vllm_server(command, tmp_path / "server.log", {"VLLM_SERVER_DEV_MODE": "1"}) as address:
        options = [f"M.path={model}", *FAST, f"R.server_url={address()}", "R.timeout=300"]
        run = train.validated(*options, "M.lora_rank=4", "trainer.test_freq=3")
        assert (
            "on the server at" in run.out
            and "Warning" not in run.err
            and not (run.folder / ".weights").exists()
        )
        assert_engine_follows(run)
        # The server now has the last run's weights, which the next must replace.
        flow = [
            "R.max_staleness=2",
            "R.partial_rollout=true",
            "R.oversample_ratio=0.75",
            "data.max_response_length=32",
        ]
        ahead = train(*options, *flow, "trainer.total_training_steps=4")
        assert ahead.series("training/rollout_probs_diff_mean")[0] < 1e-4
        assert (
            max(ahead.series("rollout/staleness/max")) == 2
            and sum(ahead.series("rollout/carried_responses")) > 0
        )
        flow = ["R.scheduling=continuous", "R.max_staleness=2", "data.max_response_length=32"]
        continuous = train(*options, *flow, "trainer.total_training_steps=4")
        assert continuous.series("training/rollout_probs_diff_mean")[0] < 1e-4
        assert 0 < max(continuous.series("rollout/staleness/max")) <= 2
        assert sum(continuous.series("rollout/started_responses")) == 4 * 12
        assert "holds 256 tokens" in train.refused(*options, "data.max_response_length=300")
        other = save_tiny_model(tmp_path / "other", num_hidden_layers=3, **VLLM_SHAPE)
        assert "the policy's architecture" in train.refused(*options, f"M.path={other}")
        assert httpx.get(f"http://{address()}/is_paused", trust_env=False).json() == {"is_paused": False}
        httpx.post(f"http://{address()}/pause", trust_env=False)
        assert "is paused" in train.refused(*options)
    assert "did not answer /v1/models" in train.refused(*options)


def test_a_setting_that_vllm_refuses_is_a_clear_error(train, vllm_cluster, tmp_path):
    model = save_tiny_model(tmp_path / "model", **VLLM_SHAPE)
    run = train.attempt(f"M.path={model}", *VLLM, "+R.engine_kwargs.vllm.no_such_option=1")
    assert run.status == 1 and "vLLM cannot start" in run.err and "no_such_option" in run.err


def test_a_mistral_folder_keeps_its_chat_template_beside_vllms_libraries(tmp_path):
    save_tiny_model(tmp_path, "mistral")
    shutil.copy(files("mistral_common") / "data/tekken_240718.json", tmp_path / "tekken.json")
    assert load_tokenizer(str(tmp_path), False).chat_template == tiny_tokenizer().chat_template


@needs_sample_data
def test_the_skywork_recipe_trains_with_both_models_on_vllm(vllm_cluster, tmp_path):
    """The reward model pads with the token that ends a chat, so it is read one token earlier."""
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
        "RAY_ADDRESS": vllm_cluster.get_runtime_context().gcs_address,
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
    assert_engine_follows(run)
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
