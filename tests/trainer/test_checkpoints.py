"""Saving, resuming and exporting."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerBase

from tests.forked import forking
from tests.full_disk import files_limited_to
from tests.obvious import flat, plain_model
from tests.runs import Run, assert_same_run, chat_row, read_lines, write_rows
from tests.tiny import CHAT_TEMPLATE, EOS, FAMILIES, save_tiny_model
from tests.trainer.saved_runs import write_checkpoint
from trainer import export
from trainer.base.errors import UserError
from trainer.loop import validation
from trainer.store import checkpoints
from trainer.store.checkpoints import Best
from trainer.store.run_folder import FINAL_MODEL
from workers.placement.worker import ModelWorker

# Everything that has a state or depends on the step: shuffling, an epoch's end, the schedule, the reference.
BUSY = (
    *("trainer.total_training_steps=5", "FN.name=noisy", "A.ppo_mini_batch_size=2", "A.shuffle=true"),
    *("A.use_kl_loss=true", "A.optim.lr_warmup_steps=1", "A.optim.lr_scheduler_type=cosine"),
)
SIGNALLING = (*BUSY, "FN.name=signalling", "data.shuffle=false")


@pytest.fixture
def saved_run(shared_run, tmp_path):
    """A copy of a finished run with checkpoints at steps 1 and 2."""
    return Run(0, "", "", shutil.copytree(shared_run("trainer.save_freq=1").folder, tmp_path / "saved"))


@pytest.mark.parametrize(
    ("family", "precision"),
    [("llama-tied-biased", "fp32"), ("llama", "bf16"), ("bloom", "fp32")],
)
def test_resuming_from_any_step_repeats_the_unbroken_run(train, model_folder, tmp_path, family, precision):
    options = [*BUSY, f"M.path={model_folder(family)}", f"A.fsdp_config.dtype={precision}", "R.dtype=fp32"]
    options += ["trainer.test_freq=2"]
    unbroken, saving = train.validated(*options), train.validated(*options, "trainer.save_freq=1")
    assert_same_run(saving, unbroken)
    for step in range(1, 5):
        folder = shutil.copytree(saving.folder, tmp_path / f"from{step}")
        (folder / checkpoints.LATEST).write_text(f"{step}\n")
        resumed = train.validated(*options, "trainer.save_freq=1", folder=folder)
        assert f"Resuming after step {step}, from {folder}/global_step_{step}" in resumed.out
        assert_same_run(resumed, unbroken)
        assert checkpoints.steps_in(folder / "earlier_runs/1") == list(range(step + 1, 6))


@pytest.mark.cuda
def test_a_checkpoint_moves_between_gpu_and_cpu(train):
    options = ["trainer.save_freq=1", "A.fsdp_config.dtype=fp32", "A.optim.eps=1e-3"]
    run = train(*options, "trainer.device=cuda", "trainer.total_training_steps=1")
    train(*options, folder=run.folder)
    train(*options, "trainer.device=cuda", "trainer.total_training_steps=3", folder=run.folder)
    torch.testing.assert_close(run.weights, train(*options, "trainer.total_training_steps=3").weights)


def test_logs_continue_without_lost_or_doubled_steps(train):
    options = [*BUSY, "trainer.save_freq=2", "trainer.logger=[console,tensorboard]"]
    run = train(*options)
    expected, lines = run.results, (run.folder / "metrics.jsonl").read_text().splitlines(keepends=True)
    # Killed while logging step 2, just after its checkpoint.
    (run.folder / "metrics.jsonl").write_text(lines[0] + lines[1][:50])
    (run.folder / checkpoints.LATEST).write_text("2")
    assert train(*options, folder=run.folder).results == expected
    (run.folder / checkpoints.LATEST).write_text("2")
    assert train(*options, folder=run.folder).results == expected
    events = EventAccumulator(str(run.folder / "tensorboard")).Reload().Scalars("critic/score/mean")
    assert [event.step for event in events][-3:] == [3, 4, 5] and [e.step for e in events].count(4) == 1


@pytest.mark.stack
def test_a_run_killed_at_random_moments_ends_as_the_unbroken_one(train, tmp_path):
    options = [
        *BUSY,
        "trainer.total_training_steps=24",
        "trainer.save_freq=1",
        "trainer.max_actor_ckpt_to_keep=1",
    ]
    folder, rng = tmp_path / "killed", random.Random(0)
    command = [
        sys.executable,
        "-m",
        "trainer.main_ppo",
        *train.arguments(*options, f"trainer.default_local_dir={folder}"),
    ]
    environment = forking(os.environ, "trainer.main_ppo")
    for during_save in (True, False, True):
        before = max(checkpoints.steps_in(folder), default=0)
        with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
            while max(checkpoints.steps_in(folder), default=0) <= before + 1 or (
                during_save and not checkpoints.unfinished_in(folder)
            ):
                assert process.poll() is None
                time.sleep(0.001)
            time.sleep(0 if during_save else rng.uniform(0, 0.2))
            process.kill()
        assert checkpoints.read(checkpoints.folder_of(folder, checkpoints.steps_in(folder)[-1]))
    assert_same_run(train(*options, folder=folder), train(*options))


def test_an_incomplete_checkpoint_is_reported_and_never_resumed(train, saved_run):
    run = saved_run
    (run.folder / "global_step_2").rename(run.folder / ".global_step_2.partial")
    (run.folder / checkpoints.LATEST).unlink()
    resumed = train("trainer.save_freq=1", folder=run.folder)
    assert "Resuming after step 1" in resumed.out and "left incomplete" in resumed.out
    assert run.saved_steps == [1, 2] and not checkpoints.unfinished_in(run.folder)


def test_a_write_error_fails_the_run_and_spares_the_last_checkpoint(train, saved_run, shared_run):
    options = ["trainer.save_freq=1", "trainer.max_actor_ckpt_to_keep=1"]
    run = saved_run
    with files_limited_to(100_000):
        message = train.refused(*options, "trainer.total_training_steps=3", folder=run.folder)
    assert "Cannot write" in message and "File too large" in message
    assert run.saved_steps == [2] and not checkpoints.unfinished_in(run.folder)
    longer = [*options, "trainer.total_training_steps=3"]
    assert_same_run(train(*longer, folder=run.folder), shared_run("trainer.total_training_steps=3"))


def test_a_write_error_in_the_tokenizer_is_as_clear(train, saved_run, tmp_path, monkeypatch, capsys):
    run, save = saved_run, PreTrainedTokenizerBase.save_pretrained
    size = (run.folder / "global_step_2/actor/huggingface/tokenizer.json").stat().st_size
    monkeypatch.setattr(PreTrainedTokenizerBase, "save_pretrained", files_limited_to(size - 1)(save))
    assert "global_step_1: File too large" in train.refused("trainer.save_freq=1")
    assert f"{FINAL_MODEL}: File too large" in train.refused("trainer.save_final_model=true")
    assert export.main([str(run.folder / "global_step_2"), str(tmp_path / "out")]) != 0
    assert "out: File too large" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_job_whose_last_save_failed_is_not_finished(train, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    sweep = ["trainer.save_freq=9", "trainer.save_final_model=false", "-m", "trainer.seed=1"]
    with monkeypatch.context() as patch:
        patch.setattr(ModelWorker, "save", full_disk)
        failed = train.attempt(*sweep)
    assert failed.status == 1 and "No space left" in failed.err
    train(*sweep, folder=failed.folder)
    assert checkpoints.steps_in(failed.folder / "0") == [2]


def test_pruning_keeps_the_newest_the_best_and_any_with_a_users_file(tmp_path):
    folders = [write_checkpoint(tmp_path, step) for step in range(1, 6)]
    (folders[2] / "notes.txt").write_text("mine")
    checkpoints.prune(tmp_path, 1, Best(step=2, score=1))
    assert checkpoints.steps_in(tmp_path) == [2, 3, 5]


def test_a_new_reward_forgets_the_best_step_and_pruning_goes_on(train):
    options = ["trainer.save_freq=1", "trainer.test_freq=1", "trainer.max_actor_ckpt_to_keep=1"]
    run = train.validated(*options)
    (run.folder / "global_step_2/notes.txt").write_text("mine")
    resumed = train.validated(
        *options, *run.on_purpose, "trainer.total_training_steps=3", "FN.name=letters", folder=run.folder
    )
    assert "no longer counts as the best" in resumed.err
    assert run.saved_steps == [2, 3]


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("actor/__0_0.distcp", flip_a_bit, "__0_0.distcp has changed"),
        ("actor/.metadata", lambda file: file.unlink(), ".metadata is missing"),
        ("checkpoint.json", lambda file: file.write_text('{"format_version": 1, "pro'), "cannot be read"),
        ("checkpoint.json", lambda file: file.unlink(), "has no checkpoint.json"),
        (".", shutil.rmtree, "does not exist"),
    ],
)
def test_a_damaged_checkpoint_is_refused_with_a_remedy(train, saved_run, name, damage, words):
    weights, folder = saved_run.weights, saved_run.folder
    damage(folder / "global_step_2" / name)
    message = train.refused("trainer.save_freq=1", folder=folder)
    assert words in message and "To go on from step 1" in message
    (folder / checkpoints.LATEST).write_text("1")
    assert torch.equal(train("trainer.save_freq=1", folder=folder).weights, weights)


def test_a_newer_format_is_refused(tmp_path):
    manifest = write_checkpoint(tmp_path, 2) / "checkpoint.json"
    assert json.loads(manifest.read_text())["format_version"] == 1
    manifest.write_text('{"format_version": 2}')
    with pytest.raises(UserError, match="Upgrade Cohort"):
        checkpoints.read(manifest.parent)


def test_retention_keeps_the_newest_the_best_and_foreign_folders(train, tmp_path, monkeypatch):
    scores = iter([0.9, 0.1, 0.5, 0.4, 0.5, 0.2, 0.3, 0.1, 0.6])
    monkeypatch.setattr(
        validation, "validation_metrics", lambda *_: {"val-core/toy/acc/mean@1": next(scores)}
    )
    options = ["trainer.save_freq=3", "trainer.test_freq=1", "trainer.max_actor_ckpt_to_keep=2"]
    run = train.validated(*options, "trainer.total_training_steps=7")
    assert run.saved_steps == [2, 6, 7]
    assert [(run.folder / name).read_text() for name in (checkpoints.LATEST, checkpoints.BEST)] == ["7", "2"]
    (run.folder / "global_step_1").mkdir()
    train.validated(*options, "trainer.total_training_steps=8", folder=run.folder)
    assert run.saved_steps == [1, 7, 8]
    assert (run.folder / checkpoints.BEST).read_text() == "8"


def test_changed_settings_are_named_and_applied(train, tmp_path):
    run = train("trainer.save_freq=2", "data.shuffle=false")
    rows = write_rows(tmp_path / "other.jsonl", map(chat_row, range(30, 42)))
    changes = [
        "trainer.total_training_steps=3",
        "A.optim.lr=0",
        f"data.train_files={rows}",
        "data.shuffle=false",
    ]
    weights, resumed = run.weights, train("trainer.save_freq=2", *run.on_purpose, *changes, folder=run.folder)
    for words in (
        "total_training_steps: 2 -> 3",
        "optim.lr: 0.001 -> 0.0",
        "data.train_files",
        "a new epoch",
    ):
        assert words in resumed.err
    assert resumed.err.count("Changed since") == 3
    assert resumed.dump(3)[0]["gts"] == "30" and torch.equal(resumed.weights, weights)
    assert "past this run's last step" in train.refused(*run.on_purpose, folder=run.folder)


def test_another_model_is_refused_but_a_moved_one_is_not(
    train, saved_run, shared_run, model_folder, tmp_path
):
    run = saved_run

    def written():
        """A folder's time moves when it is locked."""
        return {path: path.is_file() and path.stat().st_mtime_ns for path in run.folder.rglob("[!.]*")}

    before = written()
    for other in (shared_run().folder / "final_model", model_folder("qwen2")):
        message = train.refused(f"M.path={other}", "trainer.total_training_steps=3", folder=run.folder)
        assert "has other weights" in message
    assert before == written()
    moved = shutil.copytree(model_folder(), tmp_path / "moved")
    assert "model.path" in train(f"M.path={moved}", "trainer.total_training_steps=3", folder=run.folder).err


