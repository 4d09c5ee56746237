"""Hold out a share of the training rows for validation."""

from array import array
from dataclasses import replace

import numpy as np

from data_prep.convert.splitting import held_out_keys, text_key
from trainer.base.errors import UserError
from trainer.base.progress import with_progress
from trainer.config.schema import Data
from trainer.data.prompts import PromptSet, choose_prompts
from trainer.data.rows import Rows


def hold_out(rows: Rows, data: Data, seed: int) -> tuple[PromptSet, PromptSet]:
    """Return the training and the validation prompts, without tokens.

    A hash of each prompt decides its side. So equal prompts stay together, and no seed, row order or
    other column plays a part: a resumed run, a sweep's jobs and an evaluation all hold out the same rows.
    """
    assert data.val_fraction
    keys = array(
        "Q",
        with_progress((_key(rows, index, data) for index in range(len(rows))), "Holding out rows", len(rows)),
    )
    if min(keys) == max(keys):
        raise UserError(
            "data.val_fraction cannot hold out any rows, as all have the same prompt. Give more rows, or "
            "set data.val_files in its place."
        )
    is_held = np.isin(keys, np.fromiter(held_out_keys(keys, data.val_fraction), np.uint64))
    trained, held = np.flatnonzero(~is_held), np.flatnonzero(is_held)
    training = choose_prompts(rows, trained, data.train_max_samples, data, seed)
    validation = choose_prompts(rows, held, data.val_max_samples, data, seed)
    return (
        replace(training, other_side=("held out for validation", len(held))),
        replace(validation, other_side=("kept for training", len(trained))),
    )


def _key(rows: Rows, index: int, data: Data) -> int:
    prompt = rows[index].prompt
    texts = [prompt] if isinstance(prompt, str) else [message["content"] for message in prompt]
    # Trying another data.system_prompt must not move rows to the other side.
    texts = texts[1:] if data.system_prompt else texts
    return text_key([*texts, *(str(image.checksum) for image in rows.images.get(index, ()))])
