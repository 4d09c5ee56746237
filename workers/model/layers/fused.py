"""The usual norm and gated MLP in fewer passes over memory, keeping less for the backward pass."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, silu

from workers.native import rows as native
from workers.native.library import serves
from workers.native.matmul import FastLinear, linear, linear_gradients
from workers.native.rotary import use_fused_rotation


def use_fused_layers(model: nn.Module, class_names: tuple[str, ...]) -> None:
    """Replace the forward pass of the modules of these classes, which are a family's `fused_layers`."""
    for module in model.modules():
        if (name := type(module).__name__) not in class_names:
            continue
        if name.endswith("Attention"):
            use_fused_rotation(module)
        elif name.endswith("RMSNorm"):
            module.forward = MethodType(_norm, module)
        elif type(module.act_fn).__name__ in ("SiLU", "SiLUActivation"):
            module.forward = MethodType(_mlp, module)


def _norm(module: Any, hidden: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        return type(module).forward(module, hidden)
    weight, epsilon = module.weight, module.variance_epsilon
    # Only on a GPU is torch's own a single kernel.
    if hidden.is_cpu:
        return native.cpu_rms_norm(hidden, weight, epsilon)
    return rms_norm(hidden, weight.shape, weight, epsilon)


def _mlp(module: Any, hidden: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        return type(module).forward(module, hidden)
    gate, up, down = module.gate_proj(hidden), module.up_proj(hidden), module.down_proj
    if not torch.is_grad_enabled():
        return down(_gated(gate, up))
    if type(down) in (nn.Linear, FastLinear):
        return _Gated.apply(gate, up, down.weight, down.bias)
    return down(_Gated.apply(gate, up, None, None))


def _gated(gate: Tensor, up: Tensor) -> Tensor:
    return native.gated(gate, up) if serves(gate, up) else silu(gate).mul_(up)


def _gate_gradients(
    grad: Tensor, gate: Tensor, up: Tensor, again: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the gradients of `gate` and `up`. With `again`, also recompute the forward result."""
    if serves(gate, up):
        return native.gate_gradients(grad, gate, up, again)
    opened = silu(gate)
    product = opened * up if again else None
    return torch.ops.aten.silu_backward(grad * up, gate), opened.mul_(grad), product


class _Gated(torch.autograd.Function):
    """`silu(gate) * up`, and with a weight the layer after it. Only `gate` and `up` are kept."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        # Checkpointing gives back another tensor, which does not know the gradient.
        ctx.weight = weight
        product = _gated(gate, up)
        return product if weight is None else linear(product, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (gate, up, _), weight = ctx.saved_tensors, ctx.weight
        if weight is None:
            return *_gate_gradients(grad, gate, up, False)[:2], None, None
        for_weight, for_bias = ctx.needs_input_grad[2:]
        inner, _, grad_bias = linear_gradients(grad, gate, weight, (True, False, for_bias))
        grad_gate, grad_up, product = _gate_gradients(inner, gate, up, for_weight)
        grad_weight = (
            None if product is None else linear_gradients(grad, product, weight, (False, True, False))[1]
        )
        return grad_gate, grad_up, grad_weight, grad_bias
