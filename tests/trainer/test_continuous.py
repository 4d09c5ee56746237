"""Continuous scheduling: its rules on engines with known lengths, and whole runs on Ray."""

import math
import random
import threading
from collections import Counter
from contextlib import closing
from operator import attrgetter
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from reward.errors import RewardError
from reward.mix import Mix
from reward.records import DataRow, Failure, Score
from tests.obvious import plain_model, plain_scores
from tests.tiny import VOCABULARY, save_tiny_model
from tests.trainer.test_performance import undocumented
from trainer.algorithms.filters import metric_varies
from trainer.algorithms.functions import Function
from trainer.base.errors import UserError
from trainer.base.timing import Timings
from trainer.data.prompts import Prompt, PromptStream
from trainer.loop.updates import Updater
from trainer.rollout.buffer import Buffer, BufferSettings, BufferState, Rollout
from trainer.rollout.collector import CollectorSettings
from trainer.rollout.continuous import ContinuousCollector, ContinuousSettings
from trainer.run.restarts import RestartLimit
from trainer.store import checkpoints
from trainer.store.buffer_file import read_buffer, write_buffer
from workers.errors import WorkerLost
from workers.placement.handle import Handle
from workers.placement.separate_engines import Senders, SeparateEngines
from workers.requests import SamplingParams
from workers.rollout.engine import BaseEngine

N, MAX_TOKENS, ROWS = 2, 64, 1000


def length_of(row, sample):
    return random.Random(row * N + sample).choice([1, 2, 3, 5, 60])


class KnownLengths(BaseEngine):
    """A response's length follows from its row, and each token is the version that generated it."""

    def __init__(self):
        super().__init__()
        self.tokens, self.generated, self.most_running = {}, 0, 0
        # Rows whose responses stall after their first token.
        self.held = set()

    def sync_weights(self, version):
        assert not self._unfinished
        self.version = version

    def _add(self, requests):
        self.tokens |= {request.id: [] for request in requests}
        self.most_running = max(self.most_running, len(self.tokens))

    def _advance(self):
        finished = []
        for id, tokens in self.tokens.items():
            request = self._unfinished[id]
            row, has_begun = request.prompt.token_ids[0], request.generated_ids or tokens
            if not (has_begun and row in self.held):
                tokens.append(self.version)
                self.generated += 1
                if len(request.generated_ids) + len(tokens) == length_of(row, request.seed[-1]):
                    finished.append(id)
        return self._remove(finished, stopped=True), 1

    def _remove(self, ids, stopped=False):
        outputs = {id: self.tokens.pop(id) for id in ids}
        return [
            self._completion(self._unfinished[id], t, [0.0] * len(t), stopped) for id, t in outputs.items()
        ]


class Rows(list):
    extremes = property(lambda rows: rows[:1])


DATA_ROW = DataRow("toy", "", None, {}, "a row")
PROMPTS = Rows(Prompt(row, DATA_ROW, [row], list, []) for row in range(ROWS))


def flat_on_every_third_row(row, sample):
    return Score(float(sample if row % 3 else 0), {})


class Run:
    """Calls a collector as the loop does. `checkpoint` is from the last step."""

    def __init__(self, batch=2, limit=2, steps=6, capacity=8, *, start=None, **options):
        self.engine, self.scoring_threads = options.get("engine") or KnownLengths(), set()
        self.step, position, state = start or (0, (0, 0), BufferState())
        self._steps, self._reward = steps, options.get("reward", flat_on_every_third_row)
        group_filter = options.get("filters") and Function(metric_varies, {"metric": "seq_reward"})
        buffer = BufferSettings(batch, batch if group_filter else None, 0, True, limit)
        mix = Mix([], on_failure="skip", max_failure_ratio=0.3, overlong=None, missing_eos_penalty=0)
        rows = Rows(PROMPTS[: options.get("rows", ROWS)])
        self.collector = ContinuousCollector(
            ContinuousSettings(capacity, steps, options.get("timeout", 60), options.get("overlaps", True)),
            CollectorSettings(
                buffer, SamplingParams(N, MAX_TOKENS), 0, options.get("rounds", 0), options.get("epochs")
            ),
            SimpleNamespace(
                group_filter=group_filter, compares_within_groups=True, has_greedy_baseline=False
            ),
            SimpleNamespace(prompts=rows, rows_read=len(rows)),
            PromptStream(len(rows), None, *position),
            SimpleNamespace(engines=self.engine),
            SimpleNamespace(score=self._score, check_failures=mix.check_failures),
            SimpleNamespace(for_training=lambda scored, _: scored),
            state,
        )
        self.close = self.collector.close

    def _score(self, items):
        self.scoring_threads.add(threading.current_thread())
        return [[self._reward(prompt.index, sample) for sample in range(N)] for prompt, _, _ in items]

    def train_step(self):
        self.engine.sync_weights(self.step)
        self.step += 1
        self.collector.resume(self.step)
        scored, _, metrics = self.collector.next_batch(self.step, Timings())
        self.collector.pause(Timings())
        stream = self.collector.stream
        self.checkpoint = self.step, (stream.epoch, stream.position), self.collector.snapshot()
        return scored, metrics


