"""The rarer estimators and losses, and rejection sampling, from their keys to verl's values."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.algorithms.batches import algorithm_of, assert_matches, batch_of
from tests.cases import reference_cases
from trainer.algorithms.aggregation import Totals
from trainer.algorithms.importance import Importance
from trainer.algorithms.off_policy import gap_metrics, rejection_metrics
from trainer.algorithms.rejection import kept_by
from trainer.base.errors import UserError
from workers.records import TokenOutputs

CORRECTION = "algorithm.rollout_correction"


def doubles(inputs):
    return {k: torch.tensor(v, dtype=torch.float64) for k, v in inputs.items() if k not in ("group", "parts")}


def under(section, params):
    return {f"{section}.{name}": value for name, value in params.items()}


@pytest.mark.parametrize("case", reference_cases("more_advantages", "opo", "g", "rloo", "optimal", "tir"))
def test_advantages(case):
    inputs, params, outputs = doubles(case["inputs"]), case["params"], case["outputs"]
    keys = under("algorithm", {k: v for k, v in params.items() if k.startswith(("gdpo", "norm"))})
    keys["algorithm.adv_estimator"] = params["estimator"]
    algorithm, mask = algorithm_of(keys), inputs["response_mask"].bool()
    found = algorithm.estimator(
        scores=inputs["scores"],
        rewards=inputs["token_level_rewards"],
        mask=mask,
        groups=case["inputs"]["group"],
        parts=doubles(case["inputs"]["parts"]),
        old_logprobs=inputs["old_log_prob"],
        sum_pi_squared=inputs["sum_pi_squared"],
        importance_weights=inputs["rollout_is_weights"] if params.get("use_rollout_is_weights") else None,
        **algorithm.estimator_options,
    )
    if "error" in outputs:
        # A group that skipped rewards leave with one response must not stop the run.
        assert case["inputs"]["group"].count("a") == 1 and found[0] == 0
        with pytest.raises(UserError, match="group of one"):
            algorithm_of(keys | {"R.n": 1})
        return
    if "defect" in case.get("note", ""):
        (right,) = reference_cases("more_advantages", f"tir_{case['id']}")
        outputs = right.values[0]["outputs"]
    for actual, expected in zip(
        found if isinstance(found, tuple) else [found], outputs.values(), strict=True
    ):
        assert_matches(
            actual.view(len(mask), -1).expand(mask.shape)[mask], torch.tensor(expected)[mask].tolist()
        )


@pytest.mark.parametrize("case", reference_cases("more_advantages", "pf_ppo"))
def test_resampling(case):
    keys = {"algorithm.adv_estimator": "gae", "algorithm.use_pf_ppo": True}
    resampling = algorithm_of(keys | under("algorithm.pf_ppo", case["params"])).resampling
    scores, expected = doubles(case["inputs"])["scores"], np.array(case["outputs"]["sampling_weights"])
    assert_matches(resampling.weights(scores), expected)
    drawn = np.array(resampling.draw(scores.repeat(2000), np.random.default_rng(0))) % len(scores)
    shares = np.bincount(drawn, minlength=len(scores)) / len(drawn)
    assert shares == pytest.approx(expected / expected.sum(), abs=0.015)


def objective_of(params):
    params = dict(params)
    is_weighted, correction = params.pop("use_rollout_is_weights"), params.pop("rollout_correction", None)
    keys = {}
    if correction:
        keys = under(CORRECTION, correction | {"bypass_mode": True})
        del params["loss_mode"]
    elif params["loss_mode"] in ("sapo", "geo_mean"):
        # They must not read it.
        params["loss_agg_mode"] = "token-sum"
    for name, value in params.items():
        is_the_actors = name.startswith(("clip_ratio", "tau", "loss_agg"))
        keys[f"A.{name}" if is_the_actors else f"A.policy_loss.{name}"] = value
    objective = algorithm_of(keys).objective
    return replace(objective, importance=Importance("token", math.inf)) if is_weighted else objective


@pytest.mark.parametrize("case", reference_cases("more_policy_losses", ""))
@pytest.mark.parametrize("rows_a_pass", [1, 100])
def test_policy_loss(case, rows_a_pass):
    inputs, outputs, objective = doubles(case["inputs"]), case["outputs"], objective_of(case["params"])
    logprobs, mask, old = (
        inputs["log_prob"].requires_grad_(),
        inputs["response_mask"].bool(),
        inputs["old_log_prob"],
    )
    rollout = old if objective.bypass_mode else old - inputs["rollout_is_weights"].log()
    batch = batch_of(mask, old_logprobs=old, advantages=inputs["advantages"], rollout_logprobs=rollout)
    current = logprobs.detach().flatten()
    objective, batch = objective.for_mini_batch(batch, current, np.random.default_rng(0))
    # The denominators that verl had for these cases.
    tokens = kept_by(objective.rejection, batch, current).sum().item()
    responses = len(mask) if case["id"].startswith("geo_mean") else mask.any(-1).sum().item()

    metrics = {}
    for rows in torch.arange(len(mask)).split(rows_a_pass):
        part = TokenOutputs(logprobs[rows].flatten(), torch.zeros(mask[rows].numel()))
        loss, shares = objective(Totals(tokens, responses, 1), part, batch.select(rows.tolist()))
        loss.backward()
        metrics = {name: metrics.get(name, 0) + share.detach() for name, share in shares.items()}
    assert_matches(logprobs.grad, outputs["grad_log_prob"], atol=1e-8)
    for name, expected in outputs.items():
        if name.startswith("rollout_corr/"):
            assert_matches(metrics["rejected_fraction"] * tokens / mask.sum(), expected)
        elif name != "grad_log_prob":
            assert_matches(metrics[name.removeprefix("actor/")], expected, atol=1e-8)


@pytest.mark.parametrize("case", reference_cases("rejection", ""))
def test_rejection_and_the_metrics_of_the_gap(case):
    inputs, expected = doubles(case["inputs"]), dict(case["outputs"])
    batch = batch_of(inputs["response_mask"].bool(), rollout_logprobs=inputs["rollout_log_prob"])
    logprobs = inputs["old_log_prob"].flatten()
    if criteria := algorithm_of(under(CORRECTION, case["params"])).objective.rejection:
        assert batch.pad(kept_by(criteria, batch, logprobs)).int().tolist() == expected.pop("response_mask")
    found = rejection_metrics(criteria, batch, logprobs) if criteria else gap_metrics(batch, logprobs)
    assert found == pytest.approx(expected, rel=1e-6)
