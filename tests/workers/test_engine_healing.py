"""Separate engines that die or hang, with real torch engines in this process."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from operator import attrgetter
from unittest.mock import Mock

import pytest
import torch

from tests.engine_probe import EngineProbe, changed_model
from tests.tiny import VOCABULARY
from trainer.rollout.groups import GroupAssembler, GroupRequest
from trainer.run.restarts import RestartLimit
from workers.errors import DevicesMissing, WorkerError, WorkerLost
from workers.placement import launch
from workers.placement.handle import Handle
from workers.placement.separate_engines import Senders, SeparateEngines
from workers.ranks import Ranks
from workers.requests import SamplingParams
from workers.settings import EngineSettings

SETTINGS = EngineSettings("torch", "rollout", torch.float32, 4, 8192, 0.2, True, 1, {})
GROUPS = [GroupRequest([7 + index] * 5, (index,)) for index in range(4)]
REQUESTS = GroupAssembler(GROUPS, SamplingParams(2, 12, may_be_cut=True)).requests


def wait(calls, _timeout):
    for call in calls:
        if isinstance(call, Exception):
            raise call
    return calls


@cache
def weights(folder, version):
    return list(changed_model(folder, version).named_parameters())


@pytest.fixture(scope="module")
def spare_probes():
    """Loading them would take most of the time."""
    return []


class Process:
    """An engine's group. From its call number `fails_at` on, every call has `fault` for a result."""

    def __init__(self, probe, folder, fails_at, fault):
        self.probe, self.folder, self.fails_at, self.fault = probe, folder, fails_at, fault
        self.calls, self.readiness, self.is_stopped = [], True, False

    def call(self, method, *arguments):
        self.calls.append(method)
        if self.is_stopped or len(self.calls) > self.fails_at:
            return self.fault
        if method == "receive_weights":
            self.load(*arguments)
        elif method != "join_weight_sync":
            return attrgetter(method)(self.probe)(*pickle.loads(pickle.dumps(arguments)))
        return None

    def load(self, version):
        self.probe.engine.load_weights(weights(self.folder, version), version)

    def is_ready(self):
        return wait([self.readiness], None)[0]

    def wait_until_ready(self):
        self.is_ready()

    def stop(self):
        self.is_stopped = True


class Engines:
    def __init__(self, folder, spare, count=2, *, exact, fails_at=(), fault=WorkerLost, limit=10):
        self._folder, self._spare, self._fails_at, self._fault = folder, spare, list(fails_at), fault
        self.processes, self.warnings = [], []
        self.restarts = RestartLimit(limit, self.warnings.append)
        senders = Senders(Handle([lambda *_: None], wait, None, 600), ("", 0), 600)
        self.pool = SeparateEngines(self._start, count, senders, self.restarts, exact=exact)
        self.pool.sync_weights(3)

    def _start(self, _number):
        if len(self._spare) == len(self.processes):
            self._spare.append(
                EngineProbe((self._folder, SETTINGS, frozenset(range(3, VOCABULARY, 6))), Ranks())
            )
        probe = self._spare[len(self.processes)]
        probe.engine.abort()
        process = Process(
            probe, self._folder, self._fails_at.pop(0) if self._fails_at else 999, self._fault()
        )
        process.load(0)
        self.processes.append(process)
        return process, Handle([process.call], wait, lambda calls, _: calls, 600)

    def cut_round(self, advance="step"):
        """The completions of each call, in a round that ends with requests unfinished."""
        self.pool.submit(REQUESTS[:6])
        first = getattr(self.pool, advance)(14)
        self.pool.submit(REQUESTS[6:])
        calls = [first, self.pool.abort([0, 6]), getattr(self.pool, advance)(3), self.pool.sleep()]
        # Their order within a call means nothing.
        return [sorted(call, key=attrgetter("id")) for call in calls]


@pytest.fixture
def engines(model_folder, spare_probes):
    return partial(Engines, model_folder(), spare_probes)


# A first sync takes three calls.
SYNCED = 3


