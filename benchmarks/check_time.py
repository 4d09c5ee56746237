"""Time trainer.check on a large parquet file, for a run on four nodes of GPUs.

python -m benchmarks.check_time --rows 100000
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.million_rows import _write_rows
from benchmarks.support.workloads import SMOL


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000])
    parser.add_argument("--sentences", type=int, default=4, help="in a prompt, of about 20 tokens each")
    parser.add_argument("--model", default=SMOL, help="only its config and tokenizer are read")
    args = parser.parse_args()

    print("| Rows | Seconds | CPU seconds | Kept |\n|---|---|---|---|")
    for rows in args.rows:
        with tempfile.TemporaryDirectory() as name:
            _write_rows(Path(name, "rows.parquet"), rows, args.sentences)
            overrides = [
                f"data.train_files={name}/rows.parquet",
                "data.max_prompt_length=2000",
                f"actor_rollout_ref.model.path={args.model}",
                "actor_rollout_ref.rollout.name=vllm",
                "actor_rollout_ref.rollout.n=8",
                "algorithm.adv_estimator=grpo",
                "trainer.device=cuda",
                "trainer.nnodes=4",
                "trainer.n_gpus_per_node=8",
                f"trainer.default_local_dir={name}/run",
            ]
            started, used = time.perf_counter(), _cpu_seconds()
            done = subprocess.run(
                [sys.executable, "-m", "trainer.check", *overrides], capture_output=True, text=True
            )
            seconds, used = time.perf_counter() - started, _cpu_seconds() - used
        if done.returncode:
            sys.exit(f"The check ended with status {done.returncode}:\n{done.stdout}{done.stderr}")
        kept = done.stdout.partition("Training data")[2].partition(";")[0].strip()
        print(f"| {rows:,} | {seconds:.1f} | {used:.1f} | {kept} |", flush=True)


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


if __name__ == "__main__":
    main()
