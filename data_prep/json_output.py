"""Generate a task from nothing: extract three named fields from a sentence as one JSON object."""

import hashlib
import json
import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from data_prep.command import (
    DEFAULT_TEST_FRACTION,
    command_parser,
    save_and_report,
    save_folder,
    short_errors,
)
from data_prep.errors import DataError
from data_prep.output import SIDES
from data_prep.reader import Record
from data_prep.schema import row_fields

_DATA_SOURCE = "json_output"
_INSTRUCTION = (
    "Sentence: {sentence}\nExtract the {keys}. Reply with one JSON object that has exactly those keys."
)
_ONE_TEST_SENTENCE_IN = 5

_NAMES = (
    *("Alice", "Ben", "Carla", "David", "Emma", "Frank", "Grace", "Henry", "Iris", "Jack"),
    *("Kate", "Leo", "Maria", "Noah", "Omar", "Paul", "Rosa", "Sam", "Tom", "Victor"),
)
_CITIES = (
    *("Athens", "Berlin", "Boston", "Cairo", "Chicago", "Delhi", "Dublin", "Lima", "London", "Madrid"),
    *("Moscow", "Oslo", "Paris", "Prague", "Rome", "Seoul", "Sydney", "Tokyo", "Toronto", "Vienna"),
)
_JOBS = (
    *("baker", "chef", "dentist", "doctor", "driver", "farmer", "judge", "lawyer", "nurse", "painter"),
    *("pilot", "poet", "sailor", "singer", "tailor", "teacher", "clerk", "waiter", "welder", "writer"),
)


@dataclass(frozen=True)
class _Topic:
    """Sentences about the same three fields, and the values that each field can take."""

    templates: tuple[str, ...]
    values: dict[str, Sequence[str | int]]

    @property
    def size(self) -> int:
        return len(self.templates) * math.prod(len(choices) for choices in self.values.values())

    def example(self, number: int) -> tuple[str, dict[str, str | int]]:
        """The sentence and answer with this number, from 0 to size - 1."""
        answer = {}
        for key, choices in self.values.items():
            number, choice = divmod(number, len(choices))
            answer[key] = choices[choice]
        return self.templates[number].format(**answer), answer


_TOPICS = (
    _Topic(
        (
            "{name} is {age} years old and lives in {city}.",
            "{name}, aged {age}, has moved to {city}.",
            "At {age}, {name} still lives in {city}.",
        ),
        {"name": _NAMES, "age": range(20, 70), "city": _CITIES},
    ),
    _Topic(
        (
            "{name} works as a {job} in {city}.",
            "{name} is a {job} from {city}.",
            "In {city} we met {name}, a {job}.",
        ),
        {"name": _NAMES, "job": _JOBS, "city": _CITIES},
    ),
    _Topic(
        (
            "{name} visited {city} in {year}.",
            "In {year}, {name} moved to {city}.",
            "{name} was born in {city} in {year}.",
        ),
        {"name": _NAMES, "city": _CITIES, "year": range(1975, 2020)},
    ),
)


def main(argv: Sequence[str] | None = None) -> None:
    parser = command_parser("json_output", __doc__)
    parser.add_argument("--rows", type=int, default=1000, help="rows in both files together (default 1000)")
    parser.add_argument("--seed", type=int, default=0, help="picks the sentences (default 0)")
    parser.set_defaults(test_fraction=DEFAULT_TEST_FRACTION)
    args = parser.parse_args(argv)
    with short_errors():
        sizes = _split_sizes(args.rows, args.test_fraction)
        rows = (
            (side, record.fields)
            for side in SIDES
            for record in generate_records(side, sizes[side], args.seed)
        )
        save_and_report(save_folder(args), rows, dropped=Counter())


def generate_records(split: Literal["train", "test"], rows: int, seed: int = 0) -> Iterator[Record]:
    """Distinct rows in verl's schema. A sentence belongs to one split, whatever the seed and the size."""
    made = 0
    for sentence, answer in _shuffled_examples(random.Random(f"{split} {seed}")):
        if made >= rows:
            return
        if _split_of(sentence) == split:
            made += 1
            yield _record(sentence, answer, split, made - 1)
    if made < rows:
        raise DataError(f"The JSON task has {made:,} different {split} rows, not {rows:,}. Ask for fewer.")


def _split_sizes(rows: int, test_fraction: float) -> dict[str, int]:
    least = 2 if test_fraction else 1
    if rows < least:
        raise DataError(f"--rows {rows} would leave a file empty. Ask for {least} or more.")
    test = min(max(1, round(rows * test_fraction)), rows - 1) if test_fraction else 0
    return {"train": rows - test, "test": test}


def _shuffled_examples(rng: random.Random) -> Iterator[tuple[str, dict[str, str | int]]]:
    numbered = [(topic, number) for topic in _TOPICS for number in range(topic.size)]
    rng.shuffle(numbered)
    return (topic.example(number) for topic, number in numbered)


def _split_of(sentence: str) -> str:
    digest = int.from_bytes(hashlib.sha256(sentence.encode()).digest())
    return "test" if digest % _ONE_TEST_SENTENCE_IN == 0 else "train"


def _record(sentence: str, answer: dict[str, str | int], split: str, index: int) -> Record:
    keys = "{}, {} and {}".format(*answer)
    fields = row_fields(
        data_source=_DATA_SOURCE,
        prompt=[{"role": "user", "content": _INSTRUCTION.format(keys=keys, sentence=sentence)}],
        ability="json",
        style="rule",
        ground_truth=json.dumps(answer),
        extra_info={"split": split, "index": index},
    )
    return Record(f"{_DATA_SOURCE} {split}, row {index + 1}", fields)


if __name__ == "__main__":
    main()
