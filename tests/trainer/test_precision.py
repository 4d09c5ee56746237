"""What a run in bfloat16 learns reaches its rollout engine, its checkpoints and its exports."""

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from tests.evaluations import Evaluator
from tests.obvious import flat, plain_model
from tests.tiny import save_tiny_model
from trainer import export
from workers.rollout.torch_engine.engine import TorchEngine

ONE_STEP = ["trainer.total_training_steps=1", "trainer.save_freq=1", "A.optim.weight_decay=0"]
BFLOAT16, BFLOAT16_ENGINE = "A.fsdp_config.dtype=bfloat16", "R.dtype=bfloat16"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Stored in bfloat16, with weights of the usual size, and enough of them for a mean."""
    folder = tmp_path_factory.mktemp("bfloat16")
    save_tiny_model(folder, hidden_size=256, intermediate_size=512, head_dim=64, initializer_range=0.02)
    plain_model(folder, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


@pytest.fixture
def sampled_with(monkeypatch):
    """The engine's weights in its latest rollout."""
    weights, submit = {}, TorchEngine.submit

    def watched(engine, *arguments):
        weights.update({name: weight.clone() for name, weight in engine._policy.model.named_parameters()})
        return submit(engine, *arguments)

    monkeypatch.setattr(TorchEngine, "submit", watched)
    return weights


def read(folder, dtype=torch.bfloat16):
    return flat(plain_model(folder, dtype=dtype).parameters())


def exported(source, folder, *flags):
    assert export.main([str(source), str(folder), *flags]) == 0
    return folder


def share_kept(change, update):
    return (change @ update / update.square().sum()).item()


@pytest.mark.parametrize("precision", [BFLOAT16, BFLOAT16_ENGINE])
def test_one_step_moves_the_exported_weights_by_the_rate(train, model, tmp_path, precision):
    run = train(f"M.path={model}", *ONE_STEP, "A.optim.lr=1e-6", "A.optim.eps=1e-12", precision)
    start, checkpoint = read(model), run.folder / "global_step_1"
    update = read(exported(checkpoint, tmp_path / "masters", "--dtype", "float32"), torch.float32) - start
    # The embeddings of tokens that did not occur have no gradient.
    has_gradient = update != 0
    assert has_gradient.float().mean() > 0.9
    assert update[has_gradient].abs().median().item() == pytest.approx(1e-6, rel=0.01)
    for folder in (run.folder / "final_model", exported(checkpoint, tmp_path / "export")):
        moved = ((read(folder) - start) * update.sign())[has_gradient]
        assert moved.mean().item() == pytest.approx(1e-6, rel=0.05)


def test_an_evaluation_in_bfloat16_keeps_a_float32_checkpoints_update(train, model, sampled_with, capsys):
    run = train(f"M.path={model}", *ONE_STEP, "A.optim.lr=1e-6")
    Evaluator(train, capsys)(f"M.path={run.folder}/global_step_1", BFLOAT16)
    start = read(model)
    update = read(run.folder / "final_model", torch.float32) - start
    assert 0.85 < share_kept(flat(sampled_with.values()) - start, update) < 1.15


@pytest.mark.parametrize("precision", [BFLOAT16, BFLOAT16_ENGINE, "A.fsdp_config.dtype=float32"])
def test_a_merged_adapter_keeps_a_small_update_in_bfloat16(train, model, tmp_path, precision):
    run = train(
        f"M.path={model}", *ONE_STEP, "M.lora_rank=8", "M.lora_alpha=16", "A.optim.lr=1e-5", precision
    )
    start, checkpoint, final = read(model), run.folder / "global_step_1", run.folder / "final_model"
    by_peft = PeftModel.from_pretrained(plain_model(model), final / "lora_adapter").merge_and_unload()
    update = flat(by_peft.parameters()) - start
    assert share_kept((start + update).bfloat16().float() - start, update) < 0.4
    flags = ["--dtype", "bfloat16"] if "float32" in precision else []
    folders = [exported(checkpoint, tmp_path / "export", *flags)]
    folders.append(exported(final, tmp_path / "converted", *flags) if flags else final)
    for folder in folders:
        assert 0.85 < share_kept(read(folder) - start, update) < 1.15


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ([BFLOAT16], torch.bfloat16),
        ([BFLOAT16_ENGINE], torch.bfloat16),
        (["A.fsdp_config.dtype=fp16", "A.ppo_epochs=8"], torch.float16),
        ([BFLOAT16, "R.dtype=float32"], torch.float32),
        ([BFLOAT16, "M.lora_rank=4"], torch.bfloat16),
        ([BFLOAT16_ENGINE, "M.lora_rank=4"], torch.bfloat16),
    ],
)
def test_every_export_is_the_validated_policy(train, model_folder, tmp_path, sampled_with, options, dtype):
    model = model_folder("llama-tied-biased")
    run = train.validated(f"M.path={model}", *ONE_STEP, "trainer.test_freq=1", *options)
    assert not torch.equal(flat(sampled_with.values()), read(model, dtype))
    for folder in (run.folder / "final_model", exported(run.folder / "global_step_1", tmp_path / "export")):
        saved = plain_model(folder, dtype="auto")
        assert {weight.dtype for weight in load_file(folder / "model.safetensors").values()} == {dtype}
        assert saved.dtype == dtype and saved.lm_head.weight is saved.model.embed_tokens.weight
        torch.testing.assert_close(dict(saved.named_parameters()), sampled_with, atol=0, rtol=0)


def test_a_run_starts_from_the_model_and_resumes_exactly(train):
    options = [BFLOAT16, "algorithm.adv_estimator=gae", "A.use_kl_loss=true", "A.optim.lr=1e-5"]
    whole = train(*options)
    half = train(*options, "trainer.total_training_steps=1", "trainer.save_freq=1")
    resumed = train(*options, folder=half.folder)
    assert whole.series("actor/kl_loss")[0] == 0 < whole.series("actor/kl_loss")[1]
    assert resumed.results == whole.results and torch.equal(resumed.weights, whole.weights)


def test_a_run_that_resumes_in_float32_gets_no_offsets(train, model):
    options = [f"M.path={model}", "trainer.save_freq=1", "A.optim.lr=0"]
    half = train(*options, BFLOAT16, "trainer.total_training_steps=1")
    assert torch.equal(train(*options, folder=half.folder).weights, read(model))


def test_flags_that_an_export_would_ignore_are_refused(train, tmp_path, capsys):
    run = train(*ONE_STEP, "M.lora_rank=2")
    for source, flags, words in [
        ("final_model", [], "needs no export"),
        ("final_model", ["--dtype", "bfloat16", "--adapter-only"], "--dtype alone"),
        ("global_step_1", ["--dtype", "bfloat16", "--adapter-only"], "Leave out --dtype"),
    ]:
        assert export.main([str(run.folder / source), str(tmp_path / "out"), *flags]) == 1
        assert words in capsys.readouterr().err and not (tmp_path / "out").exists()
