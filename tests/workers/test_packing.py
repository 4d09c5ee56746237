from hypothesis import given, settings
from hypothesis import strategies as st

from workers.packing import GroupShape, Pack, TokenBudget, plan_micro_batches
from workers.records import Group, Node, Response, Turn

shapes = st.lists(
    st.builds(GroupShape, st.integers(1, 30), st.lists(st.integers(0, 30), max_size=8)), max_size=8
)
budgets = st.builds(TokenBudget, st.none() | st.integers(1, 200), st.none() | st.integers(1, 10))


@settings(derandomize=True, deadline=None)
@given(shapes, budgets)
def test_every_response_is_placed_once_within_the_budget(shapes, budget):
    batches = plan_micro_batches(dict(enumerate(shapes)), budget)
    expected = [(group, i) for group, shape in enumerate(shapes) for i in range(len(shape.responses))]
    assert (
        sorted((group, i) for batch in batches for group, responses in batch.pieces for i in responses)
        == expected
    )
    for batch in batches:
        pack = Pack()
        for group, responses in batch.pieces:
            pack.add(
                [0] * shapes[group].prompt, [Response.of([0] * shapes[group].responses[i]) for i in responses]
            )
        assert (batch.tokens, batch.sequences) == (
            len(pack.token_ids),
            sum(len(rows) for _, rows in batch.pieces),
        )
        assert batch.sequences == 1 or budget.holds(batch.tokens, batch.sequences)


def test_groups_that_fit_stay_whole():
    batches = plan_micro_batches(
        {index: GroupShape(20, [11] * 4) for index in range(3)}, TokenBudget(tokens=130)
    )
    assert [[len(responses) for _, responses in batch.pieces] for batch in batches] == [[4, 4], [4]]


def test_layout_of_a_group():
    pack = Pack()
    pack.add([1, 2], [Response.of(ids) for ids in ([3, 4, 5], [6], [7, 8])])
    assert pack.token_ids == [1, 2, 3, 4, 7]
    assert pack.positions == [0, 1, 2, 3, 2]
    assert pack.targets == [3, 4, 5, 6, 7, 8]
    assert pack.predictors == [1, 2, 3, 1, 1, 4]


def test_turns_that_continue_each_other_share_a_branch_and_rewritten_history_forks():
    first = Turn([3, 4], logprobs=[0, 0], policy_version=0)
    second = Turn([6, 7], Node([5], first), logprobs=[0, 0], policy_version=0)
    after_a_summary = Turn([9], Node([8]), logprobs=[0], policy_version=0)
    group = Group([1, 2], [Response([first, second, after_a_summary], "stop")])
    (micro_batch,) = plan_micro_batches({0: GroupShape.of(group)}, TokenBudget())
    pack = Pack.of([group], micro_batch)
    assert pack.token_ids == [1, 2, 3, 4, 5, 6, 8] and micro_batch.tokens == 7
    assert pack.positions == [0, 1, 2, 3, 4, 5, 2]
    assert pack.targets == group.responses[0].token_ids == [3, 4, 6, 7, 9]
    assert pack.predictors == [1, 2, 4, 5, 6]
