"""Episodes on an engine whose tokens follow from their seed alone: budgets, failures, aborts and scores."""

import asyncio
import random
import sys
import threading
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from reward.errors import RewardError
from reward.functions import trl
from reward.mix import Mix
from reward.records import DataRow, Failure, Score
from reward.rules.registry import RuleReward
from reward.rules.source import RuleSource
from reward.terms import Term
from tests.episodes.sample_agents import AGENTS, agent_of, appends, user
from tests.tiny import EOS, tiny_tokenizer
from trainer.algorithms.advantages import gae
from trainer.base.errors import UserError
from trainer.data.prompts import Prompt
from trainer.data.rendering import Renderer
from trainer.episodes.agent import ContextFull, EpisodeError, EpisodeResult
from trainer.episodes.chat_format import ChatFormat
from trainer.loop.experience import to_batch
from trainer.monitor.performance import Meter
from trainer.rollout.buffer import BufferState, Rollout
from trainer.rollout.episodes import engines as episode_engines
from trainer.rollout.episodes.engines import EpisodeEngines
from trainer.rollout.episodes.metrics import training_metrics
from trainer.rollout.episodes.running import EpisodeSettings
from trainer.rollout.groups import GroupAssembler, GroupRequest
from trainer.rollout.scoring import ScoredGroup, Scorer
from trainer.store.buffer_file import read_buffer, write_buffer
from workers.interfaces import Usage
from workers.model.flops import Costs
from workers.requests import SamplingParams
from workers.rollout.engine import BaseEngine
from workers.rollout.stop_strings import StopStrings
from workers.sequences import Sequences

TOKENIZER = tiny_tokenizer()
RENDERER = Renderer(TOKENIZER, {})
ROW = DataRow("toy", [user("Q")], "42", {}, "row 1", agent="mine")
PROMPT = Prompt(0, ROW, RENDERER.encode([ROW])[0])
LETTERS = TOKENIZER.encode("abcdefgh", add_special_tokens=False)


class Scripted(BaseEngine):
    """It writes `text` if that is given. It notes what each request read, and which ran together."""

    def __init__(self, text=None):
        super().__init__()
        self._text, self._tokens, self.read, self.batches = text, {}, [], []

    def sync_weights(self, version):
        self.version = version

    def _add(self, requests):
        self._tokens |= {request.id: [] for request in requests}

    def _advance(self):
        self.batches.append([request.seed for request in self._unfinished.values()])
        finished = []
        for id, tokens in self._tokens.items():
            request = self._unfinished[id]
            place = len(request.generated_ids) - request.turn_start + len(tokens)
            draw = random.Random(str((request.seed, place)))
            tokens.append(EOS if draw.random() < 0.05 else draw.choice(LETTERS))
            if self._text:
                tokens[-1] = [*TOKENIZER.encode(self._text, add_special_tokens=False), EOS][place]
            if tokens[-1] == EOS or len(request.generated_ids) + len(tokens) == request.limit:
                finished.append(id)
                self.read.append(request.prompt.token_ids + request.generated_ids + tokens)
        return self._remove(finished), 1

    def _remove(self, ids):
        tokens = {id: self._tokens.pop(id) for id in ids}
        return [
            self._completion(self._unfinished[id], new, [-1.0] * len(new), new[-1:] == [EOS])
            for id, new in tokens.items()
        ]


