"""Whole runs with each kind of estimator and loss: they learn, ignore splitting and resume exactly."""

import statistics

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from tests.obvious import flat, plain_model, plain_scores, relative_error
from tests.runs import STEADY, TWO, assert_close_runs
from tests.tiny import save_tiny_model, tiny_tokenizer
from trainer.store import checkpoints

GAE = ["algorithm.adv_estimator=gae", "critic.optim.lr=1e-3", "critic.optim.eps=1e-3"]
ADAPTIVE_KL = ["algorithm.use_kl_in_reward=true", "algorithm.kl_ctrl={type:adaptive,kl_coef:0.2,horizon:20}"]
# One of each kind. tests/algorithms compares every estimator and loss with its reference.
ESTIMATORS = ("grpo", "group_norm", "rloo", "remax", "reinforce_plus_plus", "reinforce_plus_plus_baseline")
CHOICES = {name: [f"algorithm.adv_estimator={name}"] for name in (*ESTIMATORS, "optimal_token_baseline")}
CHOICES |= {name: [f"A.policy_loss.loss_mode={name}"] for name in ("gspo", "cispo")}
CORRECTION = "algorithm.rollout_correction"
CHOICES |= {
    "gae": GAE,
    "pf_ppo": [*GAE, "algorithm.use_pf_ppo=true", "algorithm.pf_ppo.reweight_method=max_random"],
    "clip_cov": ["A.policy_loss={loss_mode:clip_cov,clip_cov_ratio:0.1,clip_cov_lb:0.0}"],
    "reinforce": [
        f"{CORRECTION}={{bypass_mode:true,loss_type:reinforce,rollout_is:token,rollout_is_batch_normalize:true}}",
        f"{CORRECTION}.rollout_rs=token_k1",
        f"{CORRECTION}.rollout_rs_threshold=1.2",
    ],
}

USER_CODE = """
import torch
from helper import FACTOR

def above_median(scores, groups, shift):
    by_group = scores.view(len(set(groups)), -1)
    return (by_group - by_group.median(1, keepdim=True).values).flatten() + shift

def weighted(logprobs, advantages, entropy, bonus):
    return -FACTOR * advantages * logprobs - bonus * entropy, {"own_entropy": entropy}

def keep_group(extra_info, responses, **_):
    return extra_info["index"] % 2 == 1 and all(isinstance(text, str) for text in responses)

def scalar(logprobs):
    return logprobs.mean()

def constant(advantages):
    return advantages

def unknown(logprob):
    return logprob

def needs_reference(logprobs, ref_logprobs):
    return logprobs - ref_logprobs

def raises(scores):
    return {}["oh"]

def infinite(scores):
    return scores / 0
"""


