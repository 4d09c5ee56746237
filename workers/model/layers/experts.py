"""Expert parallelism: each rank holds some of a layer's experts, and tokens travel to them and back."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from workers.ranks import exchange


def expert_modules(model: nn.Module) -> list[Any]:
    """Return the modules behind transformers' experts interface. Each weight has a row for each expert."""
    return [part for part in model.modules() if hasattr(part, "_apply_gate") and hasattr(part, "num_experts")]


def has_experts(model: nn.Module) -> bool:
    """Also true of a model whose experts do not use that interface."""
    return bool(expert_modules(model)) or any("expert" in name for name, _ in model.named_parameters())


def experts_here(module: Any) -> int:
    return getattr(module, "local_experts", module.num_experts)


def give_all_experts_gradients(model: nn.Module) -> None:
    """Give a zero gradient to experts' weights that a pass may leave out.

    FSDP reduces only the weights that have a gradient, and all ranks must reduce the same ones. A stack of
    experts always has one, unless tokens can go to LongCat's experts without weights.
    """
    for part in model.modules():
        experts = part._modules.get("experts")
        if isinstance(experts, nn.ModuleList | nn.ModuleDict) or getattr(experts, "zero_expert_num", None):
            part.register_forward_pre_hook(_through_all_experts)


def _through_all_experts(part: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    trained = (weight for weight in part.experts.parameters() if weight.requires_grad)
    zero = sum(weight[:0].sum() for weight in trained)
    return tuple(tensor + zero for tensor in inputs[:1]) + inputs[1:]


def split_experts(module: Any, mesh: DeviceMesh, convert: Callable[[Tensor, bool], Tensor]) -> None:
    """Keep only this rank's experts. Names and whole shapes stay, so checkpoints do not depend on the split.

    `convert` gets this rank's experts, and whether they train.
    """
    for name, weight in list(module.named_parameters()):
        local = weight.detach().chunk(mesh.size())[mesh.get_local_rank()].to(mesh.device_type, copy=True)
        cut = DTensor.from_local(convert(local, weight.requires_grad), mesh, [Shard(0)], run_check=False)
        module.register_parameter(name, nn.Parameter(cut, weight.requires_grad))
    module.local_experts = module.num_experts // mesh.size()
    module.forward = partial(_dispatched, module, mesh.get_group())


def _dispatched(
    module: Any, group: dist.ProcessGroup, hidden: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor:
    """[tokens, hidden] and twice [tokens, experts a token] -> [tokens, hidden], as the module itself."""
    experts, order = chosen.flatten().sort(stable=True)
    counts = experts.new_zeros(module.num_experts).index_add_(0, experts, torch.ones_like(experts))
    arriving = exchange(counts, group)
    # The one wait for the device in a layer: a collective takes its sizes from the host.
    sent, received = torch.stack([counts, arriving]).view(2, group.size(), -1).sum(-1).tolist()
    rows = exchange(hidden.index_select(0, order // chosen.shape[1]), group, sent, received)
    local_ids = torch.arange(module.local_experts, device=hidden.device)
    wanted = local_ids.repeat(group.size()).repeat_interleave(arriving, output_size=len(rows))

    # A row of zeros for each expert: ranks must run the same graph, also when no token comes.
    padded = torch.cat([rows, rows.new_zeros(len(local_ids), rows.shape[1])])
    results = type(module).forward(
        _local(module, group.size()),
        padded,
        torch.cat([wanted, local_ids])[:, None],
        padded.new_ones(len(padded), 1),
    )
    returned = exchange(results[: len(rows)], group, received, sent).index_select(0, order.argsort())
    return (returned.unflatten(0, chosen.shape) * weights.unsqueeze(-1)).sum(1).to(hidden.dtype)


def _local(module: Any, ranks: int) -> nn.Module:
    """A view of the module in which this rank's experts are all that there are."""
    view: Any = object.__new__(type(module))
    vars(view).update(vars(module))
    view.num_experts = module.local_experts
    view._parameters = {name: weight.to_local() for name, weight in module.named_parameters()}
    for weight in view._parameters.values():
        if weight.requires_grad and torch.is_grad_enabled():
            # Gradients are averaged over ranks, and an expert has already summed those of its group.
            weight.register_hook(lambda grad: grad / ranks)
    return view
