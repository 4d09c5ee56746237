"""The formulas against values computed with verl, xtuner, verifiers and MindSpeed-RL."""

import math

import pytest
import torch

from tests.algorithms.batches import assert_matches, batch_of
from tests.cases import reference_cases
from trainer.algorithms.advantages import ESTIMATORS
from trainer.algorithms.aggregation import Totals, aggregate
from trainer.algorithms.functions import Function
from trainer.algorithms.importance import Importance, read_threshold
from trainer.algorithms.kl import KlPenalty, estimate_kl
from trainer.algorithms.objective import Objective, value_loss
from trainer.algorithms.policy_losses import LOSSES, Clipping
from trainer.algorithms.schedules import Schedule
from workers.records import TokenOutputs


def tensors_of(case):
    return {
        name: torch.tensor(v, dtype=torch.float64)
        for name, v in case["inputs"].items()
        if name not in ("group", "n")
    }


# For a group of one, these peers give NaN, which is noted there as their defect.
@pytest.mark.parametrize(
    "case", [case for case in reference_cases("advantages", "") if not case.id.endswith("_n1")]
)
def test_advantages(case):
    inputs, params, outputs = tensors_of(case), case["params"], case["outputs"]
    mask, name = inputs["response_mask"].bool(), params["estimator"]
    found = Function(ESTIMATORS[name.removeprefix("dr_")])(
        scores=inputs["scores"],
        rewards=inputs.get("token_level_rewards"),
        mask=mask,
        groups=case["inputs"].get("group") or [row // case["inputs"]["n"] for row in range(len(mask))],
        values=inputs.get("values"),
        baselines=inputs.get("reward_baselines"),
        gamma=params.get("gamma"),
        lam=params.get("lam"),
        epsilon=params.get("epsilon", 1e-6),
        normalize_by_std=name != "dr_grpo",
    )
    results = (
        dict(zip(("advantages", "returns"), found, strict=True))
        if isinstance(found, tuple)
        else {"advantages": found}
    )
    for key, expected in outputs.items():
        if key == "sequence_advantages":
            assert_matches(found, expected)
        else:
            assert_matches(
                results[key].view(len(mask), -1).expand(mask.shape)[mask],
                torch.tensor(expected)[mask].tolist(),
            )


@pytest.mark.parametrize("case", reference_cases("aggregation_and_value_loss", "value/"))
def test_value_loss(case):
    inputs, params, outputs = tensors_of(case), case["params"], case["outputs"]
    values, mask = inputs["vpreds"].requires_grad_(), inputs["mask"].bool()
    totals = Totals(mask.sum().item(), mask.any(-1).sum().item(), mask.shape[1])
    loss, metrics = value_loss(
        params["cliprange_value"],
        params["loss_agg_mode"],
        totals,
        TokenOutputs(values.flatten(), torch.zeros(mask.numel())),
        batch_of(mask, values=inputs["values"], returns=inputs["returns"]),
    )
    loss.backward()
    assert_matches(loss, outputs["loss"])
    assert_matches(metrics["vf_clipfrac"], outputs["vf_clipfrac"])
    assert_matches(values.grad, outputs["grad_vpreds"])


@pytest.mark.parametrize("case", reference_cases("kl_and_rollout_correction", "adaptive/"))
def test_the_adaptive_controller(case):
    params = case["params"]
    penalty = KlPenalty("kl", params["init_kl_coef"], params["target_kl"], params["horizon"])
    updates = zip(
        case["inputs"]["updates_current_kl_and_n_steps"], case["outputs"]["coef_after_each"], strict=True
    )
    for (kl, sequences), expected in updates:
        penalty = penalty.adapted(kl, sequences)
        assert penalty.coef == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("case", reference_cases("kl_and_rollout_correction", "kl_in_reward/"))
def test_kl_in_the_reward(case):
    inputs, params, outputs = tensors_of(case), case["params"], case["outputs"]
    mask = inputs["response_mask"].bool()
    penalty = KlPenalty(params["kl_penalty"], params["init_kl_coef"], params["target_kl"], params["horizon"])
    logprobs = {"old_logprobs": inputs["old_log_prob"], "ref_logprobs": inputs["ref_log_prob"]}
    batch, kl = penalty.apply(batch_of(mask, rewards=inputs["token_level_scores"], **logprobs))
    assert_matches(batch.pad(batch.rewards), outputs["token_level_rewards"])
    assert kl == pytest.approx(outputs["actor/reward_kl_penalty"], rel=1e-5)
    assert penalty.adapted(kl, len(mask)).coef == pytest.approx(outputs["coef_after"], rel=1e-5)


@pytest.mark.parametrize("case", reference_cases("kl_and_rollout_correction", "is/"))
def test_importance_weights(case):
    inputs, params = tensors_of(case), case["params"]
    importance = Importance(params["rollout_is"], *read_threshold(params["rollout_is_threshold"]))
    batch, log_ratio = (
        batch_of(inputs["response_mask"].bool()),
        inputs["log_ratio_old_minus_rollout"].flatten(),
    )
    if params["rollout_is_batch_normalize"]:
        importance = importance.normalized(batch, log_ratio)
    assert_matches(batch.pad(importance.weights(batch, log_ratio)), case["outputs"]["weights"])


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
        case "vanilla" | "gspo" | "cispo" as name:
            clipping = Clipping(params["clip_ratio_low"], params["clip_ratio_high"], params["clip_ratio_c"])
            importance = Importance("token", math.inf) if params["use_rollout_is_weights"] else None
            return Objective(
                clipping, params["loss_agg_mode"], policy_loss=Function(LOSSES[name]), importance=importance
            )
        case "xtuner_vanilla":
            clipping = Clipping(params["cliprange_low"], params["cliprange_high"], params["clip_ratio_c"])
            return Objective(clipping, "token-mean")
        case "mindspeed_grpo":
            clipping = Clipping(params["clip_ratio"], params["clip_ratio"], math.inf)
            return Objective(clipping, "token-mean", kl_coef=params["kl_coef"])
    modes = {"grpo": "seq-mean-token-mean", "bnpo": "token-mean", "dr_grpo": "seq-mean-token-sum-norm"}
    clipping = Clipping(params["epsilon"], params["epsilon"], math.inf)
    return Objective(clipping, modes[params["loss_type"]], kl_coef=params["beta"])


@pytest.mark.parametrize("case", reference_cases("policy_losses", ""))
def test_policy_loss(case):
    inputs = {name: torch.tensor(values, dtype=torch.float64) for name, values in case["inputs"].items()}
    params, objective = case["params"], objective_of(case)
    logprobs, mask = inputs["log_prob"].requires_grad_(), inputs["response_mask"].bool()
    scale_factor = params.get("loss_scale_factor") or params.get("max_seq_len") or mask.shape[1]
    loss, metrics = objective(
        Totals(mask.sum().item(), mask.any(-1).sum().item(), scale_factor),
        TokenOutputs(logprobs.flatten(), torch.zeros_like(logprobs).flatten()),
        batch_of(
            mask,
            old_logprobs=inputs["old_log_prob"],
            ref_logprobs=inputs["ref_log_prob"] if objective.kl_coef else None,
            advantages=inputs["advantages"],
            rollout_logprobs=inputs["old_log_prob"] - inputs["rollout_is_weights"].log(),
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
