"""Padded test cases as the `Batch` that the formulas read, and keys as the formulas that they choose."""

from dataclasses import replace

import torch
from omegaconf import OmegaConf

from tests.runs import long_form
from trainer.config.keys import nest
from trainer.config.load import load
from trainer.setup.algorithm import choose_algorithm
from workers.records import Batch, Group, Response


def assert_matches(actual, expected, atol=1e-5):
    torch.testing.assert_close(actual, torch.tensor(expected, dtype=actual.dtype), rtol=1e-4, atol=atol)


def algorithm_of(keys):
    """The algorithm that these keys choose. A value may be a section."""
    required = {"data.train_files": "rows", "M.path": "model", "R.n": 2, "algorithm.adv_estimator": "grpo"}
    parts = [nest({long_form(key): value}) for key, value in [*required.items(), *keys.items()]]
    return choose_algorithm(load(OmegaConf.merge(*parts)).config)


def batch_of(mask, **matrices):
    """Every row becomes a response as long as the matrices are wide, and `mask` its loss mask."""
    batch = Batch.of([Group([0], [Response.of([0] * mask.shape[1]) for _ in mask])])
    fields = {name: None if matrix is None else matrix.flatten() for name, matrix in matrices.items()}
    return replace(batch, loss_mask=mask.flatten(), **fields)
