"""Read and write a tokenizer's files."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast
from transformers.models.auto.tokenization_auto import get_tokenizer_config, tokenizer_class_from_name
from transformers.utils import cached_file

from workers.model.files.tokenizer_text import HARD_SAMPLE, PLAIN_SAMPLE, keeps

# What pre-tokenizers split in different ways.
_SPLIT_SAMPLE = (
    f"{HARD_SAMPLE}123 1234567890 2024, 1000.50 and  100\n\n   9 It'S camelCase f(x):\n        return [0];\n"
)


def read_tokenizer(source: str, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    """transformers builds the class that a config names, round the vocabulary alone of tokenizer.json.

    Under the wrong name that loses text, as with a byte-level vocabulary in Llama's class. For some model
    types it overrules the name, and may split text otherwise. The file is then taken as it stands.
    """
    # Mistral publishes some models with tekken.json alone, in which `AutoTokenizer` finds no end token.
    if not _file(source, "tokenizer_config.json") and (tekken := _file(source, "tekken.json")):
        # Beside mistral-common this imports pydantic, which the GPU check must do without.
        from transformers.integrations.mistral import convert_tekken_tokenizer

        return convert_tekken_tokenizer(tekken)
    # Beside vLLM, transformers would prefer Mistral's own tokenizer, which has no chat template.
    tokenizer = AutoTokenizer.from_pretrained(
        source, trust_remote_code=trust_remote_code, mistral_format=False
    )
    lost = [sample for sample in (PLAIN_SAMPLE, HARD_SAMPLE) if not keeps(tokenizer, sample)]
    is_overruled = _is_overruled(source, tokenizer)
    if (lost or is_overruled) and _file(source, "tokenizer.json"):
        as_saved = PreTrainedTokenizerFast.from_pretrained(source)
        if any(keeps(as_saved, sample) for sample in lost) or (
            is_overruled and keeps(as_saved, PLAIN_SAMPLE) and _split(as_saved) != _split(tokenizer)
        ):
            tokenizer = as_saved
    # Older processors keep the template where a tokenizer does not look.
    if not tokenizer.chat_template and (file := _file(source, "chat_template.json")):
        tokenizer.chat_template = json.loads(Path(file).read_bytes())["chat_template"]
    # Left on from training, it would split a prompt in another way each time.
    if tokenizer.is_fast and getattr(tokenizer.backend_tokenizer.model, "dropout", None):
        tokenizer.backend_tokenizer.model.dropout = None
    return tokenizer


def _file(source: str, name: str) -> str | None:
    return cached_file(source, name, _raise_exceptions_for_missing_entries=False)


def _is_overruled(source: str, tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether transformers chose a class of its own that the folder does not name."""
    chosen, named = type(tokenizer), get_tokenizer_config(source).get("tokenizer_class")
    if not named or chosen is PreTrainedTokenizerFast or not chosen.__module__.startswith("transformers."):
        return False
    return tokenizer_class_from_name(named.removesuffix("Fast")) is not chosen


def _split(tokenizer: PreTrainedTokenizerBase) -> list[int] | None:
    with suppress(Exception):  # The tokenizers library raises a bare one for text that it has no token for.
        return tokenizer.encode(_SPLIT_SAMPLE, add_special_tokens=False, verbose=False)
    return None


def save_tokenizer(tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """A failed write is an `OSError`, like any other."""
    try:
        tokenizer.save_pretrained(folder)
    except Exception as error:
        # The tokenizers library raises a bare Exception, with the system's code only in its text.
        if code := re.search(r"\(os error (\d+)\)", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1]))) from error
        raise
