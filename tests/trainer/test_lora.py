"""LoRA against plain PEFT."""

import json
import shutil

import pytest
import torch
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from torch.distributed.checkpoint import FileSystemReader

from tests.obvious import flat, plain_model, plain_scores, relative_error
from tests.runs import STEADY, TWO, assert_close_runs
from tests.tiny import save_tiny_model
from trainer import export
from trainer.store import checkpoints
from workers.placement.worker import ModelWorker

LORA = ["M.lora_rank=4", "M.lora_alpha=8", "A.optim.lr=0.01"]
IDS = torch.arange(5, 30)[None]


def with_adapter(model, adapter, **options):
    return PeftModel.from_pretrained(plain_model(model), adapter, **options)


def adapter_weights(model):
    return [weight for name, weight in model.named_parameters() if "lora_" in name]


def save_adapter(folder, model, config=None):
    ranks = {"rank_pattern": {"v_proj": 2}, "use_rslora": True, "lora_dropout": 0.5}
    config = config or LoraConfig(
        r=3, lora_alpha=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False, **ranks
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        get_peft_model(plain_model(model), config).save_pretrained(folder)
    return folder


def test_a_step_from_an_adapter_equals_plain_peft(train, model_folder, tmp_path):
    start = save_adapter(tmp_path / "start", model_folder())
    run = train(
        f"M.lora_adapter_path={start}", STEADY, "trainer.total_training_steps=1", "A.optim.clip_grad=inf"
    )
    model, lines = with_adapter(model_folder(), start, is_trainable=True).eval(), run.dump(1)
    before = flat(adapter_weights(model))
    total = sum(
        -line["advantage"] * plain_scores(model, line["prompt_ids"], line["response_ids"])[0].sum()
        for line in lines
    )
    (total / sum(len(line["response_ids"]) for line in lines)).backward()
    torch.optim.AdamW(adapter_weights(model), lr=1e-3, eps=1e-3).step()
    trained = with_adapter(model_folder(), run.folder / "final_model/lora_adapter")
    assert (
        relative_error(flat(adapter_weights(trained)) - before, flat(adapter_weights(model)) - before) < 1e-3
    )


@pytest.mark.parametrize("family", ["llama-tied-biased", "gemma2", "gpt2", "bloom", "mixtral"])
def test_the_engine_and_every_export_hold_the_trained_policy(train, model_folder, tmp_path, family):
    model = model_folder(family)
    run = train(
        f"M.path={model}",
        *LORA,
        "trainer.save_freq=3",
        "trainer.total_training_steps=3",
        "R.temperature=0.7",
    )
    assert max(run.series("training/rollout_logprobs_diff_mean")) < 1e-4
    assert "a LoRA adapter of rank 4 and alpha 8" in run.out and "Warning" not in run.err

    checkpoint = run.folder / "global_step_3"
    assert all(
        ".lora_" in name
        for name in FileSystemReader(checkpoint / "actor").read_metadata().state_dict_metadata
    )
    assert export.main([str(checkpoint), str(tmp_path / "merged")]) == 0
    assert export.main([str(checkpoint), str(tmp_path / "adapter"), "--adapter-only"]) == 0
    saved = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert (saved["r"], saved["lora_alpha"], saved["base_model_name_or_path"]) == (4, 8, model)
    assert (tmp_path / "adapter/chat_template.jinja").exists() and not list(tmp_path.glob("merged/adapter*"))
    expected = with_adapter(model, tmp_path / "adapter")(IDS).logits
    assert (expected - plain_model(model)(IDS).logits).abs().max() > 0.05
    for folder in (tmp_path / "merged", run.folder / "final_model"):
        torch.testing.assert_close(plain_model(folder)(IDS).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("from_adapter", [False, True])
def test_the_reference_is_the_start_and_costs_no_model(
    train, model_folder, tmp_path, monkeypatch, from_adapter
):
    start, options = plain_model(model_folder()), LORA
    if from_adapter:
        adapter = save_adapter(tmp_path / "start", model_folder())
        start, options = with_adapter(model_folder(), adapter), [f"M.lora_adapter_path={adapter}", LORA[-1]]
    score, calls = ModelWorker.score, []

    def checked(worker, role, batch):
        outputs = score(worker, role, batch)
        if role == "reference":
            calls.append(role)
            assert list(worker.roles.models) == ["actor"]
            group = batch.groups[0]
            expected, _ = plain_scores(start, group.prompt_ids, group.responses[0].token_ids)
            torch.testing.assert_close(outputs.logprobs[: len(expected)], expected, atol=1e-4, rtol=0)
        return outputs

    monkeypatch.setattr(ModelWorker, "score", checked)
    options = [*options, "A.use_kl_loss=true", "trainer.save_freq=1"]
    run = train(*options, "trainer.total_training_steps=3", folder=train(*options).folder)
    first, *later = run.series("actor/kl_loss")
    assert len(calls) == 3 and first == 0 and min(later) > 1e-4


def test_a_resume_is_exact_and_refuses_another_adapter(train, tmp_path):
    options = [*LORA, "trainer.save_freq=1", "A.fsdp_config.dtype=bf16"]
    whole, half = train(*options, "trainer.total_training_steps=4"), train(*options)
    for change in ("M.lora_rank=2", "M.lora_alpha=4", "M.target_modules=[q_proj]", "M.lora_rank=0"):
        assert "other LoRA settings" in train.refused(
            *options, change, "trainer.total_training_steps=4", folder=half.folder
        )
    resumed = train(*options, "trainer.total_training_steps=4", folder=half.folder)
    assert resumed.results == whole.results and torch.equal(resumed.weights, whole.weights)


@pytest.mark.stack
def test_two_workers_equal_one(train, cluster, model_folder, tmp_path):
    model = model_folder("llama-tied-biased")
    start = save_adapter(tmp_path / "start", model)
    options = [f"M.path={model}", STEADY, "A.use_kl_loss=true", "trainer.save_freq=1"]
    fresh = [*options, "M.lora_rank=1", "A.fsdp_config.param_offload=true"]
    one, two = train(*fresh), train(*fresh, TWO)
    assert_close_runs(two, one, model)
    (two.folder / checkpoints.LATEST).write_text("1")
    assert_close_runs(train(*fresh, folder=two.folder), one, model)

    mixed = train(*options, f"M.lora_adapter_path={start}", "A.fsdp_config.dtype=bf16", TWO)
    assert mixed.series("actor/kl_loss")[0] == 0 < mixed.series("actor/kl_loss")[1]
    assert max(mixed.series("training/rollout_logprobs_diff_mean")) < 0.1


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("M.target_modules=[nothing]", "to a list from: down_proj, gate_proj"),
        ("M.target_modules=[q_proj,v_prj]", "v_prj matches no layer"),
        ("M.target_modules=[q_proj,lm_head]", "not on lm_head"),
        ("M.target_modules=[embed_tokens]", "not on model.embed_tokens"),
        ("M.target_modules=[mlp]", "cannot be put on [mlp]"),
        ("M.target_modules='(('", "cannot be put on (("),
        ("M.exclude_modules='.*'", "cannot be put on all-linear"),
        ("M.lora_adapter_path=./nowhere", "There is no"),
    ],
)
def test_bad_targets_are_refused_at_start(train, no_weights, setting, words):
    assert words in train.refused(*LORA, setting)