@pytest.mark.parametrize("fault", [WorkerLost, TimeoutError], ids=["dies", "hangs"])
def test_an_exact_pool_gives_the_same_results_at_whichever_call_an_engine_is_lost(engines, fault):
    unbroken = engines(exact=True)
    expected = unbroken.cut_round()
    assert {c.finish_reason for call in expected for c in call} >= {None, "stop"}
    for call in [0, *range(SYNCED, len(unbroken.processes[0].calls))]:
        healed = engines(exact=True, fails_at=[call], fault=fault)
        assert healed.cut_round() == expected
        assert healed.restarts.total == 1 and healed.processes[0].is_stopped


@pytest.mark.parametrize(("count", "advance"), [(1, "step"), (2, "step"), (2, "poll")])
def test_every_request_comes_back_once_under_the_current_weights(engines, count, advance):
    unbroken = engines(count, exact=False)
    unbroken.pool.submit(REQUESTS)
    whole = {completion.id: list(completion.token_ids) for completion in unbroken.pool.step(None)}
    calls = len(unbroken.processes[0].calls)
    unbroken.cut_round(advance)
    for call in range(SYNCED, SYNCED + len(unbroken.processes[0].calls) - calls):
        healed = engines(count, exact=False, fails_at=[call])
        completions = [completion for result in healed.cut_round(advance) for completion in result]
        assert sorted(completion.id for completion in completions) == sorted(whole)
        for completion in completions:
            assert list(completion.token_ids) == whole[completion.id][: len(completion.token_ids)]
            assert completion.policy_version == 3
        assert healed.restarts.total == 1


def test_the_others_do_not_wait_for_a_replacement_and_it_joins_at_a_later_sync(engines):
    healed = engines(exact=False, fails_at=[SYNCED])
    with ThreadPoolExecutor(1) as background:
        background.submit(healed.cut_round).result()
    replacement = healed.processes[2]
    for version, replacement.readiness in enumerate([False, DevicesMissing("No node."), DevicesMissing()]):
        healed.pool.sync_weights(4 + version)
        healed.cut_round()
    assert replacement.calls == [] and len(healed.warnings) == 2
    assert healed.warnings[1] == "The run goes on without rollout engine 0. No node."
    replacement.readiness = True
    healed.pool.sync_weights(9)
    assert {completion.policy_version for result in healed.cut_round() for completion in result} == {9}
    assert "engine.step" in replacement.calls


@pytest.mark.parametrize(("count", "exact"), [(1, False), (2, True)])
def test_no_weights_are_asked_for_from_the_background_where_an_update_may_be_under_way(engines, count, exact):
    healed = engines(count, exact=exact, fails_at=[SYNCED])
    with ThreadPoolExecutor(1) as background:
        loss = background.submit(healed.cut_round).exception()
    assert isinstance(loss, WorkerLost) and loss.rewinds == exact
    assert (len(healed.processes), healed.restarts.total) == (count, 0)


def test_engines_that_are_lost_together_count_as_one_restart(engines):
    expected = engines(exact=True).cut_round()
    healed = engines(exact=True, fails_at=[SYNCED + 1] * 2, limit=1)
    assert healed.cut_round() == expected and len(healed.warnings) == 2


def test_a_request_that_kills_every_replacement_ends_the_run(engines):
    healed = engines(1, exact=True, fails_at=[SYNCED + 1] * 9, fault=partial(WorkerLost, "Out of memory."))
    with pytest.raises(WorkerError, match=r"Out of memory.\n.* rollout engine 0 3 times") as raised:
        healed.cut_round()
    assert not isinstance(raised.value, WorkerLost) and len(healed.processes) == 3


def test_an_engines_own_error_is_not_retried(engines):
    failing = engines(exact=True, fails_at=[SYNCED + 1], fault=partial(WorkerError, "Not finite."))
    with pytest.raises(WorkerError, match="Not finite"):
        failing.cut_round()
    assert len(failing.processes) == 2


def test_a_separate_reward_model_is_started_again_and_gets_the_lost_call(monkeypatch):
    lost, new = (
        Mock(score=Mock(side_effect=WorkerLost("Died."))),
        Mock(score=lambda inputs: list(map(len, inputs))),
    )
    monkeypatch.setattr(launch, "_reward_pool", Mock(side_effect=[lost, WorkerLost("Died starting."), new]))
    restarts = RestartLimit(10, [].append)
    reward = launch._SeparateReward("judge", None, None, launch._Groups(Mock(), restarts))
    assert reward.score([[5, 6], [7]]) == [2, 1]
    assert restarts.metrics() == {"perf/restarts/reward_models": 2}
