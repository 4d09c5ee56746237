"""An update equals plain transformers and AdamW, however its batch is split and in either precision."""

import dataclasses
import math
from functools import partial
from typing import get_args

import pytest
import torch

from tests.obvious import flat, flat_gradient, plain_model, plain_scores, random_groups, relative_error
from tests.tiny import save_tiny_model
from trainer.algorithms.aggregation import Mode, Totals
from trainer.algorithms.objective import Objective
from trainer.algorithms.policy_losses import Clipping
from workers.model.policy import Policy
from workers.native.gradients import _MASTER
from workers.packing import TokenBudget
from workers.records import Batch, Group, Node, Response, Turn
from workers.settings import HeadSettings, OptimizerSettings
from workers.training.learner import Learner
from workers.training.optimizer import Optimizer
from workers.training.saving import LearnerWeights

SHAPES = [(9, [7, 1, 12]), (3, [3, 9, 5]), (14, [8, 8, 2])]
HEAD = HeadSettings(temperature=0.8, chunk_size=7)
SETTINGS = OptimizerSettings(betas=(0.8, 0.9), eps=1e-6, weight_decay=0.1, clip_grad=0.5)
CLIPPING = Clipping(0.2, 0.28, 1.5)
POLICY_ONLY = Objective(CLIPPING, "token-mean")
WHOLE = TokenBudget()


def make_actor(folder, budget=WHOLE, device="cpu", compute=torch.float32, head=HEAD):
    policy = Policy.load(folder, torch.float32, torch.device(device), False)
    return Learner(policy, Optimizer(policy, SETTINGS, compute), budget, head)


def plain_outputs(model, batch):
    """Each turn after its whole history, in a pass of its own."""

    def history(node):
        return history(node.parent) + node.token_ids if node else []

    turns = [
        plain_scores(model, group.prompt_ids + history(turn.parent), turn.token_ids, HEAD.temperature)
        for group in batch.groups
        for response in group.responses
        for turn in response.turns
    ]
    return map(torch.cat, zip(*turns, strict=True))


def training_batch(folder, off_policy=True, groups=None):
    """A mask with holes, and old and reference log-probs far enough from the current ones to clip."""
    batch, generator = Batch.of(groups or random_groups(SHAPES)), torch.Generator().manual_seed(0)
    with torch.no_grad():
        now, _ = plain_outputs(plain_model(folder), batch)
    advantages, old, reference = 0.4 * torch.randn(3, len(now), generator=generator)
    return dataclasses.replace(
        batch,
        loss_mask=torch.rand(len(now), generator=generator) < 0.7,
        advantages=advantages,
        old_logprobs=now + old if off_policy else None,
        ref_logprobs=now + reference,
    )


def loss_for(objective, batch):
    return partial(objective, Totals.of(batch, 16))


def obvious_loss(model, batch, mode):
    logprobs, entropy = plain_outputs(model, batch)
    advantage, ratio = batch.advantages, (logprobs - batch.old_logprobs).exp()
    loss = torch.maximum(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.28))
    loss = torch.where(advantage < 0, torch.minimum(loss, -advantage * 1.5), loss)
    gap = batch.ref_logprobs - logprobs
    loss = loss - 0.05 * entropy + 0.3 * (gap.exp() - gap - 1)
    rows = [
        row[mask]
        for row, mask in zip(loss.split(batch.lengths), batch.loss_mask.split(batch.lengths), strict=True)
    ]
    total = torch.cat(rows).sum()
    return {
        "token-mean": torch.cat(rows).mean(),
        "token-sum": total,
        "seq-mean-token-sum": total / len(rows),
        "seq-mean-token-mean": sum(row.mean() for row in rows if len(row)) / len(rows),
        "seq-mean-token-sum-norm": total / len(rows) / 16,
    }[mode]