def test_adapters_that_cannot_be_continued_are_refused(train, model_folder, tmp_path):
    def refusal(name, model, config=None, *options):
        return train.refused(f"M.lora_adapter_path={save_adapter(tmp_path / name, model, config)}", *options)

    assert "uses use_dora" in refusal("dora", model_folder(), LoraConfig(use_dora=True))
    assert "Only LoRA adapters" in refusal("ia3", model_folder(), IA3Config())
    assert "lora_rank=8, but the adapter" in refusal("rank", model_folder(), None, "M.lora_rank=8")
    assert "does not fit the model" in refusal("other", model_folder("qwen3"))


def test_a_merged_export_needs_the_very_base_model(train, model_folder, tmp_path, capsys):
    model = shutil.copytree(model_folder(), tmp_path / "model")
    run = train(f"M.path={model}", *LORA, "trainer.save_freq=2")
    model.rename(tmp_path / "moved")
    save_tiny_model(tmp_path / "other", initializer_range=0.1)
    command = [str(run.folder / "global_step_2"), str(tmp_path / "out")]
    assert export.main(command) == 1 and "--base-model" in capsys.readouterr().err
    assert (
        export.main([*command, "--base-model", "other"]) == 1 and "other weights" in capsys.readouterr().err
    )
    assert export.main([*command, "--base-model", "moved"]) == 0
    torch.testing.assert_close(flat(plain_model(tmp_path / "out").parameters()), run.weights)
