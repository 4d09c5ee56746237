"""On a CPU, the embedding, the head and the linear layers add to their gradient where it lies.

Autograd would make up to three more tensors of that size in each pass, and go through memory again to add
them. For each of the vocabulary's the heap also grows although it has room, in smaller pieces.
Once a model has gradients, `torch.autograd.grad` would therefore change them.
"""

import torch
from torch import Tensor, nn

_MASTER = "cohort_master"


def sum_gradient_in(master: nn.Parameter, working_copy: nn.Parameter) -> None:
    setattr(working_copy, _MASTER, master)


def gradient_in_place(weight: Tensor) -> Tensor | None:
    """A working copy has its master's. None before there is one, and for FSDP, which takes it away."""
    if torch.compiler.is_compiling():
        return None
    owner = getattr(weight, _MASTER, weight)
    fits = weight.is_cpu and owner.is_leaf and owner.dtype == torch.float32 and owner.is_contiguous()
    return owner.grad if fits else None


def add_embedding_gradient_in_place(embedding: nn.Module) -> None:
    embedding.register_forward_pre_hook(_choose_layout)


def _choose_layout(embedding: nn.Embedding, _: object) -> None:
    # A sparse gradient is added to a dense one row by row.
    embedding.sparse = gradient_in_place(embedding.weight) is not None
