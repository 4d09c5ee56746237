import json

import pytest

from data_prep.rows.reader import read_records


@pytest.fixture
def write_jsonl(tmp_path):
    def write(rows, name="raw.jsonl"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
        return path

    return write


@pytest.fixture
def prepare(tmp_path):
    """Run a preprocessor into tmp_path/out and return the rows of each file, by the file's stem."""

    def run(module, source, *flags, subfolder=""):
        source_flags = ["--local_dataset_path", str(source)] if source else []
        module.main([*source_flags, "--local_save_dir", str(tmp_path / "out"), *map(str, flags)])
        files = (tmp_path / "out" / subfolder).iterdir()
        return {file.stem: [record.fields for record in read_records(file)] for file in files}

    return run
