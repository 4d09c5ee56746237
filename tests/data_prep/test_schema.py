import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from data_prep.errors import DataError
from data_prep.rows.reader import Record, read_records
from data_prep.rows.schema import Row, parse_row
from tests.cases import SAMPLE_DATA, needs_sample_data

CHAT = [{"role": "user", "content": "Hi there"}]
VERL = "reward_model.ground_truth"


def parse(**fields):
    return parse_row(Record("a.jsonl, line 3", fields))


def test_only_the_prompt_is_required():
    assert parse(prompt=CHAT) == Row("unknown", CHAT, None, {}, "a.jsonl, line 3")
    assert parse(prompt=CHAT, data_source=None, reward_model=None, extra_info=None) == parse(prompt=CHAT)


@pytest.mark.parametrize(
    "prompt",
    [
        json.dumps(CHAT),
        [json.dumps(CHAT[0])],
        [{"role": "user", "content": "Hi there", "tool_calls": []}],
        [{"role": "Human", "content": "Hi there"}],
        [{"role": "user", "content": "Hi there", "tool_calls": None}],
        [{"role": "user", "content": [{"type": "text", "text": "Hi "}, {"type": "text", "value": "there"}]}],
    ],
)
def test_other_spellings_of_a_chat(prompt):
    assert parse(prompt=prompt).prompt == CHAT


@pytest.mark.parametrize(
    "prompt", [" Once upon", "[INST] Hi", "[1, 2]", '[{"role": "chef"}] Count the staff.']
)
def test_plain_text_is_left_alone(prompt):
    assert parse(prompt=prompt).prompt == prompt


def test_tool_calls_are_kept():
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]}
    assert parse(prompt=[call]).prompt == [{**call, "content": ""}]


@pytest.mark.parametrize("truth", [7, "007", 7.0, False, '{"a": 1}', {"a": None}, CHAT])
@pytest.mark.parametrize("save", [dict, json.dumps])
def test_ground_truth_keeps_its_value_and_type(truth, save):
    row = parse(prompt="Hi", reward_model=save({"ground_truth": truth}), extra_info=save({"same": truth}))
    assert repr(row.ground_truth) == repr(row.extra_info["same"]) == repr(truth)


@pytest.mark.parametrize(
    ("fields", "key", "column", "truth"),
    [
        ({"answer": "7"}, None, "answer", "7"),
        ({"ground_truth": 0}, None, "ground_truth", 0),
        ({"solution": [1], "answer": None, "reward_model": {"ground_truth": None}}, None, "solution", [1]),
        ({"answer": "7", "solution": "7"}, None, "answer", "7"),
        ({"answer": 1, "solution": 2, "reward_model": {"ground_truth": 3}}, None, VERL, 3),
        ({"answer": 1, "solution": 2, "reward_model": {"ground_truth": 3}}, "solution", "solution", 2),
        ({"extra_info": '{"gold": "007"}'}, "extra_info.gold", "extra_info.gold", "007"),
        ({"answer": 1, "solution": 2}, VERL, None, None),
        ({"label": 1}, None, None, None),
    ],
)
def test_the_ground_truths_column(fields, key, column, truth):
    row = parse_row(Record("here", {"prompt": "Hi", **fields}), ground_truth_key=key)
    assert (row.truth_column, repr(row.ground_truth)) == (column, repr(truth))


def test_the_prompts_column_is_no_ground_truth():
    assert parse_row(Record("here", {"solution": "Check this", "answer": 1}), "solution").ground_truth == 1


@pytest.mark.parametrize("key", ["gold", "extra_info.gold"])
def test_a_named_ground_truth_must_be_there(key):
    with pytest.raises(DataError, match=f"here has no column '{key}'.*data.ground_truth_key"):
        parse_row(Record("here", {"prompt": "Hi", "answer": 1}), ground_truth_key=key)


@pytest.mark.parametrize("key", ["gold", "extra_info.gold"])
def test_a_named_ground_truth_must_not_be_null(key):
    record = Record("here", {"prompt": "Hi", "gold": None, "extra_info": {"gold": None}})
    with pytest.raises(DataError, match=f"here.*{key} is missing or null.*data.ground_truth_key"):
        parse_row(record, ground_truth_key=key)


def test_columns_that_go_to_extra_info_give_way():
    record = Record("here", {"prompt": "Hi", "answer": "7", "solution": "So 7."})
    assert parse_row(record, extra_keys=["solution"]).ground_truth == "7"
    row = parse_row(record, extra_keys=["answer", "solution"])
    assert (row.ground_truth, row.extra_info) == (None, {"answer": "7", "solution": "So 7."})