@settings(derandomize=True, deadline=None, max_examples=120)
@given(
    batch=st.integers(1, 4),
    limit=st.integers(1, 4),
    capacity=st.integers(1, 40),
    filters=st.booleans(),
    overlaps=st.booleans(),
    resumes_after=st.sets(st.integers(1, 7)),
)
def test_every_started_group_is_trained_on_once_and_within_the_limit_across_resumes(
    tmp_path_factory, batch, limit, capacity, filters, overlaps, resumes_after
):
    file, steps = tmp_path_factory.getbasetemp() / "continuous.json", 8
    runs = [Run(batch, limit, steps, capacity, filters=filters, overlaps=overlaps)]
    rows, totals = [], Counter()
    for step in range(1, steps + 1):
        scored, metrics = runs[-1].train_step()
        totals.update(metrics)
        assert len(scored) == batch
        for item in scored:
            rows.append(row := item.prompt.index)
            for sample, response in enumerate(item.group.responses):
                versions = list(response.token_ids)
                assert len(versions) == length_of(row, sample) and versions == sorted(versions)
                assert step - 1 - limit <= versions[0] == response.policy_version and versions[-1] < step
        if step in resumes_after:
            _, position, state = runs[-1].checkpoint
            runs[-1].close()
            write_buffer(file, state, [])
            start = step, position, read_buffer(file, MAX_TOKENS)
            runs.append(Run(batch, limit, steps, capacity, start=start, filters=filters, overlaps=overlaps))
    runs[-1].close()
    _, (_, drawn), state = runs[-1].checkpoint
    assert sorted(rows) == [row for row in range(drawn) if row % 3 or not filters] and not state.rollouts
    assert totals["rollout/discarded_responses"] == 0 and totals["rollout/started_responses"] == N * drawn
    assert totals["rollout/filtered_groups"] == drawn - len(rows)
    # No token was generated twice.
    tokens = sum(length_of(row, sample) for row in range(drawn) for sample in range(N))
    assert sum(run.engine.generated for run in runs) == tokens
    assert max(run.engine.most_running for run in runs) < capacity + N


def test_steps_go_on_without_a_slow_group_until_it_is_due_and_then_wait_for_it():
    with closing(Run(limit=2, timeout=60)) as run:
        assert max(length_of(0, sample) for sample in range(N)) > 1
        run.engine.held.add(0)
        assert all(0 not in [item.prompt.index for item in run.train_step()[0]] for _ in range(2))
        threading.Timer(0.05, run.engine.held.clear).start()
        assert 0 in [item.prompt.index for item in run.train_step()[0]]


def test_a_step_takes_no_batch_that_would_leave_more_old_groups_than_later_steps_can_take():
    old, new = [Rollout(row) for row in range(3)], [Rollout(row, scores=[]) for row in (3, 4)]
    buffer, staleness = Buffer(BufferSettings(2, None, 0, True, 2), old + new), dict.fromkeys(old, 1)
    assert not buffer.has_batch(staleness)
    old[2].scores = []
    assert buffer.has_batch(staleness)