def test_resume_modes(train):
    options = ["trainer.save_freq=1", "trainer.total_training_steps=3"]
    run = train(*options)
    expected = run.weights
    assert "Nothing to do" in train(*options, folder=run.folder).out

    source = ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={run.folder}/global_step_1"]
    branch = train(*options, *source)
    assert branch.series("step") == [2, 3] and torch.equal(branch.weights, expected)
    assert run.saved_steps == [1, 2, 3]
    assert "resume_from_path" in train.refused("trainer.resume_mode=resume_path")

    anew = train("trainer.resume_mode=disable", folder=run.folder)
    assert "Resuming" not in anew.out and anew.saved_steps == []
    assert checkpoints.steps_in(run.folder / "earlier_runs/1") == [1, 2, 3]


def test_validating_a_checkpoint_repeats_its_score(train):
    run = train.validated("trainer.save_freq=2", "trainer.test_freq=2", "R.dtype=bf16")
    train.validated("trainer.val_only=true", "R.dtype=bf16", folder=run.folder)
    assert run.dump(2, "validation/val_only") == run.dump(2, "validation") != run.dump(0, "validation")
    (metrics,) = read_lines(run.folder / "val_only/metrics.jsonl")
    assert (metrics["step"], metrics["val-core/toy/acc/mean@1"]) == (
        2,
        run.series("val-core/toy/acc/mean@1")[1],
    )


