"""What depends on a whole mini-batch or a whole vocabulary, and the keys that cannot work together."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from reward.records import Score
from tests.algorithms.batches import algorithm_of, batch_of
from tests.obvious import plain_model, random_groups
from trainer.algorithms.aggregation import Totals
from trainer.base.errors import UserError
from trainer.loop.experience import add_advantages, to_batch
from trainer.rollout.scoring import ScoredGroup
from workers.model.policy import Policy
from workers.packing import TokenBudget
from workers.records import Batch, Group, Response, TokenOutputs
from workers.settings import HeadSettings

CORRECTION = "algorithm.rollout_correction"


def random_batch():
    old, rollout, advantages = -torch.rand(3, 10, 20, generator=torch.Generator().manual_seed(0))
    mask = torch.ones(10, 20, dtype=torch.bool).triu()
    return batch_of(mask, old_logprobs=old, rollout_logprobs=rollout, advantages=advantages + 0.5)


def test_clip_cov_draws_its_share_of_the_candidates_by_the_seed():
    batch = random_batch()

    def chosen(ratio, seed):
        keys = {"A.policy_loss": {"loss_mode": "clip_cov", "clip_cov_lb": 0, "clip_cov_ratio": ratio}}
        return algorithm_of(keys).objective.choose(batch, batch.old_logprobs, np.random.default_rng(seed))

    assert chosen(0.1, 0).sum() == 15 and not (chosen(0.1, 0) & ~chosen(1, 0)).any()
    assert torch.equal(chosen(0.1, 0), chosen(0.1, 0)) and not torch.equal(chosen(0.1, 0), chosen(0.1, 1))


def test_reinforce_normalises_the_current_weights_over_the_mini_batch():
    keys = {"bypass_mode": True, "loss_type": "reinforce", "rollout_is": "token"}
    objective = algorithm_of({CORRECTION: keys | {"rollout_is_batch_normalize": True}}).objective
    batch = random_batch()
    logprobs = (batch.old_logprobs * 2).requires_grad_()
    assert objective.looks_ahead and not objective.follows_advantages
    objective, batch = objective.for_mini_batch(batch, logprobs.detach(), None)
    objective(Totals.of(batch, 1), TokenOutputs(logprobs, logprobs.detach()), batch)[0].backward()
    weights = (logprobs.detach() - batch.rollout_logprobs).exp().clamp_max(2) * batch.loss_mask
    torch.testing.assert_close(logprobs.grad, -batch.advantages * weights / weights.sum())


def test_a_rejected_token_has_no_gradient_from_any_term_and_leaves_the_others_alone():
    keys = {"A.entropy_coeff": 0.1, "A.use_kl_loss": True}
    batch = replace(random_batch(), ref_logprobs=torch.zeros(200))

    def gradients(keys):
        outputs = TokenOutputs(*(batch.old_logprobs.clone().requires_grad_() for _ in range(2)))
        algorithm_of(keys).objective(Totals.of(batch, 1), outputs, batch)[0].backward()
        return torch.stack([output.grad for output in outputs])

    kept = (batch.old_logprobs - batch.rollout_logprobs).abs() < 0.4
    rejecting = keys | {CORRECTION: {"rollout_rs": "token_k2", "rollout_rs_threshold": 0.08}}
    assert 0 < kept.sum() < 200
    torch.testing.assert_close(gradients(rejecting), gradients(keys) * kept)


@pytest.mark.parametrize("bypass_mode", [False, True])
@pytest.mark.parametrize("loss_mode", ["kl_cov", "clip_cov"])
def test_the_covariance_losses_choose_among_the_tokens_that_rejection_keeps(loss_mode, bypass_mode):
    keys = {"loss_mode": loss_mode, "kl_cov_ratio": 0.1, "clip_cov_ratio": 0.1, "clip_cov_lb": 0}
    rejecting = {"rollout_rs": "token_k2", "rollout_rs_threshold": 0.08, "bypass_mode": bypass_mode}
    objective, batch = algorithm_of({"A.policy_loss": keys, CORRECTION: rejecting}).objective, random_batch()
    logprobs = batch.old_logprobs * 1.1
    gaps = (logprobs if bypass_mode else batch.old_logprobs) - batch.rollout_logprobs
    kept = batch.loss_mask & (gaps.abs() < 0.4)
    _, settled = objective.for_mini_batch(batch, logprobs, np.random.default_rng(0))
    assert (settled.chosen & kept).sum() == settled.chosen.sum() == kept.sum() // 10 > 0
    assert torch.equal(settled.loss_mask, batch.loss_mask)


def test_groups_that_an_update_leaves_out_do_not_lower_its_share_of_rejected_tokens(train):
    rejecting = [f"{CORRECTION}.rollout_rs=token_k1", f"{CORRECTION}.rollout_rs_threshold='5_6'"]
    (metrics,) = train("FN.name=flat_on_even_rows", "trainer.total_training_steps=1", *rejecting).metrics
    assert 0 < metrics["training/flat_group_ratio"] < 1
    assert metrics["actor/rejected_fraction"] == pytest.approx(1)


@pytest.mark.parametrize("family", ["llama", "gemma2", "bloom"])
def test_the_collision_entropy_is_that_of_the_whole_vocabulary(model_folder, family):
    policy = Policy.load(str(model_folder(family)), torch.float32, torch.device("cpu"), False)
    (group,) = random_groups([(5, [7, 3])])
    found = policy.score(Batch.of([group]), TokenBudget(), HeadSettings(0.3, 4, collision_entropy=True))
    model, squares, logprobs = plain_model(model_folder(family)), [], []
    for response in group.responses:
        logits = model(torch.tensor([[*group.prompt_ids, *response.token_ids]])).logits[0, 4:-1]
        probabilities = (logits.detach() / 0.3).softmax(-1)
        squares.append(probabilities.square().sum(-1))
        logprobs.append(probabilities[range(len(logits)), list(response.token_ids)].log())
    torch.testing.assert_close((-found.entropy).exp(), torch.cat(squares), rtol=1e-3, atol=0)
    torch.testing.assert_close(found.logprobs, torch.cat(logprobs), rtol=0, atol=1e-3)


def test_gdpo_reads_the_components_and_refuses_one_that_a_response_lacks():
    algorithm = algorithm_of({"algorithm": {"adv_estimator": "gdpo", "gdpo_reward_keys": ["acc"]}})

    def advantages(*parts):
        group = Group([1], [Response.of([2]), Response.of([3])])
        scored = [ScoredGroup(None, group, list(map(Score, (9, 0), parts)))]
        return add_advantages(to_batch(scored, algorithm), scored, algorithm, 0, 1).advantages

    assert advantages({"acc": False}, {"acc": True}).sign().tolist() == [-1, 1]
    with pytest.raises(UserError, match=r"names acc, .* Choose from: format"):
        advantages({"acc": 1, "format": 1}, {"acc": None, "format": 0})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"algorithm.adv_estimator": "gdpo"}, "needs algorithm.gdpo_reward_keys"),
        (
            {
                "algorithm": {
                    "adv_estimator": "gdpo",
                    "gdpo_reward_keys": ["a"],
                    "gdpo_reward_weights": [1, 2],
                }
            },
            "one weight for each",
        ),
        (
            {"algorithm.adv_estimator": "optimal_token_baseline", f"{CORRECTION}.bypass_mode": True},
            "bypass_mode off",
        ),
        ({"A.policy_loss.loss_mode": "dro"}, "dro_beta"),
        ({"A.policy_loss": {"loss_mode": "clip_cov", "clip_cov_lb": 6}}, "below clip_cov_ub"),
        (
            {"A.policy_loss.loss_mode": "gspo", CORRECTION: {"bypass_mode": True, "loss_type": "reinforce"}},
            "two losses",
        ),
        *(
            ({CORRECTION: {"rollout_rs": options, "rollout_rs_threshold": threshold}}, message)
            for options, threshold, message in [
                ("token_k1", None, "needs a threshold"),
                ("seq_max_k1", 2, "is not one of"),
                ("token_k1", 0.5, "would keep nothing"),
                ("token_k1", "2_1", "0 < L <= U"),
                ("token_k2", "1_2", "one upper bound"),
                ("token_k1,token_k2", "2,2,2", "one for each"),
            ]
        ),
    ],
)
def test_keys_that_cannot_work_are_refused(keys, message):
    with pytest.raises(UserError, match=message):
        algorithm_of(keys)


def test_kl_cov_has_no_penalty_before_the_weights_move(train):
    """This estimator has old log-probs from a pass of their own, which rounds otherwise than the update."""
    options = ["algorithm.adv_estimator=optimal_token_baseline", "A.ppo_micro_batch_size_per_gpu=1"]
    options += ["A.fsdp_config.dtype=bfloat16", "A.policy_loss={loss_mode:kl_cov,kl_cov_ratio:0.5}"]
    assert train(*options).series("actor/ppo_kl") == [0, 0]
