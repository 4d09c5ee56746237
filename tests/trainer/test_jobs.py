"""No job continues or replaces another's run unless the user asks for that."""

import fcntl
import fnmatch
import shutil
from pathlib import Path

import pytest

from tests.runs import REWARDS, assert_same_run, chat_row, write_rows
from tests.tiny import save_tiny_model
from tests.trainer.saved_runs import ORIGIN, config_of, write_checkpoint
from trainer.config.keys import defaults
from trainer.main_ppo import main
from trainer.run import resume, training
from trainer.run.changes import ROWS
from trainer.store import checkpoints
from trainer.store.checkpoints import Best

SAVING = "trainer.save_freq=1"
LONGER = "trainer.total_training_steps=3"


@pytest.fixture
def folder_of(train, monkeypatch):
    """The run folder of a command line that names none. Nothing is trained."""
    configs = []
    monkeypatch.setattr(training, "train", lambda config, *_, **__: configs.append(config))

    def find(*overrides):
        assert main(train.arguments(*overrides)) == 0
        trainer = configs[-1].trainer
        assert trainer.rollout_data_dir == f"{trainer.default_local_dir}/rollouts"
        return Path(trainer.default_local_dir)

    return find


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_different_unnamed_jobs_get_different_folders(train, folder_of):
    others = ["A.optim.lr=1e-4", "FN.name=letters", "algorithm.adv_estimator=rloo", "trainer.seed=2"]
    folders = [folder_of(), *map(folder_of, others)]
    (train.folder / "rewards.py").write_text(REWARDS.replace("2**32", "2**31"))
    folders.append(folder_of())
    write_rows(train.train_file, map(chat_row, range(1, 11)))
    folders.append(folder_of())
    folders.append(
        folder_of("trainer.resume_mode=resume_path", "trainer.resume_from_path=other/global_step_1")
    )
    for scale in (0.1, 0.2):
        folders.append(folder_of(f"M.path={save_tiny_model(train.folder / 'sft', initializer_range=scale)}"))
    assert len(set(folders)) == 10 and {folder.parent for folder in folders} == {
        Path("checkpoints/verl_examples")
    }


def test_the_same_unnamed_job_finds_its_folder_wherever_and_however_long_it_runs(folder_of):
    same = [LONGER, SAVING, "A.ppo_max_token_len_per_gpu=999", "trainer.logger=[console,tensorboard]"]
    assert folder_of() == folder_of() == folder_of(*same)
    assert folder_of("+FN.reward_kwargs.api_key=sk-one-1234") == folder_of(
        "+FN.reward_kwargs.api_key=sk-two-5678"
    )


def test_sweeps_over_keys_with_one_last_word_stay_apart(folder_of):
    assert folder_of("-m", "trainer.seed=3,4") != folder_of("-m", "data.seed=3,4")


def test_an_unnamed_job_says_which_training_it_does_not_continue(train, capsys):
    (train.folder / "outage").write_text("5")
    options = ["FN.name=outage", "data.shuffle=false", f"data.val_files={train.val_file}"]
    assert main(train.arguments(*options)) == 1
    (checkpoint,) = Path("checkpoints").rglob("global_step_1")
    (train.folder / "rewards.py").write_text(REWARDS.replace('exists("outage")', 'exists("mended")'))
    assert main(train.arguments(*options)) == 0
    assert f"trainer.resume_from_path={checkpoint}" in capsys.readouterr().err
    assert main(train.arguments(*options, "trainer.val_only=true", "data.max_response_length=9")) == 0
    assert f"This validates {train.model}" in capsys.readouterr().err


def test_a_name_is_used_as_given(folder_of, monkeypatch):
    assert folder_of("trainer.experiment_name=gsm8k") == Path("checkpoints/verl_examples/gsm8k")
    monkeypatch.setenv("WANDB_NAME", "mine")
    assert folder_of().name == "mine"


def test_a_requeued_job_finds_its_folder_after_an_edit(train, folder_of, monkeypatch):
    (folder := folder_of()).mkdir(parents=True)
    (train.folder / "rewards.py").write_text(f"{REWARDS}\n# An edit.\n")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert folder_of() == folder


def test_a_second_unnamed_job_leaves_the_first_ones_weights_alone(train, capsys):
    for overrides in ([], [LONGER, "FN.name=letters"], [LONGER]):
        assert main(train.arguments(SAVING, *overrides)) == 0
    assert capsys.readouterr().out.count("Resuming after step 2") == 1
    assert [checkpoints.steps_in(f) for f in Path("checkpoints/verl_examples").iterdir()] == [[1, 2, 3]] * 2


def test_a_named_folder_is_refused_to_another_job_before_anything_moves(train, request):
    first = train(SAVING)
    before = files_of(first.folder)
    request.getfixturevalue("no_weights")

    def refusal(*overrides):
        message = train.refused(SAVING, "trainer.max_actor_ckpt_to_keep=1", *overrides, folder=first.folder)
        for remedy in ("trainer.experiment_name", "trainer.resume_mode=disable", " ".join(first.on_purpose)):
            assert remedy in message
        assert files_of(first.folder) == before
        return message

    assert "letters" in refusal(LONGER, "FN.name=letters")
    assert "grpo -> rloo" in refusal(LONGER, "algorithm.adv_estimator=rloo")
    assert "has finished, with other settings" in refusal("A.optim.lr=1e-4")
    (train.folder / "rewards.py").write_text(REWARDS.replace("2**32", "2**31"))
    assert "rewards.py was edited" in refusal(LONGER)
    (train.folder / "rewards.py").write_text(REWARDS)
    write_rows(train.train_file, [chat_row(index, reward_model={"ground_truth": "?"}) for index in range(10)])
    assert "the training prompts are others" in refusal(LONGER)