@pytest.mark.parametrize(("name", "frequency"), [("SIGUSR1", -1), ("SIGTERM", 10)])
def test_a_warning_signal_saves_and_the_same_command_goes_on(train, shared_run, tmp_path, name, frequency):
    options = [*SIGNALLING, f"trainer.save_freq={frequency}"]
    unbroken, handler = shared_run(*SIGNALLING), signal.getsignal(signal.Signals[name])
    (tmp_path / "signal").write_text(name)
    stopped = train.attempt(*options)
    assert (stopped.status, stopped.saved_steps, stopped.series("step")) == (75, [2], [1, 2])
    assert name in stopped.out and "Finished" not in stopped.out
    assert signal.getsignal(signal.Signals[name]) == handler
    assert_same_run(train(*options, folder=stopped.folder), unbroken)


def test_relaunching_a_sweep_continues_unfinished_jobs_and_skips_finished_ones(train, shared_run, tmp_path):
    options, unbroken = SIGNALLING, shared_run(*SIGNALLING)
    (tmp_path / "signal").write_text("SIGUSR1")
    sweep = train.attempt(*options, "-m", "trainer.seed=1,2")
    assert sweep.status == 75 and [path.name for path in sweep.folder.iterdir()] == ["seed=1"]
    again = train(*options, "-m", "trainer.seed=1,2", folder=sweep.folder)
    assert again.out.count("Resuming after step 2") == 1 and again.out.count("Finished all") == 2
    more = train(*options, "-m", "trainer.seed=1,2,3", folder=sweep.folder)
    assert more.out.count("Nothing to do") == 2 and more.out.count("Finished all") == 1
    assert_same_run(Run(0, "", "", sweep.folder / "seed=1"), unbroken)


