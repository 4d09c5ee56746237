"""Read configs, tokenizers and weights from a folder or the hub, with errors that a user can act on."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
from transformers import (
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PretrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import GENERATION_CONFIG_NAME, cached_file

from workers.errors import WorkerError
from workers.families import model_class


@contextmanager
def reading(what: str, path: str) -> Iterator[str]:
    """Yield the path to read. The libraries raise many kinds of error for one damaged or missing file."""
    local = Path(path).expanduser()
    if not local.exists() and (path.startswith(("/", ".", "~")) or path.count("/") > 1):
        raise WorkerError(f"There is no model folder {path}. Give a transformers folder or a hub name.")
    try:
        yield str(local) if local.exists() else path
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise WorkerError(f"Cannot read the {what} of {path}: {cause}") from error


def load_config(path: str, trust_remote_code: bool) -> PretrainedConfig:
    with reading("config", path) as source:
        return AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)


def load_tokenizer(path: str, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    with reading("tokenizer", path) as source:
        # Beside vLLM, transformers would prefer Mistral's own tokenizer, which has no chat template.
        tokenizer = AutoTokenizer.from_pretrained(
            source, trust_remote_code=trust_remote_code, mistral_format=False
        )
    # For a folder without tokenizer files, transformers may build one that knows only special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise WorkerError(f"{path} has no tokenizer. Save the model's tokenizer into that folder.")
    return tokenizer


def load_model(
    auto_class: Any,
    path: str,
    *,
    dtype: torch.dtype | Literal["auto"],
    device: torch.device,
    trust_remote_code: bool,
    **options: Any,
) -> PreTrainedModel:
    """Load a model in evaluation mode. Weights that the checkpoint lacks are an error, not random."""
    with reading("weights", path) as source:
        model, report = auto_class.from_pretrained(
            source, dtype=dtype, trust_remote_code=trust_remote_code, output_loading_info=True, **options
        )
    if missing := sorted(report["missing_keys"]):
        raise WorkerError(
            f"{path} lacks {len(missing)} of the weights of a {type(model).__name__}, such as {missing[0]}. "
            "Give a checkpoint that was trained as that kind of model."
        )
    return model.to(device).eval()


def load_end_ids(path: str, config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase) -> frozenset[int]:
    """Every token that ends a response. Chat models often name theirs in only one of three places."""
    sources: list[Any] = [config.get_text_config(), tokenizer]
    with reading("generation config", path) as source:
        if cached_file(source, GENERATION_CONFIG_NAME, _raise_exceptions_for_missing_entries=False):
            sources.append(GenerationConfig.from_pretrained(source))
    ids: set[int] = set()
    for named in (getattr(source, "eos_token_id", None) for source in sources):
        if named is not None:
            ids.update([named] if isinstance(named, int) else named)
    return frozenset(ids)


def load_outline(path: str, trust_remote_code: bool) -> PreTrainedModel:
    """A causal model's layers and shapes, without weights."""
    config = load_config(path, trust_remote_code)
    with reading("config", path), torch.device("meta"):
        return model_class(config).from_config(config, trust_remote_code=trust_remote_code)
