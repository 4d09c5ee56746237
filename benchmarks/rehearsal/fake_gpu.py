"""Have Cohort's workers take a GPU's branches on fake tensors, which have shapes but no memory.

The tensors stay on the CPU device, because a backward pass on `cuda` asks for a CUDA context.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.distributed.fsdp._fully_shard._fsdp_common import _chunk_with_empty
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel
from transformers.initialization import no_init_weights

from workers.model.files.loading import load_config
from workers.training import sharding


class PeakTracker(MemTracker):
    """torch's tracker without its statistics by module, which allow only one pass and no frozen weight."""

    def __init__(self) -> None:
        super().__init__()
        self._mod_tracker = _NoModules()  # type: ignore[assignment]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Metrics and the gradient's norm are read as numbers, which a fake tensor does not have.
        if func is torch.ops.aten._local_scalar_dense.default and args[0].is_floating_point():
            return 1.0
        return super().__torch_dispatch__(func, types, args, kwargs)

    def take_peak(self) -> int:
        """Return the most bytes that were in use since the last call."""
        peak = sum(sizes["Total"] for sizes in self.get_tracker_snapshot("peak").values())
        self._peak_mem.clear()
        return peak


class _NoModules:
    is_bw = False

    def _ignore(self, *_: Any) -> None: ...

    register_user_hooks = clear_user_hooks = __enter__ = __exit__ = _ignore


@contextmanager
def fake_gpus(ranks: int) -> Iterator[None]:
    """Make this process the first of `ranks` workers. Models load from their configs alone."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    replacements = {
        "torch.cuda.get_device_capability": lambda _=None: (9, 0),
        "workers.model.layers.attention_kernels.flash_attn_kernel": lambda: None,
        "workers.model.layers.fused.rms_norm": _FusedNorm.apply,
        "workers.model.layers.head.as_one_kernel": _as_one_kernel,
        # These two read or change values.
        "workers.training.roles.fingerprint": lambda _: "",
        "workers.training.optimizer.add_offsets": lambda *_: None,
        "workers.model.files.mapping.load_model": _load_shape,
        "torch.distributed.fsdp._fully_shard._fsdp_param._chunk_with_empty": _once_a_shape(_chunk_with_empty),
        # `Module.to` swaps fake tensors, which fails as their mode holds weak references to them.
        "torch.utils.swap_tensors": lambda weight, moved: setattr(weight, "data", moved.data),
        "torch.nn.utils.skip_init": lambda kind, *sizes, **options: kind(*sizes, **options),
        # A mesh needs real tensors.
        "workers.training.sharding._mesh": _outside_modes(sharding._mesh),
        # DTensor finds a result's shape by running on whole fake tensors, which the tracker must not count.
        "torch.distributed.tensor._sharding_prop.ShardingPropagator._propagate_tensor_meta_non_cached": (
            _outside_modes(ShardingPropagator._propagate_tensor_meta_non_cached)
        ),
    }
    with ExitStack() as stack:
        for target, replacement in replacements.items():
            stack.enter_context(patch(target, replacement))
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        yield
    dist.destroy_process_group()


@contextmanager
def gpu_branches() -> Iterator[None]:
    with (
        patch.object(Tensor, "is_cuda", property(lambda _: True)),
        patch.object(Tensor, "is_cpu", property(lambda _: False)),
    ):
        yield


def _load_shape(auto_class: Any, path: str, *, dtype: Any, **_: Any) -> PreTrainedModel:
    config = load_config(path, False)
    with no_init_weights():
        model = auto_class.from_config(config, dtype=config.dtype if dtype == "auto" else dtype)
    model.tie_weights()
    return model.eval()


def _outside_modes(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        with _disable_current_modes():
            return function(*args, **kwargs)

    return run


def _once_a_shape(chunk: Callable[..., list[Tensor]]) -> Callable[..., list[Tensor]]:
    """FSDP cuts each weight into a view for every rank and copies one. At 512 ranks that takes minutes."""
    known: dict[object, list[Tensor]] = {}

    def run(weight: Tensor, num_chunks: int, dim: int) -> list[Tensor]:
        key = weight.shape, weight.dtype, num_chunks, dim
        if key not in known:
            known[key] = chunk(weight, num_chunks, dim)
        return known[key]

    return run


def _as_one_kernel(function: Callable[..., Tensor | None]) -> Callable[..., Tensor | None]:
    """A compiled kernel is taken to allocate only its result, so the tracker does not see its steps."""

    def run(*arguments: Any) -> Tensor | None:
        with _disable_current_modes(), arguments[0].fake_mode:
            result = function(*arguments)
        return tree_map_only(Tensor, Tensor.clone, result)

    return run


class _FusedNorm(torch.autograd.Function):
    """Allocates as torch's RMSNorm does on a GPU. On the CPU device it would keep float32 copies."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, shape: torch.Size, weight: Tensor, epsilon: float) -> Tensor:
        ctx.save_for_backward(hidden, weight, hidden.new_empty(hidden.shape[:-1], dtype=torch.float32))
        return hidden.new_empty(hidden.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, _ = ctx.saved_tensors
        return torch.empty_like(hidden), None, torch.empty_like(weight), None