@pytest.mark.parametrize("family", ["llama-tied-biased", "gemma2", "mixtral", "mamba"])
def test_an_export_is_the_trained_policy(train, tmp_path, family):
    folder = save_tiny_model(tmp_path / "model", **FAMILIES[family])
    # Published models often have a temperature without do_sample, which transformers will not save.
    GenerationConfig(eos_token_id=[EOS, 9], temperature=0.3).to_json_file(
        tmp_path / "model/generation_config.json"
    )
    contents = "A.checkpoint.save_contents=[model,optimizer,extra,hf_model]"
    run = train.validated(f"M.path={folder}", "trainer.save_freq=2", "trainer.test_freq=2", contents)
    assert export.main([str(run.folder / "global_step_2"), str(tmp_path / "out")]) == 0
    for saved in (tmp_path / "out", run.folder / "global_step_2/actor/huggingface"):
        model = plain_model(saved)
        assert torch.equal(flat(model.parameters()), run.weights)
        assert (model.lm_head.weight is model.get_input_embeddings().weight) == (family != "mixtral")
        assert (model.generation_config.eos_token_id, model.generation_config.temperature) == ([EOS, 9], 0.3)
        assert AutoTokenizer.from_pretrained(saved).chat_template == CHAT_TEMPLATE
    for line in run.dump(2, "validation"):
        ids = model.generate(torch.tensor([line["prompt_ids"]]), do_sample=False, max_new_tokens=8)
        assert ids[0].tolist() == line["prompt_ids"] + line["response_ids"]


def test_export_names_a_users_mistake(shared_run, tmp_path, capsys):
    run = shared_run("trainer.save_freq=1")
    checkpoint, out = str(run.folder / "global_step_2"), str(tmp_path / "out")
    for arguments, words in [
        ([str(run.folder), out], f"such as {checkpoint}"),
        (["absent", out], "does not exist"),
        ([checkpoint, str(run.folder)], "not an empty folder"),
        ([checkpoint, out, "--adapter-only"], "has no adapter"),
    ]:
        assert export.main(arguments) == 1
        assert words in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_export_runs_a_checkpoints_code_only_if_the_user_trusts_it(train, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    model = shutil.copytree(train.model, tmp_path / "model")
    (model / "own.py").write_text(
        "from transformers import LlamaForCausalLM\n\n\nclass Own(LlamaForCausalLM):\n    pass\n"
    )
    config = json.loads((model / "config.json").read_text()) | {
        "auto_map": {"AutoModelForCausalLM": "own.Own"}
    }
    (model / "config.json").write_text(json.dumps(config))
    run = train(f"M.path={model}", "M.trust_remote_code=true", "trainer.save_freq=2")
    command = [str(run.folder / "global_step_2"), str(tmp_path / "out")]
    assert export.main(command) == 1 and "give --trust-remote-code" in capsys.readouterr().err
    assert export.main([*command, "--trust-remote-code"]) == 0
    assert torch.equal(flat(plain_model(tmp_path / "out").parameters()), run.weights)
