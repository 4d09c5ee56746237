"""The distillation losses against verl's values, and their place in the actor's whole loss."""

import math
from dataclasses import replace

import pytest
import torch

from tests.algorithms.batches import algorithm_of, batch_of
from tests.cases import reference_cases
from trainer.algorithms.aggregation import Totals
from trainer.algorithms.distillation import Distillation, summarise
from trainer.algorithms.objective import Objective
from trainer.algorithms.policy_losses import Clipping
from workers.interfaces import add_shares
from workers.model.families import LogitTransform
from workers.model.layers.comparison import compare_hidden, comparison_for
from workers.records import TokenOutputs
from workers.settings import HeadSettings

CLIPPING = Clipping(0.2, 0.2, 3.0)


def assert_matches(actual, expected):
    torch.testing.assert_close(actual, torch.tensor(expected, dtype=actual.dtype), rtol=1e-4, atol=1e-5)


def by_micro_batches(loss, aggregation, logprobs, batch, weights, size):
    """The loss and the step's metrics, from passes over so many responses."""
    total, metrics, totals = 0, {}, Totals.of(batch, 1)
    for first in range(0, len(batch.lengths), size):
        rows = range(first, min(first + size, len(batch.lengths)))
        (tokens,) = batch.tokens_of(rows)
        of_rows = None if weights is None else weights[tokens]
        share, shares = loss(totals, aggregation, logprobs[tokens], batch.select(rows), of_rows)
        total += share
        add_shares(metrics, {name: value.item() for name, value in shares.items()})
    return total, summarise([metrics])


def assert_has_metrics(metrics, outputs):
    expected = {name: value for name, value in outputs.items() if name.startswith("distillation/")}
    assert metrics == pytest.approx(expected | {"distillation/loss": outputs["loss"]}, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("case", reference_cases("distillation", "k1", "k2", "k3", "abs"))
def test_losses_on_the_sampled_token(case, size):
    params, outputs = case["params"], case["outputs"]
    inputs = {name: torch.tensor(values, dtype=torch.float64) for name, values in case["inputs"].items()}
    fields = {"old_logprobs": inputs["old_log_prob"], "teacher_logprobs": inputs["teacher_log_prob"]}
    batch, logprobs = batch_of(inputs["response_mask"].bool(), **fields), inputs["log_prob"].requires_grad_()
    loss = Distillation(params["loss_mode"], max_clamp=params["loss_max_clamp"])
    if params["use_policy_gradient"]:
        loss = replace(loss, clipping=Clipping(params["clip_ratio_low"], params["clip_ratio_high"], 3.0))
    weights = inputs["rollout_is_weights"].flatten() if params["use_rollout_is_weights"] else None

    total, metrics = by_micro_batches(loss, params["loss_agg_mode"], logprobs.flatten(), batch, weights, size)
    assert_matches(total, outputs["loss"])
    assert_matches(torch.autograd.grad(total, logprobs)[0], outputs["grad_log_prob"])
    assert_has_metrics(metrics, outputs)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("case", reference_cases("distillation", "forward_kl_topk"))
def test_the_loss_on_the_teachers_likeliest_tokens(case, size):
    params, outputs = case["params"], case["outputs"]
    inputs = {name: torch.tensor(values) for name, values in case["inputs"].items()}
    batch = replace(
        batch_of(inputs["response_mask"].bool()),
        teacher_top_ids=inputs["teacher_topk_ids"].flatten(0, 1),
        teacher_top_logprobs=inputs["teacher_topk_log_probs"].flatten(0, 1),
    )
    logits, tokens = inputs["student_logits"].requires_grad_(), len(batch.loss_mask)
    comparison = comparison_for(batch, range(tokens), None, torch.device("cpu"))
    # Under an identity for its weight, the chunked head's input is the logits.
    head = torch.eye(logits.shape[-1]), LogitTransform(), HeadSettings(1.0, 4)
    batch = replace(batch, compared=compare_hidden(logits.flatten(0, 1), *head, comparison))
    loss = Distillation("forward_kl_topk", None, params["loss_max_clamp"], params["log_prob_min_clamp"])

    total, metrics = by_micro_batches(loss, params["loss_agg_mode"], torch.zeros(tokens), batch, None, size)
    assert_matches(total, outputs["loss"])
    assert_matches(torch.autograd.grad(total, logits)[0], outputs["grad_student_logits"])
    assert_has_metrics(metrics, outputs)


def made_up(mask):
    values = -torch.rand(5, *mask.shape, generator=torch.Generator().manual_seed(0))
    logprobs, entropy, teacher, reference, advantages = torch.where(mask, values, math.nan)
    batch = batch_of(mask, teacher_logprobs=teacher, ref_logprobs=reference, advantages=advantages)
    return Totals.of(batch, 1), TokenOutputs(logprobs.flatten().requires_grad_(), -entropy.flatten()), batch


def test_the_teachers_loss_is_added_to_the_others_or_replaces_them():
    inputs = made_up(torch.tensor([[True, False, True], [True, True, False]]))
    task = Objective(CLIPPING, "token-mean", entropy_coeff=0.1, kl_coef=0.2)
    alone, metrics = replace(task, distillation=Distillation("k2"))(*inputs)
    gap = inputs[1].logprobs - inputs[2].teacher_logprobs
    assert alone.item() == pytest.approx((gap.square() / 2).nanmean().item())
    assert "pg_loss" not in metrics and "kl_loss" not in metrics
    both, metrics = replace(task, distillation=Distillation("k2", coef=0.5))(*inputs)
    assert both.item() == pytest.approx((task(*inputs)[0] + 0.5 * alone).item())
    assert (metrics["loss"], metrics["distillation/loss"]) == (both, alone)
    assert torch.autograd.grad(both, inputs[1].logprobs)[0].isfinite().all()


def test_in_bypass_mode_the_policy_gradient_corrects_for_the_engine_only_once():
    teaching = {"enabled": True, "teacher_models": {"teacher_model": {"model_path": "big"}}}
    loss = {"loss_mode": "k1", "use_policy_gradient": True, "use_task_rewards": False}
    correction = {"bypass_mode": True, "loss_type": "reinforce", "rollout_is": "token"}
    keys = {
        "distillation": teaching | {"distillation_loss": loss},
        "algorithm.rollout_correction": correction,
    }
    rollout, logprobs = torch.tensor([[-1.0]]), torch.tensor([-0.9], requires_grad=True)
    fields = {"rollout_logprobs": rollout, "old_logprobs": rollout, "teacher_logprobs": rollout * 2.9}
    batch = batch_of(torch.tensor([[True]]), **fields)
    algorithm_of(keys).objective(Totals.of(batch, 1), TokenOutputs(logprobs, logprobs), batch)[0].backward()
    assert logprobs.grad.item() == pytest.approx(2 * math.exp(0.1))


def test_a_batch_without_tokens_has_a_loss_of_zero_and_no_extremes():
    objective = Objective(CLIPPING, "token-mean", distillation=Distillation("k1", clipping=CLIPPING))
    loss, metrics = objective(*made_up(torch.zeros(2, 3, dtype=torch.bool)))
    summary = summarise([{name: value.item() for name, value in metrics.items()}])
    assert loss == 0 and set(summary.values()) == {0} and "distillation/loss_max" not in summary


def test_a_steps_extremes_are_those_of_all_its_updates():
    updates = [
        {"distillation/loss": x, "distillation/loss:min": -x, "distillation/loss:max": x} for x in (1, 3)
    ]
    assert summarise(updates) == {
        "distillation/loss": 2,
        "distillation/loss_min": -3,
        "distillation/loss_max": 3,
    }
