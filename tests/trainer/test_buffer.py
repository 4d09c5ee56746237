"""The buffer under any lengths, verdicts and rules: nothing is trained on twice, lost, or too stale."""

import itertools
import random

from hypothesis import given, settings
from hypothesis import strategies as st

from trainer.rollout.buffer import Buffer, Draw, Rules
from trainer.rollout.buffer import BufferState
from workers.records import Response

N = 2


@st.composite
def rules(draw):
    keeps = draw(st.booleans())
    return Rules(
        batch=draw(st.integers(1, 5)),
        round_size=draw(st.none() | st.integers(1, 12)),
        oversample_ratio=draw(st.sampled_from([0, 0.1, 0.5, 1, 3])),
        keeps_tokens=keeps,
        max_staleness=draw(st.integers(int(keeps), 3)),
    )


def sample(draws, planned, version, lengths):
    """All responses gain a token at a time, which is its version, until the round may end."""

    def complete():
        return {i for i, draw in enumerate(draws) if all(response.ended for response in draw.responses)}

    while len(complete()) < planned.needed or not complete() >= planned.due:
        for draw in draws:
            for i, response in enumerate(draw.responses):
                if not response.ended:
                    ends = len(response.token_ids) + 1 == lengths[draw.seed][i]
                    draw.responses[i] = response.followed_by(
                        Response([version], [0.0], [True], ends, version)
                    )
    return [draws[i] for i in sorted(complete())]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(rules(), st.booleans(), st.integers(0, 2**16))
def test_every_response_is_trained_on_at_most_once_and_otherwise_counted(rules, wants_ahead, seed):
    rng = random.Random(seed)
    ahead = wants_ahead and rules.max_staleness > rules.keeps_tokens
    buffer, rows, lengths = Buffer(rules), itertools.count(), {}
    trained, filtered, discarded = [], [], 0
    for step in range(1, 9):
        version = max(0, step - 1 - ahead)
        expired = buffer.expire(step)
        # Only more leftovers than a batch can outlast the limit.
        assert (
            not expired
            or rules.started_for(rules.round_size or rules.batch) > 2 * rules.batch
            or rules.round_size
        )
        discarded += expired
        while planned := buffer.next_round(step):
            new = [Draw(next(rows)) for _ in range(planned.new_prompts)]
            buffer.draws += new
            for draw in (draws := planned.carried + new):
                if not draw.seed:
                    draw.seed, draw.responses = (len(lengths),), [Response([], [], [], False, version)] * N
                    lengths[draw.seed] = [rng.choice([1, 2, 3, 30]) for _ in range(N)]
            for draw in sample(draws, planned, version, lengths):
                draw.scores = [None] * N
                if rules.round_size and rng.random() < 0.5:
                    filtered.append(draw)
                    buffer.remove([draw])
        batch, restarted = buffer.take(step)
        discarded += restarted
        assert len(batch) == rules.batch
        for draw in batch:
            assert [len(response.token_ids) for response in draw.responses] == lengths[draw.seed]
            assert all(step - 1 - own <= rules.max_staleness for r in draw.responses for own in r.token_ids)
        trained += batch
        # Through a checkpoint and back.
        buffer = Buffer(rules, BufferState.model_validate(BufferState(draws=buffer.draws).model_dump()).draws)
        assert sorted(draw.row for draw in trained + filtered + buffer.draws) == list(
            range(len(trained + filtered + buffer.draws))
        )
        held = sum(len(draw.responses) for draw in buffer.draws)
        assert N * len(lengths) == N * len(trained + filtered) + discarded + held
    assert next(rows) == len(trained + filtered + buffer.draws)


def test_a_share_that_is_exact_starts_no_further_group():
    assert Rules(10, None, 0.1, False, 0).started_for(10) == 11