class Episodes:
    def __init__(self, function, *, text=None, timeout=20, budget=200, n=4, exact=True, at_once=None):
        self.inner, self.sampling = Scripted(text), SamplingParams(n, budget)
        agents, chat_format = {"mine": agent_of(function)}, ChatFormat(RENDERER, {EOS})
        settings = EpisodeSettings(agents, chat_format, 64, timeout, at_once, StopStrings((), ""), exact)
        self.engines = EpisodeEngines(self.inner, settings)
        self.close = self.engines.close

    def generate(self, responses=(), calls=None):
        """To the end, or aborted after so many calls of three tokens."""
        assembler = GroupAssembler([GroupRequest.of(PROMPT, (7,), responses)], self.sampling)
        self.engines.submit(assembler.requests)
        for _ in range(calls or 1):
            assembler.add(self.engines.step(calls and 3))
        assembler.add(self.engines.sleep())
        (self.group,) = assembler.groups
        return self.group.responses

    def scores(self, rule="exact_match", on_failure="skip"):
        self.generate()
        terms = [Term(RuleSource(RuleReward(rule), num_workers=1, timeout=5))]
        mix = Mix(terms, on_failure=on_failure, max_failure_ratio=1, overlong=None, missing_eos_penalty=0.25)
        with closing(Scorer(mix, TOKENIZER, frozenset([EOS]))) as self.scorer:
            return self.scorer.score([(PROMPT, (7,), self.group)])[0]


@pytest.fixture
def episodes():
    with ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(closing(Episodes(*arguments, **options)))


def sequences_of(responses):
    return [Sequences.of(PROMPT.token_ids, response) for response in responses]


async def endless(session, row):
    messages = list(row.prompt)
    while True:
        messages += [(await session.chat(messages, max_tokens=9)).message, user("more")]


@pytest.mark.parametrize(("name", "sequences"), [("appends", 1), ("rewrites", 3), ("branches", 3)])
def test_each_turn_is_recorded_with_the_ids_that_the_engine_read(episodes, name, sequences):
    run = episodes(AGENTS[name])
    recorded = sequences_of(run.generate())
    turns = [one.token_ids[index][: span.stop] for one in recorded for index, span in one.turns]
    assert sorted(turns) == sorted(run.inner.read)
    assert {len(one.token_ids) for one in recorded} == {sequences}


def test_a_repeated_call_is_another_sample(episodes):
    responses = episodes(AGENTS["branches"]).generate()
    assert any(response.turns[1].token_ids != response.turns[2].token_ids for response in responses)


@pytest.mark.parametrize("budget", [1, 9, 30, 34, 70])
def test_turns_and_results_share_one_budget_and_a_full_context_is_a_counted_ending(episodes, budget):
    responses = episodes(endless, budget=budget).generate()
    for response, sequences in zip(responses, sequences_of(responses), strict=True):
        (ids,) = sequences.token_ids
        # The template and "more" take 25 tokens between two turns.
        assert budget - 25 <= len(ids) - len(PROMPT.token_ids) == response.summary.length <= budget
        assert (response.summary.failure, response.finish_reason) == (None, "length")
    assert training_metrics(responses)["episodes/length_ratio"] == 1


def test_overlapping_calls_together_stay_within_the_budget(episodes):
    async def many(session, row):
        await asyncio.gather(*(session.chat(row.prompt) for _ in range(30)))

    assert [len(response.token_ids) for response in episodes(many, budget=25).generate()] == [25] * 4


def test_an_agents_own_first_messages_count_as_its_prompt(episodes):
    async def instructed(session, row):
        await session.chat([user("x" * row.extra_info.get("length", 40))])

    assert all(len(response.token_ids) == 1 for response in episodes(instructed, budget=1).generate())

    async def too_long(session, row):
        await session.chat([user("x" * 80)])

    assert "Raise data.max_prompt_length" in episodes(too_long, budget=1).generate()[0].summary.failure


def test_batches_do_not_depend_on_how_long_tools_take(episodes):
    def delayed(seed):
        delays = random.Random(seed)

        async def agent(session, row):
            messages = list(row.prompt)
            for _ in range(3):
                await asyncio.sleep(delays.random() / 50)
                messages += [(await session.chat(messages)).message, user("go")]

        return agent

    one, other = (episodes(delayed(seed), n=8) for seed in (0, 1))
    assert sequences_of(one.generate()) == sequences_of(other.generate())
    assert one.inner.batches == other.inner.batches


