"""Check the images of a run's rows, and make room for each in its prompt."""

from array import array
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from trainer.base.errors import UserError
from trainer.base.progress import with_progress
from trainer.config.keys import MODEL
from trainer.data.images.column import Stored
from trainer.data.images.tokens import ImageTokens
from trainer.data.rows import Rows
from trainer.data.token_cache import Tokens
from workers.model.families import VISION_PARTS
from workers.model.images import decode
from workers.runtime.hardware import usable_cpus

# By row: where each of its images lies in its prompt.
ImageSpans = dict[int, list[range]]


def image_size(data: bytes, where: str) -> tuple[int, int]:
    """It is decoded whole, so that a damaged one is found now and not in the middle of the run."""
    try:
        return decode(data).size
    except ValueError as error:
        raise UserError(f"{where} {error}.") from None


def unreadable_image(where: str) -> UserError:
    return UserError(
        f"{where} is an image, but {MODEL}.path reads only text here. Give a model of one of the types "
        f"{', '.join(VISION_PARTS)}, or remove such rows."
    )


def _sizes(rows: Rows, chosen: np.ndarray) -> dict[int, list[tuple[int, int]]]:
    def size(stored: Stored) -> tuple[int, int]:
        return image_size(rows.image_column.read(stored), stored.where)

    indices = [index for index in chosen.data if index in rows.images] if rows.images else []
    with ThreadPoolExecutor(min(usable_cpus(), 8)) as pool:
        sizes = pool.map(lambda index: list(map(size, rows.images[index])), indices)
        return dict(zip(indices, with_progress(sizes, "Checking images", len(indices)), strict=True))


def place_images(
    rows: Rows, chosen: np.ndarray, tokens: Tokens, images: ImageTokens | None
) -> tuple[np.ndarray, np.ndarray, ImageSpans]:
    """Each prompt's length and all ids, as in `tokens` but with the placeholders expanded."""
    if images is None:
        if rows.images and (pictured := rows.images.keys() & set(chosen.data)):
            raise unreadable_image(rows.images[min(pictured)][0].where)
        return tokens.lengths, tokens.ids, {}
    sizes, lengths, ids, spans, end = _sizes(rows, chosen), array("i"), array("i"), ImageSpans(), 0
    for index, length in zip(chosen.data, tokens.lengths.tolist(), strict=True):
        end += length
        own, found = images.expand(
            tokens.ids[end - length : end].tolist(), sizes.get(index, []), rows[index].where
        )
        lengths.append(len(own))
        ids.fromlist(own)
        if found:
            spans[index] = found
    return np.frombuffer(lengths, np.int32), np.frombuffer(ids, np.int32), spans
