"""Any table as data: its other columns, and the share that is held out."""

import random
from pathlib import Path

import datasets
import pytest

from data_prep.errors import DataError
from tests.evaluations import Evaluator
from tests.runs import assert_same_run, write_rows
from tests.tiny_vision import picture
from tests.trainer.prompts.chats import ASK, says, usual_data
from tests.trainer.test_config import loaded
from tests.trainer.test_evaluation_endpoint import ChatServer
from tests.trainer.test_images import inline
from trainer import check, rescore
from trainer.base.errors import UserError
from trainer.data.holding_out import hold_out
from trainer.data.prompts import describe_truths, load_prompts
from trainer.run.jobs import automatic_name

QUESTIONS = [{"prompt": [says("user", f"Question {index}")], "answer": index} for index in range(40)]


@pytest.fixture
def rows_of(tmp_path):
    def load(rows, keeps_columns=False, **keys):
        data = usual_data().model_copy(update=keys)
        files = [write_rows(tmp_path / "rows.jsonl", rows)]
        return load_prompts(files, -1, data, 0, keeps_columns=keeps_columns), data

    return load


@pytest.fixture
def sides(rows_of):
    def split(rows, seed=0, **keys):
        whole, data = rows_of(rows, **{"val_fraction": 0.25} | keys)
        return hold_out(whole.prompts.rows, data, seed)

    return split


def answers(prompts):
    return sorted(row.ground_truth for row in prompts.prompts.data_rows())


def test_columns_are_kept_and_fingerprinted_only_for_a_reward_that_reads_them(rows_of):
    rows = [{"prompt": "a", "level": 1}, {"prompt": "b", "tests": ["x"], "images": []}]
    edited = [{"prompt": "a", "level": 2}, rows[1]]
    kept, unread = rows_of(rows, True)[0], rows_of(rows)[0]
    assert [row.columns for row in kept.prompts.data_rows()] == [
        {"level": 1, "tests": None},
        {"level": None, "tests": ["x"]},
    ]
    assert [row.columns for row in unread.prompts.data_rows()] == [{}, {}]
    assert kept.fingerprint != rows_of(edited, True)[0].fingerprint
    assert unread.fingerprint == rows_of(edited)[0].fingerprint


def test_parquet_columns_of_the_json_type_reach_the_reward_decoded(tmp_path):
    features = datasets.Features({"prompt": datasets.Value("string"), "tests": datasets.Json()})
    rows = datasets.Dataset.from_list([{"prompt": "a", "tests": {"x": [1]}}], features)
    rows.to_parquet(file := str(tmp_path / "rows.parquet"))
    result = load_prompts([file], -1, usual_data(), 0, keeps_columns=True)
    assert result.prompts[0].data_row.columns == {"tests": {"x": [1]}}


def test_plain_text_can_be_a_users_message(read):
    keys = {"system_prompt": "Be brief"}
    assert read(ASK["content"], text_as_user_message=True, **keys) == read([ASK], **keys)


def test_a_column_of_single_images_is_not_passed_over_in_silence(rows_of):
    (warning,) = rows_of([{"prompt": [ASK], "image": "cat.png"}])[0].warnings
    assert "data.image_key=image" in warning


def test_the_held_out_rows_depend_on_the_prompts_alone(sides):
    training, validation = sides(QUESTIONS)
    assert sorted(answers(training) + answers(validation)) == list(range(40))
    assert training.describe() == "30 of 40 rows, 10 held out for validation"
    assert validation.describe() == "10 of 40 rows, 30 kept for training"
    assert describe_truths(training, validation) == "answer"
    shuffled = [row | {"note": "x"} for row in random.Random(0).sample(QUESTIONS, 40)]
    assert answers(sides(shuffled, seed=5, system_prompt="Be brief")[1]) == answers(validation)
    assert set(answers(validation)) < set(answers(sides(QUESTIONS, val_fraction=0.5)[1]))


def test_the_held_out_rows_are_the_same_in_every_version(sides):
    assert answers(sides(QUESTIONS, val_fraction=0.1)[1]) == [5, 31, 32, 38]


def test_equal_prompts_stay_on_one_side(sides):
    spaced = [{"prompt": [says("user", f" Question  {index}\n")], "answer": index} for index in range(40)]
    training, validation = sides(QUESTIONS + spaced)
    assert validation.kept == 20 and not set(answers(training)) & set(answers(validation))
    with pytest.raises(UserError, match=r"val_fraction.*all have the same prompt"):
        sides([QUESTIONS[0], spaced[0]])


