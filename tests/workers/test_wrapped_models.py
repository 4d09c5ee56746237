"""Models with towers round a language model train on text, and leave as they came."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.runs import chat_row, write_rows
from tests.tiny import CHAT_TEMPLATE, save_tiny_model, tiny_tokenizer
from tests.tiny_vision import picture, save_tiny_vision_model
from tests.tiny_wrapped import WRAPPED_FAMILIES, save_tiny_wrapped_model
from trainer.export import main as export
from workers.model.files.layout import layout_of
from workers.model.files.loading import load_tokenizer
from workers.model.files.mapping import load_for_training, named_weights, saved_buffers
from workers.model.files.state import as_in_a_file, blank_model, fingerprint
from workers.model.layers.experts import expert_modules
from workers.training.export import export_model

CPU = torch.device("cpu")


def tensors(folder):
    return load_file(Path(folder, "model.safetensors"))


def is_trained(name):
    return "language_model." in name or name == "lm_head.weight"


def assert_whole(folder, source):
    """The same names, the language model changed, and all else bit for bit."""
    ours, published = tensors(folder), tensors(source)
    assert ours.keys() == published.keys()
    changed = [name for name in ours if not torch.equal(ours[name], published[name])]
    assert changed and all(map(is_trained, changed))
    assert Path(folder, "preprocessor_config.json").read_text() == '{"do_resize": false}'


@pytest.mark.parametrize("family", WRAPPED_FAMILIES)
def test_a_wrapped_model_is_written_as_it_was_published(tmp_path, family):
    source = save_tiny_wrapped_model(tmp_path / "source", family)
    published = {name: tensor.clone() for name, tensor in tensors(source).items()}
    model = load_for_training(source, torch.float32, CPU, False)
    assert {
        "language_model" in n or "lm_head" in n for n, w in model.named_parameters() if w.requires_grad
    } == {True}
    shutil.rmtree(source)
    export_model(model, tmp_path / "out", torch.float32)
    torch.testing.assert_close(tensors(tmp_path / "out"), published, rtol=0, atol=0)
    assert (tmp_path / "out/preprocessor_config.json").exists()


def test_experts_that_were_published_transposed_are_written_so(tmp_path):
    source = Path(save_tiny_vision_model(tmp_path / "source", "qwen3_vl_moe"))
    published = {n: t.mT.contiguous() if ".experts." in n else t.clone() for n, t in tensors(source).items()}
    save_file(published, source / "model.safetensors", {"format": "pt"})
    export_model(load_for_training(str(source), torch.float32, CPU, False), tmp_path / "out", torch.float32)
    torch.testing.assert_close(tensors(tmp_path / "out"), published, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_5", "algorithm.adv_estimator=gae"),
        ("gemma3", "A.use_kl_loss=true"),
        ("mistral3", "M.lora_rank=2"),
    ],
)
def test_a_run_saves_and_exports_the_whole_model_with_its_towers_unchanged(train, tmp_path, family, settings):
    source = save_tiny_wrapped_model(tmp_path / "source", family)
    run = train(f"M.path={source}", settings, "A.optim.weight_decay=0.5", "trainer.save_freq=2")
    assert_whole(run.folder / "final_model", source)
    assert export([str(run.folder / "global_step_2"), str(tmp_path / "out")]) == 0
    assert_whole(tmp_path / "out", source)
    torch.testing.assert_close(tensors(tmp_path / "out"), tensors(run.folder / "final_model"), rtol=0, atol=0)
    index = (run.folder / "global_step_2/actor/.metadata").read_bytes()
    assert b"optimizer.model.language_model" in index and b"optimizer.model.vis" not in index


@pytest.mark.parametrize("targets", ["all-linear", "[q_proj,v_proj]"])
def test_an_unused_tower_gets_no_adapter_although_its_layers_have_the_targets_names(train, tmp_path, targets):
    source = save_tiny_wrapped_model(tmp_path / "source", "gemma3")
    run = train(
        f"M.path={source}", "M.lora_rank=2", f"M.target_modules={targets}", "trainer.total_training_steps=1"
    )
    adapter = load_file(run.folder / "final_model/lora_adapter/adapter_model.safetensors")
    assert adapter and all(map(is_trained, adapter))


def test_a_row_with_an_image_is_refused_for_a_model_that_gets_only_text(train, tmp_path):
    source = save_tiny_wrapped_model(tmp_path / "source", "mistral3")
    (tmp_path / "a.png").write_bytes(picture())
    rows = [chat_row(index, "<image>What?", images=[str(tmp_path / "a.png")]) for index in range(4)]
    message = train.refused(f"M.path={source}", f"data.train_files={write_rows(tmp_path / 'r.jsonl', rows)}")
    assert "reads only text here" in message and "qwen3_vl" in message


def test_the_chat_template_of_an_older_processor_is_found(tmp_path):
    tiny_tokenizer(chat_template=None).save_pretrained(tmp_path)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": CHAT_TEMPLATE}))
    assert load_tokenizer(str(tmp_path), False).chat_template == CHAT_TEMPLATE


def test_vllm_gets_the_experts_of_gpt_oss_one_by_one(model_folder):
    model = load_for_training(model_folder("gpt_oss"), torch.float32, CPU, False)
    synced = dict(as_in_a_file(model, model.named_parameters()))
    for name, stack in model.model.layers[1].mlp.experts.named_parameters():
        parts = [synced[f"model.layers.1.mlp.experts.{number}.{name}"] for number in range(len(stack))]
        assert torch.equal(torch.stack(parts), stack) and f"model.layers.1.mlp.experts.{name}" not in synced


def test_a_mixture_with_a_router_bias_is_mapped_and_keeps_that_bias_in_float32(tmp_path):
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    source = save_tiny_model(tmp_path, "glm4_moe", **experts)
    mapped, loaded = (load_for_training(source, dtype, CPU, False) for dtype in ("auto", torch.float32))
    assert all(module.unread for module in expert_modules(mapped))
    torch.testing.assert_close(dict(named_weights(mapped)), dict(loaded.named_parameters()), rtol=0, atol=0)
    assert fingerprint(mapped) == fingerprint(loaded) and layout_of(mapped) == layout_of(loaded)
    (bias,) = saved_buffers(blank_model(mapped.config, torch.bfloat16, False)).values()
    assert bias.dtype == torch.float32