@pytest.fixture
def user_file(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/own.py").write_text(USER_CODE)
    (tmp_path / "mine/helper.py").write_text("FACTOR = 1.0")
    return "mine/own.py"


@pytest.mark.parametrize("name", CHOICES)
def test_each_estimator_and_loss_raises_the_reward_of_a_toy_task(train, name):
    options = [
        "FN.name=letters",
        "R.n=8",
        "A.optim.lr=5e-3",
        "A.ppo_mini_batch_size=2",
        "trainer.save_final_model=false",
    ]
    run = train(
        *CHOICES[name], *options, "M.enable_gradient_checkpointing=false", "trainer.total_training_steps=16"
    )
    scores = run.series("critic/score/mean")
    assert statistics.fmean(scores[-3:]) > statistics.fmean(scores[:3]) + 0.2


@pytest.mark.parametrize("name", CHOICES)
def test_splitting_and_resuming_change_nothing(train, model_folder, name):
    options = [
        *CHOICES[name],
        *ADAPTIVE_KL,
        STEADY,
        "A.ppo_mini_batch_size=2",
        "trainer.total_training_steps=3",
    ]
    options += ["algorithm.rollout_correction.rollout_is=sequence", "trainer.save_freq=2"]
    whole = train(*options)
    assert len(set(whole.series("actor/reward_kl_penalty_coeff"))) == 3
    split = train(*options, "A.ppo_micro_batch_size_per_gpu=2", "critic.ppo_micro_batch_size_per_gpu=1")
    assert_close_runs(split, whole, model_folder())
    results, weights = whole.results, whole.weights
    (whole.folder / checkpoints.LATEST).write_text("2")
    resumed = train(*options, folder=whole.folder)
    assert "Resuming after step 2" in resumed.out
    assert resumed.results == results and torch.equal(resumed.weights, weights)


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_ppo_equals_the_obvious_way_on_its_own_samples(train, model_folder, tmp_path, family):
    """With a reward model as the critic's start, GAE, KL in the reward and a clipped value loss."""
    judge = save_tiny_model(
        tmp_path / "rm", family, auto_class=AutoModelForSequenceClassification, num_labels=1
    )
    options = [f"M.path={model_folder(family)}", f"critic.model.path={judge}", *GAE, STEADY, *ADAPTIVE_KL]
    options += [
        "algorithm.gamma=0.9",
        "algorithm.lam=0.8",
        "critic.ppo_epochs=2",
        "critic.cliprange_value=0.05",
    ]
    run = train(*options, "trainer.total_training_steps=3", "trainer.critic_warmup=2")
    actor, reference = plain_model(model_folder(family)), plain_model(model_folder(family))
    critic = AutoModelForSequenceClassification.from_pretrained(judge).eval()
    optimizers = {
        model: torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-3) for model in (actor, critic)
    }

    def descend(model, losses):
        losses.mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizers[model].step()
        optimizers[model].zero_grad()
        return losses.mean().item()

    def values_of(line):
        hidden = critic.base_model(torch.tensor([line["prompt_ids"] + line["response_ids"]]))[0]
        return critic.score(hidden)[0, len(line["prompt_ids"]) - 1 : -1, 0]

    def logprobs_of(model, line):
        return plain_scores(model, line["prompt_ids"], line["response_ids"])[0]

    weight = 0.2
    for step, metrics in enumerate(run.metrics, start=1):
        lines, advantages, kls = run.dump(step), [], []
        with torch.no_grad():
            old_values = torch.cat(list(map(values_of, lines)))
            for line in lines:
                kls.append(logprobs_of(actor, line) - logprobs_of(reference, line))
                rewards, values, sums = (-weight * kls[-1]).tolist(), [*values_of(line).tolist(), 0], [0]
                rewards[-1] += line["score"]
                for t in reversed(range(len(rewards))):
                    sums.insert(0, rewards[t] + 0.9 * values[t + 1] - values[t] + 0.9 * 0.8 * sums[0])
                advantages += sums[:-1]
        kl, advantages = statistics.fmean(k.mean() for k in kls), torch.tensor(advantages)
        assert metrics["actor/reward_kl_penalty"] == pytest.approx(kl, abs=2e-5)
        weight *= 1 + max(-0.2, min(0.2, kl / 0.1 - 1)) * 12 / 20
        returns, losses = advantages + old_values, []
        for _ in range(2):
            values = torch.cat(list(map(values_of, lines)))
            held = values.clamp(old_values - 0.05, old_values + 0.05)
            losses.append(descend(critic, torch.maximum((values - returns) ** 2, (held - returns) ** 2) / 2))
        assert metrics["critic/vf_loss"] == pytest.approx(statistics.fmean(losses), rel=2e-3)
        assert metrics["critic/vf_clipfrac"] > 0 and ("actor/pg_loss" in metrics) == (step >= 2)
        if step >= 2:
            whitened = (advantages - advantages.mean()) / advantages.std()
            descend(actor, -whitened * torch.cat([logprobs_of(actor, line) for line in lines]))
    start = flat(reference.parameters())
    assert relative_error(run.weights - start, flat(actor.parameters()) - start) < 5e-3


@pytest.mark.stack
def test_a_sharded_critic_and_user_functions_on_two_workers_equal_one(
    train, cluster, model_folder, user_file
):
    model = model_folder("llama-tied-biased")
    options = [f"M.path={model}", *GAE, STEADY, "critic.ppo_mini_batch_size=3", "trainer.save_freq=1"]
    options += [f"A.policy_loss={{path:{user_file},loss_mode:weighted,kwargs:{{bonus:0.01}}}}"]
    options += ["critic.fsdp.param_offload=true", "critic.fsdp.optimizer_offload=true"]
    one, two = train(*options), train(*options, TWO)
    assert_close_runs(two, one, model)
    assert (
        two.series("critic/values/max")[1] > 0
        and len(list(two.folder.glob("global_step_1/critic/*.distcp"))) == 2
    )
    (two.folder / checkpoints.LATEST).write_text("1")
    assert_close_runs(train(*options, folder=two.folder), one, model)


