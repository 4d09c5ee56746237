"""Choose the rows that `cohort check` tokenises, when all of them would take more than a few seconds."""

from collections.abc import Hashable

import numpy as np

from trainer.data.rendering import Renderer
from trainer.data.rows import Rows
from trainer.data.tokenizer_check import Alphabet

_MAX_CHARACTERS = 3_000_000
_MIN_ROWS = 200
_LONGEST_SHARE = 0.05
_MAX_UNUSUAL = 1_000


def sample_rows(
    rows: Rows, chosen: np.ndarray, limit: int, renderer: Renderer
) -> tuple[np.ndarray, np.ndarray]:
    """Return a sorted subset of the row indices `chosen`, and a mask of those that were drawn at random.

    Up to `limit` are drawn. The longest and the unusual rows are added, as the likeliest to stop a run.
    """
    sizes = np.fromiter((len(str(rows[index].prompt)) for index in chosen.data), int, len(chosen))
    affordable = _MAX_CHARACTERS * len(chosen) // max(1, int(sizes.sum()))
    count = _MIN_ROWS if rows.with_images(chosen) else min(limit, max(affordable, _MIN_ROWS))
    if count >= len(chosen):
        return chosen, np.ones(len(chosen), bool)
    drawn = np.random.default_rng(0).choice(chosen, count, replace=False)
    longest = np.argsort(-sizes, kind="stable")[: max(1, int(count * _LONGEST_SHARE))]
    longest = longest[: 1 + np.searchsorted(np.cumsum(sizes[longest]), _MAX_CHARACTERS // 2)]
    sample = np.unique([*drawn, *chosen[longest], *_unusual(rows, chosen, renderer)])
    return sample, np.isin(sample, drawn)


def _unusual(rows: Rows, chosen: np.ndarray, renderer: Renderer) -> set[int]:
    """Find the rows that a template or tokenizer may fail on, though it takes all rows before them."""
    unusual, alphabet = set[int](), Alphabet()
    # Of each kind, the length and index of the row that is least likely to be dropped as too long.
    shortest: dict[Hashable, tuple[int, int]] = {}
    for index in chosen.data:
        prompt = (row := rows[index]).prompt
        text = prompt if isinstance(prompt, str) else "".join(message["content"] for message in prompt)
        known = shortest.get(kind := renderer.kind_of(row))
        if not known or len(text) < known[0]:
            shortest[kind] = len(text), index
        if not known or not alphabet.covers(text) or renderer.special_token_in(row):
            unusual.add(index)
            alphabet.add(text)
            if len(unusual) == _MAX_UNUSUAL:
                break
    return unusual | {index for _, index in shortest.values()}