def test_a_lower_limit_on_resume_generates_again_only_what_is_too_stale():
    with closing(Run(limit=4, steps=20, capacity=99)) as first:
        rows = [item.prompt.index for _ in range(3) for item in first.train_step()[0]]
    with closing(Run(limit=1, steps=12, start=first.checkpoint)) as run:
        steps = [run.train_step() for _ in range(9)]
    rows += [item.prompt.index for scored, _ in steps for item in scored]
    assert sorted(rows) == list(range(24)) and steps[0][1]["rollout/discarded_responses"] > 0
    assert max(metrics["rollout/staleness/max"] for _, metrics in steps) <= 1


def test_a_filtered_run_draws_past_its_last_epoch_only_to_fill_a_batch():
    with closing(Run(batch=3, steps=99, filters=True, rows=12, epochs=1)) as run:
        rows = []
        while not run.collector.is_out_of_epochs:
            rows += [item.prompt.index for item in run.train_step()[0]]
    assert len(rows) in (6, 9) and len(rows) - len(set(rows)) <= 1


def test_validation_has_the_engines_to_itself_and_costs_no_token():
    with closing(Run(steps=1, batch=4)) as run:
        run.collector.resume(1)
        with run.collector.paused():
            assert run.engine.tokens == {}
        scored, _, _ = run.collector.next_batch(1, Timings())
    assert run.engine.generated == sum(len(r.token_ids) for item in scored for r in item.group.responses)


def test_without_overlap_only_the_loops_thread_scores():
    with closing(Run(overlaps=False)) as run:
        run.train_step()
    assert run.scoring_threads == {threading.current_thread()}


def test_an_outage_of_the_reward_stops_the_run_and_leaves_the_groups_to_be_scored_again():
    with closing(Run(reward=lambda *_: Failure("away"))) as run:
        with pytest.raises(RewardError, match="away"):
            run.train_step()
        assert {rollout.scores for rollout in run.collector.snapshot().rollouts} == {None}


@pytest.mark.parametrize(("rounds", "words"), [(0, "seems to keep none"), (3, "=3 is used up")])
def test_a_filter_that_keeps_nothing_stops_the_run(rounds, words):
    run = Run(filters=True, rounds=rounds, reward=lambda *_: Score(0.0, {}))
    with closing(run), pytest.raises(UserError, match=words):
        run.train_step()


def test_a_step_waits_no_longer_than_the_timeout():
    with closing(Run(timeout=0.01)) as run, pytest.raises(UserError, match=r"timeout=0\.01 seconds"):
        run.engine.held.update(range(ROWS))
        run.train_step()


def test_a_failure_of_the_engine_reaches_the_step():
    with closing(Run()) as run, pytest.raises(ZeroDivisionError):
        run.engine._advance = lambda: 1 / 0
        run.train_step()


class Process:
    """A separate engine's process, which dies at its call number `dies_at`, unless that is in a broadcast."""

    def __init__(self, dies_at):
        self.engine, self._dies_at, self._calls = KnownLengths(), dies_at, 0

    def call(self, method, *arguments):
        if method == "receive_weights":
            return self.engine.sync_weights(*arguments)
        if method == "join_weight_sync":
            return None
        self._calls += 1
        return WorkerLost() if self._calls > self._dies_at else attrgetter(method)(self)(*arguments)

    def is_ready(self):
        return True

    wait_until_ready = is_ready

    def stop(self):
        self._dies_at = 0


def results(calls, _timeout):
    for call in calls:
        if isinstance(call, Exception):
            raise call
    return calls


def rows_trained_on(count, dies_at):
    """In eight steps on `count` engines, of which the first dies. Also returns whether it did."""
    processes, rows, checkpoint = [], [], None

    def start(_number):
        processes.append(process := Process(math.inf if processes else dies_at))
        return process, Handle([process.call], results, lambda calls, _: calls, 600)

    def new_run():
        senders = Senders(Handle([lambda *_: None], results, None, 600), ("", 0), 600)
        engines = SeparateEngines(start, count, senders, RestartLimit(1, lambda _: None), exact=False)
        return Run(steps=8, start=checkpoint, engine=engines)

    run = new_run()
    while run.step < 8:
        try:
            scored, _ = run.train_step()
            checkpoint = run.checkpoint
            for item in scored:
                rows.append(item.prompt.index)
                for sample, response in enumerate(item.group.responses):
                    assert len(response.token_ids) == length_of(item.prompt.index, sample)
                    assert response.token_ids[0] == response.policy_version >= run.step - 3
            run.collector.check_failure(is_needed=True)
        except WorkerLost:
            # Only the last engine's loss needs new workers, which go on from the last whole step.
            assert count == 1
            run.close()
            run = new_run()
    run.close()
    return sorted(rows), len(processes) > count


