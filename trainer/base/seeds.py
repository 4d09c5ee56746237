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
    AGENT = 11
    CHOSEN_TOKENS = 12
    RESAMPLING = 13


def generator(seed: int, stream: Stream, *identity: int) -> np.random.Generator:
    return np.random.default_rng([seed, stream, *identity])


def seed_globally(seed: int, *identity: int) -> None:
    """Seed the global generators of Python, NumPy and torch. Only an entry point may leave them so."""
    derived = int(generator(seed, Stream.GLOBAL, *identity).integers(2**32))
    random.seed(derived)
    np.random.seed(derived)
    # torch.manual_seed would reseed every GPU too.
    torch.default_generator.manual_seed(derived)


@contextmanager
def seeded_globally(seed: int, *identity: int) -> Iterator[None]:
    """Seed the global generators for a block, and restore the caller's afterwards.

    Cohort draws nothing from them, but a user's function may, on either thread.
    """
    with _GLOBAL_GENERATORS, torch.random.fork_rng(devices=[]):
        python_state, numpy_state = random.getstate(), np.random.get_state()
        seed_globally(seed, *identity)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
