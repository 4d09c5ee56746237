"""Random streams are derived from what they are for, so none depends on what was drawn before it."""

import random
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
    GLOBAL = 7
    START = 8
    ADAPTER = 9
    BASELINE = 10


def generator(seed: int, stream: Stream, *identity: int) -> np.random.Generator:
    return np.random.default_rng([seed, stream, *identity])


def seed_global_generators(seed: int, stream: Stream, step: int) -> None:
    """Cohort draws nothing from them, but a user's own code may."""
    derived = int(generator(seed, Stream.GLOBAL, stream, step).integers(2**32))
    random.seed(derived)
    np.random.seed(derived)
    torch.manual_seed(derived)