def test_the_same_text_with_another_image_is_another_prompt(sides):
    rows = [
        {"prompt": [says("user", "<image>?")], "images": [inline(picture(8, 8, seed))]} for seed in range(4)
    ]
    assert [side.kept for side in sides(rows)] == [3, 1]


def test_max_samples_choose_within_each_side(sides):
    whole, cut = sides(QUESTIONS), sides(QUESTIONS, train_max_samples=7, val_max_samples=3)
    assert all(set(answers(part)) < set(answers(side)) for part, side in zip(cut, whole, strict=True))
    assert cut[0].describe() == "7 of 40 rows, 10 held out for validation, 23 left out by max_samples"


@pytest.mark.parametrize("keys", [["data.val_fraction=1"], ["data.val_fraction=0.1", "data.val_files=a.csv"]])
def test_a_share_must_leave_training_rows_and_excludes_val_files(keys):
    with pytest.raises(UserError, match=r"data\.val_fraction"):
        loaded(*keys)


@pytest.mark.parametrize("entry", ["set", "set/*.csv"])
def test_an_unnamed_job_is_named_after_its_files_content_and_its_share(tmp_path, monkeypatch, entry):
    def name(*keys):
        return automatic_name(loaded(f"data.train_files={entry}", *keys).config, set(), is_requeued=False)

    monkeypatch.chdir(tmp_path)
    Path("set").mkdir()
    Path("set/train.csv").write_text("prompt\na\n")
    first = name()
    assert first == name() != name("data.val_fraction=0.5")
    Path("set/train.csv").write_text("prompt\nb\n")
    assert name() != first


def test_a_pattern_or_folder_cannot_train_on_the_validation_rows_unasked(tmp_path, monkeypatch):
    def validation(train_files, val_files):
        data = usual_data().model_copy(update={"train_files": [train_files]})
        return load_prompts([val_files], -1, data, 0, for_validation=True).describe()

    monkeypatch.chdir(tmp_path)
    Path("set").mkdir()
    for name in "ab":
        Path(f"set/{name}.csv").write_text(f"prompt\n{name}\n")
    for wide in ("set", "set/*.csv"):
        with pytest.raises(UserError, match=r"set/b\.csv is for validation"):
            validation(wide, "set/b.csv")
    with pytest.raises(DataError, match="no split for validation"):
        validation("set:train", "set")
    assert validation("set/b.csv", "set/b.csv") == "1 of 1 rows"
    assert validation("set:train", "set:train") == "2 of 2 rows in set:train (2 files)"


def test_a_sheet_with_a_held_out_share_is_checked_trained_resumed_evaluated_and_rescored(train, capsys):
    sheet = train.folder / "rows.csv"
    lines = ["My questions;", "Prompt;Answer", *(f"Question {index};00{index}" for index in range(12))]
    sheet.write_text("\r\n".join(lines), encoding="utf-8-sig")
    keys = [f"data.train_files={sheet}", "data.val_fraction=0.25", "data.text_as_user_message=true"]
    keys += ["trainer.save_freq=1", "trainer.validation_data_dir=${trainer.default_local_dir}/validation"]
    assert check.main(train.arguments(*keys)) == 0
    assert "9 of 12 rows, 3 held out for validation" in capsys.readouterr().out

    def truths(lines):
        return {line["gts"] for line in lines}

    whole = train(*keys)
    held_out, trained = truths(whole.dump(0, "validation")), truths(whole.dump(1) + whole.dump(2))
    assert (len(held_out), len(trained)) == (3, 8) and not held_out & trained
    assert held_out | trained < {f"00{index}" for index in range(12)}
    begun = train(*keys, "trainer.total_training_steps=1")
    assert_same_run(train(*keys, folder=begun.folder), whole)
    longer = ["trainer.total_training_steps=3", "data.val_fraction=0.4"]
    assert "other rows" in train.refused(*keys, *longer, folder=begun.folder)

    evaluate = Evaluator(train, capsys, *keys[:3], "data.val_files=null")
    assert truths(evaluate().dump(0, "samples")) == held_out
    with ChatServer("openai") as server:
        remote = ["M.path=null", f"eval.endpoint.url={server.address}", "eval.endpoint.model=mine"]
        assert truths(evaluate(*remote).dump(0, "samples")) == held_out
    assert rescore.main([str(whole.folder), *train.arguments(*keys)]) == 0
