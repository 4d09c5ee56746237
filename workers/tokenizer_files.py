"""Read and write a tokenizer's files."""

import os
import re
from pathlib import Path

from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast
from transformers.utils import cached_file

from workers.tokenizer_text import HARD_SAMPLE, PLAIN_SAMPLE, keeps


def read_tokenizer(source: str, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    """transformers builds the class that a config names, round the vocabulary alone of tokenizer.json.

    Under the wrong name that loses text, as with a byte-level vocabulary in Llama's class. The file is then
    taken as it stands.
    """
    # Beside vLLM, transformers would prefer Mistral's own tokenizer, which has no chat template.
    tokenizer = AutoTokenizer.from_pretrained(
        source, trust_remote_code=trust_remote_code, mistral_format=False
    )
    lost = [sample for sample in (PLAIN_SAMPLE, HARD_SAMPLE) if not keeps(tokenizer, sample)]
    if lost and cached_file(source, "tokenizer.json", _raise_exceptions_for_missing_entries=False):
        as_saved = PreTrainedTokenizerFast.from_pretrained(source)
        if any(keeps(as_saved, sample) for sample in lost):
            tokenizer = as_saved
    # Left on from training, it would split a prompt in another way each time.
    if tokenizer.is_fast and getattr(tokenizer.backend_tokenizer.model, "dropout", None):
        tokenizer.backend_tokenizer.model.dropout = None
    return tokenizer


def save_tokenizer(tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """A failed write is an `OSError`, like any other."""
    try:
        tokenizer.save_pretrained(folder)
    except Exception as error:
        # The tokenizers library raises a bare Exception, with the system's code only in its text.
        if found := re.search(r"\(os error (\d+)\)", str(error)):
            raise OSError(int(found[1]), os.strerror(int(found[1]))) from error
        raise
