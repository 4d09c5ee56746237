"""The first release held Qwen3.5 without its tower, and gave Gemma 3's tower an adapter. Those runs go on.

Commit a62685b wrote the runs in `tests/format_1_wrapped/`, from within that folder: each command of
`commands.json` with `trainer.total_training_steps=2`. Never write those files again.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.cases import ROOT
from trainer import export
from trainer.main_ppo import main
from trainer.store import checkpoints

RUNS = ["gemma3-ppo", "qwen3_5-ppo", "qwen3_5-lora", "gemma3-lora"]
WITHOUT_LEARNING = "actor_rollout_ref.actor.optim.lr=0"


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/format_1_wrapped", tmp_path / "stored"))


def train(name, *overrides):
    return main([*json.loads(Path("commands.json").read_text())[name], *overrides])


def tensors(folder):
    """By names that leave out where a wrapped model keeps its parts."""
    saved = load_file(f"{folder}/model.safetensors").items()
    return {n.replace("language_model.", "").replace("vision_model.", ""): t.clone() for n, t in saved}


def assert_whole_with(folder, trained, name):
    source = name.partition("-")[0]
    assert load_file(f"{folder}/model.safetensors").keys() == load_file(f"{source}/model.safetensors").keys()
    assert any(not torch.equal(tensor, tensors(source)[key]) for key, tensor in trained.items())
    torch.testing.assert_close(tensors(folder), tensors(source) | trained, rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_with_what_it_learnt_and_ends_as_a_whole_model(name, capsys):
    trained = tensors(f"{name}/final_model")
    assert train(name, WITHOUT_LEARNING, "trainer.total_training_steps=3") == 0
    assert "Resuming after step 2" in capsys.readouterr().out
    assert_whole_with(f"{name}/final_model", trained, name)


def test_an_adapter_has_one_fingerprint_with_and_without_the_tower():
    """A run that started from an adapter resumes only if they agree."""
    name = "qwen3_5-lora"
    assert train(name, "trainer.total_training_steps=3") == 0
    before, after = (checkpoints.read(Path(f"{name}/global_step_{step}")).origin for step in (2, 3))
    assert after.adapter == before.adapter


@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_exports_as_that_versions_final_model(name):
    moved_base = ["--base-model", name.partition("-")[0]] if "lora" in name else []
    assert export.main([f"{name}/global_step_2", "out", *moved_base]) == 0
    exported, final = tensors("out"), tensors(f"{name}/final_model")
    torch.testing.assert_close({key: exported[key] for key in final}, final, rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", RUNS[2:])
def test_its_adapter_starts_a_new_run(name):
    start = f"actor_rollout_ref.model.lora_adapter_path={name}/final_model/lora_adapter"
    new = ("trainer.default_local_dir=new", "trainer.total_training_steps=1")
    assert train(name, start, WITHOUT_LEARNING, *new) == 0
    assert_whole_with("new/final_model", tensors(f"{name}/final_model"), name)
