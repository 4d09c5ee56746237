"""What the processes of a watched run saw: lines of JSON in one file, which all of them append to."""

import json
import os
from collections import defaultdict
from pathlib import Path
from typing import Any

# Names the file. Worker processes inherit it.
VARIABLE = "COHORT_CHECK_OBSERVATIONS"

# By kind, in the order of writing.
Observations = dict[str, list[dict[str, Any]]]


def observe(kind: str, **values: Any) -> None:
    # One write a line, so that the lines of several processes do not mix.
    with Path(os.environ[VARIABLE]).open("ab", buffering=0) as file:
        file.write(json.dumps({"kind": kind} | values).encode() + b"\n")


def read_observations(file: Path) -> Observations:
    observations: Observations = defaultdict(list)
    for line in map(json.loads, file.read_text().splitlines()):
        observations[line.pop("kind")].append(line)
    return observations
