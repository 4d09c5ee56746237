"""Random streams are derived from what they are for, so none depends on what was drawn before it."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

import numpy as np
import torch


class Stream(IntEnum):
    # The numbers are part of every seed: changing one changes users' runs.
    ROW_CHOICE = 1
    ROW_ORDER = 2
    ROLLOUT = 3
    VALIDATION = 4
    MINI_BATCHES = 5
    BOOTSTRAP = 6


def generator(seed: int, stream: Stream, *identity: int) -> np.random.Generator:
    return np.random.default_rng([seed, stream, *identity])


def seed_global_generators(seed: int) -> None:
    """Cohort draws nothing from them, but a user's reward function may."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


@contextmanager
def global_generators_kept() -> Iterator[None]:
    """So that what a reward function draws in validation does not change the training that follows."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
        yield
    random.setstate(python_state)
    np.random.set_state(numpy_state)
