import json
import urllib.request

import pytest

from data_prep import json_output
from data_prep.convert import output
from data_prep.rows.reader import read_records
from tests.cases import SAMPLE_DATA, needs_sample_data
from tests.data_prep.scoring import scores

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
ANSWER = {"city": "Tromsø"}
CHAT = [{"role": "user", "content": "Where?"}]
ROW = {"prompt": "Where?", "schema": SCHEMA, "answer": ANSWER}


@pytest.fixture
def convert(prepare, write_jsonl):
    return lambda *rows, flags=(): prepare(json_output, write_jsonl(rows), "--test_fraction", 0, *flags)[
        "train"
    ]


@pytest.mark.parametrize(
    "record",
    [
        ROW,
        {"prompt": json.dumps(CHAT), "schema": json.dumps(SCHEMA, indent=2), "answer": json.dumps(ANSWER)},
        {"messages": [{"role": "Human", "content": "Where?"}], "json_schema": SCHEMA, "ground_truth": ANSWER},
        {"responses_create_params": {"input": CHAT}, "schema_str": json.dumps(SCHEMA), "answer": ANSWER},
        {"prompt": CHAT, "reward_model": {"ground_truth": ANSWER}, "extra_info": {"schema": SCHEMA}},
    ],
)
def test_every_layout_gives_the_same_row(convert, record):
    [row] = convert(record)
    request = f"Reply with one JSON object that follows this JSON Schema: {json.dumps(SCHEMA)}"
    assert row["prompt"] == [{"role": "user", "content": f"Where?\n\n{request}"}]
    assert scores(row, json.dumps(ANSWER), '{"city": "Oslo"}', '{"city": 1}') == [1, 0.4, 0.2]


def test_a_prompt_gains_only_what_it_lacks(convert):
    complete = f"Where? Use JSON:\n{json.dumps(SCHEMA, indent=2)}"
    rows = convert({**ROW, "prompt": complete}, {"prompt": "Where?", "answer": ANSWER})
    assert [row["prompt"][0]["content"] for row in rows] == [
        complete,
        "Where?\n\nReply with one JSON object.",
    ]


def test_rows_may_differ_in_what_they_have(convert, monkeypatch):
    monkeypatch.setattr(output, "_ROW_GROUP_BYTES", 1)
    rows = convert({**ROW, "answer": None}, {"id": 7, "prompt": "Who?", "answer": {"name": None}}, ROW)
    assert [row["extra_info"]["id"] for row in rows] == [None, "7", None]
    assert [scores(row, '{"city": "Oslo"}', '{"name": null}') for row in rows] == [
        [1, 0.2],
        [0.2, 1],
        [0.4, 0.2],
    ]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"prompt": " "}, "an empty prompt"),
        ({"prompt": [*CHAT, {"role": "gpt", "content": "Here."}]}, "does not end on a user turn"),
        ({"prompt": [{"role": "assistant", "tool_calls": [{}]}, *CHAT]}, "tool calls in the prompt"),
        ({"schema": "", "answer": None}, "neither a schema nor an answer"),
    ],
)
def test_unusable_rows_are_counted(convert, capsys, change, reason):
    assert len(convert(ROW, ROW | change)) == 1
    assert f"{reason}: 1\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": "Where?"}, "no column 'prompt'"),
        ({"prompt": "Where?"}, "no column 'schema' or 'answer'"),
        (ROW | {"answer": "Oslo"}, "answer is the text 'Oslo'"),
        (ROW | {"answer": [ANSWER]}, "answer is .* must be a JSON object"),
        (ROW | {"answer": {"city": float("nan")}}, "answer holds what JSON cannot"),
        (ROW | {"answer": '{"a": 1, "a": 2}'}, "answer .*more than once"),
        (ROW | {"answer": {"city": 1}}, r"answer does not follow schema: '\$.city' fails 'type'"),
        (ROW | {"schema": {"$ref": "#"}}, "references form a loop"),
        (ROW | {"schema": {"type": "dict"}}, r"schema is not a valid JSON Schema: 'dict' .*\$.type"),
    ],
)
def test_a_broken_row_is_named_and_nothing_is_written(convert, tmp_path, record, message):
    with pytest.raises(SystemExit, match=rf"raw\.jsonl, line 2.*{message}"):
        convert(ROW, record)
    assert list((tmp_path / "out").iterdir()) == []


def test_a_reference_is_never_fetched(convert, monkeypatch):
    opened = []
    monkeypatch.setattr(urllib.request, "urlopen", opened.append)
    with pytest.raises(SystemExit, match=r"line 1.*nothing is fetched"):
        convert(ROW | {"schema": {"$ref": "https://schemas.invalid/city.json"}})
    assert opened == []


def question(name, functions=1):
    fields = {"size": {"type": "float"}, "box": {"type": "dict"}, "type": {"type": "any"}}
    function = {"name": "f", "parameters": {"type": "dict", "properties": fields, "required": ["size"]}}
    return {"id": name, "question": [CHAT], "function": [function] * functions}


def accepted(name, **arguments):
    return {"id": name, "ground_truth": [{"f": arguments}]}


def test_every_answer_that_bfcl_accepts_gets_full_marks(convert, write_jsonl, capsys):
    many = {f"key{number}": [0, 1] for number in range(50)}
    answers = [
        accepted("a", size=["1.5", 1.5, 2], box=["", {"unit": ["cm", "mm"]}]),
        accepted("huge", **many),
    ]
    flags = ("--answers_path", write_jsonl(answers, "answers.jsonl"))
    [row] = convert(question("a"), question("lost"), question("two", 2), question("huge"), flags=flags)
    responses = ['{"size": 1.5}', '{"size": 2, "box": {"unit": "mm"}}', '{"size": 3}']
    assert scores(row, *responses) == [1, 1, 0.4]
    report = capsys.readouterr().out
    for reason in ("no row in the answers", "several turns or functions", "over 1,000 accepted answers"):
        assert f"{reason}: 1\n" in report


@pytest.mark.parametrize(
    ("answers", "message"),
    [
        ([accepted("a", size=1)], "line 1: ground_truth's 'size' is 1"),
        ([accepted("a", size=[1]), accepted("a", size=[2])], "line 2: its id is also that of .*line 1"),
        ([{"ground_truth": []}], "line 1: id is missing"),
    ],
)
def test_broken_bfcl_answers_are_named(convert, write_jsonl, answers, message):
    with pytest.raises(SystemExit, match=rf"answers\.jsonl, {message}"):
        convert(question("a"), flags=("--answers_path", write_jsonl(answers, "answers.jsonl")))


def test_bfcl_answers_alone_point_to_their_flag(convert):
    with pytest.raises(SystemExit, match="Pass it as --answers_path"):
        convert(accepted("a", size=[1]))


@needs_sample_data
def test_published_shapes_convert_and_score(prepare):
    folder = SAMPLE_DATA / "json_schema"
    files = prepare(json_output, folder)
    rows = {row["extra_info"]["id"]: row for row in files["train"] + files["test"]}
    assert len(rows) == 41
    for record in read_records(folder / "bfcl_answers.jsonl"):
        [arguments] = record.fields["ground_truth"][0].values()
        last = {key: values[-1] for key, values in arguments.items() if values[-1] != ""}
        assert scores(rows[record.fields["id"]], json.dumps(last)) == [1]
    assert scores(rows[None], '{"technique_metadata": {}}') == [0.2]
