"""The token ids of a run's rows: from the cache if it has them, else from the tokenizer."""

import hashlib
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from data_prep.paths import local_path
from trainer.base.errors import UserError
from trainer.base.progress import with_progress
from trainer.data.rendering import Renderer
from trainer.data.rows import Rows
from trainer.data.token_cache import Damaged, Entry, Tokens

_ROWS_AT_ONCE = 1024
# Below both, tokenising takes a few seconds at most.
_CACHED_FROM_ROWS = 10_000
_CACHED_FROM_BYTES = 10_000_000


@dataclass(frozen=True)
class Tokenised:
    tokens: Tokens
    # What the cache did, for the plan.
    cache_use: str = ""
    notes: list[str] = field(default_factory=list)


def tokenise(
    rows: Rows,
    chosen: np.ndarray,
    renderer: Renderer,
    cache_dir: str | None,
    limit: int | None = None,
    drops: bool = False,
) -> Tokenised:
    """Only a huge prompt's ids depend on `limit`. Without such prompts, one entry serves every limit.

    With `drops`, a prompt that may be over the limit is not refused for failing a check, but listed.
    """
    dropped_above = limit if drops else None
    limit = limit if rows.has_huge_prompts else None
    encode = partial(_encode, rows, chosen, renderer, limit, dropped_above)
    size = rows.prompt_bytes * len(chosen) // max(1, len(rows))
    if not cache_dir or (len(chosen) < _CACHED_FROM_ROWS and size < _CACHED_FROM_BYTES):
        return Tokenised(encode())
    folder, notes = local_path(cache_dir), []
    try:
        key = f"{rows.prompt_digest} {hashlib.sha256(chosen.data).hexdigest()} {renderer.fingerprint}"
    except OSError as error:
        notes.append(
            "Token ids cannot be cached, as the temporary folder cannot be written "
            f"({error.strerror or error}). Set TMPDIR to another folder."
        )
        return Tokenised(encode(), notes=notes)
    entry = Entry(folder, f"{key} {limit}" if limit else key)
    try:
        if cached := entry.read():
            if all(renderer.now(form) == text for form, text in cached.clock.items()):
                return Tokenised(cached, f"token ids from the cache in {folder}")
            notes.append(
                "The chat template prints the date or time, which has changed, so the prompts were tokenised "
                "again. To keep them the same, set the template's date in data.apply_chat_template_kwargs."
            )
            del cached
    except (Damaged, OSError) as error:
        notes.append(f"The cached token ids in {entry.file} cannot be used ({error}), and were made again.")
    tokens = encode()
    try:
        entry.write(tokens)
    except OSError as error:
        notes.append(
            f"Token ids cannot be cached in {folder} ({error.strerror or error}), so the next start will "
            "tokenise again. Set data.cache_dir to another folder, or to null."
        )
        return Tokenised(tokens, notes=notes)
    return Tokenised(tokens, f"token ids now cached in {folder}", notes)


def _encode(
    rows: Rows, chosen: np.ndarray, renderer: Renderer, limit: int | None, dropped_above: int | None
) -> Tokens:
    faulty = array("i")

    def each_prompt() -> Iterator[list[int]]:
        for start in range(0, len(chosen), _ROWS_AT_ONCE):
            part = [rows[index] for index in chosen[start : start + _ROWS_AT_ONCE].tolist()]
            faults: dict[int, UserError] = {}
            encoded = renderer.encode(part, limit, faults if dropped_above else None)
            for place, fault in sorted(faults.items()):
                # Images have yet to get their tokens.
                if len(encoded[place]) <= (dropped_above or 0) and chosen[start + place] not in rows.images:
                    raise fault
                faulty.append(start + place)
            yield from encoded

    lengths, ids = array("i"), array("i")
    for own in with_progress(each_prompt(), "Tokenising prompts", len(chosen)):
        lengths.append(len(own))
        ids.fromlist(own)
    return Tokens(
        np.frombuffer(lengths, np.int32),
        np.frombuffer(ids, np.int32),
        dict(renderer.clock),
        np.array(faulty, np.int32),
    )