@pytest.mark.parametrize("count", [1, 2])
def test_no_group_is_lost_or_trained_on_twice_at_whichever_call_an_engine_dies(count):
    rows, has_died = zip(*(rows_trained_on(count, dies_at) for dies_at in range(50)), strict=True)
    # Timing decides how many calls an engine gets, but each step makes some.
    assert rows == (list(range(16)),) * 50 and all(has_died[:10])


CONTINUOUS = ["R.scheduling=continuous", "R.max_staleness=2", "actor_rollout_ref.hybrid_engine=false"]
CONTINUOUS += ["R.nnodes=1", "R.n_gpus_per_node=2"]


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("actor_rollout_ref.hybrid_engine=true", "needs engines on devices of their own"),
        ("R.max_staleness=0", "max_staleness to 1 or more"),
        ("algorithm.adv_estimator=remax", "needs a greedy response"),
        ("reward_model.reward_manager=batch", "must get a whole batch"),
    ],
)
def test_what_continuous_scheduling_cannot_run_is_refused(train, setting, words):
    assert words in train.refused(*CONTINUOUS, setting)


def test_a_continuous_run_validates_resumes_and_keeps_each_tokens_logprob(
    train, cluster, monkeypatch, tmp_path
):
    model = save_tiny_model(tmp_path / "model", eos_token_id=list(range(2, VOCABULARY, 24)))
    seen, update = {}, Updater.update_actor

    def recording(updater, batch, step, *others):
        if not (folder := tmp_path / f"version{step - 1}").exists():
            updater._workers.export(folder)
        seen[step] = [(group.prompt_ids, r) for group in batch.groups for r in group.responses]
        return update(updater, batch, step, *others)

    monkeypatch.setattr(Updater, "update_actor", recording)
    options = [f"M.path={model}", *CONTINUOUS, "R.max_num_seqs=4", "data.max_response_length=48"]
    options += [
        "A.optim.lr=0.01",
        "trainer.total_training_steps=6",
        "trainer.save_freq=3",
        "trainer.test_freq=2",
    ]
    run = train.validated(*options)
    assert "continuous, with a staleness of up to 2" in run.out and "importance weights by token" in run.out
    assert len(run.series("val-core/toy/acc/mean@1")) == 4 and min(run.series("timing_s/wait")) > 0

    models = [plain_model(tmp_path / f"version{version}") for version in range(6)]
    for step, responses in seen.items():
        for prompt, response in responses:
            expected = torch.stack([plain_scores(m, prompt, response.token_ids)[0] for m in models[:step]])
            errors, versions = (expected - torch.tensor(response.logprobs)).abs().min(0)
            assert errors.max() < 1e-4 and versions.tolist() == sorted(versions.tolist())
            assert versions[0] == response.policy_version >= step - 3
    assert max(run.series("rollout/staleness/max")) > 0 and undocumented(run) == []
    for name in ("rollout/recomputed_tokens", "timing_s/wait"):
        assert len(run.series(name)) == len(run.series("rollout/staleness/max"))

    def trained(run):
        lines = [line for step in range(1, 7) for line in run.dump(step)]
        assert sum(run.series("rollout/started_responses")) == len(lines) == 6 * 12
        return Counter(line["extra_info"]["index"] for line in lines)

    rows = trained(run)
    (run.folder / checkpoints.LATEST).write_text("3")
    assert trained(train.validated(*options, folder=run.folder)) == rows


def test_a_batch_that_no_reward_applies_to_gives_way_to_the_next_even_in_the_last_step():
    def from_row_nine(row, sample):
        return Score(float(sample), {}) if row >= 9 else Failure("None", not_applicable=True)

    with closing(Run(batch=1, steps=1, reward=from_row_nine)) as run:
        (item,), metrics = run.train_step()
    assert item.prompt.index == 9 and metrics["rollout/unscored_responses"] == 9 * N
