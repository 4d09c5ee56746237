"""Write a checkpoint's model as a folder that transformers loads."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from trainer.base.errors import UserError
from trainer.base.files import written_atomically
from trainer.config.keys import ACTOR, MODEL, ROLLOUT, Flat, flatten
from trainer.store import checkpoints, run_folder
from workers.errors import WorkerError

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedModel


def export(
    source: Path,
    target: Path,
    *,
    adapter_only: bool = False,
    base_model: str | None = None,
    dtype: str | None = None,
    trust_remote_code: bool = False,
) -> int:
    """Write the policy that the run sampled from or, given a `dtype`, its master weights in that precision.

    Returns the checkpoint's step.
    """
    run_folder.require_new(target, "Give a new one.")
    if newest := checkpoints.newest_in(source):
        raise UserError(f"{source} is a run folder. Give one of its checkpoints, such as {newest}.")
    if (source / run_folder.FINAL_MODEL).is_dir():
        raise UserError(
            f"{source} is a run folder with no checkpoint. Its model needs no export: "
            f"it is in {source / run_folder.FINAL_MODEL}."
        )
    if (source / run_folder.METRICS).exists():
        raise UserError(f"{source} is a run folder with no checkpoint, and no final model.")
    checkpoint = checkpoints.read(source)
    if not checkpoint.origin.adapter and (adapter_only or base_model):
        flag = "--adapter-only" if adapter_only else "--base-model"
        raise UserError(f"{source} was trained in full and has no adapter. Leave out {flag}.")
    if adapter_only and base_model:
        raise UserError("An adapter by itself needs no base model. Leave out --base-model.")
    if adapter_only and dtype:
        raise UserError("An adapter by itself is always in float32. Leave out --dtype.")

    # These take seconds to import, which a mistyped path should not have to wait for.
    import torch

    from workers.model.files.state import DESCRIPTION, fingerprint
    from workers.model.lora import ADAPTER, read_config
    from workers.training.export import export_checkpoint, export_merged

    settings, actor = flatten(checkpoint.config), source / checkpoints.ACTOR
    trusted = _may_run_code(actor / DESCRIPTION, settings, trust_remote_code)
    actor_dtype = getattr(torch, dtype or settings[f"{ACTOR}.fsdp_config.dtype"])
    engine_dtype = getattr(torch, dtype or settings[f"{ROLLOUT}.dtype"])
    with _model_folder(target, actor / DESCRIPTION, trusted) as draft:
        if adapter_only:
            shutil.copytree(actor / ADAPTER, draft)
        elif checkpoint.origin.adapter:
            path = base_model or str(read_config(str(actor / ADAPTER)).base_model_name_or_path)
            advice = "Give the model that the run started from with --base-model."
            try:
                overrides = settings.get(f"{MODEL}.override_config")
                base = _load(path, actor / DESCRIPTION, actor_dtype, trusted, overrides)
            except WorkerError as error:
                raise UserError(f"{error}\n{advice}") from None
            if fingerprint(base) != checkpoint.origin.model:
                raise UserError(
                    f"{path} has other weights than those that the adapter was trained on. {advice}"
                )
            export_merged(actor, base, draft, engine_dtype)
        else:
            export_checkpoint(actor, draft, actor_dtype, engine_dtype, trusted)
    return checkpoint.progress.step


def convert_final_model(source: Path, target: Path, dtype: str, trust_remote_code: bool) -> None:
    """Write a run's final model in another precision."""
    run_folder.require_new(target, "Give a new one.")
    run = source.resolve().parent
    settings = run_folder.read_config(run) if (run / run_folder.CONFIG).exists() else {}
    trusted = _may_run_code(source, settings, trust_remote_code)

    import torch

    from workers.training.export import export_model

    with _model_folder(target, source, trusted) as draft:
        export_model(_load(str(source), source, torch.float32, trusted), draft, getattr(torch, dtype))


def _may_run_code(description: Path, settings: Flat, is_allowed: bool) -> bool:
    """Run a model's code only if the run did and the user allows it now: a checkpoint cannot vouch for it."""
    has_code = any(b'"auto_map"' in file.read_bytes() for file in description.glob("*config.json"))
    if not (has_code and settings.get(f"{MODEL}.trust_remote_code", is_allowed)):
        return False
    if not is_allowed:
        raise UserError(
            f"The model in {description} runs code of its own. If you trust it, give --trust-remote-code."
        )
    return True


def _load(
    path: str, description: Path, dtype: "torch.dtype", trusted: bool, overrides: Flat | None = None
) -> "PreTrainedModel":
    import torch

    from workers.model.families import model_class
    from workers.model.files.loading import load_config, load_model

    auto_class = model_class(load_config(str(description), trusted))
    return load_model(
        auto_class,
        path,
        dtype=dtype,
        device=torch.device("cpu"),
        trust_remote_code=trusted,
        overrides=overrides,
    )


@contextmanager
def _model_folder(target: Path, description: Path, trusted: bool) -> Iterator[Path]:
    """Yield a place for the weights, then add the tokenizer and processor from `description`."""
    import transformers

    from workers.model.files.layout import FileLayout, read_processor
    from workers.model.files.loading import load_tokenizer
    from workers.model.files.tokenizer_files import save_tokenizer

    transformers.logging.disable_progress_bar()
    target.parent.mkdir(parents=True, exist_ok=True)
    with written_atomically(target) as draft:
        yield draft
        save_tokenizer(load_tokenizer(str(description), trusted), draft)
        FileLayout(processor=read_processor(str(description))).write_processor(draft)
