"""Loss scaling keeps small gradients, and an overflow costs one update and nothing else."""

import math

import pytest
import torch

from tests.obvious import flat, flat_gradient, random_groups, relative_error
from tests.runs import assert_same_run
from trainer.store import checkpoints
from workers.model.policy import Policy
from workers.packing import TokenBudget
from workers.records import Batch
from workers.settings import HeadSettings, OptimizerSettings
from workers.training.learner import Learner
from workers.training.loss_scale import LossScale
from workers.training.optimizer import Optimizer

BATCH = Batch.of(random_groups([(6, [5, 3]), (4, [7])]))
FLOAT16 = "+A.fsdp_config.mixed_precision.param_dtype=fp16"


def learner_in(dtype, folder, device):
    policy = Policy.load(str(folder), torch.float32, device, False)
    optimizer = Optimizer(policy.model, OptimizerSettings((0.9, 0.999), 1e-8, 0.0, math.inf), dtype)
    return Learner(policy, optimizer, TokenBudget(sequences=2), HeadSettings(1.0, 4))


def loss_of(factor):
    return lambda outputs, _: (factor * outputs.logprobs.sum(), {})


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "qwen3_5_text"])
def test_a_small_gradient_survives_only_with_the_scale(model_folder, device, family):
    def gradient(dtype, scale=None):
        learner = learner_in(dtype, model_folder(family), device)
        if scale:
            learner.optimizer.loss_scale.value = scale
        learner.backward(BATCH, loss_of(1e-7))
        return flat_gradient(learner.optimizer.masters)

    expected = gradient(torch.float32)
    assert relative_error(gradient(torch.float16), expected) < 0.02
    assert relative_error(gradient(torch.float16, scale=1), expected) > 0.1


def test_an_overflow_changes_only_the_scale(model_folder, device):
    learner = learner_in(torch.float16, model_folder(), device)
    before, scales = flat(learner.optimizer.masters), []
    while (result := learner.update(BATCH, loss_of(10.0), 1e-3)).overflowed:
        assert torch.equal(flat(learner.optimizer.masters), before) and not learner.optimizer.moments()
        scales.append(result.loss_scale)
    assert scales[:4] == [2**15, 2**14, 2**13, 2**12]
    expected = learner_in(torch.float32, model_folder(), device).update(BATCH, loss_of(10.0), 1e-3)
    assert result.grad_norm == pytest.approx(expected.grad_norm, rel=0.01)


def test_the_scale_doubles_after_400_finite_updates_in_a_row():
    scale = LossScale()
    for is_finite in [True] * 399 + [False] + [True] * 399:
        scale.adapt(is_finite=is_finite)
    assert scale.value == 2**15
    scale.adapt(is_finite=True)
    assert scale == LossScale(2**16, 0)


def test_a_run_goes_on_through_overflows_and_resumes_with_its_scale(train):
    options = [FLOAT16, "A.loss_agg_mode=token-sum", "A.ppo_epochs=8", "trainer.save_freq=1"]
    whole = train(*options)
    assert whole.series("actor/overflows")[0] > 3 and whole.series("actor/skipped_updates") == [0, 0]
    assert "not finite" not in whole.err and whole.metrics[-1]["actor/grad_norm"] > 0
    resumed = train(*options)
    (resumed.folder / checkpoints.LATEST).write_text("1")
    assert_same_run(train(*options, folder=resumed.folder), whole)


def test_a_gradient_that_no_scale_makes_finite_stops_the_run(train):
    options = ["FN.name=huge", "algorithm.norm_adv_by_std_in_grpo=false", "A.ppo_epochs=14"]
    message = train.refused(FLOAT16, *options)
    assert "not finite in 3 updates" in message and "exceed float16's range" in message
