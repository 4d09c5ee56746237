import pytest

from data_prep import gsm8k
from data_prep.rows.reader import read_records
from tests.cases import SAMPLE_DATA, needs_sample_data
from tests.data_prep.scoring import scores


def test_rows_match_verl(prepare, write_jsonl, capsys):
    raw = {"question": "What is owed?", "answer": "Add it up.\n#### -1,250"}
    source = write_jsonl(
        [{"question": "Why?", "answer": "No idea."}, {"question": "", "answer": "#### 1"}, raw]
    )
    content = 'What is owed? Let\'s think step by step and output the final answer after "####".'
    assert prepare(gsm8k, source, "--test_fraction", 0)["train"] == [
        {
            "data_source": "openai/gsm8k",
            "prompt": [{"role": "user", "content": content}],
            "ability": "math",
            "reward_model": {"style": "rule", "ground_truth": "-1250"},
            "extra_info": {"split": "train", "index": 0, **raw},
        }
    ]
    report = capsys.readouterr().out
    assert "Rows kept: 1\n" in report
    assert "in the answer: 1\n" in report
    assert "empty question: 1\n" in report


@needs_sample_data
def test_the_published_files_keep_their_split(prepare):
    files = prepare(gsm8k, SAMPLE_DATA / "gsm8k")
    assert (len(files["train"]), len(files["test"])) == (667, 200)


def test_only_truths_that_the_rule_accepts_are_written(prepare, write_jsonl):
    answers = ["#### 18.", "#### 1\n#### 2.5", "#### 12/5", "#### 1.2.3"]
    source = write_jsonl([{"question": "?", "answer": answer} for answer in answers])
    rows = prepare(gsm8k, source, "--test_fraction", 0)["train"]
    assert [scores(row, "#### 18", "#### 2.5") for row in rows] == [[1, 0], [0, 1]]


@needs_sample_data
def test_the_rule_agrees_with_the_labels_of_the_model_solutions(prepare):
    source = SAMPLE_DATA / "gsm8k" / "model_solutions.jsonl"
    rows = prepare(gsm8k, source, "--test_fraction", 0)["train"]
    for row, record in zip(rows, read_records(source), strict=True):
        attempts = [value for value in record.fields.values() if isinstance(value, dict)]
        responses = [attempt["solution"].replace("A: ", "#### ") for attempt in attempts]
        assert scores(row, *responses) == [attempt["is_correct"] for attempt in attempts]


@needs_sample_data
@pytest.mark.parametrize("name", ["gsm8k_train.jsonl", "gsm8k_val.jsonl"])
def test_xtuners_rows_score_without_converting(name):
    for record in read_records(SAMPLE_DATA / "xtuner_rl" / name):
        assert scores(record.fields, record.fields["extra_info"]["answer"]) == [1]