@pytest.mark.parametrize("family", ["llama", "bloom"])
@pytest.mark.parametrize("mode", get_args(Mode))
def test_loss_gradient_and_metrics_ignore_splitting(model_folder, family, mode, device):
    folder = model_folder(family)
    batch, model = training_batch(folder), plain_model(folder)
    expected = obvious_loss(model, batch, mode)
    expected.backward()
    loss = loss_for(Objective(CLIPPING, mode, entropy_coeff=0.05, kl_coef=0.3), batch)
    results, passes = [], []
    for budget, chunk in [
        (WHOLE, 512),
        (TokenBudget(tokens=26), 1),
        (TokenBudget(tokens=50), 7),
        (TokenBudget(sequences=2), 3),
    ]:
        actor = make_actor(folder, budget, device, head=HeadSettings(HEAD.temperature, chunk))
        metrics, _, micro_batches = actor.backward(batch, loss)
        results.append(metrics)
        passes.append(len(micro_batches))
        assert metrics["loss"] == pytest.approx(expected.item(), rel=1e-4)
        assert metrics == pytest.approx(results[0], rel=1e-4, abs=1e-6)
        assert (
            relative_error(flat_gradient(actor.optimizer.masters), flat_gradient(model.parameters())) < 2e-5
        )
    assert results[0]["pg_clipfrac"] > 0 and results[0]["pg_clipfrac_lower"] > 0
    assert passes == ([1, 4, 2, 5] if family == "llama" else [9] * 4)


def agent_group(rewrites_history):
    """Two responses of several turns, with a tool's output between them."""

    def turn(token_ids, parent=None):
        return Turn(token_ids, parent, logprobs=[0.0] * len(token_ids), policy_version=0)

    call = turn([20, 21, 22])
    answer = turn([40, 41], Node([30, 31, 32, 33], call))
    last = turn([60, 61], Node([50], call if rewrites_history else answer))
    responses = [Response([call, answer, last], "stop"), Response([turn([70], Node([71, 72]))], "stop")]
    return Group([10, 11, 12, 13, 14], responses)


@pytest.mark.parametrize(
    ("family", "rewrites_history"), [("llama", False), ("mistral", True), ("bloom", False), ("bloom", True)]
)
def test_responses_of_several_turns_train_as_each_turn_would_alone(model_folder, family, rewrites_history):
    folder = model_folder(family)
    batch = training_batch(folder, groups=[agent_group(rewrites_history), *random_groups(SHAPES[:1])])
    model, actor = plain_model(folder), make_actor(folder)
    obvious_loss(model, batch, "token-mean").backward()
    objective = Objective(CLIPPING, "token-mean", entropy_coeff=0.05, kl_coef=0.3)
    _, outputs, _ = actor.backward(batch, loss_for(objective, batch))
    torch.testing.assert_close(tuple(outputs), tuple(plain_outputs(model, batch)), atol=1e-4, rtol=0)
    assert relative_error(flat_gradient(actor.optimizer.masters), flat_gradient(model.parameters())) < 2e-5


@pytest.mark.parametrize("family", [{"attention_dropout": 0.5}, {"model_type": "opt", "dropout": 0.5}])
def test_dropout_does_not_move_the_ratio(tmp_path, family):
    folder = save_tiny_model(tmp_path, **family)
    actor = make_actor(folder)
    actor.policy.enable_gradient_checkpointing()
    batch = training_batch(folder)
    batch = dataclasses.replace(
        batch, old_logprobs=actor.policy.score(batch, TokenBudget(sequences=1), HEAD).logprobs
    )
    metrics, *_ = actor.backward(batch, loss_for(POLICY_ONLY, batch))
    assert metrics["pg_clipfrac"] == 0
    assert abs(metrics["ppo_kl"]) < 1e-6


