"""How batches and their scores are pickled between the driver and its workers: as a few flat arrays.

By default, each response would be pickled as four objects, and each tensor through `torch.save`. A
batch's log-probs travel once, as its `rollout_logprobs`. Without those, its turns arrive with none.
"""

import copyreg
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from workers.flat import FlatList, int32
from workers.records import Batch, Group, Node, Response, TokenOutputs, Turn

# A node's number of tokens, the index of its parent, for a turn its policy version, and `is_root`.
_NodeRow = tuple[int, int | None, int | None, bool]


def register() -> None:
    """Make pickle, and with it Ray, use these forms in this process."""
    copyreg.pickle(Batch, _flatten_batch)
    copyreg.pickle(TokenOutputs, _flatten_outputs)


def _flatten_batch(batch: Batch) -> tuple[Any, ...]:
    """List the nodes, parents first, with all of their tokens in one array."""
    nodes: list[_NodeRow] = []
    token_ids: list[FlatList] = []
    # By identity: a turn continues the very node that is its parent, and not an equal one.
    index_of: dict[int, int] = {}

    def add(leaf: Node) -> int:
        new: list[Node] = []
        ancestor: Node | None = leaf
        while ancestor and id(ancestor) not in index_of:
            new.append(ancestor)
            ancestor = ancestor.parent
        for node in reversed(new):
            index_of[id(node)] = len(nodes)
            version = node.policy_version if isinstance(node, Turn) else None
            nodes.append((len(node.token_ids), index_of.get(id(node.parent)), version, node.is_root))
            token_ids.append(int32(node.token_ids))
        return index_of[id(leaf)]

    groups = [
        (
            group.prompt_ids,
            [(list(map(add, r.turns)), r.finish_reason) for r in group.responses],
            group.images,
        )
        for group in batch.groups
    ]
    arrays = {name: _array(tensor) for name, tensor in batch.tensors().items()}
    return _rebuild_batch, (groups, nodes, np.frombuffer(b"".join(token_ids), np.int32), arrays)


def _rebuild_batch(
    groups: list[Any], rows: list[_NodeRow], token_ids: NDArray[np.int32], arrays: dict[str, NDArray[Any]]
) -> Batch:
    logprobs, start = dict[int, bytes](), 0
    if "rollout_logprobs" in arrays:
        for turn in (turn for _, responses, _ in groups for turns, _ in responses for turn in turns):
            end = start + rows[turn][0]
            logprobs[turn], start = arrays["rollout_logprobs"][start:end].astype(np.float32).tobytes(), end

    nodes, start = list[Any](), 0
    for index, (length, parent_index, version, is_root) in enumerate(rows):
        ids = FlatList("i", token_ids[start : start + length].tobytes())
        parent = None if parent_index is None else nodes[parent_index]
        if version is None:
            nodes.append(Node(ids, parent, is_root))
        else:
            values = FlatList("f", logprobs.get(index, b""))
            nodes.append(Turn(ids, parent, logprobs=values, policy_version=version))
        start += length

    return Batch(
        [
            Group(
                prompt, [Response([nodes[i] for i in turns], reason) for turns, reason in responses], images
            )
            for prompt, responses, images in groups
        ],
        **{name: _tensor(array) for name, array in arrays.items()},
    )


def _flatten_outputs(outputs: TokenOutputs) -> tuple[Any, ...]:
    return _rebuild_outputs, tuple(tensor.numpy() for tensor in outputs)


def _rebuild_outputs(*arrays: NDArray[np.float32]) -> TokenOutputs:
    return TokenOutputs(*map(_tensor, arrays))


def _array(tensor: torch.Tensor) -> NDArray[Any]:
    """numpy has no bfloat16, so its bits travel as a type that no field has."""
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _tensor(array: NDArray[Any]) -> torch.Tensor:
    # Ray's arrays are read-only, and lie in its object store.
    tensor = torch.from_numpy(array.copy())
    return tensor.view(torch.bfloat16) if tensor.dtype == torch.uint16 else tensor
