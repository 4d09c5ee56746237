"""Find out what a model path names, and make it something that the workers can load."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from transformers import PreTrainedTokenizerBase
from transformers.utils import find_adapter_config_file

from trainer.base.errors import UserError
from trainer.config.keys import MODEL
from trainer.config.schema import Config
from trainer.setup.machine import decide_autos, from_anywhere
from trainer.store import checkpoints
from trainer.store.exporting import export
from workers.errors import WorkerError
from workers.model.files.loading import load_config, load_tokenizer, reading
from workers.model.files.model_folder import is_from_verl
from workers.model.files.weight_files import stored_tensors
from workers.model.lora import read_config


@dataclass(frozen=True)
class Loadable:
    description: str
    path: str
    adapter: str | None = None
    chat_template: str | None = None
    step: int = 0
    warnings: list[str] = field(default_factory=list)


def find_model(config: Config, scratch: Path) -> Loadable:
    """A checkpoint is exported into `scratch`."""
    model = config.actor_rollout_ref.model
    folder = Path(model.path).expanduser()
    if _is_written_by_a_run(folder):
        # Loading float32 weights in a lower precision would round small updates away.
        dtype = decide_autos(config).actor_rollout_ref.rollout.dtype
        try:
            step = export(
                folder,
                scratch / "model",
                base_model=config.eval.base_model,
                dtype=None if dtype == "float32" else dtype,
                trust_remote_code=model.trust_remote_code,
            )
        except UserError as error:
            message = str(error).replace("--trust-remote-code", f"{MODEL}.trust_remote_code=true")
            raise UserError(message.replace("--base-model", "eval.base_model")) from None
        return Loadable(f"{model.path}, the checkpoint of step {step}", str(scratch / "model"), step=step)
    with reading("config", model.path) as source:
        is_adapter = find_adapter_config_file(source) is not None
    if is_adapter and not config.eval.base_model:
        # This refuses one that lies beside whole weights.
        with reading("weights", model.path) as source:
            stored_tensors(source, None, download=False)
    if is_adapter:
        return _adapter(config, model.path, config.eval.base_model or _base_of(model.path))
    if config.eval.base_model:
        raise UserError(f"{model.path} is a whole model and not an adapter. Leave out eval.base_model.")
    if not (adapter := model.lora_adapter_path):
        return Loadable(model.path, model.path)
    # In a run's keys, this is the adapter that the run started from, which its exports already contain.
    if (base := _base_of(adapter)) and from_anywhere(base) == from_anywhere(model.path):
        return Loadable(f"{model.path} with the adapter {adapter}", model.path, adapter)
    warning = (
        f"{MODEL}.lora_adapter_path is not applied, as that adapter was made for {base!r}. To score it on "
        f"another model, give the adapter as {MODEL}.path and the model as eval.base_model."
    )
    return Loadable(model.path, model.path, warnings=[warning])


def _is_written_by_a_run(folder: Path) -> bool:
    """A checkpoint, even a damaged one, or a folder of them. Export tells the user what is wrong."""
    if any((folder / name).exists() for name in ("config.json", "adapter_config.json")):
        return False
    if is_from_verl(folder):
        return False
    is_named = re.fullmatch(r"global_step_\d+", folder.name)
    return bool(is_named or (folder / checkpoints.ACTOR).is_dir() or checkpoints.steps_in(folder))


def _base_of(adapter: str) -> str:
    return read_config(adapter).base_model_name_or_path or ""


def _as_one_template(tokenizer: PreTrainedTokenizerBase) -> str:
    """A tokenizer may have another for rows with tools, but a run takes one text."""
    usual, for_tools = tokenizer.get_chat_template(), tokenizer.get_chat_template(tools=[])
    if usual == for_tools:
        return usual
    # Jinja drops a template's last line break, and here the first after each tag.
    usual, for_tools = usual.removesuffix("\n"), for_tools.removesuffix("\n")
    return f"{{% if tools %}}\n{for_tools}{{%+ else %}}\n{usual}{{%+ endif %}}"


def _adapter(config: Config, adapter: str, base: str) -> Loadable:
    trusted = config.actor_rollout_ref.model.trust_remote_code
    advice = f"Give the model under the adapter {adapter} as eval.base_model."
    if not base:
        raise UserError(f"The adapter names no base model. {advice}")
    try:
        load_config(base, trusted)
    except WorkerError as error:
        raise UserError(f"{error}\n{advice}") from None
    # An adapter may have been trained with another template than its base has.
    has_tokenizer = (Path(adapter).expanduser() / "tokenizer_config.json").exists()
    tokenizer = load_tokenizer(adapter, trusted) if has_tokenizer else None
    template = _as_one_template(tokenizer) if tokenizer and tokenizer.chat_template else None
    return Loadable(f"{base} with the adapter {adapter}", base, adapter, template)
