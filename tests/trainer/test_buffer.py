"""The buffer under any lengths, verdicts and rules: nothing is trained on twice, lost, or too stale."""

import itertools
import random

from hypothesis import given, settings
from hypothesis import strategies as st

from trainer.rollout.buffer import Buffer, BufferSettings, BufferState, Rollout
from trainer.store.buffer_file import read_buffer, write_buffer
from workers.records import Response

N = 2


@st.composite
def rules(draw):
    keeps = draw(st.booleans())
    return BufferSettings(
        batch_size=draw(st.integers(1, 5)),
        round_size=draw(st.none() | st.integers(1, 12)),
        oversample_ratio=draw(st.sampled_from([0, 0.1, 0.5, 1, 3])),
        partial_rollout=keeps,
        max_staleness=draw(st.integers(int(keeps), 3)),
    )


def sample(rollouts, planned, version, lengths):
    """All responses gain a token at a time, which is its version, until the round may end."""

    def complete():
        return {
            i for i, rollout in enumerate(rollouts) if all(response.ended for response in rollout.responses)
        }

    while len(complete()) < planned.needed or not complete() >= planned.due:
        for rollout in rollouts:
            for i, response in enumerate(rollout.responses):
                if not response.ended:
                    ends = len(response.token_ids) + 1 == lengths[rollout.seed][i]
                    token_ids = [*response.token_ids, version]
                    rollout.responses[i] = Response.of(
                        token_ids, None, "stop" if ends else None, token_ids[0]
                    )
    return [rollouts[i] for i in sorted(complete())]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(rules=rules(), wants_prefetch=st.booleans(), seed=st.integers(0, 2**16))
def test_every_response_is_trained_on_at_most_once_and_otherwise_counted(
    tmp_path_factory, rules, wants_prefetch, seed
):
    rng, file = random.Random(seed), tmp_path_factory.getbasetemp() / "buffer.json"
    prefetches = wants_prefetch and rules.max_staleness > rules.partial_rollout
    buffer, rows, lengths = Buffer(rules), itertools.count(), {}
    trained, filtered, discarded = [], [], 0
    for step in range(1, 9):
        version = max(0, step - 1 - prefetches)
        expired = buffer.expire(step)
        # Only more leftovers than a batch can outlast the limit.
        assert (
            not expired
            or rules.started_for(rules.round_size or rules.batch_size) > 2 * rules.batch_size
            or rules.round_size
        )
        discarded += expired
        while planned := buffer.next_round(step):
            new = [Rollout(next(rows)) for _ in range(planned.new_prompts)]
            buffer.rollouts += new
            for rollout in (rollouts := planned.continued + new):
                if not rollout.seed:
                    rollout.seed, rollout.responses = (
                        (len(lengths),),
                        [Response.of([], [], None, version)] * N,
                    )
                    lengths[rollout.seed] = [rng.choice([1, 2, 3, 30]) for _ in range(N)]
            for rollout in sample(rollouts, planned, version, lengths):
                rollout.scores = [None] * N
                if rules.round_size and rng.random() < 0.5:
                    filtered.append(rollout)
                    buffer.remove([rollout])
        batch, restarted = buffer.take(step)
        discarded += restarted
        assert len(batch) == rules.batch_size
        for rollout in batch:
            assert [len(response.token_ids) for response in rollout.responses] == lengths[rollout.seed]
            assert all(
                step - 1 - token <= rules.max_staleness for r in rollout.responses for token in r.token_ids
            )
        trained += batch
        # Through a checkpoint and back.
        write_buffer(file, BufferState(buffer.rollouts), secrets=[])
        buffer = Buffer(rules, read_buffer(file, max_response_length=99).rollouts)
        assert sorted(rollout.prompt_number for rollout in trained + filtered + buffer.rollouts) == list(
            range(len(trained + filtered + buffer.rollouts))
        )
        held = sum(len(rollout.responses) for rollout in buffer.rollouts)
        assert N * len(lengths) == N * len(trained + filtered) + discarded + held
    assert next(rows) == len(trained + filtered + buffer.rollouts)


def test_a_share_that_is_exact_starts_no_further_group():
    assert BufferSettings(10, None, 0.1, False, 0).started_for(10) == 11