@pytest.mark.parametrize("exact", [True, False])
def test_other_episodes_go_on_while_a_tool_runs(episodes, monkeypatch, exact):
    monkeypatch.setattr(episode_engines, "_PATIENCE_SECONDS", 0.05)
    started, finished = [], asyncio.Event()

    async def agent(session, row):
        started.append(session)
        reply = await session.chat(row.prompt, max_tokens=2)
        if session is started[0]:
            await finished.wait()
        await session.chat([*row.prompt, reply.message, user("go")])
        finished.set()

    assert [len(response.turns) for response in episodes(agent, exact=exact).generate()] == [2] * 4


def raising(error):
    async def agent(session, row):
        await session.chat(row.prompt)
        raise error

    return agent


def returning(**fields):
    async def agent(session, row):
        await session.chat(row.prompt)
        return EpisodeResult(**fields)

    return agent


async def exiting(session, row):
    sys.exit(3)


async def silent(session, row):
    return EpisodeResult(reward=1.0)


@pytest.mark.parametrize(
    ("agent", "cause"),
    [
        (raising(KeyError("gone")), "KeyError: 'gone' (" + __file__),
        (raising(EpisodeError("The sandbox is away.")), "The sandbox is away."),
        (raising(asyncio.CancelledError()), "CancelledError"),
        (exiting, "SystemExit: 3"),
        (silent, "it never called the policy"),
        (returning(reward=float("nan")), "its reward is nan"),
        (returning(reward="1"), "its reward is '1'"),
    ],
)
def test_a_broken_episode_gets_no_score(episodes, agent, cause):
    for outcome in episodes(agent).scores():
        assert isinstance(outcome, Failure)
        assert outcome.message.startswith(f"The agent mine failed on row 1: {cause}")
    with pytest.raises(RewardError, match="on_failure=skip"):
        episodes(agent).scores(on_failure="stop")


def test_a_users_error_stops_the_run_whatever_the_policy(episodes):
    with pytest.raises(UserError, match="bad template"):
        episodes(raising(UserError("bad template"))).generate()


def test_a_late_result_is_never_used(episodes):
    late, has_returned = [], threading.Event()

    async def stubborn(session, row):
        await session.chat(row.prompt)
        if late:
            await asyncio.to_thread(has_returned.wait, 10)
            return EpisodeResult(reward=2.0)
        late.append(True)
        try:
            await asyncio.sleep(60)
        except asyncio.CancelledError:
            has_returned.set()
        return EpisodeResult(reward=1.0)

    run = episodes(stubborn, timeout=0.3, n=1)
    assert "agent.timeout=0.3 seconds" in run.generate()[0].summary.failure
    assert run.generate()[0].summary.reward == 2.0


def test_the_time_limit_holds_for_an_agent_that_blocks_the_loop(episodes):
    released = threading.Event()

    async def blocking(session, row):
        released.wait(10)

    (response,) = episodes(blocking, timeout=0.1, n=1).generate()
    released.set()
    assert "agent.timeout" in response.summary.failure


def test_the_policys_time_does_not_count(episodes):
    run = episodes(appends, timeout=0.25, n=1)
    advance = run.inner._advance
    run.inner._advance = lambda: time.sleep(0.3 * (not run.inner.batches)) or advance()
    assert run.generate()[0].summary.failure is None


def test_a_call_that_its_agent_gives_up_is_neither_finished_nor_trained_on(episodes):
    async def impatient(session, row):
        call = asyncio.create_task(session.chat([user("first")]))
        while not run.inner.batches:
            await asyncio.sleep(0.001)
        call.cancel()
        await session.chat(row.prompt, max_tokens=2)

    run = episodes(impatient, text="a" * 5000, budget=5000, n=1)
    advance = run.inner._advance
    run.inner._advance = lambda: time.sleep(0.001) or advance()
    (response,) = run.generate()
    assert response.is_one_turn
    assert run.inner.read == sequences_of([response])[0].token_ids


