"""Random streams are derived from what they are for, so none depends on what was drawn before it."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

import numpy as np
import torch

_GLOBAL_GENERATORS = threading.Lock()


class Stream(IntEnum):
    # The numbers are part of every seed: changing one changes users' runs.
    ROW_CHOICE = 1
    ROW_ORDER = 2
    ROLLOUT = 3
    VALIDATION = 4
    MINI_BATCHES = 5
    BOOTSTRAP = 6
    GLOBAL = 7
    START = 8
    ADAPTER = 9
    BASELINE = 10


def generator(seed: int, stream: Stream, *identity: int) -> np.random.Generator:
    return np.random.default_rng([seed, stream, *identity])


@contextmanager
def seeded_globally(seed: int, *identity: int) -> Iterator[None]:
    """Cohort draws nothing from the global generators, but a user's own function may, on either thread."""
    derived = int(generator(seed, Stream.GLOBAL, *identity).integers(2**32))
    with _GLOBAL_GENERATORS:
        random.seed(derived)
        np.random.seed(derived)
        torch.manual_seed(derived)
        yield