def test_remax_subtracts_the_score_of_a_greedy_response(train):
    options = ["algorithm.adv_estimator=remax", "data.shuffle=false", "trainer.total_training_steps=1"]
    run = train.validated(*options, f"data.val_files={train.train_file}")
    greedy = {line["extra_info"]["index"]: line["score"] for line in run.dump(0, "validation")}
    assert len(run.dump(1)) == 12
    for line in run.dump(1):
        assert line["advantage"] == pytest.approx(
            line["score"] - greedy[line["extra_info"]["index"]], abs=1e-6
        )


def test_a_truncated_response_gives_no_gradient_but_counts_in_its_group(train, tmp_path):
    model = save_tiny_model(tmp_path / "model", eos_token_id=list(range(2, 261, 12)))
    options = [f"M.path={model}", "trainer.total_training_steps=1"]
    plain, masked = train(*options), train(*options, "algorithm.mask_truncated_responses=true")
    ended = [line["response_ids"][-1] % 12 == 2 for line in plain.dump(1)]
    assert 0 < sum(ended) < 12
    expected = [line["advantage"] * keep for line, keep in zip(plain.dump(1), ended, strict=True)]
    assert [line["advantage"] for line in masked.dump(1)] == pytest.approx(expected)
    lengths = [len(line["response_ids"]) * keep for line, keep in zip(plain.dump(1), ended, strict=True)]
    assert masked.series("actor/pg_loss") == pytest.approx([-statistics.fmean(expected, lengths)], abs=1e-5)
    assert train("algorithm.mask_truncated_responses=true", "data.max_response_length=1").series(
        "actor/grad_norm"
    ) == [0, 0]


def test_importance_weights_and_bypass_reach_the_loss(train):
    section, options = "algorithm.rollout_correction", ["R.dtype=bf16", "trainer.total_training_steps=1"]
    (plain,) = train(*options).metrics
    options.append(f"{section}.rollout_is=token")
    (halved,) = train(*options, f"{section}.rollout_is_threshold=0.5").metrics
    assert halved["actor/grad_norm"] == pytest.approx(plain["actor/grad_norm"] / 2, rel=1e-4)
    (normalised,) = train(
        *options, f"{section}.rollout_is_threshold=0.5", f"{section}.rollout_is_batch_normalize=true"
    ).metrics
    assert normalised["actor/grad_norm"] == pytest.approx(plain["actor/grad_norm"], rel=1e-4)
    (banded,) = train(*options, f"{section}.rollout_is_threshold='1.0_2.0'").metrics
    assert banded["rollout_corr/weight/min"] == 0 and 0.2 < banded["rollout_corr/weight/mean"] < 0.8
    (bypassed,) = train(*options, f"{section}.bypass_mode=true").metrics
    assert (
        bypassed["actor/ppo_kl"] != 0 == plain["actor/ppo_kl"] and "rollout_corr/weight/mean" not in bypassed
    )


def test_a_users_estimator_loss_and_filter_are_one_function_each(train, user_file):
    estimator = [f"algorithm.adv_estimator_path={user_file}", "algorithm.adv_estimator=above_median"]
    run = train(
        *estimator,
        "+algorithm.adv_estimator_kwargs.shift=2",
        f"algorithm.filter_groups={{enable:true,path:{user_file}}}",
    )
    lines = run.dump(1)
    scores = torch.tensor([line["score"] for line in lines]).view(4, 3)
    assert [line["advantage"] for line in lines] == pytest.approx(
        (scores - scores.median(1, True).values + 2).flatten().tolist()
    )
    assert all(line["extra_info"]["index"] % 2 for line in lines) and "Warning" not in run.err

    loss = [
        f"A.policy_loss.path={user_file}",
        "A.policy_loss.loss_mode=weighted",
        "+A.policy_loss.kwargs.bonus=0.1",
    ]
    mine, built_in = (
        train("FN.name=flat_on_even_rows", STEADY, *keys) for keys in (loss, ["A.entropy_coeff=0.1"])
    )
    torch.testing.assert_close(mine.weights, built_in.weights)
    assert mine.series("actor/own_entropy") == pytest.approx(mine.series("actor/entropy"))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("A.policy_loss={path:OWN,loss_mode:scalar}", "must return a [responses, tokens] tensor"),
        ("A.policy_loss={path:OWN,loss_mode:constant}", "has no gradient"),
        ("A.policy_loss={path:OWN,loss_mode:unknown}", "can be any of logprobs"),
        ("A.policy_loss={path:OWN,loss_mode:needs_reference}", "the run has no reference"),
        ("A.policy_loss={path:OWN,loss_mode:missing}", "it defines: above_median"),
        ("A.policy_loss={path:OWN,loss_mode:weighted,kwargs:{mask:1}}", "which the trainer supplies"),
        ("A.policy_loss={path:nowhere.py}", "There is no file"),
        ("A.policy_loss.loss_mode=ppo", "Choose from vanilla, gspo, cispo"),
        ("algorithm.adv_estimator=gae critic.enable=false", "needs a critic, but critic.enable=false"),
        ("critic.enable=true", "uses no critic"),
        (
            "algorithm.use_kl_in_reward=true algorithm.kl_ctrl={type:adaptive,horizon:0}",
            "horizon=0 must be above",
        ),
        ("algorithm.use_kl_in_reward=true algorithm.kl_ctrl={type:adaptive,horizon:2}", "above 2.4"),
        ("algorithm.kl_ctrl.type=pid", "'fixed' or 'adaptive'"),
        ("algorithm.rollout_correction.rollout_is_threshold='2_1'", "0 < L <= U"),
        ("algorithm.mask_truncated_responses=true R.ignore_eos=true", "nothing to train on"),
        ("reward.reward_kwargs.overlong_buffer_cfg={enable:true,len:9}", "len=9 must be"),
    ],
)
def test_what_cannot_work_is_refused_at_start(train, no_weights, user_file, settings, words):
    assert words in train.refused(*settings.replace("OWN", user_file).split())


