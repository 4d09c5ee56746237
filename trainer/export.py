"""Write a checkpoint's model as a folder that transformers loads: python -m trainer.export CHECKPOINT OUT"""

import argparse
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from data_prep.invocation import command_name
from trainer import checkpoints, run_folder
from trainer.config.keys import ACTOR, MODEL, flatten
from trainer.console import Console
from trainer.errors import UserError
from trainer.files import written_aside
from workers.errors import WorkerError

__all__ = ["main"]


def export(source: Path, target: Path, *, adapter_only: bool = False, base_model: str | None = None) -> int:
    """Gives the checkpoint's step."""
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} exists and is not an empty folder. Give a new one.")
    if steps := checkpoints.steps_in(source):
        newest = checkpoints.folder_of(source, steps[-1])
        raise UserError(f"{source} is a run folder. Give one of its checkpoints, such as {newest}.")
    if (source / run_folder.FINAL_MODEL).is_dir():
        raise UserError(
            f"{source} is a run folder with no checkpoint. Its model needs no export: "
            f"it is in {source / run_folder.FINAL_MODEL}."
        )
    if (source / run_folder.METRICS).exists():
        raise UserError(
            f"{source} is a run folder with no checkpoint. A run saves them if trainer.save_freq is set."
        )
    checkpoint = checkpoints.read(source)
    if not checkpoint.origin.adapter and (adapter_only or base_model):
        flag = "--adapter-only" if adapter_only else "--base-model"
        raise UserError(f"{source} was trained in full and has no adapter. Leave out {flag}.")
    if adapter_only and base_model:
        raise UserError("An adapter by itself needs no base model. Leave out --base-model.")

    # These take seconds to import, which a mistyped path should not have to wait for.
    import torch
    import transformers

    from trainer.machine import torch_dtype
    from workers.families import model_class, reads_images
    from workers.images import copy_processor
    from workers.loading import load_config, load_model, load_tokenizer
    from workers.lora import ADAPTER, read_config
    from workers.state import DESCRIPTION, export_checkpoint, export_merged, fingerprint
    from workers.tokenizer_files import save_tokenizer

    transformers.logging.disable_progress_bar()
    settings, actor = flatten(checkpoint.config), source / checkpoints.ACTOR
    trusted = settings[f"{MODEL}.trust_remote_code"]
    dtype = torch_dtype(settings[f"{ACTOR}.fsdp_config.model_dtype"])
    description = load_config(str(actor / DESCRIPTION), trusted)
    target.parent.mkdir(parents=True, exist_ok=True)
    with written_aside(target) as draft:
        if adapter_only:
            shutil.copytree(actor / ADAPTER, draft)
        elif checkpoint.origin.adapter:
            path = base_model or str(read_config(str(actor / ADAPTER)).base_model_name_or_path)
            advice = "Give the model that the run started from with --base-model."
            try:
                base = load_model(
                    model_class(description),
                    path,
                    dtype=dtype,
                    device=torch.device("cpu"),
                    trust_remote_code=trusted,
                )
            except WorkerError as error:
                raise UserError(f"{error}\n{advice}") from None
            if fingerprint(base) != checkpoint.origin.model:
                raise UserError(
                    f"{path} has other weights than those that the adapter was trained on. {advice}"
                )
            export_merged(actor, base, draft)
        else:
            export_checkpoint(actor, draft, dtype, trusted)
        save_tokenizer(load_tokenizer(str(actor / DESCRIPTION), trusted), draft)
        if reads_images(description):
            copy_processor(str(actor / DESCRIPTION), draft)
    return checkpoint.progress.step


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog=command_name("trainer.export"), description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="a global_step_N folder")
    parser.add_argument("out", type=Path, help="the folder to write, which must be new or empty")
    parser.add_argument("--adapter-only", action="store_true", help="write a LoRA run's adapter alone")
    parser.add_argument("--base-model", help="the model that a LoRA run started from, if it has moved")
    args, console = parser.parse_args(arguments), Console()
    try:
        source, target = args.checkpoint.expanduser(), args.out.expanduser().resolve()
        export(source, target, adapter_only=args.adapter_only, base_model=args.base_model)
    except (UserError, WorkerError, OSError) as error:
        console.error(str(error))
        return 1
    console.say(f"Wrote {args.out}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