def test_prompt_key_picks_the_column():
    assert parse_row(Record("here", {"prompt": "a", "question": "b"}), "question").prompt == "b"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"question": "Hi"}, r"no column 'prompt'.*\['question'\].*data.prompt_key"),
        ({"prompt": None}, "prompt is missing or null"),
        ({"prompt": []}, "not empty"),
        ({"prompt": " "}, "not empty"),
        ({"prompt": ["Hi"]}, r"prompt\[0\] is 'Hi'"),
        ({"prompt": [{"content": "Hi"}]}, r"prompt\[0\].role"),
        ({"prompt": [*CHAT, {"role": "user", "content": 3}]}, r"prompt\[1\].content is 3"),
        ({"prompt": [{"role": "user", "content": [{"type": "image"}]}]}, "'image'. Only text"),
        ({"prompt": [{"from": "human", "value": "Hi"}]}, "data_prep.sharegpt"),
        ({"prompt": repr(CHAT)}, "not valid JSON"),
        ({"prompt": "Hi", "reward_model": "72"}, "reward_model is 72"),
        ({"prompt": "Hi", "extra_info": "{oops"}, "extra_info is the text"),
        ({"prompt": "Hi", "answer": 7, "solution": "So 7."}, "answer and solution.*data.ground_truth_key"),
        ({"prompt": CHAT, "tools": ["hammer"]}, r"tools\[0\] is 'hammer'.*data.tools_key=null"),
        ({"prompt": CHAT, "tools": "[{"}, "tools is the text.*not valid JSON"),
        ({"prompt": [{"role": "assistant", "tool_calls": [3]}]}, r"prompt\[0\].tool_calls\[0\] is 3"),
        ({"prompt": "Hi", "data_source": 3}, "data_source is 3"),
    ],
)
def test_a_bad_row_is_named_with_its_field(fields, message):
    with pytest.raises(DataError, match=rf"^a\.jsonl, line 3.*{message}"):
        parse(**fields)


@needs_sample_data
@pytest.mark.parametrize(
    "name",
    [
        "polar/derived_hh_rlhf.parquet",
        "dapo_math/sample.parquet",
        "xtuner_rl/gsm8k_train.jsonl",
        "xtuner_rl/gsm8k_val.jsonl",
    ],
)
def test_files_from_other_trainers_load(name):
    for record in read_records(SAMPLE_DATA / name):
        row = parse_row(record)
        assert row.prompt[-1]["role"] == "user"
        assert row.ground_truth == record.fields["reward_model"]["ground_truth"]


@needs_sample_data
def test_polars_example_pair_loads_with_its_columns():
    for record in read_records(SAMPLE_DATA / "polar" / "readme_pair.jsonl"):
        row = parse_row(record, extra_keys=["reference"])
        assert row.extra_info == {"reference": [{"role": "assistant", "content": "Beijing."}]}


def parse_with_tag(**fields):
    return parse_row(Record("a.jsonl, line 3", {"prompt": "Hi", **fields}), "prompt", ["tag"]).extra_info


def test_extra_keys_join_extra_info_without_changing_the_record():
    extra_info = {"index": 1}
    assert parse_with_tag(tag="[1]", other=2, extra_info=extra_info) == {"index": 1, "tag": "[1]"}
    assert extra_info == {"index": 1}
    assert parse_with_tag(tag=None) == {"tag": None}


@pytest.mark.parametrize(("column", "inside"), [(0, 0), (0, None), (None, 0)])
def test_an_equal_value_or_a_null_is_no_clash(column, inside):
    assert parse_with_tag(tag=column, extra_info={"tag": inside}) == {"tag": 0}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "no column 'tag'.*data.extra_keys"),
        ({"tag": 1, "extra_info": '{"tag": 2}'}, "tag is 1, but extra_info.tag is 2"),
        ({"tag": 1, "extra_info": {"tag": True}}, "tag is 1, but extra_info.tag is True"),
    ],
)
def test_a_missing_or_clashing_extra_key_is_named(fields, message):
    with pytest.raises(DataError, match=rf"^a\.jsonl, line 3.*{message}"):
        parse_with_tag(**fields)


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl"])
def test_values_come_from_a_file_as_the_plain_objects_that_were_written(tmp_path, write_jsonl, name):
    values = [2**53 + 1, None, 0], ["007", "", '{"a": 1}'], [[1.0, 0.1], [], None], [True, False, None]
    extras = [dict(zip("abcd", row, strict=True)) for row in zip(*values, strict=True)]
    rows = [{"prompt": CHAT, "reward_model": {"ground_truth": extra}, **extra} for extra in extras]
    write_jsonl(rows, "a.jsonl")
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    parsed = [parse_row(record, extra_keys=list("abcd")) for record in read_records(tmp_path / name)]
    assert (
        repr([row.ground_truth for row in parsed]) == repr([row.extra_info for row in parsed]) == repr(extras)
    )


def test_parquets_filling_of_uneven_messages_does_not_reach_the_prompt(tmp_path):
    chats = [CHAT, [{**CHAT[0], "name": "Iris"}]]
    pq.write_table(pa.Table.from_pylist([{"prompt": chat} for chat in chats]), tmp_path / "a.parquet")
    assert [parse_row(record).prompt for record in read_records(tmp_path / "a.parquet")] == chats
