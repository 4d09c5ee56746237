"""Write a checkpoint's model as a folder that transformers loads: python -m trainer.export CHECKPOINT OUT"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from data_prep.errors import DataError
from data_prep.invocation import command_name
from data_prep.paths import local_path
from trainer.base.console import Console
from trainer.base.errors import UserError
from trainer.store import run_folder
from trainer.store.exporting import convert_final_model, export
from workers.errors import WorkerError

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog=command_name("trainer.export"), description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="a global_step_N folder, or with --dtype a final_model")
    parser.add_argument("out", type=Path, help="the folder to write, which must be new or empty")
    parser.add_argument("--adapter-only", action="store_true", help="write a LoRA run's adapter alone")
    parser.add_argument("--base-model", help="the model that a LoRA run started from, if it has moved")
    parser.add_argument(
        "--dtype",
        choices=("bfloat16", "float16", "float32"),
        help="the precision to write, by default the rollout's",
    )
    parser.add_argument("--trust-remote-code", action="store_true", help="run code that comes with the model")
    args, console = parser.parse_args(arguments), Console()
    try:
        source, target = local_path(args.checkpoint), local_path(args.out).resolve()
        if source.name != run_folder.FINAL_MODEL:
            export(
                source,
                target,
                adapter_only=args.adapter_only,
                base_model=args.base_model,
                dtype=args.dtype,
                trust_remote_code=args.trust_remote_code,
            )
        elif args.dtype and not (args.adapter_only or args.base_model):
            convert_final_model(source, target, args.dtype, args.trust_remote_code)
        else:
            raise UserError(f"{source} needs no export. To convert its precision, give --dtype alone.")
    except (UserError, DataError, WorkerError, OSError) as error:
        console.error(str(error))
        return 1
    console.say(f"Wrote {args.out}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