def test_a_critic_must_read_the_policys_tokens_and_stay_the_same_model(train, tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["more"])
    wider = save_tiny_model(tmp_path / "wider", tokenizer=tokenizer, initializer_range=0.1, vocab_size=262)
    assert "another vocabulary" in train.refused(*GAE, f"M.path={wider}", f"critic.model.path={train.model}")
    labels = save_tiny_model(tmp_path / "labels", auto_class=AutoModelForSequenceClassification, num_labels=3)
    assert "has 3 labels" in train.refused(*GAE, f"critic.model.path={labels}")
    options, first = (
        [*GAE, "trainer.save_freq=1", "trainer.total_training_steps=3"],
        train("trainer.save_freq=1"),
    )
    folder = first.folder
    assert "a new one begins" in train(*options, *first.on_purpose, folder=folder).err
    assert "other weights" in train.refused(
        *options, f"critic.model.path={wider}", "trainer.total_training_steps=4", folder=folder
    )


@pytest.mark.parametrize(
    ("name", "words"),
    [("raises", "own.py, line 28: KeyError"), ("infinite", "not finite"), ("keep_group", "cannot be called")],
)
def test_a_users_estimator_that_fails_is_named(train, user_file, name, words):
    assert words in train.refused(
        f"algorithm.adv_estimator_path={user_file}", f"algorithm.adv_estimator={name}"
    )


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("algorithm.adv_estimator=rloo R.n=1", "rloo nothing to compare"),
        ("algorithm.adv_estimator=gae trainer.critic_warmup=3", "the actor never trains"),
        ("algorithm.adv_estimator=gae critic.optim.lr=0", "the critic will not change"),
    ],
)
def test_what_cannot_learn_is_flagged(train, settings, words):
    assert words in train(*settings.split()).err


def test_ppo_with_one_response_a_prompt_is_not_flagged(train):
    assert "Warning" not in train(*GAE, "R.n=1").err


def test_the_actors_warm_up_waits_for_the_critics(train):
    run = train(
        *GAE, "trainer.critic_warmup=3", "A.optim.lr_warmup_steps=2", "trainer.total_training_steps=5"
    )
    assert run.series("actor/lr") == [0, 0, 0, 5e-4, 1e-3] and run.series("critic/lr") == [1e-3] * 5


def test_in_bypass_mode_the_gap_is_still_to_the_rollout_engine(train):
    run = train("algorithm.rollout_correction.bypass_mode=true", "A.ppo_mini_batch_size=1", "A.optim.lr=0.01")
    assert max(run.series("training/rollout_logprobs_diff_mean")) < 1e-4 and "Warning" not in run.err


def test_zero_variance_groups_are_counted_under_any_estimator(train):
    run = train(
        *CHOICES["reinforce_plus_plus_baseline"],
        *ADAPTIVE_KL,
        "FN.name=flat_on_even_rows",
        "data.shuffle=false",
    )
    assert run.series("training/flat_group_ratio") == [0.5, 0.5]


def test_a_step_with_every_response_masked_is_warned_of(train):
    run = train("algorithm.mask_truncated_responses=true", "data.max_response_length=1")
    assert run.err.count("nothing was trained on") == 1
