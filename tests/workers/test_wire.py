"""Flat token ids, and what arrives when a batch is pickled as Ray does it."""

import copy
import pickle
from dataclasses import replace

import pytest
import torch
from ray import cloudpickle

from tests.obvious import random_groups
from workers import wire
from workers.flat import FlatList, int32
from workers.packing import GroupShape
from workers.records import Batch, Group, Image, Node, Response, TokenOutputs, Turn
from workers.requests import Completion

wire.register()


def sent(value):
    """Return what arrives, and the number of bytes. As in Ray's object store, arrays arrive read-only."""
    buffers = []
    data = cloudpickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    buffers = [buffer.raw().tobytes() for buffer in buffers]
    return pickle.loads(data, buffers=buffers), len(data) + sum(map(len, buffers))


def turn(token_ids, parent=None):
    return Turn(token_ids, parent, logprobs=[-token / 7 for token in token_ids], policy_version=token_ids[0])


def test_flat_ids_compare_slice_and_concatenate_like_a_list():
    ids = int32([3, 4, 5])
    assert ids == [3, 4, 5] == int32(ids) and ids != [3, 4] and not ids != [3, 4, 5]  # noqa: SIM202
    assert (ids[-1], ids[1:], ids[::-1]) == (5, [4, 5], [5, 4, 3])
    assert ([1] + ids, ids + [6], ids + ids) == ([1, 3, 4, 5], [3, 4, 5, 6], [3, 4, 5] * 2)  # noqa: RUF005
    assert all(isinstance(same, FlatList) for same in (ids[:], ids + ids, copy.deepcopy(ids), sent(ids)[0]))


def test_a_completion_travels_in_eight_bytes_a_token():
    completion = Completion(1, list(range(150_000, 151_000)), [-0.1] * 1000, "stop", 2)
    arrived, size = sent(completion)
    assert arrived == completion and size < 8500


@pytest.mark.parametrize("rows", [[0, 1, 2, 3], [3, 0], []])
def test_a_batch_arrives_with_its_groups_and_tensors(rows):
    first, second = random_groups([(2, [1, 2]), (3, [4])])
    partial = Response.of([7, 8], [-0.1, -0.2], None, 3)
    second = Group(second.prompt_ids, [*second.responses, partial], [Image(b"png", range(1, 2))])
    batch = Batch.of([first, second])
    batch = replace(batch, rewards=torch.rand(9).double(), loss_mask=torch.rand(9) < 0.5).select(rows)
    arrived, _ = sent(batch)
    assert arrived.groups == batch.groups
    torch.testing.assert_close(arrived.tensors(), batch.tensors(), atol=0, rtol=0)


def test_a_tree_keeps_which_node_each_turn_follows():
    first = turn([3, 4])
    continued = turn([6, 7], Node([5], first))
    # Its history is equal to the turn before, but is another node.
    rewritten = turn([8], replace(continued))
    group = Group(
        [1, 2], [Response([first, continued, rewritten], "stop"), Response([turn([9], first)], None)]
    )
    (arrived,) = sent(Batch.of([group]))[0].groups
    (first, continued, rewritten), (branch,) = (response.turns for response in arrived.responses)
    assert continued.parent.parent is first is branch.parent and type(continued.parent) is Node
    assert rewritten.parent is not continued and rewritten.parent.token_ids == [6, 7]
    assert GroupShape.of(arrived) == GroupShape.of(group)
    assert [response.logprobs for response in arrived.responses] == [r.logprobs for r in group.responses]


def test_an_episode_may_have_more_turns_than_pickle_can_nest():
    turns = [turn([1])]
    for _ in range(2000):
        turns.append(turn([2], turns[-1]))
    arrived, _ = sent(Batch.of([Group([1], [Response(turns, "stop")])]))
    assert GroupShape.of(arrived.groups[0]) == GroupShape(2001, [1])


def test_a_batch_to_score_travels_in_five_bytes_a_token():
    batch = Batch.of(random_groups([(5, [1000] * 4)]))
    arrived, size = sent(Batch(batch.groups, batch.loss_mask))
    assert arrived.lengths == batch.lengths and size < 5 * 4000 + 1000


def test_a_slice_of_outputs_travels_without_the_rest_and_can_be_written_to():
    outputs = TokenOutputs(*torch.randn(2, 10_000)[:, :10])
    arrived, size = sent(outputs)
    torch.testing.assert_close(arrived, outputs, atol=0, rtol=0)
    assert size < 1000
    arrived.put([slice(2, 3), slice(0, 1)], TokenOutputs(torch.tensor([5.0, 6.0]), torch.zeros(2)))
    assert arrived.logprobs[:3].tolist() == [6, outputs.logprobs[1], 5]
