"""A safety net for refactoring: record tiny runs before a change, and reproduce them after it.

    python -m tests.recorded_runs record FOLDER
    python -m tests.recorded_runs compare FOLDER [RUN...]

Rounding decides which tokens are sampled, so a recording holds only for the machine that made it.
"""

import argparse
import os
import shutil
import sys
from contextlib import chdir, redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification

from tests.local_ray import ray_environment
from tests.runs import REWARDS, chat_row, long_form, read_lines, write_rows
from tests.tiny import FAMILIES, VOCABULARY, save_tiny_model
from tests.tiny_vision import picture, save_tiny_vision_model
from trainer.main_ppo import main as train

COMMON = """data.train_files=../inputs/train.jsonl data.val_files=../inputs/val.jsonl data.cache_dir=cache
    data.train_batch_size=4 data.max_response_length=24 M.path=../inputs/llama A.ppo_mini_batch_size=2
    A.optim.lr=1e-3 A.optim.eps=1e-3 R.n=3 algorithm.adv_estimator=grpo FN.path=../inputs/rewards.py
    trainer.device=cpu trainer.total_training_steps=3 trainer.test_freq=2 trainer.save_interval_minutes=null
    trainer.rollout_data_dir=${trainer.default_local_dir}/rollouts
    trainer.validation_data_dir=${trainer.default_local_dir}/validation"""
RUNS = {
    "grpo": "A.use_kl_loss=true A.entropy_coeff=0.01 FN.name=flat_on_even_rows R.val_kwargs.n=2",
    "ppo": """algorithm.adv_estimator=gae algorithm.gamma=0.9 algorithm.lam=0.8 trainer.critic_warmup=2
        algorithm.use_kl_in_reward=true algorithm.kl_ctrl.type=adaptive A.ppo_epochs=2 A.shuffle=true
        critic.optim.eps=1e-3 RM.enable=true RM.model_path=../inputs/reward_model FN.path=null""",
    "dapo": """algorithm.filter_groups.enable=true algorithm.filter_groups.metric=acc
        FN.name=flat_on_even_rows algorithm.mask_truncated_responses=true A.clip_ratio_high=0.28
        A.ppo_micro_batch_size_per_gpu=2""",
    "partial": """R.oversample_ratio=0.75 R.partial_rollout=true R.max_staleness=2 trainer.save_freq=1
        data.max_response_length=40 algorithm.rollout_correction.rollout_is=token
        algorithm.rollout_correction.rollout_is_batch_normalize=true""",
    "lora": """M.lora_rank=4 A.use_kl_loss=true A.policy_loss.loss_mode=gspo algorithm.adv_estimator=remax
        M.path=../inputs/qwen3_moe A.loss_agg_mode=seq-mean-token-mean M.target_modules=[q_proj,v_proj]""",
    "images": """M.path=../inputs/qwen2_5_vl data.train_files=../inputs/images.parquet FN.name=noisy
        M.freeze_vision_tower=true data.max_response_length=8""",
    "unpacked": """M.path=../inputs/bloom algorithm.adv_estimator=reinforce_plus_plus R.top_k=20
        algorithm.rollout_correction.bypass_mode=true data.max_response_length=8""",
    "ray": """trainer.n_gpus_per_node=2 algorithm.adv_estimator=gae critic.optim.eps=1e-3 A.use_kl_loss=true
        R.oversample_ratio=0.5 R.partial_rollout=true R.max_staleness=1""",
}


def write_inputs(folder):
    folder.mkdir(parents=True)
    (folder / "rewards.py").write_text(REWARDS)
    write_rows(folder / "train.jsonl", map(chat_row, range(16)))
    write_rows(folder / "val.jsonl", map(chat_row, range(20, 23)))
    rows = [chat_row(i, f"<image>Row {i}", images=[{"bytes": picture(seed=i)}]) for i in range(8)]
    pq.write_table(pa.Table.from_pylist(rows), folder / "images.parquet")
    # So many end tokens that responses end at varied lengths.
    save_tiny_model(folder / "llama", eos_token_id=list(range(2, VOCABULARY, 16)))
    save_tiny_model(folder / "reward_model", auto_class=AutoModelForSequenceClassification, num_labels=1)
    for family in ("qwen3_moe", "bloom"):
        save_tiny_model(folder / family, **FAMILIES[family])
    save_tiny_vision_model(folder / "qwen2_5_vl", "qwen2_5_vl")


def run(name, parent):
    """Train the run of that name in a folder beside the inputs."""
    overrides = [*COMMON.split(), *RUNS[name].split(), f"trainer.default_local_dir={name}"]
    with chdir(parent), redirect_stdout(printed := StringIO()), redirect_stderr(printed):
        status = train(list(map(long_form, overrides)))
    assert status == 0, printed.getvalue()


def leaves(value, path=""):
    """Nested dicts and lists as one flat dict, without the metrics that measure the machine."""
    if not isinstance(value, dict | list):
        return {path: value}
    measured = ("timing_s/", "perf/time", "perf/throughput", "perf/mfu", "perf/max_memory", "perf/cpu")
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {
        inner: leaf
        for key, item in items
        if not str(key).startswith(measured) and not str(key).endswith("_per_second")
        for inner, leaf in leaves(item, f"{path}/{key}").items()
    }


def assert_reproduced(actual, recorded):
    for pattern in ("metrics.jsonl", "rollouts/*.jsonl", "validation/*.jsonl"):
        ours, theirs = (
            leaves({file.name: read_lines(file) for file in folder.glob(pattern)})
            for folder in (actual, recorded)
        )
        assert theirs and ours.keys() == theirs.keys(), sorted(ours.keys() ^ theirs.keys())[:10]
        different = {
            name: (ours[name], value)
            for name, value in theirs.items()
            if ours[name] != (pytest.approx(value, rel=1e-4, abs=1e-5) if isinstance(value, float) else value)
        }
        assert not different, f"{len(different)} differ in {pattern}: {list(different.items())[:10]}"
    ours, theirs = (load_file(folder / "final_model/model.safetensors") for folder in (actual, recorded))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("folder", type=lambda typed: Path(typed).resolve())
    parser.add_argument("runs", nargs="*", default=list(RUNS), help=", ".join(RUNS))
    options = parser.parse_args()
    torch.set_num_threads(1)
    with TemporaryDirectory() as scratch:
        os.environ.update(ray_environment(Path(scratch, "home")))
        if options.action == "record":
            write_inputs(options.folder / "inputs")
            (output := options.folder / "recorded").mkdir()
        else:
            shutil.copytree(options.folder / "inputs", Path(scratch, "inputs"))
            (output := Path(scratch, "actual")).mkdir()
        for name in options.runs:
            run(name, output)
            if options.action == "compare":
                assert_reproduced(output / name, options.folder / "recorded" / name)
            print(f"{name}: {'recorded' if options.action == 'record' else 'reproduced'}", flush=True)


if __name__ == "__main__":
    sys.exit(main())