def test_a_reward_that_is_edited_during_start_up_is_not_recorded_as_the_runs(train, monkeypatch):
    def planning(*arguments, make_plan=training.make_plan):
        plan = make_plan(*arguments)
        (train.folder / "rewards.py").write_text(f"{REWARDS}\n# An edit.\n")
        return plan

    monkeypatch.setattr(training, "make_plan", planning)
    assert "was edited while the run started" in train.refused()


def test_a_sources_new_keyword_and_an_edited_module_make_another_reward(train, tmp_path):
    (tmp_path / "scale.py").write_text("SCALE = 1")
    (tmp_path / "scaled.py").write_text("from scale import SCALE\ndef compute_score(**_): return SCALE")
    function = "reward.sources.mine.custom_reward_function"
    options = ["FN.path=null", f"{function}.path=scaled.py", SAVING]
    first = train(*options, "trainer.total_training_steps=1")
    assert "reward_kwargs" in train.refused(*options, f"+{function}.reward_kwargs.k=5", folder=first.folder)
    (tmp_path / "scale.py").write_text("SCALE = -1")
    assert "its module scale.py was edited" in train.refused(*options, folder=first.folder)


def test_a_finished_run_is_known_without_its_checkpoints_and_by_its_models_files(train):
    options = [SAVING, "trainer.total_training_steps=1", f"M.path={save_tiny_model(train.folder / 'sft')}"]
    first = train(*options)
    shutil.rmtree(first.folder / "global_step_1")
    assert "Nothing to do" in train(*options, folder=first.folder).out
    assert (
        "For that run's result" in train.validated(*options, "trainer.val_only=true", folder=first.folder).err
    )
    save_tiny_model(train.folder / "sft", initializer_range=0.1)
    assert "its weight files are others" in train.refused(*options, folder=first.folder)


def test_a_run_without_checkpoints_is_kept_from_another_job_too(train):
    first = train()
    assert "resume_path" not in train.refused("FN.name=letters", folder=first.folder)
    assert "Nothing to do" in train(folder=first.folder).out


def test_files_that_only_moved_are_the_same_job(train, shared_run, tmp_path):
    first = train(SAVING)
    reward, rows = (tmp_path / "rewards.py").rename("moved.py"), Path(train.train_file).rename("moved.jsonl")
    moved = [SAVING, LONGER, f"FN.path={reward}", f"data.train_files={rows}"]
    assert_same_run(train(*moved, folder=first.folder), shared_run(LONGER))


def test_a_changed_rate_on_an_unfinished_run_is_named_and_applied(train, tmp_path):
    (tmp_path / "signal").write_text("SIGUSR1")
    options = [LONGER, "FN.name=signalling", "data.shuffle=false"]
    stopped = train.attempt(*options)
    resumed = train(*options, "A.optim.lr=1e-4", folder=stopped.folder)
    assert "optim.lr: 0.001 -> 0.0001" in resumed.err and resumed.series("actor/lr") == [1e-3, 1e-3, 1e-4]


def test_a_changed_setting_is_noticed_whatever_its_name(train):
    target, key = "+FN.reward_kwargs.target_key=", "+FN.reward_kwargs.api_key="
    first = train(SAVING, f"{target}solution", f"{key}sk-first-1234")
    assert "final_answer" in train.refused(
        SAVING, f"{target}final_answer", f"{key}sk-first-1234", folder=first.folder
    )
    renewed = train(SAVING, LONGER, f"{target}solution", f"{key}sk-second-5678", folder=first.folder)
    assert "reward_kwargs: another secret" in renewed.err
    written = b"".join(files_of(first.folder).values()) + (renewed.out + renewed.err).encode()
    assert b"sk-first" not in written and b"sk-second" not in written


@pytest.mark.parametrize(
    "change",
    [
        "R.ignore_eos=true",
        "data.apply_chat_template_kwargs.enable_thinking=false",
        "M.custom_chat_template='{{ messages[-1].content }}'",
    ],
)
def test_another_prompt_format_forgets_the_best_validation(tmp_path, change):
    place, best = f"trainer.default_local_dir={tmp_path}", Best(step=1, score=1)
    checkpoint = checkpoints.read(write_checkpoint(tmp_path, 1, config_of(place), best=best))
    assert resume.progress_to_continue(checkpoint, ORIGIN, config_of(place, "A.optim.lr=1"))[0].best == best
    progress, _, warnings = resume.progress_to_continue(checkpoint, ORIGIN, config_of(place, change))
    assert progress.best is None and "Step 1 no longer counts as the best" in warnings[-1]


def test_each_pattern_in_the_table_of_invalidations_matches_a_key():
    for section, patterns, _ in resume._INVALIDATES:
        for pattern in patterns.split():
            assert fnmatch.filter([ROWS, *defaults()], section + pattern), section + pattern


def test_two_live_runs_cannot_share_their_dumps(train, tmp_path):
    dumps = f"trainer.rollout_data_dir={tmp_path / 'dumps'}"
    train(dumps)
    assert sorted(file.name for file in (tmp_path / "dumps").iterdir()) == ["1.jsonl", "2.jsonl"]
    with (tmp_path / "dumps/.lock").open("w") as lock:
        before = files_of(tmp_path / "dumps")
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "another trainer.rollout_data_dir" in train.refused(dumps)
    assert files_of(tmp_path / "dumps") == before
