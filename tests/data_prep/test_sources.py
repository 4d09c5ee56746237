"""Patterns, folders and hub names in place of a file."""

import json
import socket
import threading
from pathlib import Path

import datasets
import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from data_prep.errors import DataError
from data_prep.sources.parts import local_files, open_source
from tests.data_prep.hub_server import HubServer

CARD = """---
configs:
- config_name: main
  data_files:
  - {split: train, path: main/train-*}
  - {split: test, path: main/test-*}
- config_name: hard
  data_files:
  - {split: train, path: hard/a.parquet}
  - {split: extra, path: [hard/b.parquet]}
---
"""
WITH_SUBSETS = [
    *("main/train-00000-of-00002.parquet", "main/train-00001-of-00002.parquet"),
    *("main/test-00000-of-00001.parquet", "hard/a.parquet", "hard/b.parquet"),
]


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """Work in an empty folder, with the stand-in as the hub. No other host can be looked up."""
    server, look_up = HubServer(tmp_path / "hub"), socket.getaddrinfo
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def only_loopback(host, *arguments, **keywords):
        if host != "127.0.0.1":
            pytest.fail(f"{host} was asked for")
        return look_up(host, *arguments, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    # Both libraries read their environment variables once, on import.
    for name, value in {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache/hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    for name, value in {
        "HF_ENDPOINT": server.url,
        "HF_DATASETS_CACHE": tmp_path / "cache/datasets",
        "DOWNLOADED_DATASETS_PATH": tmp_path / "cache/downloads",
        "HF_HUB_OFFLINE": False,
        # These two would ask other hosts than the endpoint.
        "HF_UPDATE_DOWNLOAD_COUNTS": False,
        "USE_PARQUET_EXPORT": False,
    }.items():
        monkeypatch.setattr(datasets.config, name, value)
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    yield server
    server.shutdown()
    server.server_close()


def lay_out(folder, names, card=None):
    """Each file has one row, whose prompt is the file's name."""
    for name in names:
        file, row = Path(folder, name), {"prompt": name, "answer": "007"}
        file.parent.mkdir(parents=True, exist_ok=True)
        if file.suffix == ".parquet":
            pq.write_table(pa.Table.from_pylist([row]), file)
        else:
            file.write_text(f"prompt,answer\n{name},007\n" if file.suffix == ".csv" else json.dumps(row))
    if card:
        Path(folder, "README.md").write_text(card)


def prompts(entry, use="training"):
    rows = [record.fields for _, record in open_source(entry, use).records(["prompt"])]
    assert {row["answer"] for row in rows} == {"007"}
    return [row["prompt"] for row in rows]


def test_a_pattern_gives_its_files_in_order_and_a_file_of_that_name_wins():
    lay_out("rows", ["b.csv", "a.csv", "deep/c.csv", "a.jsonl", "[a].jsonl"])
    assert prompts("rows/*.csv") == ["a.csv", "b.csv"]
    assert prompts("rows/**/*.csv") == ["a.csv", "b.csv", "deep/c.csv"]
    assert prompts("rows/[a].jsonl") == ["[a].jsonl"]


@pytest.mark.parametrize(
    ("training", "validation", "others"),
    [
        (WITH_SUBSETS[:2], WITH_SUBSETS[2:3], []),
        (["data/train-00000-of-00001.parquet"], ["data/validation-00000-of-00001.parquet"], []),
        (["train.csv"], ["dev.csv"], ["test.csv", "notes.txt", ".cache/train.csv"]),
        (["train/1.jsonl", "train/2.jsonl"], ["test/1.jsonl"], ["dataset_infos.json"]),
    ],
)
def test_a_folder_gives_each_key_its_split(training, validation, others):
    lay_out("my [set]:1", [*training, *validation, *others])
    assert prompts("my [set]:1") == training
    assert prompts("my [set]:1/", "unseen") == validation


@pytest.mark.parametrize("on_hub", [False, True])
def test_subsets_and_splits_are_named_alike_in_a_folder_and_on_the_hub(hub, on_hub):
    lay_out(hub.root / "lab/sums" if on_hub else "lab/sums", WITH_SUBSETS, CARD)
    assert prompts("lab/sums:main") == WITH_SUBSETS[:2]
    assert prompts("lab/sums:main", "unseen") == prompts("lab/sums:main:test") == WITH_SUBSETS[2:3]
    assert prompts("lab/sums:hard:extra") == ["hard/b.parquet"]
    assert "lab/sums:hard:train" in open_source("lab/sums:hard").description
    for entry, message in {
        "lab/sums": "main.*hard.*lab/sums:",
        "lab/sums:easy:train": "easy.*main.*hard",
        "lab/sums:main:dev": "no subset or split 'dev'; its splits are train, test",
    }.items():
        with pytest.raises(DataError, match=message):
            open_source(entry)
    assert bool(hub.requests) == on_hub


def test_without_a_card_a_subfolder_is_a_subset():
    lay_out("set", ["easy/train.csv", "hard/train.csv", "hard/test.csv"])
    assert prompts("set:hard") == ["hard/train.csv"]
    lay_out("other", ["train/1.csv", "test/1.csv"])
    assert prompts("other:test") == prompts("other::test") == ["test/1.csv"]


def test_the_only_split_validates_unless_it_is_trained_on():
    lay_out("shards", ["0.parquet", "1.parquet"])
    assert prompts("shards") == prompts("shards", "validation") == prompts("shards:train", "unseen")
    with pytest.raises(DataError, match=r"no split for validation.*data\.val_fraction"):
        open_source("shards", "unseen")


def test_a_folder_from_save_to_disk():
    rows = datasets.Dataset.from_list([{"prompt": name, "answer": "007"} for name in "abcd"])
    rows.save_to_disk("one", num_shards=2)
    datasets.DatasetDict(train=rows.select([3, 0]), test=rows.select([1])).save_to_disk("both")
    assert prompts("one") == prompts("one", "validation") == prompts("one/*.arrow") == list("abcd")
    assert (prompts("both"), prompts("both", "unseen")) == (["d", "a"], ["b"])
    assert prompts("both:test") == prompts("both/test") == ["b"]
    next(local_files(["one"])).unlink()
    with pytest.raises(DataError, match="one is damaged or incomplete"):
        open_source("one")


def test_cells_of_the_hub_stay_as_typed_also_from_the_cache_offline(hub, monkeypatch):
    lay_out(hub.root / "lab/sheets", ["train.csv", "test.csv"])
    assert prompts("lab/sheets:test") == ["test.csv"]
    for library in (datasets.config, huggingface_hub.constants):
        monkeypatch.setattr(library, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    assert (prompts("lab/sheets"), prompts("lab/sheets:test")) == (["train.csv"], ["test.csv"])
    assert not hub.requests
    Path(open_source("lab/sheets").files[0]).unlink()
    with pytest.raises(DataError, match=r"lab/sheets:train.*hf download"):
        open_source("lab/sheets")


def test_sheets_on_the_hub_may_be_in_subsets(hub):
    lay_out(
        hub.root / "lab/sheets",
        ["main/train-1.csv", "main/test-1.csv"],
        CARD.partition("- config_name: hard")[0] + "---\n",
    )
    assert prompts("lab/sheets") == prompts("lab/sheets:main") == ["main/train-1.csv"]


def test_an_unknown_name_is_said_to_be_neither_here_nor_on_the_hub():
    said = []
    with pytest.raises(DataError, match=r"no file or folder lab/none in .*here, and the hub gives no data"):
        open_source("lab/none", say=said.append)
    assert "lab/none is not a path" in said[0]


@pytest.mark.parametrize(
    "entry",
    [
        "rows",
        "data/gsm8k",
        "mine/trian",
        "mien/sums",
        "mien/train.csv",
        "a/b/c",
        "./a/b",
        "/a/b",
        "~/none-such",
        "mine/x:test",
    ],
)
def test_a_mistyped_path_is_not_looked_up(hub, entry):
    lay_out("mine", ["train.csv", "sums/train.csv"])
    with pytest.raises(DataError, match=r"does not exist\. Check the path; the current folder is"):
        open_source(entry)
    assert not hub.requests


REFUSED = {
    "matches no file": ("set/*.tsv", ["a.csv"], None),
    "but only folders": ("se*", ["a.csv"], None),
    "is one file, so it has no subset": ("set/a.csv:train", ["a.csv"], None),
    "is a folder without parquet": ("set", ["notes.txt"], None),
    "no split for training; its splits are test": ("set", ["test.csv"], None),
    r"has \.csv and \.parquet files": ("set", ["train.csv", "train.parquet"], None),
    "only 1 of the 2 shards": ("set:main", WITH_SUBSETS[1:], CARD),
    "set:main:train has no data files": ("set:main", WITH_SUBSETS[2:], CARD),
    r"set/hard/a\.parquet does not exist": ("set:hard", WITH_SUBSETS[4:], CARD),
    "list of subsets at the top": ("set", ["a.csv"], "---\nconfigs: [3]\n---\n"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_doubtful_folder_is_refused(message):
    entry, names, card = REFUSED[message]
    lay_out("set", names, card)
    with pytest.raises(DataError, match=message):
        prompts(entry)


def test_a_card_cannot_have_anything_fetched(hub):
    card = f"---\nconfigs:\n- config_name: default\n  data_files: {hub.url}/a.csv\n---\n"
    lay_out("set", ["a.csv"], card)
    with pytest.raises(DataError, match="is a URL"):
        open_source("set")
    assert not hub.requests


@pytest.mark.parametrize("entry", [".:train[:100]", "./sums:main:train[90%:]"])
def test_a_slice_of_a_split_is_refused_with_the_keys_for_it(entry):
    with pytest.raises(DataError, match=r"slices a split.*data\.train_max_samples"):
        open_source(entry)