def test_an_aborted_episode_keeps_its_state_and_gives_the_same_tokens(episodes):
    runs = []

    async def counted(session, row):
        runs.append(session.id)
        return await endless(session, row)

    run, responses = episodes(counted, budget=80), ()
    for version in range(100):
        run.engines.sync_weights(version)
        responses = run.generate(responses, calls=1)
        if all(response.finish_reason for response in responses):
            break
    assert len(set(runs)) == len(runs) == 4
    assert sequences_of(responses) == sequences_of(episodes(endless, budget=80).generate())
    assert all(r.policy_version == 0 < r.turns[-1].policy_version for r in responses)


@pytest.mark.parametrize("name", AGENTS)
@pytest.mark.parametrize("calls", [1, 2, None])
def test_saved_episodes_go_on_as_they_would_have(episodes, tmp_path, name, calls):
    def saved(responses):
        write_buffer(tmp_path / "buffer.json", BufferState([Rollout(0, (7,), responses)]), [])
        return read_buffer(tmp_path / "buffer.json", 200).rollouts[0].responses

    def untimed(responses):
        return [replace(r, summary=replace(r.summary, generation_seconds=0)) for r in responses]

    first, second = episodes(AGENTS[name]), episodes(AGENTS[name])
    so_far = first.generate(calls=calls)
    assert saved(so_far) == so_far
    first.inner.batches.clear()
    unbroken, resumed = first.generate(so_far), second.generate(saved(so_far))
    assert untimed(resumed) == untimed(unbroken)
    assert sequences_of(resumed) == sequences_of(unbroken)
    assert second.inner.batches == first.inner.batches


def test_a_checkpoint_holds_no_credential_of_an_episodes_state(episodes, tmp_path):
    state = {"client": {"api_key": "q7Lm2Xv9Rt4Kp8Zw3Nc6"}, "secret": "crane"}
    responses = episodes(returning(extra_fields=state), n=1).generate()
    write_buffer(tmp_path / "buffer.json", BufferState([Rollout(0, (7,), responses)]), ())
    (saved,) = read_buffer(tmp_path / "buffer.json", 200).rollouts[0].responses
    assert saved.summary.extra_info.items() >= (state | {"client": {"api_key": "<redacted>"}}).items()


def test_a_resumed_run_tries_an_unscored_failure_again(episodes, tmp_path):
    (broken,) = episodes(raising(ConnectionError()), n=1).generate()
    write_buffer(tmp_path / "buffer.json", BufferState([Rollout(0, (7,), [broken])]), [])
    mended = episodes(returning(reward=1), n=1)
    (response,) = mended.generate(read_buffer(tmp_path / "buffer.json", 200).rollouts[0].responses)
    assert (response.summary.reward, response.token_ids, mended.inner.read) == (1, broken.token_ids, [])


def test_a_limit_on_concurrent_episodes_changes_no_token(episodes):
    running, counts = set(), []

    async def counted(session, row):
        running.add(session.id)
        counts.append(len(running))
        await appends(session, row)
        running.remove(session.id)

    limited = episodes(counted, n=7, at_once=2)
    responses = limited.generate(limited.generate(calls=1))
    assert (len(counts), max(counts)) == (7, 2)
    assert sequences_of(responses) == sequences_of(episodes(appends, n=7).generate())


def test_returns_cross_tool_results_undiscounted_from_the_last_sampled_token(episodes):
    run = episodes(endless, n=1)
    (response,) = run.generate()
    algorithm = SimpleNamespace(masks_truncated_responses=False)
    batch = to_batch([ScoredGroup(PROMPT, run.group, [Score(1.0, {})])], algorithm)
    sampled = sum(sequences_of([response])[0].loss_masks()[0])
    assert len(response.turns) > 2 and batch.rewards.tolist() == [0] * (sampled - 1) + [1]
    rewards, mask = batch.pad(batch.rewards), batch.pad(batch.loss_mask)
    _, returns = gae(rewards=rewards, mask=mask, values=torch.zeros_like(rewards), gamma=0.9, lam=1.0)
    assert returns[0].tolist() == pytest.approx([0.9**left for left in reversed(range(sampled))])


