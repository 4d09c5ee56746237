"""A batch's tensors stay with their tokens, however it is cut."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.obvious import random_groups
from workers.records import Batch

shapes = st.lists(
    st.tuples(st.integers(1, 4), st.lists(st.integers(1, 5), min_size=1, max_size=3)), min_size=1, max_size=4
)


def labelled(shapes):
    """Each token's advantage is its id."""
    groups = random_groups(shapes)
    ids = [token for group in groups for response in group.responses for token in response.token_ids]
    return replace(Batch.of(groups), advantages=torch.tensor(ids).float())


def with_prompts(batch):
    return [(group.prompt_ids, response) for group in batch.groups for response in group.responses]


@settings(derandomize=True, deadline=None)
@given(shapes, st.data())
def test_a_selection_keeps_each_response_with_its_prompt_and_its_values(shapes, data):
    batch = labelled(shapes)
    rows = data.draw(st.lists(st.sampled_from(range(len(batch.lengths))), unique=True))
    selected = batch.select(rows)
    assert with_prompts(selected) == [with_prompts(batch)[row] for row in rows]
    assert selected.advantages.tolist() == [
        i for _, response in with_prompts(selected) for i in response.token_ids
    ]
    assert len(selected.loss_mask) == sum(selected.lengths) and selected.values is None


def test_neighbouring_responses_still_share_their_prompt():
    selected = labelled([(2, [1, 2, 3]), (3, [4, 5])]).select([0, 2, 4])
    assert [len(group.responses) for group in selected.groups] == [2, 1]


@settings(derandomize=True, deadline=None)
@given(shapes)
def test_padding_and_its_inverse(shapes):
    batch = labelled(shapes)
    matrix = batch.pad(batch.advantages)
    assert matrix.shape == (len(batch.lengths), max(batch.lengths))
    assert torch.equal(batch.to_tokens(matrix), batch.advantages)
    assert torch.equal(batch.sum_by_response(batch.advantages), matrix.sum(-1))
    assert torch.equal(batch.mean_by_response(batch.to_tokens(matrix[:, 0])), matrix[:, 0])


@pytest.mark.parametrize("mask", [[1, 1, 1, 1, 1], [0, 1, 0, 1, 1]])
def test_the_loss_mask_picks_zeroes_and_counts_tokens(mask):
    mask = torch.tensor(mask).bool()
    batch, values = replace(labelled([(2, [1, 2]), (3, [2])]), loss_mask=mask), torch.arange(1.0, 6)
    assert torch.equal(batch.in_loss(values), values[mask])
    assert torch.equal(batch.masked(values), values * mask)
    assert batch.lengths_in_loss == batch.pad(mask).sum(-1).tolist()


def test_neighbouring_responses_form_one_run_of_tokens():
    batch = labelled([(2, [1, 2, 3]), (3, [4, 5])])
    assert batch.tokens_of([2, 3, 0, 1, 4]) == [slice(3, 10), slice(0, 3), slice(10, 15)]
