"""Time a first start and a restart on a large parquet file, up to the end of the first step.

python -m benchmarks.million_rows --rows 1000000
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.support.workloads import SAVE_NOTHING, SMOL
from data_prep.rows.schema import row_fields

_MEGABYTE = 1_000_000
_ROWS_A_GROUP = 10_000
_SENTENCE = "A shop sells {} boxes of pencils a day at {} dollars each."
# In a process of its own, since a child's peak memory starts from its parent's.
_SAVE_MODEL = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, logging

logging.disable_progress_bar()
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
tokenizer.save_pretrained(sys.argv[2])
shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
config = LlamaConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **shape)
AutoModelForCausalLM.from_config(config).save_pretrained(sys.argv[2])
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000])
    parser.add_argument("--sentences", type=int, default=4, help="in a prompt, of about 20 tokens each")
    parser.add_argument("--tokenizer", default=SMOL, help="a model whose tokenizer has a chat template")
    parser.add_argument("--folder", type=Path, help="for the files (default: the temporary folder)")
    args = parser.parse_args()

    print("| Rows | Start | Token ids | Seconds to the first step | Peak memory, MB | Cache, MB |")
    print("|---|---|---|---|---|---|")
    for rows in args.rows:
        with tempfile.TemporaryDirectory(dir=args.folder) as name:
            folder = Path(name).resolve()
            subprocess.run([sys.executable, "-c", _SAVE_MODEL, args.tokenizer, folder / "model"], check=True)
            _write_rows(folder / "rows.parquet", rows, args.sentences)
            for start in ("first", "restart"):
                seconds, peak_bytes, cached = _first_step(folder)
                size = sum(file.stat().st_size for file in folder.glob("cache/*"))
                print(
                    f"| {rows:,} | {start} | {'from the cache' if cached else 'tokenised'} | {seconds:.1f} "
                    f"| {peak_bytes / _MEGABYTE:,.0f} | {size / _MEGABYTE:,.0f} |",
                    flush=True,
                )


def _write_rows(path: Path, rows: int, sentences: int) -> None:
    rng = random.Random(0)

    def row(index: int) -> dict[str, object]:
        sales = [(rng.randrange(1000), rng.randrange(100)) for _ in range(sentences)]
        text = " ".join([*(_SENTENCE.format(*sale) for sale in sales), 'Give the total after "####".'])
        return row_fields(
            data_source="openai/gsm8k",
            prompt=[{"role": "user", "content": text}],
            ability="math",
            style="rule",
            ground_truth=str(sum(boxes * price for boxes, price in sales)),
            extra_info={"index": index},
        )

    with pq.ParquetWriter(path, pa.Table.from_pylist([row(0)]).schema) as writer:
        for start in range(0, rows, _ROWS_A_GROUP):
            indices = range(start, min(rows, start + _ROWS_A_GROUP))
            writer.write_table(pa.Table.from_pylist(list(map(row, indices))))


def _first_step(folder: Path) -> tuple[float, int, bool]:
    """Seconds, peak resident bytes, and whether the plan says that the cache was used."""
    overrides = [
        f"data.train_files={folder / 'rows.parquet'}",
        f"data.cache_dir={folder / 'cache'}",
        "data.train_batch_size=4",
        "data.max_prompt_length=2000",
        "data.max_response_length=4",
        f"actor_rollout_ref.model.path={folder / 'model'}",
        "actor_rollout_ref.actor.ppo_mini_batch_size=4",
        "actor_rollout_ref.rollout.n=2",
        "algorithm.adv_estimator=grpo",
        "trainer.device=cpu",
        "trainer.total_training_steps=1",
        f"trainer.default_local_dir={folder / 'run'}",
        "trainer.resume_mode=disable",
        *SAVE_NOTHING,
    ]
    started, seconds, lines = time.perf_counter(), None, []
    command = [sys.executable, "-m", "trainer.main_ppo", *overrides]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        for line in process.stdout or ():
            lines.append(line)
            if line.startswith("step:1 "):
                seconds = time.perf_counter() - started
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    output = "".join(lines)
    if process.returncode or seconds is None:
        sys.exit(f"The run ended with status {process.returncode}:\n{output}")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return seconds, peak_bytes, "token ids from the cache" in output


if __name__ == "__main__":
    main()
