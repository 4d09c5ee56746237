"""The formulas at their edges: equal scores, masked places and extreme values."""

import math
from typing import get_args

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.algorithms.batches import batch_of
from trainer.algorithms.advantages import grpo
from trainer.algorithms.aggregation import Mode, Totals
from trainer.algorithms.functions import Function
from trainer.algorithms.importance import Importance
from trainer.algorithms.kl import Estimator
from trainer.algorithms.objective import Objective
from trainer.algorithms.policy_losses import LOSSES, Clipping
from trainer.algorithms.rejection import read_criteria
from workers.records import TokenOutputs

SETTINGS = {"dro": {"beta": 0.1}, "sapo": {"tau_pos": 1.0, "tau_neg": 2.0}, "kl_cov": {"coef": 0.1}}


@settings(derandomize=True, deadline=None)
@given(st.floats(-1e6, 1e6), st.integers(2, 17), st.booleans())
def test_equal_scores_give_exactly_no_advantage(score, n, normalize):
    assert not grpo(torch.full((n,), score), [0] * n, normalize_by_std=normalize, epsilon=1e-6).any()


@settings(derandomize=True, deadline=None)
@given(st.permutations(range(9)))
def test_advantages_follow_their_rows_through_reordering(order):
    scores, groups = torch.arange(9.0).square(), [row // 3 for row in range(9)]
    expected = grpo(scores, groups, normalize_by_std=True, epsilon=1e-6)
    moved = grpo(scores[order], [groups[row] for row in order], normalize_by_std=True, epsilon=1e-6)
    torch.testing.assert_close(moved, expected[order])


def evaluate(objective, values, mask):
    logprobs, entropy = values[0].clone().requires_grad_(), values[1].clone().requires_grad_()
    old, reference, advantages = values[2:]
    fields = {"ref_logprobs": reference, "rollout_logprobs": reference, "chosen": mask.triu()}
    batch = batch_of(mask, old_logprobs=old, advantages=advantages, **fields)
    loss, metrics = objective(Totals.of(batch, 8), TokenOutputs(logprobs.flatten(), entropy.flatten()), batch)
    loss.backward()
    return torch.cat([torch.stack(list(metrics.values())), logprobs.grad.flatten(), entropy.grad.flatten()])


@pytest.mark.parametrize(("loss", "dual"), [("vanilla", 3.0), *((name, math.inf) for name in LOSSES)])
@pytest.mark.parametrize("mode", get_args(Mode))
def test_masked_places_large_gaps_and_empty_masks(mode, loss, dual):
    generator = torch.Generator().manual_seed(0)
    values, mask = torch.randn(5, 4, 6, generator=generator), torch.rand(4, 6, generator=generator) < 0.6
    mask[1] = False
    values[4, 0] = 0
    for estimator in get_args(Estimator):
        objective = Objective(
            Clipping(0.2, 0.2, dual),
            mode,
            0.1,
            0.1,
            estimator,
            Function(LOSSES[loss], SETTINGS.get(loss, {})),
            Importance("sequence", 2),
            read_criteria("token_k1,seq_max_k2", "3,4") if "+" in estimator else (),
        )
        expected = evaluate(objective, values, mask)
        for poison in (math.nan, math.inf, -math.inf, 1e30):
            assert torch.equal(evaluate(objective, values.masked_fill(~mask, poison), mask), expected)
        assert evaluate(objective, values * 500, mask).isfinite().all()
        assert not evaluate(objective, values, torch.zeros_like(mask)).any()
