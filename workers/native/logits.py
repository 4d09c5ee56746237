"""Log-probs, entropy and their gradient for the logits `output * factor`, where the factor is positive."""

from ctypes import addressof, c_float

import torch
from torch import Tensor

from workers.native.library import address, call_for


def _call(name: str, output: Tensor, targets: Tensor, factor: float, *others: Tensor | None) -> None:
    rows, vocabulary = output.shape
    if targets.shape != (rows,) or ((targets < 0) | (targets >= vocabulary)).any():
        raise ValueError(f"The targets do not fit logits of {tuple(output.shape)}")
    targets, scale = targets.long().contiguous(), c_float(factor)
    addresses = (address(output), address(targets), addressof(scale), *map(address, others))
    call_for(output.dtype, name, *addresses, rows, vocabulary, torch.get_num_threads())


def scores(output: Tensor, targets: Tensor, factor: float) -> Tensor:
    """[rows, 2]: the target's log-prob and the entropy."""
    result = output.new_empty(len(output), 2, dtype=torch.float32)
    _call("score_logits", output, targets, factor, result)
    return result


def into_gradient(
    output: Tensor, targets: Tensor, factor: float, by_chosen: Tensor, by_entropy: Tensor | None
) -> None:
    """Overwrite `output` with the gradient of the logits."""
    weights = [
        w if w is None else w.reshape(len(output)).float().contiguous() for w in (by_chosen, by_entropy)
    ]
    _call("logits_gradient", output, targets, factor, *weights)
    # As an operation of torch's would, so that autograd refuses a second backward pass from this output.
    torch.autograd.graph.increment_version(output)
