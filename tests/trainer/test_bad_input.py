"""A mistake gives a short message and a non-zero exit, before any weights load where it can be known."""

import pytest
import torch
from transformers import AutoModelForMaskedLM, LlamaConfig, MptConfig, MptForCausalLM, PaliGemmaConfig

from tests.runs import chat_row, read_lines, write_rows
from tests.tiny import save_tiny_model
from tests.trainer.planning import planner_of, refused_by
from trainer.main_ppo import main
from workers.placement.worker import ModelWorker

AT_START = [
    (["data.train_files=absent.parquet"], ["absent.parquet"]),
    (["data.val_files=absent.jsonl"], ["absent.jsonl"]),
    (["data.train_files=builtin:json"], ["builtin:json_output/train"]),
    (["data.prompt_key=question"], ["question", "data.prompt_key", "line 1"]),
    (["data.train_batch_size=16"], ["10 of 10 rows", "data.train_batch_size to 10 or less"]),
    (["data.max_prompt_length=33"], ["train.jsonl, line 6", "34 tokens", "filter_overlong_prompts=true"]),
    (["data.max_prompt_length=31", "data.filter_overlong_prompts=true"], ["3 of 10 rows, 7 dropped"]),
    (["data.max_prompt_length=45", "data.val_files=val.jsonl"], ["val.jsonl, line 1"]),
    (
        ["data.max_prompt_length=45", "data.val_files=val.jsonl", "data.filter_overlong_prompts=true"],
        ["nothing to validate on", "5 dropped"],
    ),
    (["M.path=./absent"], ["no model folder ./absent"]),
    (["M.custom_chat_template='{{ raise_exception(\"roles\") }}'"], ["line 1", "roles"]),
    (["M.custom_chat_template=chat.jinja"], ["leaves the user's message out", "not a file's path"]),
    (["A.optim.lr=true"], ["optim.lr=true"]),
    (["A.optim.betas=[0.9]"], ["betas=[0.9]", "at least 2"]),
    (["A.strategy=megatron"], ["strategy=fsdp2"]),
    (["+critic.optm.lr=1"], ["Did you mean critic.optim.lr?"]),
    (["+M.gguf_file=model.gguf"], ["Remove it"]),
    (["data=absent"], ["data/absent"]),
    (["R.n=[1"], ["override"]),
    (["FN.path=absent.py"], ["absent.py"]),
    (["FN.name=scorer"], ["no function scorer", "compute_score"]),
    (["FN.path=null"], ["data_source 'toy'", "reward.rule"]),
    (["FN.path=null", "reward.rule=json"], ["line 1", "JSON object"]),
    (["FN.path=null", "RM.enable=true"], ["reward.reward_model.model_path"]),
    (["A.ppo_mini_batch_size=8"], ["ppo_mini_batch_size=8", "set it to 4"]),
    (["A.ppo_max_token_len_per_gpu=40"], ["ppo_max_token_len_per_gpu=40", "Set it to 46 or more"]),
    (["trainer.test_freq=5"], ["data.val_files"]),
    (["trainer.validation_data_dir=d", "trainer.rollout_data_dir=./d"], ["one folder"]),
    (["trainer.default_local_dir=train.jsonl/run"], ["trainer.default_local_dir"]),
    (["R.temperature=0"], ["rollout.temperature=0", "greater than 0"]),
    (["R.n=two", "A.clip_ratio_c=1"], ["2 problems", "rollout.n=two", "clip_ratio_c=1"]),
    (["A.optim.lr=nan"], ["optim.lr=nan"]),
    (["A.optim.betas=[0.9,1.5]"], ["optim.betas=1.5"]),
    (["A.fsdp_config.dtype=float8"], ["'bfloat16'"]),
    (["A.loss_agg_mode=mean"], ["'token-mean'"]),
    (["trainer.logger=[console,clearml]"], ["clearml", "'tensorboard'"]),
    (["data.train_max_samples=0"], ["-1 for all"]),
    (["trainer.experiment_name=${nothing}"], ["trainer.experiment_name", "nothing"]),
    (["A.optim=1e-6"], ["actor.optim is a section", "optim.lr"]),
    (["algorithm.adv_estimator=gea"], ["not built in", "gae, grpo"]),
]


@pytest.mark.parametrize(("overrides", "words"), AT_START, ids=[" ".join(case[0]) for case in AT_START])
def test_refused_at_start(train, no_weights, overrides, words):
    message = train.refused(*overrides)
    assert [word for word in words if word not in message] == []
    assert not (train.folder / "run1").exists()


