"""From scores to advantages, without a run."""

import pytest
import torch

from reward.records import Score
from trainer.algorithms.advantages import ESTIMATORS
from trainer.algorithms.algorithm import Algorithm
from trainer.algorithms.functions import Function
from trainer.loop.experience import add_advantages, to_batch
from trainer.rollout.scoring import ScoredGroup
from workers.records import Batch, Group, Node, Response, Turn


def advantages_of(estimator, responses, scores):
    options = {"gamma": 1.0, "lam": 1.0, "epsilon": 1e-6, "normalize_by_std": False}
    algorithm = Algorithm(Function(estimator), options, None, None, None, False, False, None, False, 1)
    scored = [ScoredGroup(None, Group([1], responses), [Score(value, {}) for value in scores], baseline=0.25)]
    return add_advantages(to_batch(scored, algorithm), scored, algorithm, seed=0, step=1)


@pytest.mark.parametrize("name", ["remax", "reinforce_plus_plus"])
def test_the_score_reaches_every_turn_of_a_response_with_tool_outputs(name):
    call = Turn([2, 3], logprobs=[0, 0], policy_version=0)
    answer = Turn([5], Node([4, 4, 4], call), logprobs=[0], policy_version=0)
    batch = advantages_of(
        ESTIMATORS[name], [Response([call, answer], "stop"), Response([call], "stop")], [1, 2]
    )
    assert batch.returns.tolist() == [1, 1, 1, 2, 2]


@pytest.mark.parametrize("name", ["grpo", "rloo"])
def test_an_estimator_that_reads_only_scores_gets_no_padded_matrix(name, monkeypatch):
    monkeypatch.setattr(Batch, "pad", lambda *_: pytest.fail("the batch was padded"))
    batch = advantages_of(ESTIMATORS[name], [Response.of([2] * 1000), Response.of([3])], [1, 0])
    assert batch.advantages.sign().tolist() == [1] * 1000 + [-1]


def test_an_estimator_that_takes_any_keyword_gets_the_matrices():
    def from_matrices(**keywords):
        assert keywords["values"] is None
        return keywords["rewards"] + 10 * keywords["mask"]

    batch = advantages_of(from_matrices, [Response.of([2, 3]), Response.of([4])], [1, 2])
    assert torch.equal(batch.advantages, torch.tensor([10.0, 11, 12]))
