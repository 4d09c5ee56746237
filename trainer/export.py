"""Write a checkpoint's model as a folder that transformers loads: python -m trainer.export CHECKPOINT OUT"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from trainer import checkpoints
from trainer.config.keys import ACTOR, MODEL, flatten
from trainer.console import Console
from trainer.errors import UserError
from trainer.files import written_aside
from workers.errors import WorkerError

__all__ = ["main"]


def _export(source: Path, target: Path, adapter_only: bool) -> None:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} exists and is not an empty folder. Give a new one.")
    if steps := checkpoints.steps_in(source):
        newest = checkpoints.folder_of(source, steps[-1])
        raise UserError(f"{source} is a run folder. Give one of its checkpoints, such as {newest}.")
    settings = flatten(checkpoints.read(source).config)
    if adapter_only:
        raise UserError(f"{source} was trained in full and has no adapter. Leave out --adapter-only.")

    # These take seconds to import, which a mistyped path should not have to wait for.
    import transformers

    from trainer.machine import torch_dtype
    from workers.loading import load_tokenizer
    from workers.state import DESCRIPTION, export_checkpoint

    transformers.logging.disable_progress_bar()
    trusted, actor = settings[f"{MODEL}.trust_remote_code"], source / checkpoints.ACTOR
    target.parent.mkdir(parents=True, exist_ok=True)
    with written_aside(target) as draft:
        export_checkpoint(actor, draft, torch_dtype(settings[f"{ACTOR}.fsdp_config.model_dtype"]), trusted)
        load_tokenizer(str(actor / DESCRIPTION), trusted).save_pretrained(draft)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m trainer.export", description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="a global_step_N folder")
    parser.add_argument("out", type=Path, help="the folder to write, which must be new or empty")
    parser.add_argument("--adapter-only", action="store_true", help="write a LoRA run's adapter alone")
    args, console = parser.parse_args(arguments), Console()
    try:
        _export(args.checkpoint.expanduser(), args.out.expanduser().resolve(), args.adapter_only)
    except (UserError, WorkerError, OSError) as error:
        console.error(str(error))
        return 1
    console.say(f"Wrote {args.out}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