def test_no_arguments_says_what_is_required(train, capsys):
    assert main([]) == 1
    message = capsys.readouterr().err
    for words in ("data.train_files", "model.path", "--config-name quickstart"):
        assert words in message
    assert sorted(path.name for path in train.folder.iterdir()) == ["rewards.py", "train.jsonl", "val.jsonl"]


def test_a_missing_gpu_is_an_error(train, no_weights, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "no GPU" in train.refused("trainer.device=cuda")


def test_models_that_cannot_serve_are_refused(train, no_weights, tmp_path):
    encoder = save_tiny_model(tmp_path / "bert", "bert", auto_class=AutoModelForMaskedLM)
    assert "not a causal language model" in refused_by("prompt_check", train, f"M.path={encoder}")
    short = save_tiny_model(tmp_path / "gpt2", "gpt2", max_position_embeddings=40)
    assert "40 positions" in refused_by("prompt_check", train, f"M.path={short}")
    assert "only 100 tokens" in refused_by(
        "prompt_check", train, f"M.path={save_tiny_model(tmp_path / 'few', vocab_size=100)}"
    )
    MptForCausalLM(MptConfig(max_seq_len=40, d_model=16, n_layers=1, vocab_size=300)).save_pretrained(short)
    assert "40 positions" in refused_by("prompt_check", train, f"M.path={short}")
    LlamaConfig(quantization_config={"quant_method": "fp8"}).save_pretrained(short)
    assert "is quantised" in refused_by("prompt_check", train, f"M.path={short}")
    PaliGemmaConfig().save_pretrained(short)
    assert "text and images" in refused_by("prompt_check", train, f"M.path={short}")


def test_a_broken_config_file_is_named(train, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/bad.yaml").write_text("data:\n  a: [1\n b: 2\n")
    assert 'bad.yaml", line 2' in train.refused("--config-path", "mine", "--config-name", "bad")


@pytest.mark.parametrize("column", ["videos", "audios"])
def test_rows_with_videos_or_sound_are_refused(train, no_weights, tmp_path, column):
    rows = [chat_row(0, **{column: []}), chat_row(1, **{column: [{"video": "a.mp4", "fps": 1}]})]
    rows = write_rows(tmp_path / "seen.jsonl", rows)
    assert f"line 2: the column {column}" in refused_by("training_rows", train, f"data.train_files={rows}")


def test_rotary_positions_past_the_trained_length_are_flagged(train, tmp_path):
    planner = planner_of(train, f"M.path={save_tiny_model(tmp_path / 'm', max_position_embeddings=40)}")
    assert planner.prompt_check is None and "40 positions" in planner.warnings[0]


def test_a_broken_row_is_named(train, no_weights, tmp_path):
    rows = write_rows(tmp_path / "broken.jsonl", [chat_row(0), chat_row(1, prompt=None)])
    assert "broken.jsonl, line 2" in refused_by("training_rows", train, f"data.train_files={rows}")


def test_a_reward_that_raises_stops_the_run_and_keeps_its_steps(train, tmp_path):
    message = train.refused("FN.name=raises", "data.shuffle=false", folder=tmp_path / "run")
    assert all(words in message for words in ("raises", "train.jsonl, line 6", "KeyError", "no such thing"))
    assert [line["step"] for line in read_lines(tmp_path / "run/metrics.jsonl")] == [1]
    assert [file.name for file in (tmp_path / "run/rollouts").iterdir()] == ["1.jsonl"]


def test_a_reward_of_nan_is_no_score(train, tmp_path):
    assert "returned nan" in train.refused("FN.name=not_a_number", folder=tmp_path / "run")
    assert read_lines(tmp_path / "run/metrics.jsonl") == []


@pytest.mark.parametrize(
    ("error", "status", "words"),
    [
        (torch.OutOfMemoryError("CUDA out of memory"), 1, "ppo_max_token_len_per_gpu"),
        (OSError(28, "No space left on device"), 1, "No space left"),
        (KeyboardInterrupt(), 130, "Interrupted"),
        (ZeroDivisionError(), 1, "Traceback"),
    ],
)
def test_a_failed_save_is_no_success_and_leaves_no_half_model(train, monkeypatch, error, status, words):
    def fail(_, folder):
        folder.mkdir()
        raise error

    monkeypatch.setattr(ModelWorker, "export", fail)
    run = train.attempt("trainer.total_training_steps=1")
    assert run.status == status and words in run.err
    assert ("Traceback" in run.err) == (words == "Traceback")
    assert not list(run.folder.glob("*final_model*"))
