"""CSV and TSV files, as spreadsheets save them and people type them."""

import csv
import gzip
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_prep.errors import DataError
from data_prep.rows import sheet
from data_prep.rows.reader import read_records
from tests.reward.rule_cases import seeded

HEADER = ["prompt", "ground_truth"]
AS_TYPED = ["007", "1.10", "NA", "null", "TRUE", "2024-01-05", "01/02/24", "1e5", "9" * 25, "=1+1", " é "]
CELLS = [[f'Say "{index}", then; more\nlines', cell] for index, cell in enumerate(AS_TYPED)]
ROWS = [dict(zip(HEADER, cells, strict=True)) for cells in CELLS]


def saved(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def read(tmp_path, content, name="rows.csv", columns=("prompt",)):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return list(read_records(tmp_path / name, columns))


def fields(*arguments, **keywords):
    return [record.fields for record in read(*arguments, **keywords)]


CLEAN = saved([HEADER, *CELLS])
FORMS = {
    "clean": CLEAN,
    "bom and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN.rstrip("\n"),
    "semicolons": saved([HEADER, *CELLS], delimiter=";"),
    "quoted semicolons": saved([HEADER, *CELLS], delimiter=";", quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
    "unicode text": saved([HEADER, *CELLS], delimiter="\t").encode("utf-16"),
    "separator line": "sep=;\n" + saved([HEADER, *CELLS], delimiter=";"),
    "header case and spaces": saved([[" Prompt ", "Ground  Truth"], *CELLS]),
    "title": saved([["Prompts, of May; final", ""], ["By", "Ada"], ["", ""], HEADER, *CELLS]),
    "empty rows": saved([[], HEADER, ["", ""], *CELLS[:3], [], [" ", ""], *CELLS[3:], ["", ""]]),
    "empty columns": saved([["", a, "", b, ""] for a, b in [HEADER, *CELLS]]),
    "trailing separators": saved([HEADER, *([*cells, "", ""] for cells in CELLS)]),
    "index of pandas": saved([["", *HEADER], *([index, *cells] for index, cells in enumerate(CELLS))]),
    "code fence": f"```csv\n{CLEAN}```\n",
    "joined files": saved([HEADER, *CELLS[:3], HEADER, *CELLS[3:]]),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_cells_as_typed(tmp_path, form):
    assert fields(tmp_path, FORMS[form]) == ROWS


def test_tabs_gzip_and_capitals_in_the_name(tmp_path):
    content = gzip.compress(saved([HEADER, *CELLS], delimiter="\t").encode())
    assert fields(tmp_path, content, "ROWS.TSV.gz") == ROWS


def test_rows_are_numbered_as_in_the_spreadsheet_and_empty_cells_are_null(tmp_path, monkeypatch):
    monkeypatch.setattr(sheet, "_CHUNK_ROWS", 2)
    records = read(tmp_path, 'Title\n\nprompt,answer\n"a\nb",\n\nc\nd,1\n')
    assert [record.where.rpartition(" ")[2] for record in records] == ["4", "6", "7"]
    assert [record.fields["answer"] for record in records] == [None, None, "1"]


def test_columns_take_the_spelling_of_the_keys_and_dots_nest(tmp_path):
    text = "QUESTION, testcases, Extra_Info.Level, Due Date\nWhy?, 3, 4, May\n"
    assert fields(tmp_path, text, columns=["Question", "testCases"]) == [
        {"Question": "Why?", "testCases": "3", "extra_info": {"level": "4"}, "due_date": "May"}
    ]


def test_a_single_column_and_a_long_cell(tmp_path):
    long = "x" * 200_000
    assert fields(tmp_path, f"prompt\na; b\n{long}\n") == [{"prompt": "a; b"}, {"prompt": long}]


def test_a_preprocessor_takes_the_first_line_of_several_cells_as_the_header(tmp_path):
    assert fields(tmp_path, "Title\nQuestion;Answer\na;1\n", columns=()) == [{"question": "a", "answer": "1"}]


REFUSED = {
    "has no rows": "prompt,answer\n,\n",
    "rows.csv has no rows": " \n",
    r"no column 'prompt'; line 2 has \['question', 'answer'\].*data.prompt_key": "T\nquestion;answer\na;1\n",
    "the line above could be the header too": "question,kind\nWhy?,prompt\nHow?,other\n",
    "row 3 has '5' to the right of the last column, answer": "prompt,answer\na,1\nIs 1,000 much?,5\n",
    "row 2 has ' b' to the right": "prompt\na, b\n",
    "at or before line 5 .*double quotes": 'prompt,answer\na,1\nb,2\nc,3\n"Hi" he said,1\nd,4\n',
    "unexpected end of data": 'prompt,answer\n"a,1\nb,2\n',
    "Expected .* fields": "prompt,answer\na" + ",x" * 99,
    "row 4 looks like the sheet's total": "prompt,answer\na,1\nb,2\nTotal,3\n\n",
    "has 'answer' twice": "prompt,answer,Answer\na,1,2\n",
    "has 'extra_info' twice": "prompt,extra_info,extra_info.a\na,1,2\n",
    r"not UTF-8, near .*caf.*Save it as CSV UTF-8": "prompt\ncafé au lait\n".encode("cp1252"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_doubtful_sheet_is_refused_with_the_cause(tmp_path, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path, REFUSED[message])


def test_a_workbook_is_refused_with_the_remedy(tmp_path):
    with pytest.raises(DataError, match=r"is a workbook.*CSV"):
        read(tmp_path, b"PK\3\4", "rows.xlsx")


cells = st.text('a0 ,;\t|"\n\\#é', max_size=4)


@seeded
@given(st.lists(st.tuples(cells.filter(str.strip), cells), min_size=1, max_size=4), st.sampled_from(",;\t|"))
def test_any_cells_survive_any_separator(tmp_path, rows, separator):
    expected = [{"prompt": prompt, "ground_truth": truth or None} for prompt, truth in rows]
    assert fields(tmp_path, saved([HEADER, *rows], delimiter=separator)) == expected


@seeded
@given(st.lists(st.sampled_from(["prompt", "a", " ", ",", ";", '"', "\n", "\0"]), max_size=12), st.booleans())
def test_any_text_gives_rows_or_an_error_that_names_the_file(tmp_path, pieces, has_key):
    try:
        assert read(tmp_path, "".join(pieces), columns=["prompt"] * has_key)
    except DataError as error:
        assert str(error).startswith(str(tmp_path / "rows.csv"))
