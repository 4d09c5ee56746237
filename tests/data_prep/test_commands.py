"""What the preprocessors share: sources, splits, flags and safe writing."""

import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from data_prep import gsm8k, hh_rlhf, sharegpt
from data_prep.convert import output
from data_prep.convert.sources import HubDataset
from tests.cases import ROOT


def problems(numbers):
    return [{"question": f"Say {number}.", "answer": f"#### {number}"} for number in numbers]


def answers(files):
    return {
        split: [int(row["reward_model"]["ground_truth"]) for row in rows] for split, rows in files.items()
    }


def snapshot(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture
def split_source(write_jsonl):
    write_jsonl(problems(range(10)), "raw/main/train-00000.jsonl")
    return write_jsonl(problems([9, 10, 11]), "raw/main/test-00000.jsonl").parent.parent


def test_the_split_has_the_asked_size_and_ignores_input_order(prepare, write_jsonl):
    forward = answers(prepare(gsm8k, write_jsonl(problems(range(100)))))
    backward = answers(prepare(gsm8k, write_jsonl(problems(reversed(range(100))))))
    assert len(forward["test"]) == 10
    assert forward["test"] == backward["test"][::-1]
    assert sorted(forward["train"] + forward["test"]) == list(range(100))


@pytest.mark.parametrize("fraction", [0.001, 0.999])
def test_two_conversations_fill_both_files(prepare, write_jsonl, fraction):
    files = answers(prepare(gsm8k, write_jsonl(problems([1, 1, 2, 2])), "--test_fraction", fraction))
    assert sorted(files.values()) == [[1, 1], [2, 2]]


def test_copies_of_one_conversation_cannot_be_split(prepare, write_jsonl):
    copies = [
        {"question": text, "answer": "#### 1"} for text in ("Caf\u00e9 bill?", " Cafe\u0301\u00a0bill?")
    ]
    with pytest.raises(SystemExit, match="--test_fraction 0"):
        prepare(gsm8k, write_jsonl(copies))


def test_a_folder_keeps_its_split_without_the_overlap(prepare, split_source, write_jsonl, capsys):
    write_jsonl([{"other": 1}], "raw/main/notes.jsonl")
    write_jsonl(problems([99]), "raw/socratic/train.jsonl")
    assert answers(prepare(gsm8k, split_source)) == {"train": list(range(9)), "test": [9, 10, 11]}
    report = capsys.readouterr().out
    assert "also in test: 1" in report
    assert f"Not reading {split_source}/main/notes.jsonl" in report


def test_validation_files_stand_in_for_test_files(prepare, write_jsonl):
    write_jsonl(problems([1]), "raw/set_train.jsonl")
    source = write_jsonl(problems([2]), "raw/set_val.jsonl").parent
    assert answers(prepare(gsm8k, source)) == {"train": [1], "test": [2]}


def test_a_fraction_splits_only_the_train_files(prepare, split_source):
    files = answers(prepare(gsm8k, split_source, "--test_fraction", 0.2))
    assert len(files["test"]) == 2
    assert sorted(files["train"] + files["test"]) == list(range(10))


def test_no_test_file_outlives_its_train_file(prepare, split_source):
    assert "test" in prepare(gsm8k, split_source)
    assert answers(prepare(gsm8k, split_source, "--test_fraction", 0)) == {"train": list(range(10))}


def test_a_failure_keeps_the_earlier_output(prepare, write_jsonl, tmp_path, monkeypatch):
    monkeypatch.setattr(output, "_ROW_GROUP_BYTES", 1)
    assert len(prepare(gsm8k, write_jsonl(problems(range(10))))["train"]) == 9
    before = snapshot(tmp_path / "out")
    with pytest.raises(SystemExit, match="line 4: answer is 5"):
        prepare(
            gsm8k, write_jsonl([*problems(range(3)), {"question": "?", "answer": 5}]), "--test_fraction", 0
        )
    assert snapshot(tmp_path / "out") == before


def test_a_failed_rename_keeps_the_earlier_output(prepare, split_source, tmp_path, monkeypatch):
    prepare(gsm8k, split_source)
    before, replace = snapshot(tmp_path / "out"), Path.replace

    def refuse_train(path, target):
        if target.name == "train.parquet":
            raise PermissionError(13, "Permission denied")
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", refuse_train)
    with pytest.raises(SystemExit, match=r"Cannot write to .*Permission denied"):
        prepare(gsm8k, split_source, "--test_fraction", 0.5)
    assert snapshot(tmp_path / "out") == before


def test_output_inside_the_source_folder_is_not_read_back(prepare, write_jsonl):
    source = write_jsonl(problems(range(10))).parent
    assert prepare(gsm8k, source) == prepare(gsm8k, source)


def test_input_is_never_overwritten(prepare, tmp_path):
    (tmp_path / "out").mkdir()
    pq.write_table(pa.Table.from_pylist(problems(range(5))), tmp_path / "out" / "train.parquet")
    with pytest.raises(SystemExit, match="would replace the input"):
        prepare(gsm8k, tmp_path / "out")


def test_nothing_usable_is_an_error_with_the_reasons(prepare, write_jsonl):
    with pytest.raises(SystemExit, match=r"No usable rows.*empty question: 1"):
        prepare(gsm8k, write_jsonl([{"question": "", "answer": ""}]))


def test_verl_flags_and_default_folders(write_jsonl, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    source = write_jsonl([{**problems([1])[0], "chosen": "Human: Hi.\n\nAssistant: Hello."}])
    flags = ["--local_dataset_path", str(source), "--test_fraction", "0"]
    gsm8k.main(flags)
    hh_rlhf.main(flags)
    gsm8k.main([*flags, "--local_dir", "~/old", "--local_save_dir", "~/new"])
    written = {str(file.parent.relative_to(tmp_path)) for file in tmp_path.rglob("train.parquet")}
    assert written == {"data/gsm8k", "data/full_hh_rlhf/rl", "old"}
    with pytest.raises(SystemExit, match="--hdfs_dir is not supported"):
        gsm8k.main([*flags, "--hdfs_dir", "somewhere"])
    with pytest.raises(SystemExit, match="Pass --local_save_dir"):
        sharegpt.main(flags)


@pytest.mark.parametrize("fraction", ["1", "-0.1", "nan", "10%"])
def test_a_bad_fraction_is_refused(prepare, split_source, capsys, fraction):
    with pytest.raises(SystemExit):
        prepare(gsm8k, split_source, "--test_fraction", fraction)
    assert "from 0 to below 1" in capsys.readouterr().err


def test_without_a_path_the_set_is_loaded_through_datasets(prepare, split_source, tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(gsm8k, "_HUB_DATASET", HubDataset(str(split_source / "main")))
    assert answers(prepare(gsm8k, None)) == {"train": list(range(9)), "test": [9, 10, 11]}

    (tmp_path / "empty").mkdir()
    monkeypatch.setattr(gsm8k, "_HUB_DATASET", HubDataset(str(tmp_path / "empty")))
    with pytest.raises(SystemExit, match=r"Cannot load .*--local_dataset_path"):
        prepare(gsm8k, None)


def test_a_mistake_gives_one_line_and_a_failing_status(write_jsonl, tmp_path):
    flags = ["--local_dataset_path", write_jsonl([{"\x1b[2J": 1}]), "--local_save_dir", tmp_path / "out"]
    result = subprocess.run(
        [sys.executable, "-m", "data_prep.sharegpt", *flags], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 1
    assert result.stderr.startswith("error: ")
    assert result.stderr.removesuffix("\n").isprintable()
