import hashlib
import json

import pytest

from data_prep import json_output
from data_prep.errors import DataError
from data_prep.json_output import generate_records
from data_prep.json_tasks import generated
from data_prep.rows.schema import parse_row
from tests.data_prep.scoring import scores


@pytest.fixture
def few_sentences(monkeypatch):
    """Shuffling all of level 1 takes longer than the rest of a test."""
    topic = generated._Topic(
        ("{name} is {age}, in {city}.",), dict.fromkeys(("name", "age", "city"), range(6))
    )
    monkeypatch.setattr(generated, "_TOPICS", (topic,))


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


def test_the_seed_decides_the_rows(few_sentences):
    assert prompts("train", 5, seed=1) == prompts("train", 5, seed=1) != prompts("train", 5, seed=2)


def test_more_rows_than_exist_is_an_error(few_sentences):
    with pytest.raises(DataError, match="different test rows, not 1,000,000,000"):
        list(generate_records("test", 10**9))


def test_the_command_writes_the_generated_rows(prepare, few_sentences):
    assert prepare(json_output, None, "--rows", 20, "--seed", 3) == {
        "train": [record.fields for record in generate_records("train", 18, 3)],
        "test": [record.fields for record in generate_records("test", 2, 3)],
    }
    assert list(prepare(json_output, None, "--rows", 1, "--test_fraction", 0)) == ["train"]
    with pytest.raises(SystemExit, match="Ask for 2 or more"):
        prepare(json_output, None, "--rows", 1)


def test_the_rows_that_the_quickstart_is_tuned_on_stay_the_same():
    rows = [*generate_records("train", 2048), *generate_records("test", 256)]
    assert hashlib.sha256(repr(rows).encode()).hexdigest().startswith("38c0dcd56a5d0c22")


def leaves(value, key=None):
    if isinstance(value, dict):
        return [leaf for name, inner in value.items() for leaf in [(name, None), *leaves(inner, name)]]
    return (
        [leaf for inner in value for leaf in leaves(inner, key)]
        if isinstance(value, list)
        else [(key, value)]
    )


@pytest.mark.parametrize("level", [2, 3, 4])
def test_harder_levels_ask_for_what_their_reward_accepts(prepare, level):
    files = prepare(json_output, None, "--level", level, "--rows", 100)
    rows = files["train"] + files["test"]
    assert len({row["prompt"][0]["content"] for row in rows}) == 100
    for row in rows:
        sentence, request = row["prompt"][0]["content"].split("\n")
        truth = row["reward_model"]["ground_truth"]
        assert any(isinstance(value, dict) for value in json.loads(truth).values())
        for key, value in leaves(json.loads(truth)):
            assert f'"{key}"' in request
            assert isinstance(value, bool | None) or str(value) in sentence
        assert "JSON object" in request
        assert level == 2 or row["extra_info"]["schema"] in request
        assert scores(row, truth, sentence) == [1, 0]


def test_a_harder_level_that_runs_out_says_so(monkeypatch):
    for words in ("_NAMES", "_JOBS", "_CITIES"):
        monkeypatch.setattr(generated, words, ("one",))
    with pytest.raises(DataError, match="different train rows, not 151"):
        list(generate_records("train", 151, level=2))


def test_flags_of_the_other_mode_are_refused(prepare):
    with pytest.raises(SystemExit, match="--level is for generated tasks"):
        prepare(json_output, "rows.jsonl", "--level", 1)
    with pytest.raises(SystemExit, match="--answers_path needs the questions"):
        prepare(json_output, None, "--answers_path", "answers.jsonl")
