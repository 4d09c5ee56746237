"""Ranks on gloo over loopback, without Ray, and what they compute for comparing with plain transformers."""

import multiprocessing
import os
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.fsdp._fully_shard import _fsdp_param_group
from torch.distributed.tensor import DTensor

from tests.full_disk import files_limited_to
from workers.balancing import share_out
from workers.errors import WorkerError
from workers.model.layers.compiling import compile_blocks
from workers.model.layers.experts import expert_modules, experts_here
from workers.model.policy import Policy
from workers.model.value_model import ValueModel
from workers.packing import TokenBudget
from workers.ranks import whole
from workers.records import Batch
from workers.settings import HeadSettings, OptimizerSettings, Sharding
from workers.training.learner import Learner
from workers.training.optimizer import Optimizer
from workers.training.saving import LearnerWeights
from workers.training.sharding import load_unconverted, shard

HEAD = HeadSettings(temperature=0.7, chunk_size=5)
ADAMW = OptimizerSettings((0.9, 0.999), 1e-3, 0.01, 0.5)


def _join(file, rank, size):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ.pop("TORCH_COMPILE_DISABLE", None)
    torch.set_num_threads(1)
    store = dist.FileStore(file, size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=120))


@contextmanager
def rank_processes(size, folder):
    """Yield a function that runs a function on all ranks, and returns their results."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with ExitStack() as stack:
        pools = [
            stack.enter_context(ProcessPoolExecutor(1, context, _join, (str(folder / "store"), rank, size)))
            for rank in range(size)
        ]

        def everywhere(function, *arguments, **options):
            futures = [pool.submit(function, *arguments, **options) for pool in pools]
            for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                future.result()
            return [future.result() for future in futures]

        yield everywhere


def weights_of(response):
    """How much each token's log-prob counts in `loss`."""
    return torch.tensor(response.token_ids).float().sin()


def loss(outputs, batch):
    weights = torch.cat([weights_of(response) for group in batch.groups for response in group.responses])
    return (outputs.logprobs + 0.3 * outputs.entropy) @ weights, {}


def sharded_actor(
    folder, sharding, budget, images=None, is_critic=False, checkpointing=True, dtype=torch.float32
):
    policy = load_unconverted(folder, dtype, False, ValueModel if is_critic else Policy)
    shard(policy.read_images(images), torch.device("cpu"), sharding, torch.float32, dtype)
    if sharding.compiles:
        compile_blocks(policy.blocks())
    if checkpointing:
        policy.enable_gradient_checkpointing()
    return Learner(policy, Optimizer(policy, ADAMW, None), budget, HEAD, sharding)


def local_part(groups, actor):
    """This rank's rows of the batch, those responses and their passes, as a pool would send them."""
    shards, batch = actor.sharding.sequence_parallel, Batch.of(groups)
    budget = actor.budget.over(shards) if actor.policy.shares_prompt else TokenBudget(sequences=1)
    rows, planned = share_out(batch, budget, dist.get_world_size() // shards)[dist.get_rank() // shards]
    return rows, batch.select(rows), planned


def one_update(folder, groups, sharding, budget=TokenBudget(), **options):  # noqa: B008
    """Tensors go back as arrays, since a pool would send them as shared memory."""
    actor = sharded_actor(folder, sharding, budget, **options)
    rows, batch, planned = local_part(groups, actor)
    with mock.patch(
        f"{_fsdp_param_group.__name__}.foreach_reduce", wraps=_fsdp_param_group.foreach_reduce
    ) as reduce:
        _, outputs, micro_batches = actor.backward(batch, loss, planned)
    trained = [(name, w) for name, w in actor.policy.model.named_parameters() if w.requires_grad]
    result = {
        "logprobs": {
            row: part.numpy() for row, part in zip(rows, outputs.logprobs.split(batch.lengths), strict=True)
        },
        "passes": len(micro_batches),
        "reductions": reduce.call_count,
        "gradient": {name: whole(weight.grad).numpy().copy() for name, weight in trained},
        "graphs": torch._dynamo.utils.counters["stats"]["unique_graphs"],
        "input_tokens": sum(map(actor.policy.input_tokens, micro_batches)),
        "experts": max(map(experts_here, expert_modules(actor.policy)), default=0),
        "held_experts": sum(
            w.to_local().numel() if isinstance(w, DTensor) else w.numel()
            for module in expert_modules(actor.policy)
            for w in module.parameters()
        ),
        "norm": actor.optimizer.step(0.01),
    }
    return result | {
        "weights": {
            name: weight.numpy().copy() for name, weight in LearnerWeights(actor).merged(torch.float32)
        }
    }


def bfloat16_gradient_norm(folder, groups, sharding, budget):
    actor = sharded_actor(folder, sharding, budget, dtype=torch.bfloat16)
    _, batch, planned = local_part(groups, actor)
    assert len(planned) > 1
    return actor.update(batch, loss, 0.01, planned=planned).grad_norm


def update_between_checkpoints(folder, groups, sharding, source, target):
    actor = sharded_actor(folder, sharding, TokenBudget())
    if source:
        LearnerWeights(actor).load_checkpoint(source)
    _, batch, planned = local_part(groups, actor)
    actor.backward(batch, loss, planned)
    actor.optimizer.step(0.01)
    LearnerWeights(actor).save_checkpoint(target)
    LearnerWeights(actor).save_pretrained(target / "whole", torch.float32)


def bfloat16_masters(folder, sharding, source, target):
    """With their offsets: at the start, and after a checkpoint was read and another written."""
    policy = load_unconverted(folder, torch.float32, False)
    shard(policy, torch.device("cpu"), sharding, torch.float32, torch.bfloat16)
    actor = Learner(policy, Optimizer(policy.model, ADAMW, torch.bfloat16), TokenBudget(), HEAD)

    def masters():
        return torch.cat([whole(master.detach()).flatten() for master in actor.optimizer.masters]).numpy()

    at_start = masters()
    if source:
        LearnerWeights(actor).load_checkpoint(source)
    LearnerWeights(actor).save_checkpoint(target)
    return at_start, masters()


def failed_saves(folder, target, sizes):
    actor, messages = sharded_actor(folder, Sharding(), TokenBudget()), []
    for size in sizes:
        try:
            with files_limited_to(size):
                LearnerWeights(actor).save_checkpoint(target / str(size))
        except WorkerError as error:
            messages.append(str(error))
    return messages
