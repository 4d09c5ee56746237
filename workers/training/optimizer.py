"""AdamW with gradient clipping, on master weights where the model computes in a lower precision."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from workers.model.rounding import DROPPED_BITS, add_offsets
from workers.native.gradients import sum_gradient_in
from workers.native.library import serves
from workers.native.rows import add_to_floats
from workers.settings import OptimizerSettings
from workers.training.loss_scale import LossScale


class Optimizer:
    """Casts the model's weights to `compute_dtype` and keeps the originals, as FSDP's mixed precision does.

    Small updates vanish when added to 16-bit weights, so gradients are summed and applied in the
    precision that the model was loaded in. Such masters carry the offsets of `rounding.py`, by their
    names in `model`. A plain cast, ours or FSDP's, then rounds them without bias and at no cost in a step.
    """

    def __init__(
        self, model: nn.Module, settings: OptimizerSettings, compute_dtype: torch.dtype | None
    ) -> None:
        self._clip_grad = settings.clip_grad
        # The updates that have begun to change the weights.
        self.updates = 0
        # One for each of the model's parameters, in order.
        self.masters: list[nn.Parameter] = []
        self._working_copies: list[tuple[nn.Parameter, nn.Parameter]] = []
        self._with_offsets: dict[str, nn.Parameter] = {}
        for name, weight in model.named_parameters():
            master = weight
            # FSDP makes its own working copies.
            if compute_dtype not in (None, weight.dtype) and not isinstance(weight, DTensor):
                original, weight.data = weight.data, weight.data.to(compute_dtype)
                if weight.requires_grad:
                    master = nn.Parameter(original)
                    self._working_copies.append((weight, master))
                    sum_gradient_in(master, weight)
                    weight.register_post_accumulate_grad_hook(partial(_move_gradient, master))
            if master.requires_grad and master.dtype == torch.float32 and compute_dtype in DROPPED_BITS:
                # The policy starts as the model does in that precision, and so equal to its reference.
                master.detach().copy_(master.detach().to(compute_dtype))
                self._with_offsets[name] = master
            self.masters.append(master)
        self._trained = [master for master in self.masters if master.requires_grad]
        self.compute_dtype = compute_dtype or self._trained[0].dtype
        self._add_offsets(1)
        self.loss_scale = LossScale() if self.compute_dtype == torch.float16 else None
        # One operation cannot span meshes, and split experts have their own.
        by_mesh: dict[object, list[nn.Parameter]] = {}
        for master in self._trained:
            by_mesh.setdefault(getattr(master, "device_mesh", None), []).append(master)
        self._adamw = torch.optim.AdamW(
            [{"params": masters} for masters in by_mesh.values()],
            betas=settings.betas,
            eps=settings.eps,
            weight_decay=settings.weight_decay,
            fused=True,
        )

    @torch.no_grad()
    def allocate_gradients(self) -> None:
        for master in self._trained:
            if master.grad is None:
                master.grad = torch.zeros_like(master)

    def scaled(self, loss: Tensor) -> Tensor:
        return loss * self.loss_scale.value if self.loss_scale else loss

    @torch.no_grad()
    def unscale_gradients(self) -> None:
        if self.loss_scale:
            for gradient in (master.grad for master in self._trained if master.grad is not None):
                gradient.div_(self.loss_scale.value)

    @torch.no_grad()
    def step(self, lr: float) -> float:
        """Apply and clear the gradient, and return its norm before clipping. A non-finite one is dropped."""
        # A backward pass that was left out is a zero gradient: momentum and weight decay still act.
        self.allocate_gradients()
        groups = self._adamw.param_groups
        norm = math.hypot(*(_norm([master.grad for master in group["params"]]) for group in groups))
        if math.isfinite(norm):
            self.updates += 1
            for group in groups:
                group["lr"] = lr
                if norm > self._clip_grad:
                    total_norm = torch.tensor(norm, dtype=torch.float64)
                    nn.utils.clip_grads_with_norm_(group["params"], self._clip_grad, total_norm)
            self._adamw.step()
            self.publish()
        self.drop_gradients()
        return norm

    @torch.no_grad()
    def publish(self) -> None:
        """Copy the master weights into the model."""
        for weight, master in self._working_copies:
            weight.copy_(master)

    def drop_gradients(self) -> None:
        self._adamw.zero_grad()

    @contextmanager
    def without_offsets(self) -> Iterator[None]:
        """The masters as a checkpoint holds them, so that it can be resumed in any precision."""
        self._add_offsets(-1)
        try:
            yield
        finally:
            self._add_offsets(1)

    def moments(self) -> list[Tensor]:
        return [state[name] for state in self._adamw.state.values() for name in ("exp_avg", "exp_avg_sq")]

    def state_of(self, master: nn.Parameter) -> dict[str, Tensor]:
        """AdamW's own tensors for a weight, made as it would make them if it has not stepped yet."""
        state = self._adamw.state[master]
        if not state:
            state["step"] = torch.zeros((), device=master.device)
            state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(master), torch.zeros_like(master)
        return state

    def _add_offsets(self, sign: int) -> None:
        for name, master in self._with_offsets.items():
            add_offsets(name, master, sign, self.compute_dtype)


def _norm(gradients: list[Tensor]) -> float:
    """The total norm of gradients that are sharded in the same way."""
    first = gradients[0]
    if not isinstance(first, DTensor):
        return nn.utils.get_total_norm(gradients).item()
    local = nn.utils.get_total_norm([gradient.to_local() for gradient in cast(list[DTensor], gradients)])
    squares = local.to(first.device_mesh.device_type, torch.float64).square()
    for dimension, placement in enumerate(first.placements):
        if not placement.is_replicate():
            dist.all_reduce(squares, group=first.device_mesh.get_group(dimension))
    return math.sqrt(squares.item())


def _move_gradient(master: nn.Parameter, weight: Tensor) -> None:
    if weight.grad is None:
        # It was added in place.
        return
    if master.grad is None:
        master.grad = weight.grad.to(master.dtype)
    elif weight.grad.is_sparse:
        master.grad += weight.grad.to(master.dtype)
    elif master.dtype == torch.float32 and serves(weight.grad) and master.grad.is_contiguous():
        add_to_floats(master.grad, weight.grad)
    else:
        master.grad += weight.grad
    weight.grad = None
