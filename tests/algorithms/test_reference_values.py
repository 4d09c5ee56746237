"""The formulas against values computed with verl, xtuner, verifiers and MindSpeed-RL."""

import math

import pytest
import torch

from tests.cases import reference_cases
from trainer.algorithms.advantages import grpo
from trainer.algorithms.aggregation import Totals, aggregate
from trainer.algorithms.kl import estimate_kl
from trainer.algorithms.objective import Objective
from trainer.algorithms.policy_losses import Clipping
from trainer.algorithms.schedules import Schedule
from workers.records import LossInputs


def assert_matches(actual, expected, atol=1e-5):
    torch.testing.assert_close(actual, torch.tensor(expected, dtype=actual.dtype), rtol=1e-4, atol=atol)


@pytest.mark.parametrize(
    "case",
    reference_cases(
        "advantages",
        "grpo/",
        "dr_grpo/",
        "verifiers_scale_",
        *(
            f"{peer}/contiguous_{inputs}"
            for peer in ("group_norm", "xtuner_grpo")
            for inputs in ("groups", "tiny")
        ),
    ),
)
def test_advantages(case):
    inputs, params, outputs = case["inputs"], case["params"], case["outputs"]
    scores = torch.tensor(inputs["scores"], dtype=torch.float64)
    groups = inputs.get("group") or [row // inputs["n"] for row in range(len(scores))]
    advantages = grpo(
        scores, groups, normalize_by_std=params["estimator"] != "dr_grpo", epsilon=params.get("epsilon", 1e-6)
    )
    if "sequence_advantages" in outputs:
        assert_matches(advantages, outputs["sequence_advantages"])
    else:
        assert_matches(advantages[:, None] * torch.tensor(inputs["response_mask"]), outputs["advantages"])


@pytest.mark.parametrize("case", reference_cases("aggregation_and_value_loss", "agg/"))
def test_aggregation(case):
    params, mask = case["params"], torch.tensor(case["inputs"]["mask"]).bool()
    totals = Totals(
        tokens=params.get("batch_num_tokens", mask.sum().item()),
        sequences=params.get("global_batch_size", mask.any(-1).sum().item()),
        scale_factor=params.get("loss_scale_factor") or mask.shape[1],
    )
    share = aggregate(torch.tensor(case["inputs"]["loss_mat"]), mask, params["loss_agg_mode"], totals)
    assert_matches(share * params.get("dp_size", 1), case["outputs"]["loss"], atol=0)


def objective_of(case):
    params = case["params"]
    match case["id"].partition("/")[0]:
        case "vanilla":
            clipping = Clipping(params["clip_ratio_low"], params["clip_ratio_high"], params["clip_ratio_c"])
            return Objective(clipping, params["loss_agg_mode"])
        case "xtuner_vanilla":
            clipping = Clipping(params["cliprange_low"], params["cliprange_high"], params["clip_ratio_c"])
            return Objective(clipping, "token-mean")
        case "mindspeed_grpo":
            clipping = Clipping(params["clip_ratio"], params["clip_ratio"], math.inf)
            return Objective(clipping, "token-mean", kl_coef=params["kl_coef"])
    modes = {"grpo": "seq-mean-token-mean", "bnpo": "token-mean", "dr_grpo": "seq-mean-token-sum-norm"}
    clipping = Clipping(params["epsilon"], params["epsilon"], math.inf)
    return Objective(clipping, modes[params["loss_type"]], kl_coef=params["beta"])


LOSS_CASES = reference_cases("policy_losses", "vanilla/", "xtuner_vanilla/", "verifiers_", "mindspeed_grpo/")


# The /is/ cases weight tokens by importance, which the trainer does not offer.
@pytest.mark.parametrize("case", [case for case in LOSS_CASES if "/is/" not in case.id])
def test_policy_loss(case):
    inputs = {name: torch.tensor(values, dtype=torch.float64) for name, values in case["inputs"].items()}
    params, objective = case["params"], objective_of(case)
    logprobs, mask = inputs["log_prob"].requires_grad_(), inputs["response_mask"].bool()
    scale_factor = params.get("loss_scale_factor") or params.get("max_seq_len") or mask.shape[1]
    loss, metrics = objective(
        Totals(mask.sum().item(), mask.any(-1).sum().item(), scale_factor),
        LossInputs(
            logprobs=logprobs,
            entropy=torch.zeros_like(logprobs),
            old_logprobs=inputs["old_log_prob"],
            ref_logprobs=inputs["ref_log_prob"] if objective.kl_coef else None,
            advantages=inputs["advantages"],
            mask=mask,
        ),
    )
    loss.backward()
    assert_matches(loss, case["outputs"]["loss"], atol=0)
    assert_matches(logprobs.grad, case["outputs"]["grad_log_prob"], atol=1e-10)
    for name, expected in case["outputs"].items():
        if name not in ("loss", "grad_log_prob", "kl"):
            assert_matches(metrics[name.removeprefix("actor/")], expected)


@pytest.mark.parametrize("case", reference_cases("kl_and_rollout_correction", "kl/"))
def test_kl_estimators(case):
    logprobs = torch.tensor(case["inputs"]["log_prob"], requires_grad=True)
    kl = estimate_kl(logprobs, torch.tensor(case["inputs"]["ref_log_prob"]), case["params"]["kl_penalty"])
    kl.sum().backward()
    assert_matches(kl, case["outputs"]["kl"])
    assert_matches(logprobs.grad, case["outputs"]["grad_log_prob"])


@pytest.mark.parametrize("case", reference_cases("lr_schedules", "constant", "cosine"))
def test_schedules(case):
    params, expected = case["params"], case["outputs"]["multiplier"]
    total = params.get("num_training_steps", len(expected))
    schedule = Schedule(case["id"], params["num_warmup_steps"], total, params.get("min_lr_ratio", 0))
    assert [schedule.multiplier(step) for step in range(len(expected))] == pytest.approx(expected)
