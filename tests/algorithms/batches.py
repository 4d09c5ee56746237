"""Padded test cases as the `Batch` that the formulas read."""

from dataclasses import replace

from workers.records import Batch, Group, Response


def batch_of(mask, **matrices):
    """Every row becomes a response as long as the matrices are wide, and `mask` its loss mask."""
    batch = Batch.of([Group([0], [Response.of([0] * mask.shape[1]) for _ in mask])])
    fields = {name: None if matrix is None else matrix.flatten() for name, matrix in matrices.items()}
    return replace(batch, loss_mask=mask.flatten(), **fields)
