import json

import pytest

from data_prep import dapo_math
from tests.cases import SAMPLE_DATA, needs_sample_data
from tests.data_prep.scoring import scores

CHAT = [{"role": "user", "content": "What is 6 times 7?"}]
ROW = {"prompt": CHAT, "label": "42"}


@pytest.fixture
def convert(prepare, write_jsonl):
    return lambda *rows: prepare(dapo_math, write_jsonl(rows), "--test_fraction", 0)["train"]


@pytest.mark.parametrize(
    "record",
    [
        ROW,
        {"prompt": json.dumps(CHAT), "reward_model": json.dumps({"ground_truth": 42}), "data_source": "mine"},
        {"problem": "What is 6 times 7?", "answer": 42.0},
        {"question": "What is 6 times 7?", "ground_truth": " 42\n"},
    ],
)
def test_every_layout_asks_for_the_line_that_the_rule_reads(convert, record):
    [row] = convert(record)
    assert row == convert(ROW)[0]
    assert row["prompt"][0]["content"].startswith(
        'What is 6 times 7?\n\nEnd your reply with a line that has "Answer: "'
    )
    assert scores(row, "Answer: 42", "Answer: 43") == [1, -1]


@pytest.mark.parametrize(
    ("prompt", "unchanged"),
    [
        ("End with Answer: $Answer.\n\n1+1?", True),
        ("1+1? Use Answer: \\boxed{}", True),
        ("1+1?\nAnswer:", False),
    ],
)
def test_a_prompt_that_asks_for_the_format_is_left_alone(convert, prompt, unchanged):
    assert (convert({"prompt": prompt, "label": 0})[0]["prompt"][0]["content"] == prompt) == unchanged


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({}, "repeats of an earlier row"),
        ({"label": None}, "no answer"),
        ({"label": "a\nb"}, "more than one line"),
    ],
)
def test_unusable_rows_are_counted(convert, capsys, change, reason):
    assert len(convert(ROW, ROW | change)) == 1
    assert f"{reason}: 1\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "?"}, "no column .*'label'"),
        (ROW | {"label": True}, "label is True"),
        (ROW | {"prompt": 3}, "prompt is 3"),
    ],
)
def test_a_broken_row_is_named(convert, record, message):
    with pytest.raises(SystemExit, match=rf"raw\.jsonl, line 2.*{message}"):
        convert(ROW, record)


@needs_sample_data
def test_published_rows_convert_and_score(prepare):
    files = prepare(dapo_math, SAMPLE_DATA / "dapo_math")
    assert (len(files["train"]), len(files["test"])) == (10, 1)
    for row in files["train"]:
        assert "Answer: " in row["prompt"][0]["content"]
        assert len(row["extra_info"]["id"]) == 36
        assert scores(row, f"Answer: {row['reward_model']['ground_truth']}") == [1]
