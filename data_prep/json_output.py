"""Generate tasks that ask for one JSON object, or convert your own rows of prompt, schema and answer."""

import argparse
import hashlib
import json
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from data_prep.convert.command import command_parser, exit_without_traceback, save_folder, save_generated
from data_prep.convert.conversion import convert_source
from data_prep.convert.output import Split
from data_prep.convert.sources import local_source
from data_prep.convert.splitting import Conversation
from data_prep.errors import DataError
from data_prep.json_tasks import bfcl
from data_prep.json_tasks.generated import LEVELS, Task, tasks
from data_prep.json_tasks.json_rows import DATA_SOURCE, convert_row
from data_prep.rows.reader import Record
from data_prep.rows.schema import row_fields

_ONE_TEST_SENTENCE_IN = 5
_GENERATOR_DEFAULTS = {"rows": 1000, "seed": 0, "level": 1}


@exit_without_traceback()
def main(argv: Sequence[str] | None = None) -> None:
    parser = command_parser("json_output", __doc__)
    generated = parser.add_argument_group("generated tasks")
    generated.add_argument("--rows", type=int, help="rows in both files together (default 1000)")
    generated.add_argument("--seed", type=int, help="picks the sentences (default 0)")
    generated.add_argument(
        "--level",
        type=int,
        choices=LEVELS,
        help="1: three flat fields (default); 2: a nested object; 3: a list of objects; 4: a whole order",
    )
    custom = parser.add_argument_group("your own rows")
    custom.add_argument("--local_dataset_path", metavar="FILE_OR_DIR", help="raw data, as parquet or JSON")
    custom.add_argument("--answers_path", metavar="FILE", help="the accepted answers to BFCL questions")
    args = parser.parse_args(argv)
    given = {name: value for name in _GENERATOR_DEFAULTS if (value := getattr(args, name)) is not None}
    if args.local_dataset_path is None:
        _generate(args, **(_GENERATOR_DEFAULTS | given))
    elif given:
        raise DataError(f"--{next(iter(given))} is for generated tasks. Omit it or --local_dataset_path.")
    else:
        _convert_files(args)


def generate_records(split: Split, rows: int, seed: int = 0, level: int = 1) -> Iterator[Record]:
    """Yield distinct rows in verl's schema. A sentence belongs to one split, whatever the seed and size."""
    count = 0
    for task in tasks(level, random.Random(f"{split} {seed}")):
        if count >= rows:
            return
        if _split_of(task.text) == split:
            count += 1
            yield _record(task, split, count - 1)
    if count < rows:
        raise DataError(f"The JSON task has {count:,} different {split} rows, not {rows:,}. Ask for fewer.")


def _generate(args: argparse.Namespace, rows: int, seed: int, level: int) -> None:
    if args.answers_path is not None:
        raise DataError("--answers_path needs the questions too. Name them with --local_dataset_path.")

    def generate(split: Split, count: int) -> Iterator[dict[str, Any]]:
        return (record.fields for record in generate_records(split, count, seed, level))

    save_generated(args, rows, generate)


def _convert_files(args: argparse.Namespace) -> None:
    folder = save_folder(args)
    source, answers = bfcl.take_answers(local_source(args.local_dataset_path), args.answers_path)
    convert_source(source, folder, partial(_convert, answers), args.test_fraction)


def _convert(answers: dict[str, Record], record: Record, dropped: Counter[str]) -> Conversation | None:
    if bfcl.is_question(record):
        return bfcl.convert_question(record, answers, dropped)
    return convert_row(record, dropped)


def _split_of(sentence: str) -> str:
    digest = int.from_bytes(hashlib.sha256(sentence.encode()).digest())
    return "test" if digest % _ONE_TEST_SENTENCE_IN == 0 else "train"


def _record(task: Task, split: str, index: int) -> Record:
    extra_info: dict[str, Any] = {"split": split, "index": index}
    if task.schema is not None:
        extra_info["schema"] = json.dumps(task.schema)
    fields = row_fields(
        data_source=DATA_SOURCE,
        prompt=[{"role": "user", "content": f"Sentence: {task.text}\n{task.request}"}],
        ability="json",
        style="rule",
        ground_truth=json.dumps(task.answer),
        extra_info=extra_info,
    )
    return Record(f"{DATA_SOURCE} {split}, row {index + 1}", fields)


if __name__ == "__main__":
    main()
