"""The reward of `benchmarks.step_time`: it stamps the clock, and differs within nearly every group."""

import os
import time
import zlib
from pathlib import Path


def compute_score(solution_str: str, **_: object) -> float:
    with Path(os.environ["STEP_TIME_STAMPS"]).open("a") as stamps:
        stamps.write(f"{time.time()}\n")
    return zlib.crc32(solution_str.encode()) / 2**32