def test_updates_equal_plain_adamw_even_when_no_backward_pass_ran(model_folder, device):
    actor, model = make_actor(model_folder(), device=device), plain_model(model_folder(), device)
    adamw = torch.optim.AdamW(model.parameters(), lr=0.01, betas=(0.8, 0.9), eps=1e-6, weight_decay=0.1)
    for size in (1.0, 0.0, 1e-3):
        for master, weight in zip(actor.optimizer.masters, model.parameters(), strict=True):
            weight.grad = size * torch.randn_like(weight)
            master.grad = weight.grad.clone() if size else None
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        adamw.step()
        assert actor.optimizer.step(0.01) == pytest.approx(norm.item(), rel=1e-5)
    torch.testing.assert_close(flat(actor.policy.parameters()), flat(model.parameters()))


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_non_finite_gradient_leaves_weights_and_optimizer_untouched(model_folder, poison):
    batch = training_batch(model_folder())
    bad = dataclasses.replace(batch, advantages=batch.advantages * poison)
    hit, spared = make_actor(model_folder()), make_actor(model_folder())
    for actor, batches in [(hit, [batch, bad, batch]), (spared, [batch, batch])]:
        for current in batches:
            actor.backward(current, loss_for(POLICY_ONLY, current))
            assert math.isfinite(actor.optimizer.step(0.01)) == (current is batch)
    assert torch.equal(flat(hit.policy.parameters()), flat(spared.policy.parameters()))


@pytest.mark.parametrize("family", ["llama", "llama-tied-biased"])
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.usefixtures("with_and_without_our_kernels")
def test_bfloat16_passes_add_to_the_masters_gradient_in_place(model_folder, family, checkpointing):
    folder = model_folder(family)
    batch, gradients, handed_on = training_batch(folder), [], []
    for in_place in (True, False):
        actor = make_actor(folder, TokenBudget(sequences=2), compute=torch.bfloat16)
        if checkpointing:
            actor.policy.enable_gradient_checkpointing()
        for weight in () if in_place else actor.policy.parameters():
            vars(weight).pop(_MASTER)
        handed_on.append([])
        actor.policy.model.model.layers[0].mlp.down_proj.weight.register_hook(handed_on[-1].append)
        actor.backward(batch, loss_for(POLICY_ONLY, batch))
        gradients.append([master.grad for master in actor.optimizer.masters])
    assert not any(grad is not None for grad in handed_on[0])
    assert sum(grad is not None for grad in handed_on[1]) == 5
    for added_in_place, by_autograd in zip(*gradients, strict=True):
        assert relative_error(added_in_place, by_autograd) < 2**-7


def test_weights_that_were_stored_transposed_get_the_same_gradient(model_folder):
    folder, gradients = model_folder(), []
    batch = training_batch(folder)
    for is_transposed in (False, True):
        policy = Policy.load(folder, torch.float32, torch.device("cpu"), False)
        for weight in policy.parameters() if is_transposed else ():
            weight.data = weight.data.t().contiguous().t()
        actor = Learner(policy, Optimizer(policy, SETTINGS, torch.bfloat16), TokenBudget(sequences=2), HEAD)
        actor.backward(batch, loss_for(POLICY_ONLY, batch))
        gradients.append(flat_gradient(actor.optimizer.masters))
    assert relative_error(*gradients) < 2**-7


def test_bfloat16_compute_keeps_small_updates_in_float32(model_folder, tmp_path, device):
    folder = model_folder("llama-tied-biased")
    batch = training_batch(folder, off_policy=False)
    mixed = make_actor(folder, TokenBudget(sequences=1), device, torch.bfloat16)
    exact = make_actor(folder, device=device)
    before = flat(mixed.optimizer.masters)
    for actor in (mixed, exact):
        actor.backward(batch, loss_for(POLICY_ONLY, batch))
    assert {master.grad.dtype for master in mixed.optimizer.masters} == {torch.float32}
    assert (
        relative_error(flat_gradient(mixed.optimizer.masters), flat_gradient(exact.optimizer.masters)) < 0.1
    )
    mixed.optimizer.step(1e-5)

    after = flat(mixed.optimizer.masters)
    assert (after - before).abs().median().item() == pytest.approx(1e-5, rel=0.1)
    assert torch.equal(
        flat(weight for _, weight in LearnerWeights(mixed).merged(torch.bfloat16)), after.bfloat16().float()
    )
    LearnerWeights(mixed).save_pretrained(tmp_path, torch.bfloat16)
    saved = plain_model(tmp_path, dtype="auto")
    assert torch.equal(flat(saved.parameters()), after.bfloat16().float())
    assert saved.lm_head.weight is saved.model.embed_tokens.weight
    assert torch.equal(flat(mixed.optimizer.masters), after)
