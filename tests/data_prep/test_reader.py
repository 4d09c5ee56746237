import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from data_prep import json_stream
from data_prep.errors import DataError
from data_prep.reader import read_records

ROWS = [
    {"text": 'naïve 火星 🙂 \u2028 "], {', "n": 1, "nested": {"list": [1.5, None], "flag": True}},
    {"text": "two\nlines", "n": -(2**40), "nested": {"list": [], "flag": False}},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
ARRAY = json.dumps(ROWS, indent=2)
SHAPES = {
    "lines": LINES.encode(),
    "no final newline": LINES.rstrip().encode(),
    "bom, crlf, blank lines": ("\n" + LINES).replace("\n", "\r\n \r\n").encode("utf-8-sig"),
    "utf-16": LINES.encode("utf-16"),
    "gzip": gzip.compress(LINES.encode("utf-8-sig")),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "array": ARRAY.encode(),
    "one-line array": json.dumps(ROWS).encode(),
    "gzipped array with bom": gzip.compress(ARRAY.encode("utf-8-sig")),
}


def read(tmp_path, content, name="data.jsonl"):
    (tmp_path / name).write_bytes(content)
    return list(read_records(tmp_path / name))


@pytest.mark.parametrize("name", ["data.json", "data.jsonl"])
@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_same_rows(tmp_path, shape, name):
    assert [record.fields for record in read(tmp_path, SHAPES[shape], name)] == ROWS


@pytest.mark.parametrize("shape", ["lines", "array"])
def test_a_chunk_may_end_anywhere(tmp_path, monkeypatch, shape):
    expected = read(tmp_path, SHAPES[shape])
    for size in range(1, len(SHAPES[shape])):
        monkeypatch.setattr(json_stream, "CHUNK_CHARS", size)
        assert read(tmp_path, SHAPES[shape]) == expected


def test_places_count_from_one_and_keep_the_path_as_given(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a.jsonl").write_bytes(b"{}\r\n\r\n{}\r\n")
    (tmp_path / "a.json").write_text("[{}, {}]")
    assert [record.where for record in read_records("~/a.jsonl")] == [
        "~/a.jsonl, line 1",
        "~/a.jsonl, line 3",
    ]
    assert [record.where for record in read_records("~/a.json")] == ["~/a.json, row 1", "~/a.json, row 2"]


def test_parquet_gives_plain_values(tmp_path):
    scores = pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int64()))
    pq.write_table(pa.Table.from_pylist(ROWS).append_column("scores", scores), tmp_path / "a.parquet")
    first, second = read_records(tmp_path / "a.parquet")
    assert json.dumps(first.fields) == json.dumps({**ROWS[0], "scores": {"a": 1}})
    assert second.where.endswith("a.parquet, row 2")


def test_rows_arrive_before_the_rest_of_an_array_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(json_stream, "CHUNK_CHARS", 64)
    (tmp_path / "a.json").write_bytes(b"[" + b'{"a": 1},' * 100 + b"\xff")
    assert next(read_records(tmp_path / "a.json")).fields == {"a": 1}


BROKEN = {
    "has no rows": b" \n",
    "data.jsonl has no rows": b"[]",
    "line 2 is not valid JSON": b'{"a": 1}\n{"a": 2\n{"a": 3}\n',
    "line 1 is not valid JSON": b"prompt,answer\n",
    "row 2 is not valid JSON.*line 3": b'[{},\n{"a":\n oops}]',
    "no closing": b"[{}, {}",
    "put ',' or ']' after row 1": b"[{} {}]",
    "text follows the JSON array": b"[{}]\n[{}]",
    "line 2 is 'text', but a row must be an object": b'{}\n"text"\n',
    "line 2 is not UTF-8": '{}\n{"a": "é"}'.encode("latin-1"),
    "half of a character": b'{"a": "\\ud83d"}',
    "'a' appears more than once": b'{"a": 1, "a": 2}',
    "nested too deeply": b'{"a":' * 200_000,
    "damaged or cut short": gzip.compress(LINES.encode())[:-12],
    "damaged or incomplete parquet": b"PAR1 and nothing more",
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_file_is_named_with_its_fault(tmp_path, message):
    with pytest.raises(DataError, match=message) as caught:
        read(tmp_path, BROKEN[message])
    assert str(caught.value).startswith(str(tmp_path / "data.jsonl"))


def test_an_endless_row_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(json_stream, "CHUNK_CHARS", 10)
    monkeypatch.setattr(json_stream, "MAX_ROW_CHARS", 100)
    with pytest.raises(DataError, match="line 1 is longer than 100"):
        read(tmp_path, json.dumps({"a": "x" * 1000}).encode())


def test_missing_files_and_folders_are_refused(tmp_path):
    with pytest.raises(DataError, match=r"\\x1b\[2J does not exist"):
        list(read_records(tmp_path / "\x1b[2J"))
    with pytest.raises(DataError, match="is a folder"):
        list(read_records(tmp_path))
