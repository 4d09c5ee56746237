from hypothesis import given, settings
from hypothesis import strategies as st

from workers.packing import GroupShape, Pack, TokenBudget, plan_micro_batches

shapes = st.lists(
    st.builds(GroupShape, st.integers(1, 30), st.lists(st.integers(0, 30), max_size=8)), max_size=8
)
budgets = st.builds(TokenBudget, st.none() | st.integers(1, 200), st.none() | st.integers(1, 10))


@settings(derandomize=True, deadline=None)
@given(shapes, budgets)
def test_every_response_is_placed_once_within_the_budget(shapes, budget):
    batches = plan_micro_batches(dict(enumerate(shapes)), budget)
    expected = [(group, i) for group, shape in enumerate(shapes) for i in range(len(shape.responses))]
    assert sorted(row for batch in batches for row in batch.rows) == expected
    for batch in batches:
        pack = Pack()
        for group, responses in batch.pieces:
            pack.add([0] * shapes[group].prompt, [[0] * shapes[group].responses[i] for i in responses])
        assert (batch.tokens, batch.sequences) == (len(pack.token_ids), len(batch.rows))
        assert batch.sequences == 1 or budget.holds(batch.tokens, batch.sequences)


def test_groups_that_fit_stay_whole():
    batches = plan_micro_batches(
        {index: GroupShape(20, [11] * 4) for index in range(3)}, TokenBudget(tokens=130)
    )
    assert [[len(responses) for _, responses in batch.pieces] for batch in batches] == [[4, 4], [4]]


def test_layout_of_a_group():
    pack = Pack()
    pack.add([1, 2], [[3, 4, 5], [6], [7, 8]])
    assert pack.token_ids == [1, 2, 3, 4, 7]
    assert pack.positions == [0, 1, 2, 3, 2]
    assert pack.targets == [3, 4, 5, 6, 7, 8]
    assert pack.predictors == [1, 2, 3, 1, 1, 4]
