import json

import pytest

from data_prep import json_output
from data_prep.errors import DataError
from data_prep.json_output import generate_records
from data_prep.schema import parse_row


def prompts(split, rows, seed):
    return [record.fields["prompt"][0]["content"] for record in generate_records(split, rows, seed)]


def test_the_prompt_names_the_keys_and_holds_the_values():
    for row in map(parse_row, generate_records("train", 300)):
        text, answer = row.prompt[0]["content"], json.loads(row.ground_truth)
        assert row.data_source == "json_output"
        assert "JSON object" in text
        assert len(answer) == 3
        assert "the {}, {} and {}.".format(*answer) in text
        assert all(str(value) in text for value in answer.values())


def test_no_prompt_repeats_within_or_across_splits():
    train, test = prompts("train", 10_000, seed=1), prompts("test", 5000, seed=2)
    assert len({*train, *test}) == 15_000


def test_the_seed_decides_the_rows():
    assert prompts("train", 5, seed=1) == prompts("train", 5, seed=1) != prompts("train", 5, seed=2)


def test_more_rows_than_exist_is_an_error():
    with pytest.raises(DataError, match="different test rows, not 1,000,000,000"):
        list(generate_records("test", 10**9))


def test_the_command_writes_the_generated_rows(prepare):
    assert prepare(json_output, None, "--rows", 20, "--seed", 3) == {
        "train": [record.fields for record in generate_records("train", 18, 3)],
        "test": [record.fields for record in generate_records("test", 2, 3)],
    }
    assert list(prepare(json_output, None, "--rows", 1, "--test_fraction", 0)) == ["train"]
    with pytest.raises(SystemExit, match="Ask for 2 or more"):
        prepare(json_output, None, "--rows", 1)
