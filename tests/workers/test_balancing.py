import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.obvious import random_groups
from workers.balancing import plan_passes, share_out
from workers.packing import GroupShape, Pack, TokenBudget
from workers.records import Batch

shapes = st.lists(st.tuples(st.integers(1, 30), st.lists(st.integers(0, 30), max_size=8)), max_size=8)
budgets = st.builds(TokenBudget, st.none() | st.integers(1, 200), st.none() | st.integers(1, 10)) | st.builds(
    TokenBudget, unshared_sequences=st.integers(1, 10)
)


def sizes(planned):
    """For each rank and pass, the responses of each piece."""
    return [[[len(rows) for _, rows in batch.pieces] for batch in passes] for passes in planned]


@settings(derandomize=True, deadline=None)
@given(shapes, budgets, st.integers(1, 6))
def test_ranks_make_equally_many_passes_that_hold_every_response_once_within_the_budget(
    shapes, budget, ranks
):
    batch = Batch.of(random_groups(shapes))
    shares, limit = share_out(batch, budget, ranks), budget.for_groups(map(GroupShape.of, batch.groups))
    assert sorted(row for share in shares for row in share.rows) == list(range(len(batch.lengths)))
    assert len(shares) == ranks and len({len(share.micro_batches) for share in shares}) == 1
    for rows, micro_batches in shares:
        part = batch.select(rows)
        assert sorted(row for each in micro_batches for row in each.rows_in(part)) == list(range(len(rows)))
        for each in filter(lambda each: each.pieces, micro_batches):
            assert each.tokens == len(Pack.of(part.groups, each).token_ids)
            assert each.sequences == 1 or limit.holds(each.tokens, each.sequences)


@pytest.mark.parametrize("ranks", [2, 4, 16])
def test_a_single_group_is_cut_evenly_over_all_ranks(ranks):
    assert (
        sizes(plan_passes([GroupShape(100, [200] * 16)], TokenBudget(), ranks)) == [[[16 // ranks]]] * ranks
    )


def test_groups_that_even_out_the_ranks_as_they_are_stay_whole():
    groups = [GroupShape(100, [length] * 4) for length in (300, 200, 200, 100)]
    assert sizes(plan_passes(groups, TokenBudget(), 2)) == [[[4, 4]]] * 2


def test_a_group_is_not_cut_where_its_prompt_would_eat_the_gain():
    assert sizes(plan_passes([GroupShape(5000, [10] * 8)], TokenBudget(), 2)) == [[[8]], [[]]]


def test_only_the_group_that_is_left_over_for_the_last_pass_is_cut():
    planned = plan_passes([GroupShape(500, [101] * 4)] * 5, TokenBudget(1000), 4)
    assert sizes(planned) == [[[4], [1]]] * 4


def test_in_the_unpacked_fallback_sequences_of_like_length_share_a_pass():
    planned = plan_passes([GroupShape(1, [10, 500, 12]), GroupShape(1, [400])], TokenBudget(sequences=1), 2)
    assert [[batch.tokens for batch in passes] for passes in planned] == [[500, 12], [400, 10]]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_micro_batch_size_admits_as_many_responses_as_fit_in_its_memory(ranks):
    budget = TokenBudget(unshared_sequences=2)
    assert sizes(plan_passes([GroupShape(1000, [100] * 8)] * ranks, budget, ranks)) == [[[8]]] * ranks
    assert sizes(plan_passes([GroupShape(10, [100] * 4)] * ranks, budget, ranks)) == [[[2], [2]]] * ranks


def test_a_micro_batch_size_stands_for_the_largest_micro_batch_of_unshared_sequences():
    groups = [GroupShape(10, [6, 31, 21]), GroupShape(20, [11, 2])]
    assert TokenBudget(unshared_sequences=2).for_groups(groups) == TokenBudget((10 + 20) + (20 + 10))
