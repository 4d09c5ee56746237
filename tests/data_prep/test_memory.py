"""Rows that a Python program hands over."""

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image

from data_prep.errors import DataError
from data_prep.sources.memory import as_source
from data_prep.sources.parts import open_source

ROWS = [
    {"prompt": [{"role": "user", "content": "Agent?"}], "answer": "007", "level": 2, "tags": ["a", "b"]},
    {"prompt": [{"role": "user", "content": "None?"}], "answer": None, "level": 3, "tags": []},
]
FORMS = {
    "list": lambda: ROWS,
    "generator": lambda: (row for row in ROWS),
    "frame": lambda: pd.DataFrame(ROWS, index=[7, 9]),
    "frame from parquet": lambda: pa.Table.from_pylist(ROWS).to_pandas(),
    "table": lambda: pa.Table.from_pylist(ROWS),
    "dataset": lambda: datasets.Dataset.from_list(ROWS),
    "selection": lambda: datasets.Dataset.from_list([ROWS[1], ROWS[1], ROWS[0]]).select([2, 0]),
    "numpy format": lambda: datasets.Dataset.from_list(ROWS).with_format("numpy"),
}


def fields_of(name):
    return [record.fields for _, record in open_source(name).records()]


def read(data):
    with as_source(data, "train_data") as (name,):
        return name, fields_of(name)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_rows_under_the_same_name(form):
    name, rows = read(FORMS[form]())
    assert repr(rows) == repr(ROWS)
    assert name == read(ROWS)[0] != read(ROWS[::-1])[0]


def test_paths_stand_for_themselves(tmp_path):
    with as_source(tmp_path / "a.csv", "x") as one, as_source(["a.csv", tmp_path], "x") as several:
        assert (one, several) == ([str(tmp_path / "a.csv")], ["a.csv", str(tmp_path)])


def test_a_dataset_is_read_as_it_shows_its_rows():
    shouted = datasets.Dataset.from_list(ROWS).with_transform(lambda batch: {"n": [1] * len(batch["level"])})
    assert read(shouted)[1] == [{"n": 1}] * 2
    mixed = [{"answer": "x", "tests": [{"a": 1}, {"b": 2.0}]}, {"answer": 3, "tests": None}]
    features = datasets.Features({"answer": datasets.Json(), "tests": datasets.List(datasets.Json())})
    assert read(datasets.Dataset.from_list(mixed, features))[1] == mixed


def test_values_become_plain():
    (row,) = read([{"n": np.int64(3), "grid": np.eye(2), "images": [Image.new("RGB", (2, 2))]}])[1]
    assert repr((row["n"], row["grid"])) == "(3, [[1.0, 0.0], [0.0, 1.0]])"
    assert row["images"][0]["bytes"].startswith(b"\x89PNG")


def test_the_name_holds_only_within_the_block_and_later_changes_do_not_reach_it():
    rows = [{"prompt": "a", "tags": []}]
    with as_source(rows, "train_data") as (name,):
        with as_source(rows, "train_data"):
            rows[0]["tags"].append("late")
        assert fields_of(name) == [{"prompt": "a", "tags": []}]
    with pytest.raises(DataError, match="held in memory"):
        fields_of(name)


REFUSED = {
    "train_data has no rows": list,
    "is a dict, but must be a list of dicts": lambda: {"prompt": ["a"]},
    "train_data, row 2 is 3, but a row must be a dict": lambda: [{}, 3],
    "row 1: check holds a function": lambda: [{"check": lambda: 0}],
    "two columns named 'a'": lambda: pd.DataFrame([[1, 2]], columns=["a", "a"]),
    "has the splits train": lambda: datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)),
    "may have no end": lambda: datasets.Dataset.from_list(ROWS).to_iterable_dataset(),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_not_rows_is_refused(message):
    with pytest.raises(DataError, match=message):
        read(REFUSED[message]())