def test_mfu_counts_each_token_of_the_tree_once_and_the_head_on_sampled_tokens(episodes):
    run = episodes(AGENTS["branches"])
    sequences = [ids for one in sequences_of(run.generate()) for ids in one.token_ids]
    inputs = {tuple(ids[:end]) for ids in sequences for end in range(1, len(ids))}
    sampled = sum(len(response.token_ids) for response in run.group.responses)
    meter = Meter({"actor": Costs(1000, 0, 100, 1, {None: 1})}, 1, torch.float32, 1e-12, pytest.fail)
    timings = SimpleNamespace(seconds={"step": 1, "update_actor": 1}, sampled_tokens=0)
    metrics = meter.metrics(1, 0, {"actor": [run.group]}, timings, [Usage("", 0, 0, 0, {})])
    expected = 6 * (1000 * len(inputs) + 100 * sampled + sum(map(len, inputs)))
    assert metrics["perf/mfu/actor"] == pytest.approx(expected)


def test_a_reply_is_not_used_again_in_another_context(episodes):
    def telling(text):
        async def agent(session, row):
            reply = await session.chat(row.prompt, max_tokens=2)
            await session.chat([*row.prompt, reply.message, user(text)], max_tokens=30)

        return agent

    so_far = episodes(telling("then")).generate(calls=3)
    assert any(len(response.turns) == 2 and not response.finish_reason for response in so_far)
    resumed, anew = episodes(telling("now")).generate(so_far), episodes(telling("now")).generate()
    for before, ours, theirs in zip(so_far, sequences_of(resumed), sequences_of(anew), strict=True):
        assert before.finish_reason or ours == theirs


@pytest.mark.parametrize("ending", ["finished", "dropped", "closed"])
def test_state_is_an_episodes_own_and_is_released_at_every_ending(episodes, ending):
    released, seen = threading.Semaphore(0), []

    async def stateful(session, row):
        seen.append(dict(row.extra_info))
        row.extra_info["mine"] = session.id
        try:
            await endless(session, row)
        except ContextFull:
            return EpisodeResult(reward=float(row.extra_info["mine"] == session.id))
        finally:
            await asyncio.sleep(0)
            released.release()

    run = episodes(stateful)
    responses = run.generate(calls=None if ending == "finished" else 1)
    if ending == "finished":
        assert [response.summary.reward for response in responses] == [1.0] * 4
    else:
        run.engines.end_others({(7,)})
        assert not released.acquire(timeout=0.05)
        run.engines.end_others(set()) if ending == "dropped" else run.close()
    assert all(released.acquire(timeout=10) for _ in range(4))
    assert seen == [{}] * 4


async def told_the_answer(session, row):
    reply = await session.chat(row.prompt)
    await session.chat([*row.prompt, reply.message, user("#### 42")])


@pytest.mark.parametrize(("text", "score"), [("No idea", 0.0), ("#### 42", 1.0)])
def test_a_rule_credits_only_what_the_policy_wrote(episodes, text, score):
    run = episodes(told_the_answer, text=text, n=1)
    assert [outcome.value for outcome in run.scores("gsm8k")] == [score]
    sample = run.scorer.answer(PROMPT, run.group.responses[0], False)
    assert sample.whole.text == f"{text}user\n#### 42assistant\n{text}"
    said = {"role": "assistant", "content": text}
    assert trl.keywords_for([sample], trl.RunLength())["completions"] == [[said, user("#### 42"), said]]


@pytest.mark.parametrize(
    ("fields", "value", "parts"),
    [
        ({"reward": 0.5}, 0.5, {"acc": 0.5}),
        ({"reward": 0.0, "ending": "length"}, -0.25, {"acc": 0.0}),
        ({"reward": 0.5, "reward_parts": {"won": 1}}, 0.5, {"won": 1, "score": 0.5}),
        ({"reward": 0.5, "reward_is_added": True}, 1.5, {"agent/score": 0.5, "acc": 1}),
    ],
)
def test_an_agents_reward_replaces_the_runs_or_adds_to_it(episodes, fields, value, parts):
    (score,) = episodes(returning(**fields), text="42", n=1).scores()
    assert score.value == value
    assert parts.items() <= score.parts.items()
