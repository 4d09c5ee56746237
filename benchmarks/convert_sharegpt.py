"""Time data_prep.sharegpt on generated files of growing size, and measure its peak memory.

python -m benchmarks.convert_sharegpt --megabytes 10 100 1000
"""

import argparse
import json
import os
import random
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pyarrow.parquet as pq

_MEGABYTE = 1_000_000
_WORDS_IN_CORPUS = 100_000


@dataclass(frozen=True)
class Chats:
    """Means of exponential distributions, so that a few chats are many times as long as most."""

    exchanges: float
    question_chars: int
    reply_chars: int


_KINDS = {"typical": Chats(4, 250, 1200), "short": Chats(0.1, 30, 30), "long": Chats(200, 100, 400)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--megabytes", type=float, nargs="+", default=[10, 100, 1000], help="input sizes")
    parser.add_argument("--layouts", nargs="+", choices=["jsonl", "array"], default=["jsonl", "array"])
    parser.add_argument("--chats", choices=_KINDS, default="typical", help="about 4, 1 or 200 exchanges each")
    parser.add_argument("--folder", type=Path, help="for the files (default: the temporary folder)")
    args = parser.parse_args()

    print("| Layout | Input, MB | Rows | Output, MB | Seconds | Seconds per 100 MB | Peak memory, MB |")
    print("|---|---|---|---|---|---|---|")
    for layout in args.layouts:
        for megabytes in args.megabytes:
            with tempfile.TemporaryDirectory(dir=args.folder) as name:
                source, output = Path(name, "chats.json"), Path(name, "out")
                _write_chats(source, _KINDS[args.chats], megabytes * _MEGABYTE, layout)
                seconds, peak_bytes = _convert(source, output)
                size = source.stat().st_size / _MEGABYTE
                rows = sum(pq.read_metadata(file).num_rows for file in output.iterdir())
                written = sum(file.stat().st_size for file in output.iterdir()) / _MEGABYTE
            print(
                f"| {layout} | {size:,.0f} | {rows:,} | {written:,.0f} | {seconds:.1f} "
                f"| {100 * seconds / size:.1f} | {peak_bytes / _MEGABYTE:,.0f} |",
                flush=True,
            )


def _write_chats(path: Path, kind: Chats, size: float, layout: str) -> None:
    opening, separator, closing = (b"[", b",", b"]") if layout == "array" else (b"", b"\n", b"\n")
    with path.open("wb") as file:
        for number, chat in enumerate(_chats(kind)):
            file.write((separator if number else opening) + chat.encode())
            if file.tell() >= size:
                break
        file.write(closing)


def _chats(kind: Chats) -> Iterator[str]:
    rng = random.Random(0)
    # With an emoji in it, Python holds a text at four bytes a character.
    words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 9))) for _ in range(2000)]
    corpus = " ".join(rng.choices([*words, "naïve", "火星", "🙂", "\n\n"], k=_WORDS_IN_CORPUS))

    def text(mean: int) -> str:
        start = rng.randrange(len(corpus) // 2)
        return corpus[start : start + 8 + int(rng.expovariate(1 / mean))]

    while True:
        name = f"{rng.getrandbits(48):x}"
        turns = []
        for _ in range(1 + int(rng.expovariate(1 / kind.exchanges))):
            turns.append({"from": "human", "value": text(kind.question_chars)})
            turns.append({"from": "gpt", "value": text(kind.reply_chars)})
        turns[0]["value"] += f" {name}"
        yield json.dumps({"id": name, "conversations": turns}, ensure_ascii=False)


def _convert(source: Path, output: Path) -> tuple[float, int]:
    """Seconds, and peak resident bytes."""
    flags = ["--local_dataset_path", str(source), "--local_save_dir", str(output)]
    started = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "data_prep.sharegpt", *flags], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"The conversion ended with status {process.returncode}.")
    return time.perf_counter() - started, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


if __name__ == "__main__":
    main()
