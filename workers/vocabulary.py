"""On a CPU, the embedding and the head add to their gradient where it lies.

Autograd would make up to three more tensors of that size in each pass, and for each of them the heap grows
although it has room, in smaller pieces.
"""

import torch
from torch import Tensor, nn


def gradient_in_place(weight: Tensor) -> Tensor | None:
    """None before there is one, and for working copies and FSDP, which take theirs away after each pass."""
    return weight.grad if weight.is_leaf and weight.is_cpu and weight.dtype == torch.float32 else None


def add_embedding_gradient_in_place(embedding: nn.Module) -> None:
    embedding.register_forward_pre_hook(_choose_layout)


def _choose_layout(embedding: nn.Embedding, _: object) -> None:
    # Autograd adds a sparse gradient to a dense one row by row.
    embedding.sparse = gradient_in_place(embedding.weight) is not None
