"""The token ids of a run's rows: from the cache if it has them, else from the tokenizer."""

import hashlib
from array import array
from collections.abc import Callable, Iterator

import numpy as np

from data_prep.paths import local_path
from trainer.base.errors import UserError
from trainer.base.progress import with_progress
from trainer.config.schema import Data
from trainer.data.rendering import Renderer
from trainer.data.rows import Rows
from trainer.data.token_cache import Entry, Tokens

# Takes a row's place among the chosen ones, and what is wrong with it.
Refuse = Callable[[int, UserError], None]

_ROWS_AT_ONCE = 1024
# Below both, tokenising takes a few seconds at most.
_CACHED_FROM_ROWS = 10_000
_CACHED_FROM_BYTES = 10_000_000


def hard_limit(data: Data) -> int | None:
    """The length above which a prompt is dropped or refused. One that is truncated needs all its tokens."""
    return data.max_prompt_length if data.filter_overlong_prompts or data.truncation == "error" else None


def tokenise(rows: Rows, chosen: np.ndarray, data: Data, renderer: Renderer, refuse: Refuse) -> Tokens:
    """Tokenise the chosen rows. One that fails a check but may be dropped as too long is only listed."""
    faulty = array("i")

    def each_prompt() -> Iterator[list[int]]:
        for start in range(0, len(chosen), _ROWS_AT_ONCE):
            part = [rows[index] for index in chosen[start : start + _ROWS_AT_ONCE].tolist()]
            faults: dict[int, UserError] = {}
            encoded = renderer.encode(part, hard_limit(data), faults)
            for place, fault in sorted(faults.items()):
                # Images have yet to get their tokens.
                may_be_long = (
                    len(encoded[place]) > data.max_prompt_length or chosen[start + place] in rows.images
                )
                if data.filter_overlong_prompts and may_be_long and encoded[place]:
                    faulty.append(start + place)
                else:
                    refuse(start + place, fault)
            yield from encoded

    lengths, ids = array("i"), array("i")
    for prompt_ids in with_progress(each_prompt(), "Tokenising prompts", len(chosen)):
        lengths.append(len(prompt_ids))
        ids.fromlist(prompt_ids)
    return Tokens(np.asarray(lengths), np.asarray(ids), np.asarray(faulty), dict(renderer.clock))


def tokenise_cached(
    rows: Rows, chosen: np.ndarray, data: Data, renderer: Renderer, refuse: Refuse, warnings: list[str]
) -> tuple[Tokens, str]:
    """As `tokenise`, through the cache if the rows are many. Also returns what the cache did."""
    size = rows.prompt_bytes * len(chosen) // max(1, len(rows))
    if not data.cache_dir or (len(chosen) < _CACHED_FROM_ROWS and size < _CACHED_FROM_BYTES):
        return tokenise(rows, chosen, data, renderer, refuse), ""
    try:
        key = f"{rows.prompt_digest} {hashlib.sha256(chosen.data).hexdigest()} {renderer.fingerprint}"
    except OSError as error:
        warnings.append(
            "Token ids cannot be cached, as the temporary folder cannot be written "
            f"({error.strerror or error}). Set TMPDIR to another folder."
        )
        return tokenise(rows, chosen, data, renderer, refuse), ""
    # Only a huge prompt's ids depend on the length limit. Without such prompts, one entry serves every limit.
    folder = local_path(data.cache_dir)
    entry = Entry(folder, f"{key} {hard_limit(data) if rows.has_huge_prompts else None}")
    if cached := _read_if_current(entry, renderer, warnings):
        return cached, f"token ids from the cache in {folder}"
    tokens = tokenise(rows, chosen, data, renderer, refuse)
    try:
        entry.write(tokens)
    except OSError as error:
        warnings.append(
            f"Token ids cannot be cached in {folder} ({error.strerror or error}), so the next start will "
            "tokenise again. Set data.cache_dir to another folder, or to null."
        )
        return tokens, ""
    return tokens, f"token ids now cached in {folder}"


def _read_if_current(entry: Entry, renderer: Renderer, warnings: list[str]) -> Tokens | None:
    try:
        cached = entry.read()
    except Exception as error:  # Each kind of damage to an archive has another error.
        warnings.append(
            f"The cached token ids in {entry.file} cannot be used ({error}), and were made again."
        )
        return None
    if cached and any(renderer.now(form) != text for form, text in cached.clock.items()):
        warnings.append(
            "The chat template prints the date or time, which has changed, so the prompts were tokenised "
            "again. To keep them the same, set the template's date in data.apply_chat_template_kwargs."
        )
        return None
    return cached
