from hypothesis import given, settings
from hypothesis import strategies as st

from workers.placement.pool import distribute


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 1000), max_size=40), st.integers(1, 8))
def test_every_item_is_dealt_once_and_loads_differ_by_at_most_one_item(costs, ranks):
    shares = distribute(costs, ranks)
    assert sorted(index for share in shares for index in share) == list(range(len(costs)))
    loads = [sum(costs[index] for index in share) for share in shares]
    assert len(loads) == ranks and max(loads) - min(loads) <= max(costs, default=0)


def test_ranks_are_evened_out_by_cost_and_not_by_count():
    assert distribute([10, 90, 30, 50], 2) == [[1], [0, 2, 3]]
