"""Route the convolutions and scans of hybrid models through the running pass's `Recurrence`.

Each is a function in the model's module of transformers, which picks a GPU kernel if one is installed:
flash-linear-attention, mamba-ssm or causal-conv1d. Cohort calls that same function, once for each
stretch of tokens, and only supplies the state that the stretch starts from.
"""

import inspect
import sys
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from workers.model.mixing.context import Recurrence, Scan, running

Kernel = Callable[..., Any]
State = Tensor | None


def _convolution(
    recurrence: Recurrence,
    kernel: Kernel,
    _: None,
    hidden: Tensor,
    weight: Tensor,
    *args: Any,
    **options: Any,
) -> Tensor:
    """A causal convolution over [1, channels, tokens]. Its state is the inputs that it still reaches."""
    reach = weight.shape[-1] - 1

    def run(inputs: Sequence[Tensor], state: State) -> tuple[Tensor, Tensor]:
        (new,) = inputs
        before = new.new_zeros(len(new), reach, new.shape[2]) if state is None else state.to(new.dtype)
        joined = torch.cat([before, new], dim=1)
        return kernel(joined.mT, weight, *args, **options).mT[:, reach:], joined[:, new.shape[1] :]

    return recurrence(Scan(run, run), [hidden.squeeze(0).T]).T.unsqueeze(0)


def _delta_rule(
    recurrence: Recurrence,
    kernel: Kernel,
    step: Kernel,
    *states: Tensor,
    g: Tensor,
    beta: Tensor,
    **options: Any,
) -> tuple[Tensor, None]:
    """The gated delta rule over a query, key and value of [1, tokens, heads, size]."""

    def run(kernel: Kernel, inputs: Sequence[Tensor], state: State) -> tuple[Tensor, Tensor]:
        *states, g, beta = inputs
        return kernel(
            *states, g=g, beta=beta, **options | {"initial_state": state, "output_final_state": True}
        )

    inputs = [tensor.squeeze(0) for tensor in (*states, g, beta)]
    return recurrence(Scan(partial(run, kernel), partial(run, step)), inputs).unsqueeze(0), None


def _mamba2(
    recurrence: Recurrence, kernel: Kernel, step: Kernel, *arguments: Tensor, **options: Any
) -> Tensor:
    """Mamba2's scan. The names are its paper's: x is [1, tokens, heads, size], and A has a value a head."""
    x, dt, A, B, C = arguments

    def run(inputs: Sequence[Tensor], state: State) -> tuple[Tensor, Tensor]:
        x, dt, B, C = inputs
        return kernel(x, dt, A, B, C, **options | {"initial_states": state, "return_final_states": True})

    def run_one(inputs: Sequence[Tensor], state: State) -> tuple[Tensor, Tensor]:
        assert state is not None
        x, dt, B, C = (tensor[:, 0] for tensor in inputs)
        # The step's kernel takes no limit, and would then differ from the scan.
        dt = softplus(dt.float() + options["dt_bias"]).clamp(*options["dt_limit"])[..., None].expand_as(x)
        decay, skip = A[:, None, None].expand(state.shape[1:]), options["D"][:, None].expand(x.shape[1:])
        # The kernel reads the bias's strides even where there is none.
        no_bias = dt.new_zeros(1, 1).expand_as(skip)
        return step(state, x, dt, decay, B, C, skip, dt_bias=no_bias)[:, None], state

    return recurrence(Scan(run, run_one), [tensor.squeeze(0) for tensor in (x, dt, B, C)]).unsqueeze(0)


# By the name of transformers' function: what takes its place, and the name of its form for one token.
_SCANS: dict[str, tuple[Callable[..., Any], str | None]] = {
    "causal_conv1d_fn": (_convolution, None),
    "torch_chunk_gated_delta_rule": (_delta_rule, "torch_recurrent_gated_delta_rule"),
    "chunk_kimi_delta_attention": (_delta_rule, "recurrent_kimi_delta_attention"),
    "mamba2_chunk_scan": (_mamba2, "mamba2_selective_state_update"),
}


def install_scans(model: nn.Module) -> None:
    """Replace those functions in the model's Python modules. Outside Cohort's passes they work as before."""
    for module in {sys.modules.get(type(part).__module__) for part in model.modules()}:
        for name, (replacement, step) in _SCANS.items():
            kernel = getattr(module, name, None)
            if kernel and not hasattr(kernel, "is_routed"):
                setattr(module, name, _routed(replacement, kernel, step and getattr(module, step)))


def _routed(replacement: Callable[..., Any], *kernels: Any) -> Kernel:
    @torch.compiler.disable
    @wraps(kernels[0])
    def call(first: Tensor, *args: Any, **options: Any) -> Any:
        # transformers would call an installed GPU kernel on a CPU too. Inside lies its version in torch.
        kernel, step = kernels if first.device.type == "cuda" else map(inspect.unwrap, kernels)
        if not (current := running.get()):
            return kernel(first, *args, **options)
        return replacement(current[0].recurrence, kernel, step, first, *args, **options)

    call.is_routed = True
    return call
