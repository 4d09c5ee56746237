import pickle

from hypothesis import given, settings
from hypothesis import strategies as st

from trainer.rollout.groups import GroupAssembler, GroupRequest
from workers.placement.engine_pool import EnginePool
from workers.placement.handle import Handle, distribute
from workers.records import Image
from workers.requests import SamplingParams


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 1000), max_size=40), st.integers(1, 8))
def test_every_item_is_assigned_once_and_loads_differ_by_at_most_one_item(costs, ranks):
    shares = distribute(costs, ranks)
    assert sorted(index for share in shares for index in share) == list(range(len(costs)))
    loads = [sum(costs[index] for index in share) for share in shares]
    assert len(loads) == ranks and max(loads) - min(loads) <= max(costs, default=0)


def test_ranks_are_evened_out_by_cost_and_not_by_count():
    assert distribute([10, 90, 30, 50], 2) == [[1], [0, 2, 3]]


def recording_pool(ranks):
    calls = []
    return EnginePool(
        Handle(ranks, lambda _, args: calls.append(args) or args, lambda args, _: args), 1
    ), calls


def test_a_later_request_follows_its_prompt_and_a_new_prompt_goes_to_the_least_loaded_engine():
    pool, calls = recording_pool(2)
    requests = GroupAssembler([GroupRequest([5], (i,)) for i in range(3)], SamplingParams(3, 8)).requests
    pool.submit(requests[:4])
    pool.submit(requests[4:])
    ids = [[[request.id for request in share] for (share,) in call] for call in calls]
    assert ids == [[[0, 1, 2], [3]], [[], [4, 5, 6, 7, 8]]]


def test_a_prompt_and_its_images_are_sent_once_for_all_its_responses():
    pool, calls = recording_pool(1)
    group = GroupRequest([300] * 10_000, (0,), images=[Image(bytes(30_000), range(4))])
    pool.submit(GroupAssembler([group], SamplingParams(16, 8)).requests)
    assert len(pickle.dumps(calls)) < 1.05 * len(pickle.dumps(group))
