"""Check the images of a run's rows, and make room for each in its prompt."""

from array import array
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np

from trainer.base.errors import UserError
from trainer.base.progress import with_progress
from trainer.config.keys import MODEL
from trainer.data.images.tokens import ImageTokens
from trainer.data.rows import Rows
from trainer.data.token_cache import Tokens
from trainer.data.tokenising import Refuse
from workers.model.families import IMAGE_TYPES
from workers.model.images import decode
from workers.runtime.hardware import usable_cpus

# By row: where each of its images lies in its prompt.
ImageSpans = dict[int, list[range]]


def image_size(data: bytes, where: str) -> tuple[int, int]:
    """Decode the whole image, so that damage shows now and not in the middle of the run."""
    try:
        return decode(data).size
    except ValueError as error:
        raise UserError(f"{where} {error}.") from None


def place_images(
    rows: Rows, chosen: np.ndarray, tokens: Tokens, images: ImageTokens | None, refuse: Refuse
) -> tuple[np.ndarray, np.ndarray, ImageSpans]:
    """Return the lengths and ids of `tokens` with the placeholders expanded, and where the images lie."""
    with_images = rows.with_images(chosen)
    if images is None:
        for place in with_images:
            problem = (
                f"{rows.images[chosen[place]][0].where} is an image, but {MODEL}.path reads only text here. "
                f"Give a model of one of the types {', '.join(IMAGE_TYPES)}, or remove such rows."
            )
            refuse(place, UserError(problem))
        return tokens.lengths, tokens.ids, {}

    def sizes_of(place: int) -> list[tuple[int, int]] | UserError:
        try:
            return [image_size(rows.image_column.read(one), one.where) for one in rows.images[chosen[place]]]
        except UserError as error:
            return error

    sizes = {}
    with ExitStack() as stack:
        pool = ThreadPoolExecutor(min(usable_cpus(), 8))
        # A run that stops at a bad image need not wait for the others.
        stack.callback(pool.shutdown, cancel_futures=True)
        results = zip(with_images, pool.map(sizes_of, with_images), strict=True)
        for place, result in with_progress(results, "Checking images", len(with_images)):
            if isinstance(result, UserError):
                refuse(place, result)
            else:
                sizes[place] = result

    lengths, ids, spans, end = array("i"), array("i"), ImageSpans(), 0
    for place, (index, length) in enumerate(zip(chosen.data, tokens.lengths.tolist(), strict=True)):
        end += length
        prompt_ids = tokens.ids[end - length : end].tolist()
        try:
            prompt_ids, row_spans = images.expand(prompt_ids, sizes.get(place, []), rows[index].where)
            if row_spans:
                spans[index] = row_spans
        except UserError as error:
            refuse(place, error)
        lengths.append(len(prompt_ids))
        ids.fromlist(prompt_ids)
    return np.asarray(lengths), np.asarray(ids), spans
