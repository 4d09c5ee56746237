import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_prep.errors import DataError
from data_prep.rows import arrow, json_stream
from data_prep.rows.reader import read_records
from tests.reward.rule_cases import seeded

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
        assert list(read_records(tmp_path / "data.jsonl")) == expected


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
def test_a_broken_file_is_named_with_its_problem(tmp_path, message):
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


def test_the_row_size_limit_is_exact_in_json_and_holds_in_parquet(tmp_path, monkeypatch):
    monkeypatch.setattr(json_stream, "MAX_ROW_CHARS", 100)
    monkeypatch.setattr(arrow, "MAX_ROW_BYTES", 100)
    with pytest.raises(DataError, match="line 2 is longer than 100"):
        read(tmp_path, b'{"a":"%s"}\n{"a":"%s"}' % (b"x" * 92, b"x" * 93))
    pq.write_table(pa.table({"a": ["x" * 60, "x" * 60, "x" * 200]}), tmp_path / "a.parquet")
    with pytest.raises(DataError, match="row 3 is larger than 100 bytes"):
        list(read_records(tmp_path / "a.parquet"))


def test_nesting_is_allowed_up_to_the_limit(tmp_path):
    allowed, refused = (b'{"a":' + b"[" * depth + b"]" * depth + b', "b": "[["}' for depth in (127, 128))
    with pytest.raises(DataError, match=r"line 2: it is nested too deeply .*128 levels"):
        read(tmp_path, allowed + b"\n" + refused)
    with pytest.raises(ValueError, match="128 levels"):
        json_stream.decode_json(refused.decode())


texts = st.text('a"\\\n\r{}[],é🙂\u2028\ufeff\0', max_size=5)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=4,
)


@seeded
@given(st.lists(st.dictionaries(texts, values, max_size=3), min_size=1, max_size=3), st.data())
def test_any_rows_survive_any_way_of_saving_them(tmp_path, monkeypatch, rows, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    monkeypatch.setattr(json_stream, "CHUNK_CHARS", pick(1, 7, 4096))
    lines = [json.dumps(row, ensure_ascii=pick(True, False), indent=pick(None, 1)) for row in rows]
    text = pick("\n".join(lines), "\n\n".join(lines) + "\n", f"[{','.join(lines)}]")
    content = text.replace("\n", pick("\n", "\r\n")).encode(pick("utf-8", "utf-8-sig", "utf-16"))
    records = read(tmp_path, pick(content, gzip.compress(content, mtime=0)))
    assert repr([record.fields for record in records]) == repr(rows)


@seeded
@given(st.sampled_from(sorted(SHAPES)), st.integers(0, 300), st.integers(0, 300), st.binary(max_size=3))
def test_damage_gives_rows_or_an_error_that_names_the_file(tmp_path, shape, start, lost, noise):
    try:
        records = read(tmp_path, SHAPES[shape][:start] + noise + SHAPES[shape][start + lost :])
    except DataError as error:
        assert str(error).startswith(str(tmp_path / "data.jsonl"))
        assert str(error).isprintable()
    else:
        assert {type(record.fields) for record in records} == {dict}
