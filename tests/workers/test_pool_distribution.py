import pickle
from collections import Counter
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer.rollout.groups import GroupAssembler, GroupRequest
from workers.errors import WorkerError
from workers.placement.engine_pool import EnginePool
from workers.placement.handle import Handle, distribute
from workers.placement.spreading import spread_groups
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


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 500), max_size=30), st.integers(1, 16), st.integers(1, 12))
def test_spreading_evens_out_the_responses_and_cuts_only_between_engines(prompts, n, engines):
    spread = spread_groups(prompts, [n] * len(prompts), 100_000, [0] * engines)
    counts = Counter(engine for group in spread for engine in group)
    assert all(len(group) == n for group in spread)
    assert max(counts[e] for e in range(engines)) - min(counts[e] for e in range(engines)) <= 1
    cuts = sum(len(set(group)) - 1 for group in spread)
    assert cuts <= (engines - 1 if len(prompts) % engines else 0)


def test_a_group_is_not_cut_for_engines_that_have_work():
    assert spread_groups([5], [4], 8, [50, 40, 45]) == [[1] * 4]


class Ranks:
    """Ranks that record their calls, and answer with no completion. Those in `stuck` never answer."""

    def __init__(self, count, stuck=(), call_timeout=600):
        self.calls = []
        starts = [partial(self.start, rank) for rank in range(count)]

        def ready(calls, _):
            return [rank for rank in calls if rank not in stuck]

        def wait(calls, _):
            if any(rank in stuck and self.last_method(rank) == "engine.step" for rank in calls):
                raise TimeoutError
            return [[] for _ in calls]

        handle = Handle(starts, wait, ready, call_timeout)
        self.pool = EnginePool(handle.split(1))

    def start(self, rank, method, *arguments):
        self.calls.append((rank, method, *arguments))
        return rank

    def last_method(self, rank):
        return [call[1] for call in self.calls if call[0] == rank][-1]

    def submitted(self):
        return [[r.id for r in call[2]] for call in self.calls if call[1] == "engine.submit"]


def requests_of(groups, n):
    return GroupAssembler([GroupRequest([5], (i,)) for i in range(groups)], SamplingParams(n, 8)).requests


def test_a_single_group_is_spread_over_all_engines():
    ranks = Ranks(3)
    ranks.pool.submit(requests_of(1, 6))
    assert ranks.submitted() == [[0, 1], [2, 3], [4, 5]]


def test_a_later_request_follows_its_prompt_and_new_ones_go_to_the_least_loaded_engine():
    ranks, requests = Ranks(2), requests_of(3, 3)
    for part in (requests[:4], requests[4:5], requests[6:7]):
        ranks.pool.submit(part)
    assert ranks.submitted() == [[0, 1, 2], [3], [], [4], [], [6]]


def test_polling_keeps_an_engine_going_while_another_has_not_answered():
    ranks = Ranks(2, stuck=[0])
    ranks.pool.submit(requests_of(2, 1))
    for _ in range(3):
        ranks.pool.poll(4)
    assert Counter(rank for rank, method, _ in ranks.calls if method == "engine.step") == {0: 1, 1: 3}


def test_an_engine_that_hangs_is_noticed_although_the_others_answer():
    ranks = Ranks(2, stuck=[0], call_timeout=0)
    ranks.pool.submit(requests_of(2, 1))
    with pytest.raises(WorkerError, match="worker_timeout"):
        ranks.pool.poll(4)


def test_a_prompt_and_its_images_are_sent_once_for_all_its_responses():
    ranks = Ranks(1)
    group = GroupRequest([300] * 10_000, (0,), images=[Image(bytes(30_000), range(4))])
    ranks.pool.submit(GroupAssembler([group], SamplingParams(16, 8)).requests)
    assert len(pickle.dumps(ranks.calls)) < 1.05 * len(pickle.dumps(group))
